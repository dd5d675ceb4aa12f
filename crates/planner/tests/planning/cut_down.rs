//! Cut-down runs keep what each device computes.

use profile_agent_core::job::{Cluster, Layout, ModelSizes, Workload};
use profile_agent_core::trainers::Relation;
use profile_agent_core::trainers::settle;
use profile_agent_planner::search::cut_down::{SmallRun, cut_down, mindspeed_runs};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn job(experts: Option<u32>, flags: &[&str]) -> Workload {
    Workload {
        model: ModelSizes {
            num_layers: Some(64),
            hidden_size: Some(8192),
            ffn_hidden_size: Some(28672),
            num_attention_heads: Some(128),
            num_query_groups: Some(32),
            vocab_size: Some(131072),
            seq_length: Some(65536),
            num_experts: experts,
            moe_ffn_hidden_size: experts.map(|_| 2048),
            ..ModelSizes::default()
        },
        cluster: Cluster { devices: 16384, devices_per_node: 8 },
        global_batch_size: 65536,
        arguments: flags.iter().collect(),
    }
}

fn room(devices: u32) -> Cluster {
    Cluster { devices, devices_per_node: devices.min(8) }
}

/// The dimensions of one device's matrices.
fn on_one_device(SmallRun { job, layout }: &SmallRun) -> [Option<u32>; 10] {
    let model = &job.model;
    let share = |size: Option<u32>, parts: u32| size.map(|size| size / parts);
    [
        model.hidden_size,
        model.kv_channels.or(share(model.hidden_size, model.num_attention_heads.unwrap())),
        share(model.num_attention_heads, layout.tp),
        share(model.num_query_groups, layout.tp),
        share(model.ffn_hidden_size, layout.tp),
        share(model.vocab_size, layout.tp),
        share(model.moe_ffn_hidden_size, layout.tp),
        share(model.num_experts, layout.ep),
        share(model.seq_length, layout.cp),
        Some(layout.mbs),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]
    #[test]
    fn a_cut_down_run_fits_the_room_and_keeps_its_shapes(
        (tp, cp, pp, ep) in (0..5u32, 0..4u32, 0..4u32, 0..5u32),
        devices in prop::sample::select(vec![1u32, 2, 3, 4, 6, 8, 16, 24]),
        mbs in 1..3u32,
    ) {
        let job = job((ep > 0).then_some(64), &[]);
        let [tp, cp, pp, ep] = [tp, cp, pp, ep].map(|power| 1 << power);
        let layout = job.fill(Layout { tp, sp: tp > 1, cp, pp, ep, mbs, ..Layout::default() });
        let run = cut_down(&job, &layout, room(devices), |_| true).unwrap();
        prop_assert!(run.job.cluster.devices <= devices);
        prop_assert_eq!(settle(&run.job, &run.layout).map(drop), Ok(()));
        prop_assert!(run.job.model.relation_to(&job.model) >= Relation::Scaled);
        prop_assert_eq!(on_one_device(&run), on_one_device(&SmallRun { job, layout }));
    }
}

#[test]
fn context_shrinks_before_tensor_and_only_as_needed() {
    let job = job(None, &[]);
    let cut = |tp, cp, devices| {
        let run =
            cut_down(&job, &job.fill(Layout { tp, cp, pp: 4, ..Layout::default() }), room(devices), |_| {
                false
            });
        let SmallRun { job: small, layout } = run.unwrap();
        assert_eq!((small.model.num_layers, small.model.vocab_size, layout.pp), (Some(2), Some(131072), 1));
        (layout.tp, layout.cp, layout.dp, small.model.relation_to(&job.model))
    };
    assert_eq!(cut(4, 1, 16), (4, 1, 4, Relation::SameBlocks));
    assert_eq!(cut(8, 8, 16), (8, 2, 1, Relation::Scaled));
    assert_eq!(cut(16, 4, 16), (8, 2, 1, Relation::Scaled));
}

#[test]
fn a_dense_layer_stays_before_the_experts() {
    let job = job(Some(64), &["--first-k-dense-replace=3"]);
    let run = cut_down(&job, &job.fill(Layout::default()), room(8), |_| true).unwrap();
    assert_eq!(
        (run.job.model.num_layers, run.job.arguments.value("--first-k-dense-replace")),
        (Some(2), Some("1"))
    );
}

#[test]
fn another_model_is_no_kin() {
    let whole = job(None, &[]).model;
    assert_eq!(
        ModelSizes { hidden_size: Some(4096), ..whole.clone() }.relation_to(&whole),
        Relation::Unrelated
    );
    assert_eq!(
        ModelSizes { num_attention_heads: Some(256), ..whole.clone() }.relation_to(&whole),
        Relation::Unrelated
    );
}

#[test]
fn mindspeeds_list_has_its_layouts_and_limits() {
    let mut job = job(Some(256), &[]);
    job.model.seq_length = Some(4096);
    let sizes = |runs: &[SmallRun]| {
        runs.iter().map(|r| [r.layout.tp, r.layout.cp, r.layout.pp, r.layout.ep]).collect()
    };
    let runs = mindspeed_runs(&job, room(16), true);
    let listed: Vec<_> = sizes(&runs);
    // The run with cp 4 would leave a device 2,048 tokens.
    assert_eq!(
        listed,
        [[4, 1, 1, 4], [8, 1, 1, 2], [4, 1, 2, 2], [4, 2, 1, 2], [8, 2, 1, 2], [4, 1, 1, 1], [4, 1, 2, 1]]
    );
    for SmallRun { job, layout } in &runs {
        assert_eq!((job.model.num_experts, job.model.seq_length), (Some(128), Some(8192)));
        assert_eq!((job.model.num_layers, job.global_batch_size), (Some(layout.pp), layout.dp * layout.pp));
        assert!(layout.recompute.is_whole() && layout.dist_opt && layout.mbs == 1);
    }
    let few = mindspeed_runs(&job, room(2), false);
    assert_eq!(sizes(&few), vec![[1, 1, 1, 1], [1, 1, 2, 1]]);
}

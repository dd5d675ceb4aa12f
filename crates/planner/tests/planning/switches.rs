//! The search over switches, against pricing every combination of them.

use std::collections::BTreeSet;

use profile_agent_core::job::{
    Arguments, Cluster, Dimension, Layout, Recompute, Switches, Trainers, Workload,
};
use profile_agent_core::trainers::{Rulebook, settle};
use profile_agent_core::units::GIB;
use profile_agent_planner::cost::{CostModel, Estimate, Evidence, FullModel};
use profile_agent_planner::device::{Hardware, device_named};
use profile_agent_planner::search::{Found, Space, much_faster, search_full, smallest_change};

const JOB: &str = "--num-layers 4 --hidden-size 4096 --ffn-hidden-size 16384 --num-attention-heads 32 \
                   --seq-length 8192 --vocab-size 8192 --swiglu --bf16 --use-flash-attn --transformer-impl local \
                   --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 1 --global-batch-size 16 \
                   --use-distributed-optimizer";
/// What the job above may be given on a 910B. One of each line is taken, and its words are added.
const CHOICES: [&[&str]; 6] = [
    &["", "--overlap-grad-reduce", "--overlap-grad-reduce --overlap-param-gather"],
    &[
        "",
        "--use-ascend-mc2",
        "--use-ascend-coc --coc-parallel-num=2",
        "--use-ascend-coc --coc-parallel-num=4",
    ],
    &["", "--reuse-fp32-param", "--swap-optimizer"],
    &["", "--recompute-activation-function"],
    &["", "--recompute-norm"],
    &["", "--swap-attention"],
];

fn job_and_model(further_flags: &str, devices: u32) -> (Workload, FullModel) {
    let mut arguments = Arguments::from_command_line(format!("{JOB} {further_flags}").split_whitespace());
    arguments.set_trainers(Trainers::MINDSPEED);
    let job = Workload {
        model: arguments.model(),
        cluster: Cluster { devices, devices_per_node: 8 },
        global_batch_size: 16,
        arguments,
    };
    let hardware = Hardware::Known(device_named("910b2").unwrap().clone());
    let model = FullModel::fit(&Evidence { hardware, ..Evidence::default() }, &job);
    (job, model)
}

fn space(bounds: &[(Dimension, &str)], searches_switches: bool) -> Space {
    let mut space = Space::default();
    space.searches_switches = searches_switches;
    let fixed = [(Dimension::Cp, "1"), (Dimension::Mbs, "1"), (Dimension::DistOpt, "1")];
    fixed
        .iter()
        .chain(bounds)
        .fold(space, |space, (dimension, values)| space.with(*dimension, values.parse().unwrap()))
}

fn every_combination() -> Vec<Switches> {
    let mut all = vec![Switches::default()];
    for choices in CHOICES {
        let with = |earlier: &Switches, words: &'static str| {
            let mut switches = earlier.clone();
            words.split_whitespace().for_each(|word| switches.add_flag(word));
            switches
        };
        all = all.iter().flat_map(|earlier| choices.iter().map(move |words| with(earlier, words))).collect();
    }
    all
}

fn every_estimate(job: &Workload, model: &FullModel) -> Vec<Estimate> {
    let rules = Rulebook::of(job);
    let mut estimates = Vec::new();
    for switches in every_combination() {
        for tp in [1, 2] {
            for recompute in (0..4).map(Recompute::Layers).chain([Recompute::Full]) {
                let switches = switches.clone();
                let layout =
                    Layout { tp, sp: tp > 1, dist_opt: true, recompute, switches, ..Layout::default() };
                let Ok(draft) = rules.draft(&layout) else { continue };
                let settled = draft.finish();
                let pricing = model.pricing(&settled.job, &settled.layout).unwrap();
                let mut estimate = pricing.estimate_memory(&settled.layout);
                pricing.add_time(&mut estimate);
                estimates.push(estimate);
            }
        }
    }
    estimates
}

#[track_caller]
fn assert_priced_as_written(job: &Workload, model: &FullModel, found: &Found) {
    let settled = settle(job, &found.layout).unwrap();
    let estimate = model.estimate(&settled.job, &settled.layout).unwrap();
    assert_eq!(
        (estimate.step_ns(), estimate.memory_bytes()),
        (found.step_ns, found.memory_bytes),
        "{found:?}"
    );
}

#[test]
fn it_finds_what_trying_every_combination_finds() {
    let (job, model) = job_and_model("", 4);
    let estimates = every_estimate(&job, &model);
    let bounds = [(Dimension::Tp, "1,2"), (Dimension::Pp, "1")];
    let needs = || estimates.iter().map(Estimate::needed_bytes);
    let (least, most) = (needs().fold(f64::INFINITY, f64::min), needs().fold(0.0, f64::max));
    let mut winners = BTreeSet::new();
    for step in 0..=96 {
        let limit = 1.001 * least * (most / least).powf(f64::from(step) / 96.0);
        let fitting = || estimates.iter().filter(|estimate| estimate.fits(limit));
        let best = fitting().min_by(|a, b| a.step_ns().total_cmp(&b.step_ns())).unwrap();
        let best_ns = best.step_ns();
        let results = search_full(&model, &job, &space(&bounds, true), limit, 3).unwrap().results;
        // Each of up to eight switches is left out unless it gains 0.2%.
        assert!(
            results[0].step_ns < 1.016 * best_ns,
            "{:?} against {best_ns} of {:?}",
            results[0],
            best.layout
        );
        results.iter().for_each(|found| assert_priced_as_written(&job, &model, found));
        winners.insert(results[0].layout.switches.clone());

        // Without the option, the switches stay, and a note has what they would gain.
        let own = space(&bounds, false);
        let kept = search_full(&model, &job, &own, limit, 3).unwrap().results;
        assert!(kept.iter().all(|found| found.layout.switches.is_empty()));
        if let Some(kept) = kept.first() {
            let faster = much_faster(&model, &job, &own, limit, kept.step_ns).unwrap();
            assert!(faster.is_some() || kept.step_ns < 1.13 * best_ns, "{kept:?} against {:?}", results[0]);
            assert!(faster.is_none_or(|faster| 1.099 * faster.step_ns < kept.step_ns));
        } else {
            let change = smallest_change(&model, &job, &own, limit).unwrap().unwrap();
            let one_would_do = fitting().any(|estimate| estimate.layout.switches.len() == 1);
            assert!(!one_would_do || change.layout.switches.len() == 1, "{limit}: {change:?}");
        }
    }
    assert!(winners.len() >= 3, "the limits must call for different switches: {winners:?}");
}

#[test]
fn it_moves_the_noop_layers_off_the_stage_that_has_no_room() {
    // The first of four stages holds the most micro-batches.
    let padded = "--num-layers 16 --noop-layers 14,15 --pipeline-model-parallel-size 4 \
                  --num-layers-per-virtual-pipeline-stage 2 --vocab-size 128 --swap-modules mlp";
    let (job, model) = job_and_model(padded, 4);
    let bounds = [(Dimension::Tp, "1"), (Dimension::Pp, "4"), (Dimension::Vpp, "2")];
    let best = |searches_switches| {
        let mut space = space(&bounds, searches_switches);
        for name in
            ["--swap-optimizer", "--recompute-norm", "--recompute-activation-function", "--swap-attention"]
        {
            space.switches.drop_flag(name);
        }
        search_full(&model, &job, &space, 40.0 * GIB, 1).unwrap().results.remove(0)
    };
    let (kept, moved) = (best(false), best(true));
    assert_eq!(kept.layout.num_layer_list, [4, 4, 4, 2]);
    assert!(
        moved.step_ns < kept.step_ns && moved.layout.num_layer_list != [4, 4, 4, 2],
        "{moved:?} {kept:?}"
    );
    assert_priced_as_written(&job, &model, &moved);
}

//! Every result is legal, fits, and is what the model gives for that layout alone.

use profile_agent_core::job::{Layout, Recompute, Workload};
use profile_agent_core::trainers::settle;
use profile_agent_core::units::{GIB, MIB};
use profile_agent_planner::cost::{
    Bandwidths, Block, BlockProfile, BlockSet, BlockShape, CostModel, Evidence, FullModel, Layers, Links,
    TinkerModel,
};
use profile_agent_planner::search::{Found, Space, search_full, search_tinker};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::gpt;

/// Each layer costs its weight times a plain block.
fn profile(weights: &[u32]) -> BlockProfile {
    let set = |tp: u32, mbs: u32| {
        let block = |weight: u32| {
            let (share, batch) = (f64::from(weight) / f64::from(tp), f64::from(mbs));
            Block {
                forward_ns: 1e6 * share * batch,
                backward_ns: 2e6 * share * batch,
                input_bytes: 8.0 * MIB * batch,
                output_bytes: 8.0 * MIB * batch,
                weight_bytes: 50.0 * MIB * share,
                activation_bytes: 200.0 * MIB * share * batch,
                forward_reserve_bytes: 30.0 * MIB,
                backward_reserve_bytes: 60.0 * MIB,
            }
        };
        BlockSet {
            shape: BlockShape::of(&Layout { tp, mbs, ..Layout::default() }),
            head: block(1),
            layers: Layers::from_each(weights.iter().copied().map(block)).unwrap(),
            norm: Block::default(),
            tail: block(3),
            out_of_memory: false,
        }
    };
    let links =
        Links { within_node: Bandwidths::new(vec![(MIB, 8.0), (64.0 * MIB, 20.0)]), ..Links::default() };
    BlockProfile { sets: vec![set(1, 1), set(1, 2), set(2, 1), set(4, 2)], links, ..BlockProfile::default() }
}

fn check(model: &impl CostModel, workload: &Workload, results: &[Found], limit: f64) {
    assert!(results.is_sorted_by(|a, b| a.step_ns <= b.step_ns + 1.0));
    for result in results {
        assert_eq!(settle(workload, &result.layout).unwrap().layout, result.layout);
        let estimate = model.estimate(workload, &result.layout).unwrap();
        assert!(estimate.fits(limit) && estimate.memory_bytes() < limit, "{result:?}");
        assert!((estimate.step_ns() / result.step_ns - 1.0).abs() < 1e-9, "{result:?}");
        assert_eq!(estimate.memory_bytes(), result.memory_bytes);
    }
}

proptest! {
    #![proptest_config(super::seeded(24))]

    #[test]
    fn tinkers_results_are_sound(
        weights in vec(1..4u32, 1..14),
        devices in select(vec![1, 2, 6, 8, 16]),
        batch in select(vec![4, 12, 48]),
        limit in 2..24u32,
    ) {
        let (profile, workload) = (profile(&weights), gpt(weights.len() as u32, devices, batch));
        let (model, limit) = (TinkerModel { profile: &profile }, f64::from(limit) * GIB);
        let outcome = search_tinker(&model, &workload, &Space::default(), limit, usize::MAX);
        check(&model, &workload, &outcome.results, limit);
        let top = search_tinker(&model, &workload, &Space::default(), limit, 4);
        prop_assert!(top.results.iter().take(4).eq(outcome.results.iter().take(4)));
        prop_assert!(outcome.closest.is_none_or(|closest| closest.memory_bytes >= limit));
    }

    #[test]
    fn the_full_models_results_are_sound_and_recompute_no_more_than_they_must(
        weights in vec(1..4u32, 2..13),
        profiled: bool,
        experts in select(vec![None, Some(4)]),
        devices in select(vec![2, 4, 6, 16]),
        batch in select(vec![12, 48]),
        limit in 6..24u32,
    ) {
        let mut workload = gpt(weights.len() as u32, devices, batch);
        workload.model.num_experts = experts;
        let evidence = Evidence { profile: if profiled { profile(&weights) } else { BlockProfile::default() }, ..Evidence::default() };
        let (model, limit) = (FullModel::fit(&evidence, &workload), f64::from(limit) * GIB);
        let search = |top| search_full(&model, &workload, &Space::default(), limit, top).unwrap().results;
        let all = search(usize::MAX);
        check(&model, &workload, &all, limit);
        let times = |results: &[Found]| results.iter().take(3).map(|result| result.step_ns).collect::<Vec<_>>();
        prop_assert_eq!(times(&search(3)), times(&all));
        for Found { layout, .. } in all.iter().filter(|result| result.layout.recompute.is_whole()) {
            let chunk = layout.num_layer_list.iter().max().unwrap() / layout.vpp;
            let fewer = layout.recompute.count().unwrap_or(chunk) - 1;
            let fewer = Layout { recompute: Recompute::from_parts(fewer > 0, Some(fewer), false), ..layout.clone() };
            prop_assert!(!model.estimate(&workload, &fewer).unwrap().fits(limit), "{:?}", layout);
        }
    }
}

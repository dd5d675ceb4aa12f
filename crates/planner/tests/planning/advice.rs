//! The loop of choosing runs, on a machine whose truth is the uncalibrated model, slowed down.

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::units::GIB;
use profile_agent_planner::cost::{CostModel, Evidence, FullModel, MeasuredRun};
use profile_agent_planner::search::{Advice, Excluded, Space, advise};

use super::gpt;

const LIMIT_BYTES: f64 = 24.0 * GIB;

fn advice(workload: &Workload, runs: &[MeasuredRun], excluded: Excluded) -> Advice {
    let model = FullModel::fit(&Evidence { runs: runs.to_vec(), ..Evidence::default() }, workload);
    advise(&model, workload, &Space::default(), LIMIT_BYTES, excluded).unwrap()
}

fn proposed(advice: Advice) -> Layout {
    advice.next.unwrap().estimate.layout
}

#[test]
fn it_never_repeats_a_run_and_stops_near_the_best() {
    let workload = gpt(8, 4, 16);
    let truth = FullModel::fit(&Evidence::default(), &workload);
    let mut runs: Vec<MeasuredRun> = Vec::new();
    let ideal = advice(&workload, &runs, Excluded::default()).best.unwrap().step_ns();
    let last = loop {
        let advice = advice(&workload, &runs, Excluded::default());
        let Some(next) = advice.next else { break advice };
        let real = truth.estimate(&workload, &next.estimate.layout).unwrap();
        assert!(real.memory_bytes() + real.outside_bytes < LIMIT_BYTES && runs.len() < 12, "{}", runs.len());
        assert!(runs.iter().all(|run| run.layout != real.layout));
        runs.push(MeasuredRun {
            step_ns: Some(2.0 * real.step_ns()),
            stage_memory_bytes: (0..).zip(real.stages.iter().map(|stage| stage.memory.total())).collect(),
            ..MeasuredRun::new(workload.clone(), real.layout)
        });
    };
    assert_eq!(last.best, last.best_measured);
    assert!(last.best.unwrap().step_ns() < 1.02 * 2.0 * ideal);
}

#[test]
fn running_out_of_memory_leads_to_a_layout_that_needs_less() {
    let workload = gpt(24, 8, 64);
    let first = advice(&workload, &[], Excluded::default()).next.unwrap().estimate;
    let failure = MeasuredRun {
        out_of_memory: true,
        limit_bytes: Some(LIMIT_BYTES),
        ..MeasuredRun::new(workload.clone(), first.layout.clone())
    };
    let second = proposed(advice(&workload, &[failure], Excluded::default()));
    let before = FullModel::fit(&Evidence::default(), &workload).estimate(&workload, &second).unwrap();
    assert!(before.memory_bytes() < 0.9 * first.memory_bytes(), "{second:?}");
}

#[test]
fn what_set_a_failed_layout_apart_is_avoided() {
    let workload = gpt(24, 8, 64);
    let first = [proposed(advice(&workload, &[], Excluded::default()))];
    let techniques = first[0].techniques_beyond(&[]);
    assert!(!techniques.is_empty());
    let after_failure = proposed(advice(&workload, &[], Excluded { failed: &first, covered: &[] }));
    assert!(!first[0].techniques_beyond(&[after_failure]).is_empty());
    assert_ne!(proposed(advice(&workload, &[], Excluded { failed: &[], covered: &first })), first[0]);
}

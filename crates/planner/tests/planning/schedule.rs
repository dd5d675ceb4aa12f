//! The schedules equal an event-by-event simulation, and hold what MindSpeed says they hold.

use std::collections::{HashMap, VecDeque};

use profile_agent_planner::cost::folded::FoldedSchedule;
use profile_agent_planner::cost::schedule::{ChunkTimes, PipelineSchedule, chunks_in_flight};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::Value;

/// Whether it is the forward pass, the chunk, and the micro-batch.
type Pass = (bool, usize, usize);

/// A stage's passes in Megatron's order: warm-up, one forward and one backward in turn, cool-down.
fn program(stage: usize, stages: usize, depth: usize, micro_batches: usize) -> VecDeque<Pass> {
    let (mut forwards, mut backwards) = (VecDeque::new(), VecDeque::new());
    for group in (0..micro_batches).collect::<Vec<_>>().chunks(stages) {
        for level in 0..depth {
            forwards.extend(group.iter().map(|&batch| (true, level * stages + stage, batch)));
            backwards.extend(group.iter().map(|&batch| (false, (depth - 1 - level) * stages + stage, batch)));
        }
    }
    let warm_up =
        if depth == 1 { stages - stage - 1 } else { (stages - stage - 1) * 2 + (depth - 1) * stages };
    let mut passes: VecDeque<_> = forwards.drain(..warm_up.min(forwards.len())).collect();
    for forward in forwards {
        passes.extend([forward, backwards.pop_front().unwrap()]);
    }
    passes.extend(backwards);
    passes
}

/// Always starts the pass that can start soonest, and sends its result on as a message.
fn simulate(chunks: &[ChunkTimes], stages: usize, micro_batches: usize) -> Vec<f64> {
    let mut programs: Vec<_> =
        (0..stages).map(|stage| program(stage, stages, chunks.len() / stages, micro_batches)).collect();
    let mut arrivals: HashMap<Pass, f64> = (0..micro_batches).map(|batch| ((true, 0, batch), 0.0)).collect();
    let mut free = vec![0.0; stages];
    loop {
        let ready = (0..stages)
            .filter_map(|stage| Some((arrivals.get(programs[stage].front()?)?.max(free[stage]), stage)));
        let Some((start, stage)) = ready.min_by(|a, b| a.0.total_cmp(&b.0)) else { break };
        let (forward, chunk, batch) = programs[stage].pop_front().unwrap();
        let end = start + if forward { chunks[chunk].forward_ns } else { chunks[chunk].backward_ns };
        free[stage] = end;
        match (forward, chunk) {
            (true, _) if chunk + 1 == chunks.len() => arrivals.insert((false, chunk, batch), end),
            (true, _) => arrivals.insert((true, chunk + 1, batch), end + chunks[chunk].flight_ns),
            (false, 0) => None,
            (false, _) => arrivals.insert((false, chunk - 1, batch), end + chunks[chunk - 1].flight_ns),
        };
    }
    assert!(programs.iter().all(VecDeque::is_empty), "deadlock");
    free
}

proptest! {
    #![proptest_config(super::seeded(400))]

    #[test]
    fn uneven_schedules_equal_an_event_simulation(
        stages in 1..6usize,
        depth in 1..4usize,
        count in prop_oneof![1..12usize, 12..110usize],
        times in vec((1..40u32, 1..80u32, 0..10u32), 15),
    ) {
        let depth = if stages == 1 { 1 } else { depth };
        let micro_batches = if depth > 1 { count.next_multiple_of(stages) } else { count };
        let chunk = |&(forward, backward, flight): &(u32, u32, u32)| ChunkTimes {
            forward_ns: forward.into(),
            backward_ns: backward.into(),
            flight_ns: if depth > 1 { flight.into() } else { 0.0 },
        };
        let chunks: Vec<_> = times[..stages * depth].iter().map(chunk).collect();
        let pipeline = PipelineSchedule { chunks: &chunks, stages };
        let finish = pipeline.finish_ns(micro_batches as u32);
        prop_assert!(pipeline.least_finish_ns(micro_batches as u32) <= finish[0]);
        prop_assert_eq!(finish, simulate(&chunks, stages, micro_batches));
    }
}

#[test]
fn equal_stages_have_the_textbook_bubble() {
    let chunks = [ChunkTimes { forward_ns: 1.0, backward_ns: 2.0, flight_ns: 0.0 }; 8];
    assert_eq!(
        PipelineSchedule { chunks: &chunks[..4], stages: 4 }.finish_ns(1 << 24)[0],
        3.0 * (f64::from(1 << 24) + 3.0)
    );
    assert_eq!(PipelineSchedule { chunks: &chunks, stages: 4 }.finish_ns(8)[0], 6.0 * (8.0 + 3.0 / 2.0));
}

/// The cases are the answers of MindSpeed's `auto_settings`.
#[test]
fn the_first_stage_holds_what_mindspeed_says() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("held_at_once.json")).unwrap();
    assert!(cases.len() > 10);
    for case in cases {
        let size = |name: &str| case[name].as_u64().map(|size| size as u32);
        let pp = size("pp").unwrap();
        let depth =
            size("layers_per_virtual_stage").map_or(1, |layers| size("num_layers").unwrap() / (pp * layers));
        let depth = if pp == 1 { 1 } else { depth };
        assert_eq!(
            Some(chunks_in_flight(0, pp, depth, size("micro_batches").unwrap())),
            size("held_at_once"),
            "{case}"
        );
    }
}

/// With equal chunks, a folded pipeline is idle no less than one with two virtual stages. DeepSeek gives
/// `(stages − 1)·(F&B + B − 3W)`, and MindSpeed's order lies between the two.
#[test]
fn a_folded_pipeline_has_the_published_bubble_and_less_where_it_defers_weights() {
    let chunk = ChunkTimes { forward_ns: 1.0, backward_ns: 2.0, flight_ns: 0.0 };
    for (stages, micro_batches) in [(2, 3), (2, 100), (4, 7), (4, 16), (4, 17), (8, 120)] {
        let chunks = &vec![chunk; 2 * stages];
        let idle = |deferred_ns: f64| {
            let deferred_ns = &vec![deferred_ns; 2 * stages];
            let finish = FoldedSchedule { chunks, deferred_ns, defers_at_end: true }.finish_ns(micro_batches);
            finish[0] - 6.0 * f64::from(micro_batches)
        };
        let (plain, deferring, later_stages) = (idle(0.0), idle(1.0), (stages - 1) as f64);
        let case = format!("{stages} stages, {micro_batches} micro-batches: {plain}, {deferring}");
        assert!((3.0 * later_stages..=5.0 * later_stages).contains(&plain), "{case}");
        assert!((2.0 * later_stages..=plain).contains(&deferring), "{case}");
        assert!(stages == 2 || deferring < plain, "{case}");
    }
}

//! The pipeline schedule of a priced layout, pass by pass.

use profile_agent_planner::cost::folded::{FoldedSchedule, stage_of_chunk};
use profile_agent_planner::cost::schedule::{ChunkTimes, PipelineSchedule};
use profile_agent_planner::cost::{Estimate, TimeTerms};
use serde::Serialize;

/// More micro-batches than this, or than two rounds of the stages, only repeat the steady state.
const MICRO_BATCHES_DRAWN: u32 = 16;

#[derive(Serialize)]
pub struct Schedule {
    /// How many are drawn.
    micro_batches: u32,
    /// For each stage: start and end in µs, micro-batch, chunk, and 1 for backward.
    stages: Vec<Vec<[u64; 5]>>,
}

impl Schedule {
    /// `None` where it has more passes than are left in `budget`. `is_folded` stands for DualPipeV.
    pub fn of(estimate: &Estimate, micro_batches: u32, is_folded: bool, budget: &mut usize) -> Option<Self> {
        let stages = estimate.stages.len();
        let depth = if is_folded { 2 } else { estimate.layout.vpp.max(1) as usize };
        let mut drawn = (micro_batches as usize).min((2 * stages).max(MICRO_BATCHES_DRAWN as usize));
        if depth > 1 && !is_folded {
            // Interleaving takes micro-batches in groups of one a stage.
            drawn = (drawn / stages).max(1) * stages;
        }
        *budget = budget.checked_sub(2 * drawn * depth * stages)?;
        let stage_of = |chunk: usize| stage_of_chunk(chunk, stages, is_folded);
        let passes = f64::from(micro_batches) * depth as f64;
        let chunk = |index: usize| mean_times(&estimate.stages[stage_of(index)].time, passes);
        let chunks: Vec<_> = (0..stages * depth).map(chunk).collect();

        let mut rows = vec![Vec::new(); stages];
        // For each chunk, its forward and backward passes so far.
        let mut counts = vec![[0; 2]; chunks.len()];
        let record = |chunk: usize, is_backward: bool, end_ns: f64| {
            let ns = if is_backward { chunks[chunk].backward_ns } else { chunks[chunk].forward_ns };
            let number = &mut counts[chunk][usize::from(is_backward)];
            *number += 1;
            let [start, end] = [end_ns - ns, end_ns].map(|ns| (ns / 1e3).round() as u64);
            rows[stage_of(chunk)].push([start, end, *number, (chunk / stages) as u64, is_backward.into()]);
        };
        if is_folded {
            let deferred_ns = &vec![0.0; chunks.len()];
            let schedule = FoldedSchedule { chunks: &chunks, deferred_ns, defers_at_end: false };
            (drawn >= schedule.fewest_micro_batches()).then(|| schedule.play_each(drawn, record))?;
        } else {
            PipelineSchedule { chunks: &chunks, stages }.play_each(drawn, record);
        }
        Some(Self { micro_batches: drawn as u32, stages: rows })
    }
}

/// One of a stage's `passes` in each direction.
fn mean_times(time: &TimeTerms, passes: f64) -> ChunkTimes {
    // What measured runs add to the other terms stretches them all alike.
    let stretch = time.total() / (time.total() - time.correction);
    let each_way = (time.collectives + time.transfers) / 2.0;
    ChunkTimes {
        forward_ns: stretch * (time.forward + each_way) / passes,
        backward_ns: stretch * (time.backward + time.recompute + each_way) / passes,
        flight_ns: 0.0,
    }
}

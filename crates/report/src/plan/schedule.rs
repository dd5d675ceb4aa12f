//! The pipeline schedule of a priced layout, pass by pass.

use profile_agent_planner::cost::Estimate;
use profile_agent_planner::cost::schedule::{ChunkTimes, PipelineSchedule};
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
    /// `None` where it has more passes than are left in `budget`.
    pub fn of(estimate: &Estimate, micro_batches: u32, budget: &mut usize) -> Option<Self> {
        let (stages, depth) = (estimate.stages.len(), estimate.layout.vpp.max(1) as usize);
        let mut drawn = (micro_batches as usize).min((2 * stages).max(MICRO_BATCHES_DRAWN as usize));
        if depth > 1 {
            // Interleaving takes micro-batches in groups of one a stage.
            drawn = (drawn / stages).max(1) * stages;
        }
        *budget = budget.checked_sub(2 * drawn * depth * stages)?;
        // What measured runs add to the other terms stretches them all alike.
        let first = estimate.stages.first()?.time;
        let stretch = first.total() / (first.total() - first.correction);
        let passes = f64::from(micro_batches) * depth as f64 / stretch;
        let chunk = |index: usize| {
            let time = estimate.stages[index % stages].time;
            let each_way = (time.collectives + time.transfers) / 2.0;
            ChunkTimes {
                forward_ns: (time.forward + each_way) / passes,
                backward_ns: (time.backward + time.recompute + each_way) / passes,
                flight_ns: 0.0,
            }
        };
        let chunks: Vec<_> = (0..stages * depth).map(chunk).collect();
        let mut rows = vec![Vec::new(); stages];
        // For each chunk, its forward and backward passes so far.
        let mut counts = vec![[0; 2]; chunks.len()];
        PipelineSchedule { chunks: &chunks, stages }.play_each(drawn, |chunk, is_backward, end_ns| {
            let ns = if is_backward { chunks[chunk].backward_ns } else { chunks[chunk].forward_ns };
            let number = &mut counts[chunk][usize::from(is_backward)];
            *number += 1;
            let [start, end] = [end_ns - ns, end_ns].map(|ns| (ns / 1e3).round() as u64);
            rows[chunk % stages].push([start, end, *number, (chunk / stages) as u64, is_backward.into()]);
        });
        Some(Self { micro_batches: drawn as u32, stages: rows })
    }
}

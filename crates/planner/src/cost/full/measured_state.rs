//! What captures show of the state between steps, which overrules the formulas for it.

use profile_agent_core::profile::median;

use super::machine::MeasuredMachine;
use super::parameters::Footprints;
use super::placement::StagePlacement;
use crate::cost::MeasuredRun;

/// A difference of less than this share of the state is put down to small buffers, such as a batch or rotary tables.
const SMALL_BUFFERS_SHARE: f64 = 0.02;

/// The gradients and optimizer state that the runs held, over the formulas'. No flag need tell that weights are
/// frozen or that the optimizer is not Adam, and either changes every layout alike.
pub(super) fn trained_scale(machine: &MeasuredMachine, sizes: &Footprints, runs: &[MeasuredRun]) -> f64 {
    let finished = runs.iter().filter(|run| !run.out_of_memory && !run.stage_state_bytes.is_empty());
    median(finished.filter_map(|run| scale_in(machine, sizes, run))).unwrap_or(1.0)
}

fn scale_in(machine: &MeasuredMachine, sizes: &Footprints, run: &MeasuredRun) -> Option<f64> {
    let MeasuredRun { workload, layout, .. } = run;
    workload.check_arithmetic(layout).ok()?;
    let costs = machine.block_costs(workload, layout).ok()?;
    let placement = StagePlacement { costs: &costs, workload, layout };
    let chunks = placement.chunks();
    let (mut expected, mut missed, mut allowed) = (0.0, 0.0, 0.0);
    for &(stage, bytes) in run.stage_state_bytes.iter().filter(|(stage, _)| *stage < layout.pp) {
        let state = placement.state(sizes, &placement.parameters(stage, chunks.of(stage), 0.0));
        expected += state.gradients + state.optimizer;
        missed += bytes - state.total();
        allowed += sizes.fixed_bytes + placement.mask_bytes() + SMALL_BUFFERS_SHARE * state.total();
    }
    // Buffers only ever add to the state, so a shortfall is believed sooner.
    let is_explained = (-SMALL_BUFFERS_SHARE * expected..=allowed).contains(&missed);
    (expected > 0.0).then(|| if is_explained { 1.0 } else { (1.0 + missed / expected).max(0.0) })
}

//! From what a rank held in the rehearsal to what it needs of a device.

use std::collections::BTreeSet;

use null_cann::Report;
use profile_agent_core::capture::{Capture, EvidenceKind, Need, Step};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::units::MIB;

use super::play::{Memory, Outcome};
use super::verdict::{FirstStep, NeedParts, Place, Stage};
use profile_agent_core::profile::levels::{self, PeakPlace as Within};
use profile_agent_core::profile::timeline::{StepView, module_name};

/// In a solo run, for the blocks that real communication keeps in use for longer.
const SOLO_MARGIN_BYTES: u64 = 256 << 20;
/// NCCL's buffers for one process group. It is an allowance, not a measurement.
const NCCL_GROUP_BYTES: u64 = 400 << 20;
/// A need that is over the peak by a quarter and this much more would mislead planning for smaller devices.
const BELIEVABLE_OVERHEAD_BYTES: u64 = 6 << 30;

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB
}

/// `None` for a rank that did not finish its steps.
pub fn need(outcome: &Outcome) -> Option<Need> {
    let steps = outcome.state.second_step.filter(|_| outcome.state.has_finished)?;
    let evaluation = outcome.state.evaluation.unwrap_or(steps);
    let highest_bytes = steps.peak_bytes.max(evaluation.peak_bytes);
    let reserved_bytes = steps.peak_reserved_bytes.max(evaluation.peak_reserved_bytes);
    let assumed = Need {
        highest_bytes,
        reserve_bytes: reserved_bytes.saturating_sub(highest_bytes),
        hccl_bytes: outcome.report.hccl_bytes(),
        runtime_bytes: Need::RUNTIME_BYTES,
        margin_bytes: margin(&outcome.report),
    };
    let solo = outcome.capture.as_ref().filter(|capture| capture.header.evidence == EvidenceKind::Solo);
    Some(solo.map_or(assumed, |capture| on_a_device(assumed, capture)))
}

/// Workspaces are real there, and what the runtime holds is measured. Only the peers' buffers are missing.
fn on_a_device(assumed: Need, capture: &Capture) -> Need {
    let runtime_bytes =
        capture.steps.iter().filter_map(Step::outside_bytes).max().unwrap_or(assumed.runtime_bytes);
    let groups: BTreeSet<&str> = capture.collectives.iter().map(|(_, call)| call.group.as_str()).collect();
    let measured = Need { runtime_bytes, margin_bytes: SOLO_MARGIN_BYTES, ..assumed };
    match capture.header.device.kind() {
        Some(DeviceKind::Cpu) => Need { hccl_bytes: 0, runtime_bytes: 0, margin_bytes: 0, ..assumed },
        Some(DeviceKind::Gpu) => Need { hccl_bytes: NCCL_GROUP_BYTES * groups.len() as u64, ..measured },
        _ => measured,
    }
}

/// Whether no margin, however small, would let the rank fit.
pub fn is_surely_over(outcome: &Outcome, limit: u64) -> bool {
    need(outcome).is_some_and(|need| need.highest_bytes + need.hccl_bytes + need.runtime_bytes > limit)
}

/// What to leave the allocator in a second play, where only its cache makes the need too high.
/// It gives that cache back when it has to.
pub fn capacity_under_pressure(outcome: &Outcome, limit: u64) -> Option<u64> {
    let need = need(outcome)?;
    let peak = steady_peak(outcome).unwrap_or(need.highest_bytes);
    let most_believable = peak + peak / 4 + BELIEVABLE_OVERHEAD_BYTES;
    let target = if need.total_bytes() > limit { limit } else { most_believable };
    let is_cache_at_fault = need.total_bytes() > target && need.total_bytes() - need.reserve_bytes <= target;
    is_cache_at_fault.then(|| target - need.set_aside_bytes())
}

/// The peak of the steps after the first, and of the evaluation.
fn steady_peak(outcome: &Outcome) -> Option<u64> {
    let later_steps = outcome.capture.iter().flat_map(|capture| capture.steps.iter().skip(1));
    later_steps
        .filter_map(|step| step.peak_bytes)
        .max()
        .max(outcome.state.evaluation.map(|memory| memory.peak_bytes))
}

fn margin(report: &Report) -> u64 {
    Need::LEAST_MARGIN_BYTES + report.largest_workspace().map_or(0, |(_, bytes)| bytes)
}

/// `planned_stage` counts where the job did not tell its own.
pub fn stage(outcome: &Outcome, planned_stage: u32, worst_case: Option<Memory>) -> Stage {
    let (state, capture) = (&outcome.state, outcome.capture.as_ref());
    let need = need(outcome);
    let evaluation_peak = state.evaluation.map(|memory| memory.peak_bytes);
    // The worst step finds the cache as balanced steps left it, so only its allocations are its own.
    let with_worst_routing =
        |need: Need| Some(need.total_bytes() + worst_case?.peak_bytes.saturating_sub(need.highest_bytes));
    Stage {
        stage: state.stage.unwrap_or(planned_stage),
        rank: outcome.rank,
        allocated_mib: state.second_step.map(|memory| mib(memory.allocated_bytes)),
        peak_mib: steady_peak(outcome).map(mib),
        needed_mib: need.map(|need| mib(need.total_bytes())),
        worst_case_mib: need.and_then(with_worst_routing).map(mib),
        first_step: state.first_step.map(|memory| FirstStep {
            allocated_mib: mib(memory.allocated_bytes),
            peak_mib: mib(memory.peak_bytes),
        }),
        need: need.map(|need| NeedParts {
            highest_mib: mib(need.highest_bytes),
            reserve_mib: mib(need.reserve_bytes),
            hccl_mib: mib(need.hccl_bytes),
            runtime_mib: mib(need.runtime_bytes),
            margin_mib: mib(need.margin_bytes),
        }),
        peak_place: capture.map(|capture| peak_place(capture, need, evaluation_peak)),
        layers: outcome.layers.clone(),
    }
}

fn peak_place(capture: &Capture, need: Option<Need>, evaluation_peak: Option<u64>) -> Place {
    let elsewhere = |words: &str| Place { module: None, pass: None, words: words.into() };
    if let (None, Some(failure)) = (need, &capture.out_of_memory) {
        let pass = failure.pass.map(|pass| pass.name().to_owned());
        return match &failure.module {
            Some(module) => {
                let words =
                    format!("in {module} {}", pass.as_deref().unwrap_or_default()).trim_end().to_owned();
                Place { module: Some(module.clone()), pass, words }
            }
            None => elsewhere("outside the measured modules"),
        };
    }
    let in_steps = capture.steps.iter().filter_map(|step| step.peak_bytes).max();
    let highest = need.map(|need| need.highest_bytes);
    if highest > in_steps {
        return elsewhere(if highest == evaluation_peak {
            "in the evaluation"
        } else {
            "before the first step"
        });
    }
    let levels = StepView::all(capture).flat_map(|view| levels::curve(&view));
    let Some(peak) = levels.max_by_key(|level| level.bytes) else { return elsewhere("in a step") };
    let call = match peak.place {
        Within::In(call) | Within::Before(call) => Some(call),
        Within::Optimizer | Within::Failure | Within::Elsewhere => None,
    };
    Place {
        module: call.map(|call| module_name(capture, call.module).to_owned()),
        pass: call.map(|call| call.pass.name().to_owned()),
        words: peak.place.describe(capture),
    }
}

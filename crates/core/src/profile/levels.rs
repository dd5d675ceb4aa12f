//! Memory over one step, and what is live at its peak.
//!
//! A capture has the level at each end of a call and the highest level within it, but not the moment
//! of that peak, which is drawn halfway.

use std::collections::{BTreeMap, HashSet, VecDeque};

use crate::capture::{Call, Capture, Pass};

use super::timeline::{StepView, end_ns, module_name, outermost};

#[derive(Clone, Copy, Debug)]
pub enum PeakPlace<'a> {
    In(&'a Call),
    Before(&'a Call),
    Optimizer,
    /// Where the job ran out of memory.
    Failure,
    Elsewhere,
}

#[derive(Clone, Copy, Debug)]
pub struct Level<'a> {
    pub at_ns: u64,
    pub bytes: u64,
    pub place: PeakPlace<'a>,
}

impl PeakPlace<'_> {
    /// Such as `in layers.3 backward`.
    pub fn describe(&self, capture: &Capture) -> String {
        let name = |call: &Call| format!("{} {}", module_name(capture, call.module), call.pass.name());
        match self {
            Self::In(call) => format!("in {}", name(call)),
            Self::Before(call) => format!("just before {}", name(call)),
            Self::Optimizer => "in the optimizer".into(),
            Self::Failure => "at the failure".into(),
            Self::Elsewhere => "outside the measured modules".into(),
        }
    }
}

/// Allocated memory, in order of time.
pub fn curve<'a>(view: &StepView<'a>) -> Vec<Level<'a>> {
    let mut levels = BTreeMap::new();
    let add =
        |levels: &mut BTreeMap<_, _>, level: Level<'a>| levels.insert((level.at_ns, levels.len()), level);
    // Each peak with the span in which it was reached.
    let mut peaks = Vec::new();
    let mut calls: Vec<_> = view.calls().collect();
    calls.sort_by_key(|call| (call.start_ns, u64::MAX - call.duration_ns));
    for (index, &call) in calls.iter().enumerate() {
        let Some(entry) = call.entry_bytes else { continue };
        let (start, end, place) = (call.start_ns, end_ns(call), PeakPlace::In(call));
        add(&mut levels, Level { at_ns: start, bytes: entry, place });
        if let Some(change) = call.change_bytes {
            add(&mut levels, Level { at_ns: end, bytes: entry.saturating_add_signed(change), place });
        }
        let above = |bytes: Option<u64>| bytes.map(|bytes| entry.saturating_add(bytes));
        peaks.push((start, end, start.midpoint(end), above(call.peak_bytes), place));
        if let Some(previous) = index.checked_sub(1).map(|index| calls[index]) {
            let free_since = if end_ns(previous) <= start { end_ns(previous) } else { previous.start_ns };
            let at_ns = free_since.midpoint(start);
            peaks.push((
                previous.start_ns,
                start,
                at_ns,
                above(call.prior_peak_bytes),
                PeakPlace::Before(call),
            ));
        }
    }
    if let Some(step) = view.step {
        let (start, end) = view.span_ns();
        let updating = end.saturating_sub(step.optimizer_ns.unwrap_or(0)).max(start);
        if let Some(bytes) = step.allocated_bytes {
            add(&mut levels, Level { at_ns: end, bytes, place: PeakPlace::Elsewhere });
        }
        peaks.push((updating, end, updating.midpoint(end), step.optimizer_peak_bytes, PeakPlace::Optimizer));
        let last_call = view.calls().map(end_ns).max().unwrap_or(start);
        peaks.push((
            start,
            end,
            last_call.midpoint(updating).min(end),
            step.peak_bytes,
            PeakPlace::Elsewhere,
        ));
    }
    let failure = view.capture.out_of_memory.as_ref().filter(|_| view.step.is_none());
    if let Some(bytes) = failure.and_then(|failure| failure.allocated_bytes) {
        add(
            &mut levels,
            Level { at_ns: view.span_ns().1.saturating_add(1), bytes, place: PeakPlace::Failure },
        );
    }
    // The narrowest span that reached a level places it best.
    peaks.sort_by_key(|peak| peak.1 - peak.0);
    for (from, to, at_ns, bytes, place) in peaks {
        let known = levels.range((from, 0)..=(to, usize::MAX)).map(|(_, level)| level.bytes).max();
        if let Some(bytes) = bytes.filter(|&bytes| Some(bytes) > known) {
            add(&mut levels, Level { at_ns, bytes, place });
        }
    }
    levels.into_values().collect()
}

/// The level at which the job failed, or else the highest.
pub fn peak<'c, 'a>(curve: &'c [Level<'a>]) -> Option<&'c Level<'a>> {
    let failure = curve.last().filter(|level| matches!(level.place, PeakPlace::Failure));
    failure.or_else(|| curve.iter().rev().max_by_key(|level| level.bytes))
}

/// What makes up a level. The parts add up to it.
#[derive(Debug, Default)]
pub struct Live {
    pub parameters: u64,
    /// The rest of what the step began with.
    pub state: u64,
    /// For each module, its bytes and the forward calls that still wait for their backward.
    pub activations: Vec<(u32, u64, usize)>,
    /// Made in this step and kept by no forward call, such as gradients.
    pub other: u64,
    /// Above the level at which the running call began.
    pub working: u64,
    /// The share of the blocks' parameters whose backward has run in this step.
    pub share_with_gradients: f64,
}

pub fn live_at(view: &StepView<'_>, curve: &[Level<'_>], peak: &Level<'_>) -> Live {
    let blocks = outermost(view.capture);
    let (until_ns, below) = match peak.place {
        PeakPlace::In(call) if blocks.contains(&call.module) => (call.start_ns, call.entry_bytes),
        _ => (peak.at_ns, curve.iter().rfind(|level| level.at_ns < peak.at_ns).map(|level| level.bytes)),
    };
    // Where the job ended before any backward, no block shows that it has one.
    let with_backward: HashSet<u32> = view
        .capture
        .calls
        .iter()
        .filter(|(_, call)| call.pass == Pass::Backward)
        .map(|(_, c)| c.module)
        .collect();
    let keeps = |call: &&Call| {
        view.step.is_none() || with_backward.is_empty() || with_backward.contains(&call.module)
    };
    let mut with_gradients = HashSet::new();
    let mut waiting = BTreeMap::<u32, VecDeque<u64>>::new();
    for call in
        view.calls().filter(|call| blocks.contains(&call.module) && end_ns(call) <= until_ns).filter(keeps)
    {
        let kept = call.change_bytes.unwrap_or(0).max(0).unsigned_abs();
        let queue = waiting.entry(call.module).or_default();
        match (call.pass, queue.front_mut()) {
            (Pass::Backward, _) => {
                queue.pop_front();
                with_gradients.insert(call.module);
            }
            (Pass::Recompute, Some(oldest)) => *oldest = oldest.saturating_add(kept),
            _ => queue.push_back(kept),
        }
    }
    waiting.retain(|_, _| !matches!(peak.place, PeakPlace::Optimizer));

    let mut left = below.unwrap_or(peak.bytes).min(peak.bytes);
    let working = peak.bytes - left;
    let mut take = |bytes: u64| {
        let taken = bytes.min(left);
        left -= taken;
        taken
    };
    let at_start = curve.first().map_or(0, |level| level.bytes);
    let parameters_of = |modules: &HashSet<u32>| {
        modules.iter().filter_map(|id| view.capture.modules[id].parameter_bytes).fold(0, u64::saturating_add)
    };
    let in_blocks = parameters_of(&blocks);
    let parameters = take(view.capture.job.parameter_bytes.unwrap_or(in_blocks).min(at_start));
    let state = take(at_start - parameters.min(at_start));
    let held = |(module, queue): (u32, VecDeque<u64>)| {
        (module, take(queue.iter().copied().fold(0, u64::saturating_add)), queue.len())
    };
    let activations = waiting.into_iter().map(held).filter(|held| held.1 > 0).collect();
    let share_with_gradients = parameters_of(&with_gradients) as f64 / in_blocks.max(1) as f64;
    Live { parameters, state, activations, other: left, working, share_with_gradients }
}

//! One module's calls as statistics.

use super::Summary;
use crate::capture::{Call, Module, ModuleKind, Pass};

/// A layer whose attention and MLP are checkpointed apart keeps the hidden state between them too.
const MOST_OUTPUTS_KEPT: f64 = 3.0;
/// Checkpoints also keep the state of the random generator.
const RANDOM_STATE_BYTES: f64 = 16384.0;

#[derive(Clone, Debug, PartialEq)]
pub struct ModuleProfile {
    pub info: Module,
    pub forward: PassProfile,
    /// Without the time spent recomputing.
    pub backward: PassProfile,
    pub recompute: PassProfile,
    /// Forward calls that contained another module's backward. They are in no statistic.
    pub overlapped_calls: usize,
}

/// One kind of pass. The warm-up step counts in `calls`, and in the rest only where it is alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PassProfile {
    pub calls: usize,
    /// The mean over the settled module steps. The first step may have more calls, or be seen only in part.
    pub calls_a_step: f64,
    pub ns: Option<Summary>,
    /// Allocated at the end, less that at entry.
    pub change_bytes: Option<Summary>,
    /// The highest allocation, less that at entry.
    pub peak_bytes: Option<Summary>,
    /// The most by which the allocator's reserve grew in a call, the warm-up's included.
    pub reserved_growth_bytes: Option<u64>,
    /// The most that was allocated on the device: just before a call, at its entry, in it, and at its end.
    pub level_before: Option<u64>,
    pub level_at_entry: Option<u64>,
    pub level_within: Option<u64>,
    pub level_at_end: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) struct Sample<'a> {
    pub call: &'a Call,
    /// It was made after the warm-up step.
    pub is_warm: bool,
    /// Its step is among those of `calls_a_step`.
    pub is_counted: bool,
}

impl ModuleProfile {
    pub(super) fn new(info: Module, samples: &[Sample<'_>], counted_steps: usize) -> Self {
        let of = |pass| {
            let own = samples.iter().copied().filter(|sample| sample.call.pass == pass);
            PassProfile::new(own.collect(), counted_steps)
        };
        Self {
            info,
            forward: of(Pass::Forward),
            backward: of(Pass::Backward),
            recompute: of(Pass::Recompute),
            overlapped_calls: samples.iter().filter(|sample| sample.call.overlapped).count(),
        }
    }

    pub fn kind(&self) -> ModuleKind {
        self.info.kind.unwrap_or(ModuleKind::Other)
    }

    /// Neither a whole model nor a loss.
    pub fn is_block(&self) -> bool {
        !matches!(self.kind(), ModuleKind::Root | ModuleKind::Loss)
    }

    /// Whether all its work is done again. One that recomputes inside its forward then keeps next to nothing.
    pub fn is_recomputed_whole(&self) -> bool {
        let most_kept = MOST_OUTPUTS_KEPT * self.info.output_bytes() + RANDOM_STATE_BYTES;
        let keeps_little = self.forward.change_bytes.is_none_or(|kept| kept.median <= most_kept);
        self.recompute.calls > 0 && (!self.info.recomputes_inside || keeps_little)
    }

    /// The pass that keeps activations for backward: the repeated forward, where all of it is repeated.
    pub fn keeping_pass(&self) -> &PassProfile {
        if self.is_recomputed_whole() { &self.recompute } else { &self.forward }
    }
}

impl PassProfile {
    fn new(mut samples: Vec<Sample<'_>>, counted_steps: usize) -> Self {
        let calls = samples.len();
        let counted_calls = samples.iter().filter(|sample| sample.is_counted).count();
        samples.retain(|sample| !sample.call.overlapped);
        let reserved_growth_bytes =
            samples.iter().filter_map(|sample| sample.call.reserved_growth_bytes).max();
        if samples.iter().any(|sample| sample.is_warm) {
            samples.retain(|sample| sample.is_warm);
        }
        let each = || samples.iter().map(|sample| sample.call);
        let level = |above_entry: fn(&Call) -> Option<i64>| {
            each().filter_map(|call| call.entry_bytes?.checked_add_signed(above_entry(call)?)).max()
        };
        Self {
            calls,
            calls_a_step: counted_calls as f64 / counted_steps.max(1) as f64,
            ns: Summary::of(each().map(|call| call.duration_ns.saturating_sub(call.recompute_ns) as f64)),
            change_bytes: Summary::of(each().filter_map(|call| Some(call.change_bytes? as f64))),
            peak_bytes: Summary::of(each().filter_map(|call| Some(call.peak_bytes? as f64))),
            reserved_growth_bytes,
            level_before: level(|call| call.prior_peak_bytes?.try_into().ok()),
            level_at_entry: level(|_| Some(0)),
            level_within: level(|call| call.peak_bytes?.try_into().ok()),
            level_at_end: level(|call| call.change_bytes),
        }
    }
}

//! What a search finds.

use profile_agent_core::job::Layout;

use crate::cost::Estimate;

/// A layout with its split. The cost model gives the rest of its price on demand.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub layout: Layout,
    pub step_ns: f64,
    pub memory_bytes: f64,
}

impl Found {
    pub(super) fn of(estimate: &Estimate) -> Self {
        Self {
            layout: estimate.layout.clone(),
            step_ns: estimate.step_ns(),
            memory_bytes: estimate.memory_bytes(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SearchOutcome {
    /// Fastest first, and of equally fast ones the smallest.
    pub results: Vec<Found>,
    /// When nothing fits, the legal layout that needs least memory.
    pub closest: Option<Found>,
}

impl SearchOutcome {
    pub(super) fn new(mut results: Vec<Found>, closest: impl FnOnce() -> Option<Found>) -> Self {
        // Whole nanoseconds, so that the order of a sum does not decide a tie.
        results.sort_by(|a, b| {
            a.step_ns.round().total_cmp(&b.step_ns.round()).then(a.memory_bytes.total_cmp(&b.memory_bytes))
        });
        Self { closest: results.is_empty().then(closest).flatten(), results }
    }
}

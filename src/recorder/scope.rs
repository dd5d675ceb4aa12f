//! One pass through one module, while it is open.

use profile_agent_core::capture::{Call, Pass};

use crate::device::{EventId, Memory};
use crate::system::this_thread;

/// What the caller says about a scope.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub module: u32,
    pub pass: Pass,
    pub micro_batch: Option<u32>,
    /// For a backward scope under autograd: when its forward began, and which pass it is part of.
    pub forward_tick: u64,
    pub graph_task: i64,
    /// For a recompute scope: it is of some work inside the module, and no call of the module.
    pub is_region: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Peaks {
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
}

impl Peaks {
    #[inline]
    pub fn fold(&mut self, memory: Memory) {
        self.allocated = self.allocated.max(memory.peak_allocated);
        self.reserved = self.reserved.max(memory.peak_reserved);
    }
}

#[derive(Debug)]
pub struct Scope {
    pub entry: Entry,
    pub(super) serial: u64,
    pub(super) thread: usize,
    pub(super) event: Option<EventId>,
    pub(super) peaks: Peaks,
    pub(super) recompute_ns: u64,
    pub(super) overlapped: bool,
    start_ns: u64,
    at_entry: Memory,
}

impl Scope {
    #[inline]
    pub(super) fn new(
        entry: Entry,
        serial: u64,
        at_entry: Memory,
        event: Option<EventId>,
        start_ns: u64,
    ) -> Self {
        let (thread, peaks) = (this_thread(), Peaks::default());
        Self { entry, serial, thread, event, peaks, recompute_ns: 0, overlapped: false, start_ns, at_entry }
    }

    #[inline]
    pub(super) fn finish(&self, end_ns: u64, at_end: Memory) -> Call {
        let above = |high: Option<u64>, low: Option<u64>| Some(high?.saturating_sub(low?));
        let entry_bytes = self.at_entry.allocated;
        Call {
            module: self.entry.module,
            pass: self.entry.pass,
            micro_batch: self.entry.micro_batch,
            start_ns: self.start_ns,
            duration_ns: end_ns.saturating_sub(self.start_ns),
            recompute_ns: self.recompute_ns,
            overlapped: self.overlapped,
            entry_bytes,
            change_bytes: at_end
                .allocated
                .zip(entry_bytes)
                .map(|(end, entry)| end.wrapping_sub(entry) as i64),
            peak_bytes: above(self.peaks.allocated, entry_bytes),
            reserved_growth_bytes: above(self.peaks.reserved, self.at_entry.reserved),
            prior_peak_bytes: above(self.at_entry.peak_allocated, entry_bytes),
        }
    }
}

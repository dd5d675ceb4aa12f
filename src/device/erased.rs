//! The peaks that the agent's resets have erased from the device's counter. `_runtime/peaks.py` puts
//! them back into what the job reads. They outlive the session, as the job does.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Memory;

static ALLOCATED: AtomicU64 = AtomicU64::new(0);
static RESERVED: AtomicU64 = AtomicU64::new(0);

/// Notes the counters as they are before a reset. The session's lock orders the callers.
#[inline]
pub fn note(memory: Memory) {
    for (erased, peak) in [(&ALLOCATED, memory.peak_allocated), (&RESERVED, memory.peak_reserved)] {
        erased.store(erased.load(Relaxed).max(peak.unwrap_or(0)), Relaxed);
    }
}

/// Allocated and reserved bytes.
pub fn peaks() -> [u64; 2] {
    [ALLOCATED.load(Relaxed), RESERVED.load(Relaxed)]
}

/// The job resets the counter itself.
pub fn forget() {
    ALLOCATED.store(0, Relaxed);
    RESERVED.store(0, Relaxed);
}

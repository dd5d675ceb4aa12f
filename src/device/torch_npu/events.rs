//! `c10_npu::NPUEvent`. Unlike a bare ACL event, it waits its turn in the task queue.

use super::require_up;
use crate::device::bridge::{self, NpuRuntime};
use crate::device::event_pool::{EventPool, nanoseconds};
use crate::device::exceptions::threw;
use crate::device::loaded::Loaded;
use crate::device::{DeviceError, DeviceResult, EventId, Events};

pub struct NpuEvents {
    runtime: NpuRuntime,
    construct: usize,
    /// The constructor that takes flags came with 2.9.
    takes_flags: bool,
    record: usize,
    elapsed: usize,
    destroy: usize,
    pool: EventPool,
}

impl NpuEvents {
    pub fn find(library: &Loaded, runtime: NpuRuntime) -> Option<Self> {
        let with_flags = library.optional("_ZN7c10_npu8NPUEventC1Ej");
        Some(Self {
            runtime,
            construct: with_flags.or_else(|| library.optional("_ZN7c10_npu8NPUEventC1Ev"))?,
            takes_flags: with_flags.is_some(),
            record: library.optional("_ZN7c10_npu8NPUEvent6recordEv")?,
            elapsed: library.optional("_ZNK7c10_npu8NPUEvent12elapsed_timeERKS0_")?,
            destroy: library.optional("_ZN7c10_npu8NPUEventD1Ev")?,
            pool: EventPool::default(),
        })
    }
}

impl Events for NpuEvents {
    fn record(&mut self) -> DeviceResult<EventId> {
        require_up(&self.runtime)?;
        // SAFETY: `takes_flags` says which of the two constructors this is.
        let create =
            || unsafe { bridge::npu_new_event(self.construct, self.takes_flags) }.map_err(threw("NPUEvent"));
        let (id, event) = self.pool.take(create)?;
        // SAFETY: the pool keeps the event alive.
        let recorded = unsafe { bridge::npu_record(&self.runtime, self.record, event) };
        recorded.map_err(threw("NPUEvent::record"))?.then_some(id).ok_or(DeviceError::NotReady)
    }

    fn elapsed_ns(&mut self, start: EventId, end: EventId) -> DeviceResult<u64> {
        require_up(&self.runtime)?;
        let (start, end) = (self.pool.handle(start)?, self.pool.handle(end)?);
        // SAFETY: the pool keeps both events alive.
        let ms = unsafe { bridge::npu_elapsed_ms(&self.runtime, self.elapsed, start, end) };
        Ok(nanoseconds(ms.map_err(threw("NPUEvent::elapsed_time"))?.into()))
    }

    fn recycle(&mut self) {
        self.pool.recycle();
    }
}

impl Drop for NpuEvents {
    fn drop(&mut self) {
        for &event in self.pool.all() {
            // SAFETY: each event is destroyed once.
            let _ = unsafe { bridge::npu_delete_event(&self.runtime, self.destroy, event) };
        }
    }
}

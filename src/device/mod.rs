//! What the recorder needs from a device, and the back ends that provide it.

pub mod acl;
mod ascend;
mod bridge;
pub mod callbacks;
pub mod erased;
mod event_pool;
mod exceptions;
mod loaded;
pub mod torch;
pub mod torch_npu;

pub mod cpu;
pub mod select;

use profile_agent_core::capture::{DeviceInfo, DeviceUsage};

/// Why a device call gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// The runtime is not up, or not on this thread: the sample is skipped.
    #[error("the device is not ready")]
    NotReady,
    /// Anything else switches the agent off, with this text as its one line.
    #[error("{0}")]
    Failed(String),
}

pub type DeviceResult<T> = Result<T, DeviceError>;

/// An allocator's counters in bytes. What a back end cannot measure is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub allocated: Option<u64>,
    pub peak_allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub peak_reserved: Option<u64>,
}

/// A back end. Calls come from any of the job's threads, one at a time; in a Python job the
/// caller holds the GIL.
pub trait Device: Send {
    fn info(&self) -> DeviceInfo;

    /// Whether work is queued, and runs while the host goes on.
    fn has_queue(&self) -> bool {
        true
    }

    /// Returns once all work queued so far has run.
    fn synchronize(&mut self) -> DeviceResult<()>;

    fn memory(&mut self) -> DeviceResult<Memory>;

    /// Lowers both peaks to the current values.
    fn reset_peak(&mut self) -> DeviceResult<()>;

    /// The whole device's memory, with what lies outside the allocator. Read once a step.
    fn usage(&mut self) -> DeviceResult<Option<DeviceUsage>> {
        Ok(None)
    }

    /// Timing without a synchronize, where the back end has it.
    fn events(&mut self) -> Option<&mut dyn Events> {
        None
    }
}

/// An event's place in its back end's pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventId(pub usize);

/// Time stamps taken by the device as its queue reaches them.
pub trait Events {
    /// Queues a stamp on the calling thread's current stream.
    fn record(&mut self) -> DeviceResult<EventId>;

    /// Called only after a synchronize.
    fn elapsed_ns(&mut self, start: EventId, end: EventId) -> DeviceResult<u64>;

    /// Frees every event for reuse.
    fn recycle(&mut self);
}

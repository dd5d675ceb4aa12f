//! Device events, made as they are needed and reused step after step.

use super::{DeviceError, DeviceResult, EventId};

#[derive(Default)]
pub struct EventPool {
    handles: Vec<usize>,
    in_use: usize,
}

impl EventPool {
    /// The next free event and its handle.
    pub fn take(&mut self, create: impl FnOnce() -> DeviceResult<usize>) -> DeviceResult<(EventId, usize)> {
        if self.in_use == self.handles.len() {
            self.handles.push(create()?);
        }
        let id = self.in_use;
        self.in_use += 1;
        Ok((EventId(id), self.handles[id]))
    }

    pub fn handle(&self, id: EventId) -> DeviceResult<usize> {
        let handle = self.handles[..self.in_use].get(id.0).copied();
        handle.ok_or_else(|| DeviceError::Failed("an event was read after its step".into()))
    }

    pub fn recycle(&mut self) {
        self.in_use = 0;
    }

    pub fn all(&self) -> &[usize] {
        &self.handles
    }
}

/// Events on different streams can be out of order, which counts as no time.
pub fn nanoseconds(milliseconds: f64) -> u64 {
    (milliseconds * 1e6).round() as u64
}

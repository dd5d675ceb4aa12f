//! A trainer's own synchronize and counters, laid over whichever back end is in use.

use profile_agent_core::capture::{DeviceInfo, DeviceUsage};

use super::{Device, DeviceError, DeviceResult, Events, Memory, bridge, exceptions};

/// Addresses of `int (void *user_data)`, and for `read_memory`, `int (void *user_data, pa_memory *)`.
#[derive(Clone, Debug, Default)]
pub struct Callbacks {
    pub user_data: usize,
    pub synchronize: Option<usize>,
    pub read_memory: Option<usize>,
    pub reset_peak: Option<usize>,
    pub device_name: Option<String>,
    pub total_bytes: Option<u64>,
}

pub struct WithCallbacks {
    pub device: Box<dyn Device>,
    pub callbacks: Callbacks,
}

#[inline]
fn check(name: &str, outcome: Result<i32, cxx::Exception>) -> DeviceResult<()> {
    match outcome.map_err(exceptions::threw(name))? {
        0 => Ok(()),
        code => Err(DeviceError::Failed(format!("{name} returned {code}"))),
    }
}

impl Device for WithCallbacks {
    fn info(&self) -> DeviceInfo {
        let mut info = self.device.info();
        info.name = self.callbacks.device_name.clone().or(info.name);
        info.total_bytes = self.callbacks.total_bytes.or(info.total_bytes);
        if self.callbacks.read_memory.is_some() {
            info.settings.insert("counters".into(), "callbacks".into());
        }
        info
    }

    fn has_queue(&self) -> bool {
        self.callbacks.synchronize.is_some() || self.device.has_queue()
    }

    fn synchronize(&mut self) -> DeviceResult<()> {
        let Some(function) = self.callbacks.synchronize else { return self.device.synchronize() };
        // SAFETY: the trainer keeps its callbacks and their data alive until pa_shutdown.
        check("the synchronize callback", unsafe { bridge::call_on(function, self.callbacks.user_data) })
    }

    fn memory(&mut self) -> DeviceResult<Memory> {
        const UNKNOWN: u64 = u64::MAX;
        let Some(function) = self.callbacks.read_memory else { return self.device.memory() };
        let mut counters = [UNKNOWN; 4];
        // SAFETY: as above, and a pa_memory is four 64-bit numbers.
        let outcome =
            unsafe { bridge::call_on_pair(function, self.callbacks.user_data, &raw mut counters as usize) };
        check("the read_memory callback", outcome)?;
        let [allocated, peak_allocated, reserved, peak_reserved] =
            counters.map(|bytes| (bytes != UNKNOWN).then_some(bytes));
        // A peak that is never reset says nothing about one module.
        let peak = |bytes: Option<u64>| bytes.filter(|_| self.callbacks.reset_peak.is_some());
        Ok(Memory {
            allocated,
            peak_allocated: peak(peak_allocated),
            reserved,
            peak_reserved: peak(peak_reserved),
        })
    }

    fn reset_peak(&mut self) -> DeviceResult<()> {
        let Some(function) = self.callbacks.reset_peak else { return self.device.reset_peak() };
        // SAFETY: as above.
        check("the reset_peak callback", unsafe { bridge::call_on(function, self.callbacks.user_data) })
    }

    fn usage(&mut self) -> DeviceResult<Option<DeviceUsage>> {
        self.device.usage()
    }

    fn events(&mut self) -> Option<&mut dyn Events> {
        self.device.events()
    }
}

//! The `torch` back end: any accelerator, through its Python module. `_runtime/accelerator.py` is its
//! other half.

use profile_agent_core::capture::{DeviceInfo, DeviceUsage};
use profile_agent_core::device::DeviceKind;

use super::{Device, DeviceError, DeviceResult, EventId, Events, Memory, ascend, exceptions};
use crate::interpreter::{self, Object, PyResult, Python, Raised, Ref};

/// Calls a function of the agent's own Python.
pub type CallPython = fn(Python, Ref, &[Ref]) -> PyResult<Object>;

/// Where a PyTorch model's parameters are. `transfer_to_npu` renames much, but not this.
pub struct ModelDevice<'a> {
    /// `torch.device.type`.
    pub kind: &'a str,
    pub index: Option<u32>,
}

pub struct Torch {
    accelerator: Object,
    call: CallPython,
    info: DeviceInfo,
    version: String,
    has_counters: bool,
    has_events: bool,
    events_in_use: usize,
}

/// Runs Python. What a signal raises in it belongs to the job, and costs only this sample.
fn attempt<T>(what: &str, work: impl FnOnce(Python) -> PyResult<T>) -> DeviceResult<T> {
    let py = Python::if_held().ok_or(DeviceError::NotReady)?;
    work(py).map_err(|Raised| {
        if interpreter::signals::belongs_to_job(py) {
            interpreter::owed::keep_raised(py);
            return DeviceError::NotReady;
        }
        let message = py.take_error();
        exceptions::return_queue_error(&message);
        DeviceError::Failed(format!("{what} raised {}", exceptions::one_line(&message)))
    })
}

impl Torch {
    pub fn open(model_device: &ModelDevice<'_>, call: CallPython) -> DeviceResult<Self> {
        let (accelerator, description, version, has_counters, has_events) =
            attempt("opening the device", |py| {
                let class = py.import(c"_profile_agent.accelerator")?.attribute(py, c"Accelerator")?;
                let index = py.int(model_device.index.map_or(-1, i64::from))?;
                let accelerator = call(py, *class, &[*py.text(model_device.kind)?, *index])?;
                let description = accelerator.attribute(py, c"description")?.to_text(py)?;
                let version = accelerator.attribute(py, c"version")?.to_text(py)?;
                let has_counters = accelerator.attribute(py, c"has_counters")?.is_true(py)?;
                let has_events = accelerator.attribute(py, c"has_events")?.is_true(py)?;
                Ok((accelerator, description, version, has_counters, has_events))
            })?;
        let mut info: DeviceInfo =
            serde_json::from_str(&description).map_err(|error| DeviceError::Failed(error.to_string()))?;
        info.kind = DeviceKind::of_torch_type(model_device.kind);
        if info.kind == Some(DeviceKind::Npu) {
            info.settings.extend(ascend::settings());
        }
        Ok(Self { accelerator, call, info, version, has_counters, has_events, events_in_use: 0 })
    }

    /// The version of the package behind the accelerator.
    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn index(&self) -> u32 {
        self.info.index.unwrap_or(0)
    }

    /// The whole device's use then stands in for allocated memory, and there is no peak.
    pub fn leave_allocator_alone(&mut self) {
        self.has_counters = false;
    }

    /// Calls a method that takes whole numbers and returns `N` of them, with a negative one for
    /// unknown, or else returns `None` for not now.
    fn ask<const N: usize>(&self, method: &str, arguments: &[usize]) -> DeviceResult<[Option<u64>; N]> {
        let answer = attempt(method, |py| {
            let owned =
                arguments.iter().map(|&number| py.int(number as i64)).collect::<PyResult<Vec<_>>>()?;
            let arguments: Vec<Ref> = owned.iter().map(|number| **number).collect();
            let answer = (self.call)(py, *self.accelerator.get(py, *py.text(method)?)?, &arguments)?;
            let (mut numbers, mut place) = ([None; N], 0);
            let is_tuple = answer.for_each(py, N as isize, |number| {
                numbers[place] = number.to_int(py)?.try_into().ok();
                place += 1;
                Ok(())
            })?;
            Ok(is_tuple.then_some(numbers))
        })?;
        answer.ok_or(DeviceError::NotReady)
    }
}

impl Device for Torch {
    fn info(&self) -> DeviceInfo {
        let mut info = self.info.clone();
        info.settings
            .insert("counters".into(), if self.has_counters { "allocator" } else { "device" }.into());
        info
    }

    fn synchronize(&mut self) -> DeviceResult<()> {
        self.ask("synchronize", &[]).map(|[]| ())
    }

    fn memory(&mut self) -> DeviceResult<Memory> {
        if !self.has_counters {
            return Ok(Memory {
                allocated: self.usage()?.map(|usage| usage.used_bytes),
                ..Memory::default()
            });
        }
        let [allocated, peak_allocated, reserved, peak_reserved] = self.ask("read_memory", &[])?;
        Ok(Memory { allocated, peak_allocated, reserved, peak_reserved })
    }

    fn reset_peak(&mut self) -> DeviceResult<()> {
        if self.has_counters { self.ask("reset_peak", &[]).map(|[]| ()) } else { Ok(()) }
    }

    fn usage(&mut self) -> DeviceResult<Option<DeviceUsage>> {
        let [used, total] = self.ask("read_usage", &[])?;
        Ok(used.zip(total).map(|(used_bytes, total_bytes)| DeviceUsage { used_bytes, total_bytes }))
    }

    fn events(&mut self) -> Option<&mut dyn Events> {
        self.has_events.then_some(self)
    }
}

impl Events for Torch {
    fn record(&mut self) -> DeviceResult<EventId> {
        let id = self.events_in_use;
        let [] = self.ask("record_event", &[id])?;
        self.events_in_use += 1;
        Ok(EventId(id))
    }

    fn elapsed_ns(&mut self, start: EventId, end: EventId) -> DeviceResult<u64> {
        self.ask("elapsed_ns", &[start.0, end.0]).map(|[ns]| ns.unwrap_or(0))
    }

    fn recycle(&mut self) {
        self.events_in_use = 0;
    }
}

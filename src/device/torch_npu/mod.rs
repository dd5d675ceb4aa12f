//! The `torch-npu` back end: native calls into libtorch_npu.so, with no Python on the hot path.
//!
//! ACL alone will not do under PyTorch. torch_npu holds operators in a task queue that the runtime
//! cannot see, and tensors in a caching allocator.

mod allocator;
mod check;
mod events;

use profile_agent_core::capture::{DeviceInfo, DeviceUsage};

use self::allocator::Allocator;
pub use self::allocator::is_replaced as allocator_is_replaced;
pub use self::check::check_version;
use self::events::NpuEvents;
use super::ascend::{self, ACL_LIBRARY};
use super::bridge::{self, NpuRuntime};
use super::exceptions::threw;
use super::loaded::Loaded;
use super::{Device, DeviceError, DeviceResult, Events, Memory, erased};
use crate::interpreter::without_gil;

pub struct TorchNpu {
    library: Loaded,
    runtime: NpuRuntime,
    /// Without it the whole device's use stands in for allocated memory, and there is no peak.
    allocator: Option<Allocator>,
    events: Option<NpuEvents>,
    name: Option<String>,
    total_bytes: u64,
}

impl TorchNpu {
    pub fn library() -> Option<Loaded> {
        Loaded::find("libtorch_npu.so")
    }

    /// Opens a device that the job has started. Not ready until torch_npu is.
    pub fn open(library: Loaded, index: u32) -> DeviceResult<Self> {
        let acl = Loaded::find(ACL_LIBRARY).ok_or(DeviceError::NotReady)?;
        let get_control = library.required("_ZN7c10_npu10NpuSysCtrl11GetInstanceEv")?;
        let runtime = NpuRuntime {
            index: index.try_into().map_err(|_| DeviceError::Failed(format!("there is no NPU {index}")))?,
            // SAFETY: `static NpuSysCtrl &GetInstance()`.
            control: unsafe { bridge::call_for_pointer(get_control) }.map_err(threw("NpuSysCtrl"))?,
            is_initialised: library.required("_ZN7c10_npu10NpuSysCtrl11GetInitFlagEv")?,
            current_device: library.required("_ZN7c10_npu14current_deviceEv")?,
            set_device: library.required("_ZN7c10_npu9SetDeviceEa")?,
            maybe_set_device: library.required("_ZN7c10_npu14MaybeSetDeviceEa")?,
            capture_status: library
                .optional("_ZN7c10_npu36currentStreamCaptureStatusMayInitCtxEv")
                .unwrap_or(0),
            synchronize: library.required("_ZN7c10_npu20npuSynchronizeDeviceEb")?,
            memory_info: acl.required("aclrtGetMemInfo")?,
        };
        let events = NpuEvents::find(&library, runtime);
        let mut npu = Self { library, runtime, allocator: None, events, name: None, total_bytes: 0 };
        npu.total_bytes = npu.read_usage()?.total_bytes;
        npu.name = ascend::chip_name(&acl);
        Ok(npu)
    }

    /// Reads the allocator natively from now on, if that agrees with `python`, which reads the
    /// same device through torch_npu's Python API. The caller holds the GIL.
    pub fn use_allocator(&mut self, python: &mut dyn Device) -> DeviceResult<()> {
        let allocator = Allocator::open(&self.library, self.runtime.index)?;
        erased::note(python.memory()?);
        check::compare(|| allocator.memory(), || allocator.reset_peak(), || python.memory())?;
        self.allocator = Some(allocator);
        Ok(())
    }

    fn read_usage(&self) -> DeviceResult<DeviceUsage> {
        require_up(&self.runtime)?;
        // SAFETY: `open` found each function by its mangled name.
        ascend::usage(|free, total| unsafe { bridge::npu_memory_info(&self.runtime, free, total) })
    }
}

/// torch_npu finalizes the runtime when the interpreter exits, ahead of any destructor.
fn require_up(runtime: &NpuRuntime) -> DeviceResult<()> {
    // SAFETY: `open` found each function by its mangled name.
    let up = unsafe { bridge::npu_is_up(runtime) }.map_err(threw("GetInitFlag"))?;
    up.then_some(()).ok_or(DeviceError::NotReady)
}

impl Device for TorchNpu {
    fn info(&self) -> DeviceInfo {
        let mut settings = ascend::settings();
        settings
            .insert("counters".into(), if self.allocator.is_some() { "allocator" } else { "device" }.into());
        DeviceInfo {
            backend: "torch-npu".into(),
            name: self.name.clone(),
            index: Some(self.runtime.index.unsigned_abs().into()),
            total_bytes: Some(self.total_bytes),
            settings,
            ..DeviceInfo::default()
        }
    }

    fn synchronize(&mut self) -> DeviceResult<()> {
        // The queue's thread, or a host callback on a stream, can need the GIL to make progress.
        // SAFETY: `open` found each function by its mangled name.
        let done = without_gil(|| unsafe { bridge::npu_synchronize(&self.runtime) });
        done.map_err(threw("npuSynchronizeDevice"))?.then_some(()).ok_or(DeviceError::NotReady)
    }

    fn memory(&mut self) -> DeviceResult<Memory> {
        match &self.allocator {
            Some(allocator) => allocator.memory(),
            None => Ok(Memory { allocated: Some(self.read_usage()?.used_bytes), ..Memory::default() }),
        }
    }

    fn reset_peak(&mut self) -> DeviceResult<()> {
        self.allocator.as_ref().map_or(Ok(()), Allocator::reset_peak)
    }

    fn usage(&mut self) -> DeviceResult<Option<DeviceUsage>> {
        self.read_usage().map(Some)
    }

    fn events(&mut self) -> Option<&mut dyn Events> {
        self.events.as_mut().map(|events| events as _)
    }
}

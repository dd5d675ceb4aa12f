//! Which back end serves a job, and why.

use profile_agent_core::capture::DeviceInfo;
use profile_agent_core::settings::Backend;

use super::acl::Acl;
use super::callbacks::{Callbacks, WithCallbacks};
use super::cpu::Cpu;
use super::torch::{CallPython, ModelDevice, Torch};
use super::torch_npu::{self, TorchNpu};
use super::{Device, DeviceError, DeviceResult, Memory};

pub struct Choice {
    pub device: Box<dyn Device>,
    pub reason: String,
}

fn choice(device: impl Device + 'static, reason: impl Into<String>) -> DeviceResult<Choice> {
    Ok(Choice { device: Box::new(device), reason: reason.into() })
}

fn refusal(cause: impl Into<String>) -> DeviceError {
    DeviceError::Failed(cause.into())
}

const ASKED: &str = "it was asked for";

/// The back end for a PyTorch job. The caller holds the GIL.
pub fn for_torch(backend: Backend, model_device: &ModelDevice<'_>, call: CallPython) -> DeviceResult<Choice> {
    let kind = model_device.kind;
    match (backend, kind) {
        (Backend::Cpu, _) => choice(Cpu, ASKED),
        (Backend::Auto | Backend::Torch, "cpu") => choice(Cpu, "the model is on the CPU"),
        (Backend::Acl, _) => {
            tracing::warn!(
                "the acl back end cannot see torch_npu's task queue or allocator; prefer torch-npu"
            );
            choice(open_acl()?, ASKED)
        }
        (_, "npu") => for_npu(backend, model_device, call),
        (Backend::TorchNpu, _) => {
            Err(refusal(format!("the back end is torch-npu, but the model is on {kind}")))
        }
        _ => choice(Torch::open(model_device, call)?, format!("the model is on {kind}")),
    }
}

fn for_npu(backend: Backend, model_device: &ModelDevice<'_>, call: CallPython) -> DeviceResult<Choice> {
    let mut python = Torch::open(model_device, call)?;
    let Some(library) = TorchNpu::library() else {
        return choice(python, "the model is on an NPU, but libtorch_npu.so is not loaded");
    };
    let replaced = torch_npu::allocator_is_replaced(&library);
    if replaced {
        tracing::warn!("the job has its own NPU allocator, so memory is the whole device's and has no peaks");
        python.leave_allocator_alone();
    }
    if backend == Backend::Torch {
        return choice(python, ASKED);
    }
    let native = torch_npu::check_version(python.version()).and_then(|()| {
        let mut npu = TorchNpu::open(library, python.index())?;
        if !replaced {
            npu.use_allocator(&mut python)?;
        }
        Ok(npu)
    });
    match native {
        Ok(npu) if replaced => choice(npu, "the model is on an NPU, under an allocator of the job's own"),
        Ok(npu) => choice(npu, "the model is on an NPU, and the native counters equal Python's"),
        Err(DeviceError::NotReady) => Err(DeviceError::NotReady),
        Err(DeviceError::Failed(doubt)) => {
            tracing::warn!("using the slower torch back end, since torch-npu is in doubt: {doubt}");
            choice(python, format!("torch-npu is in doubt: {doubt}"))
        }
    }
}

/// For the record of a job that ran out of memory before its model's first call.
pub fn without_device() -> Choice {
    struct Absent;
    impl Device for Absent {
        fn info(&self) -> DeviceInfo {
            DeviceInfo { backend: "none".into(), ..DeviceInfo::default() }
        }
        fn synchronize(&mut self) -> DeviceResult<()> {
            Ok(())
        }
        fn memory(&mut self) -> DeviceResult<Memory> {
            Ok(Memory::default())
        }
        fn reset_peak(&mut self) -> DeviceResult<()> {
            Ok(())
        }
    }
    Choice { device: Box::new(Absent), reason: "the job ended before it ran its model".into() }
}

/// The back end for a C or C++ trainer, on the calling thread's device.
pub fn for_trainer(backend: Backend, callbacks: Option<Callbacks>) -> DeviceResult<Choice> {
    let chosen = match (backend, TorchNpu::library()) {
        (Backend::Cpu, _) => choice(Cpu, ASKED),
        (Backend::Acl, _) => choice(open_acl()?, ASKED),
        (Backend::Torch, _) => Err(refusal("the torch back end serves only Python jobs")),
        (Backend::Auto | Backend::TorchNpu, Some(library)) => {
            choice(TorchNpu::open(library, open_acl()?.index())?, "the trainer has loaded libtorch_npu.so")
        }
        (Backend::TorchNpu, None) => {
            Err(refusal("the back end is torch-npu, but libtorch_npu.so is not loaded"))
        }
        (Backend::Auto, None) => match Acl::library() {
            Some(library) => choice(Acl::open(library)?, "the trainer has loaded ACL"),
            None => choice(Cpu, "the trainer has not loaded ACL"),
        },
    }?;
    match callbacks {
        Some(callbacks) => choice(WithCallbacks { device: chosen.device, callbacks }, chosen.reason),
        None => Ok(chosen),
    }
}

fn open_acl() -> DeviceResult<Acl> {
    Acl::open(
        Acl::library().ok_or_else(|| refusal("the back end needs libascendcl.so, which is not loaded"))?,
    )
}

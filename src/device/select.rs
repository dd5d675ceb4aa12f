//! Which back end serves a job.

use profile_agent_core::settings::Backend;

use super::cpu::Cpu;
use super::{Device, DeviceError, DeviceResult};

/// Where a PyTorch model's parameters are.
pub struct Placement<'a> {
    /// `torch.device.type`.
    pub kind: &'a str,
    pub index: Option<u32>,
}

/// The back end for a PyTorch job. The caller holds the GIL.
pub fn for_torch(backend: Backend, placement: &Placement<'_>) -> DeviceResult<Box<dyn Device>> {
    match (backend, placement.kind) {
        (Backend::Cpu, _) | (Backend::Auto, "cpu") => Ok(Box::new(Cpu)),
        (_, kind) => Err(DeviceError::Failed(format!("no back end for a model on {kind}"))),
    }
}

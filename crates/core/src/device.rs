//! The kinds of processor that a job can run on.

use serde::{Deserialize, Serialize};

/// Times from one kind say nothing about another, and each has its own usual links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Npu,
    Gpu,
    Cpu,
}

impl DeviceKind {
    /// From the `type` of a `torch.device`. `None` for the accelerators of other makers.
    pub fn of_torch_type(name: &str) -> Option<Self> {
        match name {
            "npu" => Some(Self::Npu),
            "cuda" => Some(Self::Gpu),
            "cpu" => Some(Self::Cpu),
            _ => None,
        }
    }
}

//! What a rehearsed rank needs of a device.

use serde::{Deserialize, Serialize};

/// `docs/rehearsal.md` says where each part comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Need {
    /// The highest allocation at any time, the start and the evaluation included.
    pub highest_bytes: u64,
    /// What the allocator reserved beyond that.
    pub reserve_bytes: u64,
    pub hccl_bytes: u64,
    /// For CANN's own context, streams and kernels.
    pub runtime_bytes: u64,
    /// For the operators' workspaces.
    pub margin_bytes: u64,
}

impl Need {
    /// For CANN's own context, streams and kernels. It is an allowance, not a measurement.
    pub const RUNTIME_BYTES: u64 = 256 << 20;
    /// For the workspaces that the null driver's estimate does not know of, and for timing that makes a device's
    /// allocator reuse blocks later than a rehearsal's.
    pub const LEAST_MARGIN_BYTES: u64 = 512 << 20;

    /// All that the allocator cannot have.
    pub fn set_aside_bytes(&self) -> u64 {
        self.hccl_bytes.saturating_add(self.runtime_bytes).saturating_add(self.margin_bytes)
    }

    /// The rank fits a device that has this much.
    pub fn total_bytes(&self) -> u64 {
        self.highest_bytes.saturating_add(self.reserve_bytes).saturating_add(self.set_aside_bytes())
    }
}

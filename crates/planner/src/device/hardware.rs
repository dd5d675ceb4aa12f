//! What is known of the machine that a job runs on.

use profile_agent_core::capture::DeviceInfo;
use profile_agent_core::device::DeviceKind;

use super::catalog::{device_named, device_with_chip};
use super::specification::{DeviceSpec, Fabric, Topology};

#[derive(Clone, Debug, PartialEq)]
pub enum Hardware {
    /// Only the kind is known, so the rates are those of an Ascend 910B or an A100, within wide bounds.
    Typical(DeviceKind),
    Known(DeviceSpec),
}

impl Default for Hardware {
    fn default() -> Self {
        Self::Typical(DeviceKind::Gpu)
    }
}

impl Hardware {
    /// An Atlas 800T A2 and a DGX A100 both have this many devices.
    pub const TYPICAL_NODE_DEVICES: u32 = 8;

    /// The device of a capture. `None` where it tells neither a chip nor a kind that the planner knows.
    pub fn captured(info: &DeviceInfo) -> Option<Self> {
        let kind = info.kind()?;
        let known = info.name.as_deref().and_then(device_with_chip).filter(|device| device.kind == kind);
        Some(known.cloned().map_or(Self::Typical(kind), Self::Known))
    }

    /// The named device that a typical one of this kind is most like.
    pub fn typical_device(kind: DeviceKind) -> Option<&'static DeviceSpec> {
        match kind {
            DeviceKind::Npu => device_named("910b2").ok(),
            DeviceKind::Gpu => device_named("a100").ok(),
            DeviceKind::Cpu => None,
        }
    }

    pub fn kind(&self) -> DeviceKind {
        match self {
            Self::Typical(kind) => *kind,
            Self::Known(device) => device.kind,
        }
    }

    pub fn device(&self) -> Option<&DeviceSpec> {
        match self {
            Self::Typical(_) => None,
            Self::Known(device) => Some(device),
        }
    }

    /// Where a node is a mesh, the links that each device has.
    pub fn mesh_links(&self) -> Option<u32> {
        match self {
            Self::Typical(DeviceKind::Npu) => Some(Self::TYPICAL_NODE_DEVICES - 1),
            Self::Known(DeviceSpec { node, .. }) if node.topology == Topology::Mesh => {
                Some(node.devices.max(2) - 1)
            }
            _ => None,
        }
    }

    pub fn fabric(&self) -> Option<Fabric> {
        self.device()?.fabric
    }
}

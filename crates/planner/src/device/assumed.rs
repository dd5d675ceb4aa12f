//! What a device's name leaves open about the cluster around it.

use std::fmt::{self, Display};

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::Cluster;

use super::hardware::Hardware;

/// Links that a plan relies on, and that nothing has measured.
#[derive(Clone, Debug, PartialEq)]
pub enum AssumedLinks {
    /// The job's servers have more devices than the named device's node.
    SplitNode { device: String, devices: u32, in_server: u32 },
    /// The same device is sold with a fabric and without one.
    Fabric { device: String, devices: u32 },
    /// No device is named, and the job has several nodes.
    Network { gb_per_s: f64 },
}

impl AssumedLinks {
    pub fn within_node(hardware: &Hardware, cluster: Cluster) -> Option<Self> {
        let device = hardware.device().filter(|device| device.fabric.is_none())?;
        let in_server = cluster.devices_per_node.min(cluster.devices);
        let devices = device.node.devices;
        (in_server > devices).then(|| Self::SplitNode { device: device.name.clone(), devices, in_server })
    }

    pub fn between_nodes(hardware: &Hardware, cluster: Cluster) -> Option<Self> {
        if cluster.devices <= cluster.devices_per_node {
            return None;
        }
        match hardware {
            Hardware::Known(device) => {
                Some(Self::Fabric { device: device.name.clone(), devices: device.fabric?.devices })
            }
            Hardware::Typical(DeviceKind::Cpu) => None,
            Hardware::Typical(kind) => {
                Some(Self::Network { gb_per_s: Hardware::typical_device(*kind)?.network_gb_per_s })
            }
        }
    }
}

impl Display for AssumedLinks {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SplitNode { device, devices, in_server } => write!(
                out,
                "a node of {device} has {devices} devices, so the job's {in_server} are taken as groups of \
                 {devices} with the network's rate between them"
            ),
            Self::Fabric { device, devices } => {
                write!(
                    out,
                    "the nodes are taken to be joined by {device}'s fabric, {devices} devices to each"
                )
            }
            Self::Network { gb_per_s } => {
                write!(out, "the network is taken to give each device {gb_per_s} GB/s, with no fabric")
            }
        }
    }
}

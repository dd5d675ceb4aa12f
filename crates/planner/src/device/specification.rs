//! One device's memory, peak rates and links.

use profile_agent_core::device::DeviceKind;
use profile_agent_core::units::MIB;
use serde::{Deserialize, Serialize};

/// Rates are the maker's peaks. Those of links are for one device and one direction.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DeviceSpec {
    pub name: String,
    pub aliases: Vec<String>,
    pub kind: DeviceKind,
    /// What torch calls it. The first is the usual one.
    pub chips: Vec<String>,
    /// The total that torch reports, which is less than the nominal size.
    pub memory_mib: f64,
    /// Dense, in bf16.
    pub tflops: f64,
    pub memory_gb_per_s: f64,
    pub node: Node,
    pub fabric: Option<Fabric>,
    /// Beyond the node and the fabric.
    pub network_gb_per_s: f64,
    /// How far the speed that jobs reach on it may be from the formulas', as the standard deviation of a logarithm.
    pub speed_spread: f64,
    /// What a reader should know before relying on the figures.
    pub remark: Option<String>,
}

impl DeviceSpec {
    /// The usual name of its chip, such as `Ascend910B2`.
    pub fn chip(&self) -> Option<&str> {
        self.chips.first().map(String::as_str)
    }

    /// Whether this describes the same chip, perhaps with other figures. One that names no chip may be any.
    pub fn has_chip_of(&self, other: &Self) -> bool {
        self.chips.is_empty() || self.chips.iter().any(|chip| other.chips.contains(chip))
    }

    pub fn memory_bytes(&self) -> u64 {
        (self.memory_mib * MIB).round() as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    pub devices: u32,
    pub topology: Topology,
    /// In a mesh, the sum over the links to all peers.
    pub gb_per_s: f64,
}

/// How the devices of a node reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topology {
    /// Any two get the whole rate.
    Switch,
    /// Each pair has its own link, so a small group gets a small part of the rate.
    Mesh,
}

/// A switched network that joins several nodes far faster than the usual one, as in a SuperPoD or an NVL72.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fabric {
    pub devices: u32,
    pub gb_per_s: f64,
    /// What a hop takes beyond one within a node.
    #[serde(default)]
    pub latency_us: f64,
}

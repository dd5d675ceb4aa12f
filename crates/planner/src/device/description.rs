//! A device as a file or the catalog describes it: whole, or by how it differs from a named one.

use profile_agent_core::device::DeviceKind;
use serde::{Deserialize, Deserializer};

use super::specification::{DeviceSpec, Fabric, Node};

/// No size or rate is taken outside this range, within which no formula overflows.
const SMALLEST_FIGURE: f64 = 1e-3;
const LARGEST_FIGURE: f64 = 1e9;
/// For a device of which only the peaks are known. It gives a 90% interval of about a factor of 1.5 each way.
const UNTRIED_SPEED_SPREAD: f64 = 0.2;

/// The keys of [`DeviceSpec`], each of which may be left to the device that `like` names.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceDescription {
    pub name: Option<String>,
    pub like: Option<String>,
    aliases: Vec<String>,
    kind: Option<DeviceKind>,
    chips: Option<Vec<String>>,
    memory_mib: Option<f64>,
    tflops: Option<f64>,
    memory_gb_per_s: Option<f64>,
    node: Option<Node>,
    /// `Some(None)` is a null, which takes the other device's fabric away.
    #[serde(deserialize_with = "stated")]
    fabric: Option<Option<Fabric>>,
    network_gb_per_s: Option<f64>,
    speed_spread: Option<f64>,
    remark: Option<String>,
}

fn stated<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<Fabric>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BadDescription {
    #[error("{0} is missing: give it, or name a device to take it from, as in \"like\": \"910b2\"")]
    Missing(&'static str),
    #[error("{key} must be from {SMALLEST_FIGURE} to {LARGEST_FIGURE}, not {value}")]
    OutOfRange { key: &'static str, value: f64 },
    #[error("speed_spread must be from 0 to 1, not {0}")]
    SpreadOutOfRange(f64),
    #[error("node.devices must be 1 or more")]
    EmptyNode,
    #[error("fabric.devices is {fabric}, which is not a whole number of nodes of {node}")]
    FabricOfPartNodes { fabric: u32, node: u32 },
    #[error("like is {0:?}, which is none of the devices that `profile-agent devices` lists")]
    UnknownBase(String),
}

impl DeviceDescription {
    /// The device, with `base`'s figures where this description has none.
    pub(super) fn over(self, base: Option<&DeviceSpec>) -> Result<DeviceSpec, BadDescription> {
        fn required<T>(key: &'static str, own: Option<T>, base: Option<T>) -> Result<T, BadDescription> {
            own.or(base).ok_or(BadDescription::Missing(key))
        }
        let device = DeviceSpec {
            name: required("name", self.name, base.map(|base| base.name.clone()))?,
            aliases: self.aliases,
            kind: required("kind", self.kind, base.map(|base| base.kind))?,
            chips: self.chips.or(base.map(|base| base.chips.clone())).unwrap_or_default(),
            memory_mib: required("memory_mib", self.memory_mib, base.map(|base| base.memory_mib))?,
            tflops: required("tflops", self.tflops, base.map(|base| base.tflops))?,
            memory_gb_per_s: required(
                "memory_gb_per_s",
                self.memory_gb_per_s,
                base.map(|base| base.memory_gb_per_s),
            )?,
            node: required("node", self.node, base.map(|base| base.node))?,
            fabric: self.fabric.unwrap_or(base.and_then(|base| base.fabric)),
            network_gb_per_s: required(
                "network_gb_per_s",
                self.network_gb_per_s,
                base.map(|base| base.network_gb_per_s),
            )?,
            speed_spread: (self.speed_spread)
                .or(base.map(|base| base.speed_spread))
                .unwrap_or(UNTRIED_SPEED_SPREAD),
            remark: self.remark,
        };
        check(&device)?;
        Ok(device)
    }
}

fn check(device: &DeviceSpec) -> Result<(), BadDescription> {
    let mut figures = vec![
        ("memory_mib", device.memory_mib),
        ("tflops", device.tflops),
        ("memory_gb_per_s", device.memory_gb_per_s),
        ("node.gb_per_s", device.node.gb_per_s),
        ("network_gb_per_s", device.network_gb_per_s),
    ];
    if !(0.0..=1.0).contains(&device.speed_spread) {
        return Err(BadDescription::SpreadOutOfRange(device.speed_spread));
    }
    if device.node.devices == 0 {
        return Err(BadDescription::EmptyNode);
    }
    if let Some(fabric) = device.fabric {
        if fabric.devices == 0 || !fabric.devices.is_multiple_of(device.node.devices) {
            return Err(BadDescription::FabricOfPartNodes {
                fabric: fabric.devices,
                node: device.node.devices,
            });
        }
        figures.push(("fabric.gb_per_s", fabric.gb_per_s));
        if fabric.latency_us != 0.0 {
            figures.push(("fabric.latency_us", fabric.latency_us));
        }
    }
    for (key, value) in figures {
        if !(SMALLEST_FIGURE..=LARGEST_FIGURE).contains(&value) {
            return Err(BadDescription::OutOfRange { key, value });
        }
    }
    Ok(())
}

//! The devices that have names. Adding one takes an entry in `catalog.json`.

use std::sync::LazyLock;

use super::description::{BadDescription, DeviceDescription};
use super::specification::DeviceSpec;

static CATALOG: LazyLock<Vec<DeviceSpec>> = LazyLock::new(|| {
    let descriptions: Vec<DeviceDescription> =
        serde_json::from_str(include_str!("catalog.json")).expect("the catalog is valid JSON");
    let mut devices = Vec::new();
    for description in descriptions {
        devices.push(resolve_among(&devices, description).expect("the catalog's entries are whole"));
    }
    devices.sort_by(|a, b| (a.kind as u8, &a.name).cmp(&(b.kind as u8, &b.name)));
    devices
});

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no device {0:?}; the names are {names}", names = names())]
pub struct UnknownDevice(pub String);

fn names() -> String {
    let names: Vec<_> = all_devices().iter().map(|device| device.name.as_str()).collect();
    names.join(", ")
}

pub fn all_devices() -> &'static [DeviceSpec] {
    &CATALOG
}

/// The device with this name, alias or chip, in any letter case.
pub fn device_named(name: &str) -> Result<&'static DeviceSpec, UnknownDevice> {
    find(all_devices(), name).ok_or_else(|| UnknownDevice(name.to_owned()))
}

/// The device that torch calls so. The whole name must match, since a variant such as `NVIDIA H100 PCIe`
/// has other rates, and `NVIDIA H200` begins with `NVIDIA H20`.
pub fn device_with_chip(chip: &str) -> Option<&'static DeviceSpec> {
    all_devices().iter().find(|device| device.chips.iter().any(|own| own.eq_ignore_ascii_case(chip.trim())))
}

/// The device that a user's file describes.
pub fn resolve(description: DeviceDescription) -> Result<DeviceSpec, BadDescription> {
    resolve_among(all_devices(), description)
}

fn resolve_among(known: &[DeviceSpec], description: DeviceDescription) -> Result<DeviceSpec, BadDescription> {
    let base = match &description.like {
        Some(name) => Some(find(known, name).ok_or_else(|| BadDescription::UnknownBase(name.clone()))?),
        None => None,
    };
    description.over(base)
}

fn find<'a>(devices: &'a [DeviceSpec], name: &str) -> Option<&'a DeviceSpec> {
    devices.iter().find(|device| {
        let mut names = [&device.name].into_iter().chain(&device.aliases).chain(&device.chips);
        names.any(|own| own.eq_ignore_ascii_case(name.trim()))
    })
}

//! Devices as data: the named ones, and those that a user describes. `docs/devices.md` has the format.

mod assumed;
mod catalog;
mod description;
mod hardware;
mod specification;

pub use assumed::AssumedLinks;
pub use catalog::{UnknownDevice, all_devices, device_named, device_with_chip, resolve};
pub use description::{BadDescription, DeviceDescription};
pub use hardware::Hardware;
pub use specification::{DeviceSpec, Fabric, Node, Topology};

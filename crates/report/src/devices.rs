//! The named devices as a table.

use profile_agent_planner::device::{DeviceSpec, Topology};

use crate::terminal::table;

pub fn list(devices: &[DeviceSpec]) -> String {
    let header = ["name", "chip", "memory", "bf16", "memory rate", "in a node", "fabric", "network"];
    let mut rows = table(&header, 2);
    let mut remarks = String::new();
    for device in devices {
        let names: Vec<&str> =
            [&device.name].into_iter().chain(&device.aliases).map(String::as_str).collect();
        let topology = match device.node.topology {
            Topology::Switch => "switched",
            Topology::Mesh => "meshed",
        };
        let fabric = device.fabric.map(|fabric| format!("{}, {} GB/s", fabric.devices, fabric.gb_per_s));
        rows.add_row([
            names.join(", "),
            device.chip().unwrap_or_default().to_owned(),
            format!("{} MiB", device.memory_mib),
            format!("{} TFLOP/s", device.tflops),
            format!("{} GB/s", device.memory_gb_per_s),
            format!("{} {topology}, {} GB/s", device.node.devices, device.node.gb_per_s),
            fabric.unwrap_or_else(|| "-".to_owned()),
            format!("{} GB/s", device.network_gb_per_s),
        ]);
        if let Some(remark) = &device.remark {
            remarks += &format!("\n{}: {remark}.", device.name);
        }
    }
    format!("{rows}\n\nRates are peaks. Those of links are for one device and one direction.{remarks}")
}

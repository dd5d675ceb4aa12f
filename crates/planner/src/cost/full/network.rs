//! The time of transfers and collectives, by the links that a group crosses.

use profile_agent_core::device::DeviceKind;
use profile_agent_core::units::NS_PER_US;

use super::parameters::Speeds;
use crate::cost::{Bandwidths, CollectiveKind, Links};
use crate::device::Hardware;

/// Starting a collective's kernel, and its handshake. It is assumed, as of the order of a few kernel launches.
const COLLECTIVE_START_NS: f64 = 15e3;

/// Ranks that lie `stride` apart. Megatron orders them tensor, context, data, pipeline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RankGroup {
    pub size: u32,
    pub stride: u32,
}

/// Devices that reach each other without the network: a node, or all the nodes on one fabric.
#[derive(Clone, Copy, Debug)]
struct Island<'a> {
    devices: u32,
    /// One device's rate within it, in bytes a nanosecond, and the latency of a hop.
    rate: f64,
    hop_ns: f64,
    /// In a mesh, the links that share that rate.
    mesh_links: Option<u32>,
    /// These replace the rate and the latency.
    measured: Option<&'a Bandwidths>,
}

impl Island<'_> {
    /// The members of a group that share an island.
    fn neighbours(&self, group: RankGroup) -> u32 {
        (self.devices / group.stride.max(1)).clamp(1, group.size)
    }

    /// The islands that a group lies on.
    fn spanned_by(&self, group: RankGroup) -> u32 {
        group.size.div_ceil(self.neighbours(group))
    }

    /// Sending `bytes` within the island, spread over `peers`.
    fn send_ns(&self, bytes: f64, peers: u32) -> f64 {
        let links = self.mesh_links.unwrap_or(1);
        let links_used = f64::from(peers.clamp(1, links));
        match self.measured {
            Some(measured) => measured_ns(measured, bytes / links_used),
            None => self.hop_ns + bytes / (self.rate * links_used / f64::from(links)),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Network<'a> {
    pub speeds: &'a Speeds,
    links: &'a Links,
    devices_per_node: u32,
    node: Island<'a>,
    fabric: Option<Island<'a>>,
}

impl<'a> Network<'a> {
    pub fn new(speeds: &'a Speeds, links: &'a Links, hardware: &Hardware, devices_per_node: u32) -> Self {
        // A server with more devices than the named one's node holds several such nodes, as an A2 of 16 has two meshes.
        let widest =
            hardware.device().filter(|_| links.within_node.is_none()).map(|device| device.node.devices);
        let node = Island {
            devices: devices_per_node.min(widest.unwrap_or(u32::MAX)),
            rate: speeds.node_bytes * speeds.generation,
            hop_ns: speeds.node_hop_ns,
            mesh_links: hardware.mesh_links(),
            measured: links.within_node.as_ref(),
        };
        // Transfers that were measured between nodes went through the fabric, if there is one.
        let described = hardware.device().zip(hardware.fabric()).filter(|_| links.between_nodes.is_none());
        let fabric = described.map(|(device, fabric)| Island {
            devices: (fabric.devices / device.node.devices).saturating_mul(node.devices),
            rate: node.rate * fabric.gb_per_s / device.node.gb_per_s,
            hop_ns: node.hop_ns + fabric.latency_us * NS_PER_US,
            mesh_links: None,
            measured: None,
        });
        Self { speeds, links, devices_per_node, node, fabric }
    }

    /// The share of an asynchronous collective that compute beside it hides.
    pub fn hidden_share(&self, kind: DeviceKind) -> f64 {
        match (&self.links.crowding, kind) {
            (Some(measured), _) => measured.hidden_share,
            // A collective takes its time from the cores that compute.
            (None, DeviceKind::Cpu) => 0.0,
            (None, _) => 1.0 - self.speeds.exposed_ns(1.0, 1.0),
        }
    }

    /// The islands that a group's traffic sees: the fabric's once the group leaves its node.
    fn island(&self, group: RankGroup) -> &Island<'a> {
        self.fabric.as_ref().filter(|_| self.node.spanned_by(group) > 1).unwrap_or(&self.node)
    }

    /// How much slower a group's flows are than one between two islands alone.
    fn crowding(&self, group: RankGroup) -> f64 {
        1.0 + self.speeds.congestion * f64::from(self.island(group).spanned_by(group)).log2()
    }

    /// Sending `bytes` through one device's share of the network.
    fn between_ns(&self, bytes: f64) -> f64 {
        match &self.links.between_nodes {
            Some(measured) => measured_ns(measured, bytes),
            None => self.speeds.network_hop_ns + bytes / (self.speeds.network_bytes * self.speeds.generation),
        }
    }

    /// A transfer between two of the ranks from `low` to `high`, which may be the farthest apart.
    pub fn send_ns(&self, bytes: f64, low: u32, high: u32) -> f64 {
        let mut islands = [&self.node].into_iter().chain(&self.fabric);
        match islands.find(|island| low / island.devices == high / island.devices) {
            Some(island) => island.send_ns(bytes, 1),
            None => self.between_ns(bytes),
        }
    }

    /// Every member sending `bytes` to the next, point to point, and so over one link.
    pub fn pass_on_ns(&self, bytes: f64, group: RankGroup) -> f64 {
        let island = self.island(group);
        if island.spanned_by(group) > 1 { self.between_ns(bytes) } else { island.send_ns(bytes, 1) }
    }

    /// The same as a step of a collective, in which neighbours pool their links and shares of the network.
    fn shift_ns(&self, bytes: f64, group: RankGroup) -> f64 {
        let island = self.island(group);
        let neighbours = island.neighbours(group);
        let within = if neighbours > 1 { island.send_ns(bytes, neighbours - 1) } else { 0.0 };
        let share = bytes * self.crowding(group) / f64::from(neighbours);
        let between = if neighbours < group.size { self.between_ns(share) } else { 0.0 };
        within.max(between)
    }

    /// An all-gather or a reduce-scatter of a buffer of `bytes`. An all-reduce is one of each.
    pub fn gather_ns(&self, bytes: f64, group: RankGroup) -> f64 {
        if group.size <= 1 || bytes <= 0.0 {
            return 0.0;
        }
        // Gathers and scatters come in pairs, so half an all-reduce is their mean.
        let half_ns = self.collective_ns(CollectiveKind::AllReduce, bytes, group).map(|ns| ns / 2.0);
        let measured_ns = half_ns.or_else(|| self.collective_ns(CollectiveKind::AllGather, bytes, group));
        measured_ns.unwrap_or_else(|| self.ring_ns(bytes, group))
    }

    /// One call of the very collective that a rank was seen to make, on a whole buffer of `bytes`.
    pub fn named_collective_ns(&self, kind: CollectiveKind, bytes: f64, group: RankGroup) -> f64 {
        self.collective_ns(kind, bytes, group).unwrap_or_else(|| match kind {
            CollectiveKind::AllReduce => 2.0 * self.gather_ns(bytes, group),
            CollectiveKind::AllGather | CollectiveKind::ReduceScatter => self.gather_ns(bytes, group),
            CollectiveKind::AllToAll => self.all_to_all_ns(bytes, group),
        })
    }

    fn ring_ns(&self, bytes: f64, group: RankGroup) -> f64 {
        let island = self.island(group);
        let islands = island.spanned_by(group);
        let hops_ns = f64::from(group.size - 1) * self.shift_ns(bytes / f64::from(group.size), group);
        // Chunks stream round the ring, so only the hops that leave an island add the network's latency.
        let inner_hops = if islands > 1 { group.size - islands } else { 0 };
        let saved_ns = f64::from(inner_hops) * (self.between_ns(0.0) - island.send_ns(0.0, 1)).max(0.0);
        COLLECTIVE_START_NS + hops_ns - saved_ns
    }

    /// The measured time, where groups of just this form were measured.
    fn collective_ns(&self, collective: CollectiveKind, bytes: f64, group: RankGroup) -> Option<f64> {
        let server = Island { devices: self.devices_per_node, ..self.node };
        let form = (collective, group.size, server.neighbours(group));
        let mut curves = self.links.collectives.iter();
        let curve = curves.find(|curve| (curve.collective, curve.ranks, curve.ranks_per_node) == form)?;
        Some(measured_ns(&curve.speeds, bytes))
    }

    /// An all-to-all in which each member holds `bytes`.
    pub fn all_to_all_ns(&self, bytes: f64, group: RankGroup) -> f64 {
        if group.size <= 1 || bytes <= 0.0 {
            return 0.0;
        }
        if let Some(ns) = self.collective_ns(CollectiveKind::AllToAll, bytes, group) {
            return ns;
        }
        let island = self.island(group);
        let neighbours = island.neighbours(group);
        let part = bytes / f64::from(group.size);
        let within = f64::from(neighbours - 1) * island.send_ns(part, neighbours - 1);
        within.max(f64::from(group.size - neighbours) * self.between_ns(part * self.crowding(group)))
    }
}

/// What is left of an exchange of `ns` beside `cover_ns` of compute, which hides that share of what it overlaps.
pub(super) fn exposed_ns(ns: f64, cover_ns: f64, hidden_share: f64) -> f64 {
    ns - hidden_share * ns.min(cover_ns)
}

/// Times are interpolated between the measured sizes. A smaller message takes the smallest one's
/// time less its bytes at full speed, which leaves the latency.
fn measured_ns(measured: &Bandwidths, bytes: f64) -> f64 {
    let points = measured.points();
    let time = |(size, speed): (f64, f64)| size / speed;
    let fastest = || points.iter().map(|point| point.1).fold(0.0, f64::max);
    match points.partition_point(|&(size, _)| size <= bytes) {
        0 => time(points[0]) - (points[0].0 - bytes) / fastest(),
        above if above == points.len() => bytes / points[above - 1].1,
        above => {
            let (low, high) = (points[above - 1], points[above]);
            time(low) + (time(high) - time(low)) * (bytes - low.0) / (high.0 - low.0)
        }
    }
}

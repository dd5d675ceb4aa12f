//! The time of transfers and collectives, by the links that a group crosses.

use super::parameters::{DeviceClass, Speeds};
use crate::cost::{Bandwidths, Collective, Links};

/// The links of one device in a full mesh.
const MESH_LINKS: f64 = 7.0;
/// Starting a collective's kernel, and its handshake.
const COLLECTIVE_START_NS: f64 = 15e3;

/// Ranks that lie `stride` apart. Megatron orders them tensor, context, data, pipeline.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub size: u32,
    pub stride: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Network<'a> {
    pub speeds: &'a Speeds,
    pub links: &'a Links,
    pub class: DeviceClass,
    pub devices_per_node: u32,
}

impl Network<'_> {
    /// The members of a group that share a node.
    fn neighbours(&self, group: Group) -> u32 {
        (self.devices_per_node / group.stride.max(1)).clamp(1, group.size)
    }

    fn nodes(&self, group: Group) -> u32 {
        group.size.div_ceil(self.neighbours(group))
    }

    /// How much slower a group's flows are than one between two nodes alone.
    fn crowding(&self, group: Group) -> f64 {
        1.0 + self.speeds.congestion * f64::from(self.nodes(group)).log2()
    }

    /// Sending `bytes` within a node, spread over `peers`.
    fn within_ns(&self, bytes: f64, peers: u32) -> f64 {
        let meshed = self.class == DeviceClass::Meshed;
        let links = if meshed { f64::from(peers).clamp(1.0, MESH_LINKS) } else { 1.0 };
        match &self.links.within_node {
            Some(measured) => measured_ns(measured, bytes / links),
            None => {
                let speed = self.speeds.node_bytes * if meshed { links / MESH_LINKS } else { 1.0 };
                self.speeds.node_hop_ns + bytes / (speed * self.speeds.generation)
            }
        }
    }

    /// Sending `bytes` through one device's share of the network.
    fn between_ns(&self, bytes: f64) -> f64 {
        match &self.links.between_nodes {
            Some(measured) => measured_ns(measured, bytes),
            None => self.speeds.network_hop_ns + bytes / (self.speeds.network_bytes * self.speeds.generation),
        }
    }

    pub fn send_ns(&self, bytes: f64, crosses_nodes: bool) -> f64 {
        if crosses_nodes { self.between_ns(bytes) } else { self.within_ns(bytes, 1) }
    }

    /// Every member sending `bytes` to the next, point to point, and so over one link.
    pub fn pass_on_ns(&self, bytes: f64, group: Group) -> f64 {
        self.send_ns(bytes, self.nodes(group) > 1)
    }

    /// The same as a step of a collective, in which neighbours pool their links and shares of the network.
    fn shift_ns(&self, bytes: f64, group: Group) -> f64 {
        let neighbours = self.neighbours(group);
        let within = if neighbours > 1 { self.within_ns(bytes, neighbours - 1) } else { 0.0 };
        let share = bytes * self.crowding(group) / f64::from(neighbours);
        let between = if neighbours < group.size { self.between_ns(share) } else { 0.0 };
        within.max(between)
    }

    /// An all-gather or a reduce-scatter of a buffer of `bytes`. An all-reduce is one of each.
    pub fn gather_ns(&self, bytes: f64, group: Group) -> f64 {
        if group.size <= 1 || bytes <= 0.0 {
            return 0.0;
        }
        let ring_ns = || {
            // Chunks stream round the ring, so only the hops that leave a node add the network's latency.
            let inner_hops = if self.nodes(group) > 1 { group.size - self.nodes(group) } else { 0 };
            let saved = f64::from(inner_hops) * (self.between_ns(0.0) - self.within_ns(0.0, 1)).max(0.0);
            let hops = f64::from(group.size - 1) * self.shift_ns(bytes / f64::from(group.size), group);
            COLLECTIVE_START_NS + hops - saved
        };
        // Gathers and scatters come in pairs, so half an all-reduce is their mean.
        let half_ns = self.collective_ns(Collective::AllReduce, bytes, group).map(|ns| ns / 2.0);
        half_ns.or_else(|| self.collective_ns(Collective::AllGather, bytes, group)).unwrap_or_else(ring_ns)
    }

    /// The measured time, where groups of just this form were measured.
    fn collective_ns(&self, collective: Collective, bytes: f64, group: Group) -> Option<f64> {
        let form = (collective, group.size, self.neighbours(group));
        let mut curves = self.links.collectives.iter();
        let curve = curves.find(|curve| (curve.collective, curve.ranks, curve.ranks_per_node) == form)?;
        Some(measured_ns(&curve.speeds, bytes))
    }

    /// An all-to-all in which each member holds `bytes`.
    pub fn all_to_all_ns(&self, bytes: f64, group: Group) -> f64 {
        if group.size <= 1 || bytes <= 0.0 {
            return 0.0;
        }
        if let Some(ns) = self.collective_ns(Collective::AllToAll, bytes, group) {
            return ns;
        }
        let (neighbours, part) = (self.neighbours(group), bytes / f64::from(group.size));
        let within = f64::from(neighbours - 1) * self.within_ns(part, neighbours - 1);
        within.max(f64::from(group.size - neighbours) * self.between_ns(part * self.crowding(group)))
    }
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

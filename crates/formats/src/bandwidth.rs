//! The folder that `bandwidth` writes: all curves as JSON, and the point-to-point ones as Tinker's files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::io::{DATA_MODE, InputError, read_json, write_whole};
use profile_agent_core::units::MIB;
use profile_agent_planner::cost::{Bandwidths, Collective, CollectiveCurve, Links};
use serde::{Deserialize, Serialize};

use super::tinker;

pub const FILE: &str = "bandwidth.json";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurement {
    #[serde(default)]
    pub format_version: u32,
    pub backend: String,
    pub device: String,
    pub torch: String,
    pub nodes: u32,
    pub ranks_per_node: u32,
    pub curves: Vec<Curve>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Curve {
    pub operation: Operation,
    /// The size of each group.
    pub ranks: u32,
    /// A group's members on one node. Fewer than `ranks` means that it spans nodes.
    pub ranks_per_node: u32,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    P2p,
    AllReduce,
    AllGather,
    AllToAll,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Point {
    /// The message, or the whole buffer that one rank holds.
    pub bytes: u64,
    pub seconds: f64,
    #[serde(default)]
    pub gb_per_s: f64,
    /// What each link carries, which compares across operations and group sizes.
    #[serde(default)]
    pub bus_gb_per_s: f64,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::P2p => "point-to-point",
            Self::AllReduce => "all-reduce",
            Self::AllGather => "all-gather",
            Self::AllToAll => "all-to-all",
        }
    }

    /// The share of the buffer that each rank sends.
    fn traffic(self, ranks: u32) -> f64 {
        let others = 1.0 - 1.0 / f64::from(ranks);
        match self {
            Self::P2p => 1.0,
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::AllToAll => others,
        }
    }
}

impl Curve {
    pub fn spans_nodes(&self) -> bool {
        self.ranks_per_node < self.ranks
    }

    fn bandwidths(&self, least_bytes: f64) -> Option<Bandwidths> {
        let points =
            self.points.iter().map(|point| (point.bytes as f64, point.bytes as f64 / point.seconds / 1e9));
        Bandwidths::new(points.filter(|(bytes, _)| *bytes >= least_bytes).collect())
    }
}

impl Measurement {
    /// Adds the speeds to the times that the ranks report.
    pub fn with_speeds(mut self) -> Self {
        for curve in &mut self.curves {
            for point in &mut curve.points {
                point.gb_per_s = point.bytes as f64 / point.seconds / 1e9;
                point.bus_gb_per_s = point.gb_per_s * curve.operation.traffic(curve.ranks);
            }
        }
        Self { format_version: FORMAT_VERSION, ..self }
    }

    /// Returns the files written.
    pub fn write(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let p2p = |spans_nodes: bool| {
            let is_it =
                |curve: &&Curve| curve.operation == Operation::P2p && curve.spans_nodes() == spans_nodes;
            self.curves.iter().find(is_it)?.bandwidths(MIB)
        };
        let links = Links { within_node: p2p(false), between_nodes: p2p(true), ..Links::default() };
        let mut files = tinker::link_files(&links);
        files.push((FILE.into(), serde_json::to_string_pretty(self)? + "\n"));
        let write = |(name, content): (String, String)| {
            write_whole(&folder.join(&name), content.as_bytes(), DATA_MODE)?;
            Ok(folder.join(name))
        };
        files.into_iter().map(write).collect()
    }
}

/// The collectives' curves in a folder, if it has any.
pub fn read_collectives(folder: &Path) -> Result<Vec<CollectiveCurve>, InputError> {
    let path = folder.join(FILE);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let measurement: Measurement = read_json(&path)?;
    if measurement.format_version > FORMAT_VERSION {
        return Err(InputError::new(&path, "it was written by a newer profile-agent"));
    }
    let mut curves = Vec::new();
    for (index, curve) in measurement.curves.iter().enumerate() {
        let collective = match curve.operation {
            Operation::P2p => continue,
            Operation::AllReduce => Collective::AllReduce,
            Operation::AllGather => Collective::AllGather,
            Operation::AllToAll => Collective::AllToAll,
        };
        let speeds = curve.bandwidths(0.0).filter(|_| curve.points.iter().all(|point| point.seconds > 0.0));
        let unsound =
            || InputError::new(&path, format!("curve {index} needs points with positive bytes and seconds"));
        let (ranks, ranks_per_node) = (curve.ranks, curve.ranks_per_node);
        curves.push(CollectiveCurve {
            collective,
            ranks,
            ranks_per_node,
            speeds: speeds.ok_or_else(unsound)?,
        });
    }
    Ok(curves)
}

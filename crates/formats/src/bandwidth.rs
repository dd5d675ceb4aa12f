//! The folder that `bandwidth` writes: all curves as JSON, and the point-to-point ones as Tinker's files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::io::{DATA_MODE, InputError, find_unit_slip, read_json, write_whole};
use profile_agent_core::units::MIB;
use profile_agent_core::units::NS_PER_S;
use profile_agent_planner::cost::Crowding;
use profile_agent_planner::cost::{Bandwidths, CollectiveCurve, CollectiveKind, Links};
use serde::{Deserialize, Serialize};

use crate::link_tables::{LINK_FILES, link_files, read_link_table};

pub const FILE: &str = "bandwidth.json";
const FORMAT_VERSION: u32 = 1;
const BYTES_PER_GB: f64 = 1e9;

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crowding: Option<MeasuredCrowding>,
}

/// `docs/bandwidth.md` says how each is measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredCrowding {
    pub slowdown: f64,
    pub waits: Vec<MeasuredWait>,
    pub hidden_share: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MeasuredWait {
    pub compute_seconds: f64,
    pub wait_seconds: f64,
}

impl MeasuredCrowding {
    fn checked(&self) -> Result<Crowding, &'static str> {
        let in_ns = |wait: &MeasuredWait| (wait.compute_seconds * NS_PER_S, wait.wait_seconds * NS_PER_S);
        let mut waits: Vec<(f64, f64)> = self.waits.iter().map(in_ns).collect();
        waits.sort_by(|a, b| a.0.total_cmp(&b.0));
        waits.dedup_by_key(|wait| wait.0);
        if self.slowdown < 1.0 || !(0.0..=1.0).contains(&self.hidden_share) {
            return Err("crowding needs a slowdown of 1 or more, and a hidden_share from 0 to 1");
        }
        if waits.iter().any(|(compute_ns, wait_ns)| *compute_ns <= 0.0 || *wait_ns < 0.0) {
            return Err("crowding needs positive compute_seconds, and no negative wait_seconds");
        }
        Ok(Crowding { slowdown: self.slowdown, waits, hidden_share: self.hidden_share })
    }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "kebab-case")]
pub enum Operation {
    #[strum(serialize = "point-to-point")]
    P2p,
    AllReduce,
    AllGather,
    ReduceScatter,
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
        self.into()
    }

    /// The share of the buffer that each rank sends.
    fn traffic(self, ranks: u32) -> f64 {
        let others = 1.0 - 1.0 / f64::from(ranks);
        match self {
            Self::P2p => 1.0,
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
        }
    }
}

impl Point {
    /// In GB/s, from the time.
    fn speed(&self) -> f64 {
        self.bytes as f64 / self.seconds / BYTES_PER_GB
    }
}

impl Curve {
    pub fn spans_nodes(&self) -> bool {
        self.ranks_per_node < self.ranks
    }

    fn bandwidths(&self, least_bytes: f64) -> Option<Bandwidths> {
        let points = self.points.iter().map(|point| (point.bytes as f64, point.speed()));
        Bandwidths::new(points.filter(|(bytes, _)| *bytes >= least_bytes).collect())
    }

    /// The speeds of a curve from a file, or what is wrong with it.
    fn checked_bandwidths(&self) -> Result<Bandwidths, String> {
        const UNSOUND: &str = "it needs points with positive bytes and seconds";
        for point in &self.points {
            if point.seconds <= 0.0 {
                return Err(UNSOUND.into());
            }
            let seconds_by_speed = point.bytes as f64 / BYTES_PER_GB / point.gb_per_s;
            if point.gb_per_s > 0.0 && find_unit_slip([((), point.seconds), ((), seconds_by_speed)]).is_some()
            {
                return Err(format!(
                    "{} bytes in {} seconds are not {} GB/s, so one of these is in another unit",
                    point.bytes, point.seconds, point.gb_per_s
                ));
            }
        }
        self.bandwidths(0.0).ok_or_else(|| UNSOUND.into())
    }
}

impl Measurement {
    /// Adds the speeds to the times that the ranks report.
    pub fn with_speeds(mut self) -> Self {
        for curve in &mut self.curves {
            for point in &mut curve.points {
                point.gb_per_s = point.speed();
                point.bus_gb_per_s = point.gb_per_s * curve.operation.traffic(curve.ranks);
            }
        }
        Self { format_version: FORMAT_VERSION, ..self }
    }

    /// Returns the files written.
    pub fn write(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let links = Links {
            within_node: self.point_to_point(false),
            between_nodes: self.point_to_point(true),
            ..Links::default()
        };
        let mut files = link_files(&links);
        files.push((FILE.into(), serde_json::to_string_pretty(self)? + "\n"));
        let mut written = Vec::new();
        for (name, content) in files {
            let path = folder.join(name);
            write_whole(&path, content.as_bytes(), DATA_MODE)?;
            written.push(path);
        }
        Ok(written)
    }

    /// From 1 MiB on, where Tinker's tables start.
    fn point_to_point(&self, spans_nodes: bool) -> Option<Bandwidths> {
        let mut curves = self.curves.iter().filter(|curve| curve.operation == Operation::P2p);
        curves.find(|curve| curve.spans_nodes() == spans_nodes)?.bandwidths(MIB)
    }
}

/// All the bandwidths that a folder has.
pub fn read_links(folder: &Path) -> Result<Links, InputError> {
    let [within_node, between_nodes] = LINK_FILES.map(|name| {
        let path = folder.join(name);
        path.exists().then(|| read_link_table(&path)).transpose()
    });
    let transfers = Links { within_node: within_node?, between_nodes: between_nodes?, ..Links::default() };
    Ok(transfers.or(read_collectives(folder)?))
}

fn read_collectives(folder: &Path) -> Result<Links, InputError> {
    let path = folder.join(FILE);
    if !path.exists() {
        return Ok(Links::default());
    }
    let measurement: Measurement = read_json(&path)?;
    if measurement.format_version > FORMAT_VERSION {
        return Err(InputError::new(&path, "it was written by a newer profile-agent"));
    }
    let mut curves = Vec::new();
    for (index, curve) in measurement.curves.iter().enumerate() {
        let collective = match curve.operation {
            Operation::P2p => continue,
            Operation::AllReduce => CollectiveKind::AllReduce,
            Operation::AllGather => CollectiveKind::AllGather,
            Operation::ReduceScatter => CollectiveKind::ReduceScatter,
            Operation::AllToAll => CollectiveKind::AllToAll,
        };
        let speeds = curve
            .checked_bandwidths()
            .map_err(|cause| InputError::new(&path, format!("curve {index}: {cause}")))?;
        curves.push(CollectiveCurve {
            collective,
            ranks: curve.ranks,
            ranks_per_node: curve.ranks_per_node,
            speeds,
        });
    }
    let crowding = measurement.crowding.as_ref().map(MeasuredCrowding::checked).transpose();
    let crowding = crowding.map_err(|cause| InputError::new(&path, cause))?;
    Ok(Links { collectives: curves, crowding, ..Links::default() })
}

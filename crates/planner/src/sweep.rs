//! One question asked of several cluster sizes and sequence lengths: how few nodes, and how long a sequence?

use std::cmp::Reverse;

use serde::Serialize;

use crate::cost::{Estimate, Refusal};
use crate::planner::Planner;
use crate::priced::PricedLayout;
use crate::problem::{Problem, Sources};

/// The most pairs of a cluster size and a sequence length. Each is a search of its own.
pub const MAX_SWEEP_POINTS: usize = 256;

#[derive(Clone, Debug, Serialize)]
pub struct Sweep {
    /// By sequence length and then by nodes, both rising.
    pub points: Vec<SweepPoint>,
    /// The fewest nodes that `longest_seq_length` fits on. `None` where nothing fits.
    pub fewest_nodes: Option<u32>,
    /// The longest sequence that fits on any of the clusters.
    pub longest_seq_length: Option<u32>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SweepPoint {
    pub nodes: u32,
    pub devices: u32,
    pub seq_length: Option<u32>,
    pub fits: bool,
    /// Where nothing fits, the layout that comes closest.
    pub result: Option<PricedLayout>,
    /// Why there is no result.
    pub cause: Option<String>,
}

impl Sweep {
    /// Asks `choose` for a layout at each point. An empty list leaves that size to the sources. They are left
    /// at the point of [`Self::answer`].
    pub fn run(
        sources: &mut Sources,
        nodes: &[u32],
        seq_lengths: &[u32],
        choose: impl Fn(&Planner) -> Result<Estimate, Refusal>,
    ) -> Result<Self, Refusal> {
        let or_unstated = |values: &[u32]| match values {
            [] => vec![None],
            _ => values.iter().copied().map(Some).collect(),
        };
        let (nodes, seq_lengths) = (or_unstated(nodes), or_unstated(seq_lengths));
        let count = nodes.len() * seq_lengths.len();
        if count > MAX_SWEEP_POINTS {
            return Err(Refusal::Unknown(format!(
                "this sweep has {count} points, and the limit is {MAX_SWEEP_POINTS}: list fewer values"
            )));
        }
        let mut points = Vec::with_capacity(count);
        // The largest goes first, since it is the one that may be past a limit.
        for &seq_length in seq_lengths.iter().rev() {
            for &nodes in nodes.iter().rev() {
                (sources.stated.nodes, sources.stated.seq_length) = (nodes, seq_length);
                let planner = Planner::new(Problem::new(sources)?);
                points.push(SweepPoint::new(&planner, choose(&planner)));
            }
        }
        points.reverse();
        let sweep = Self::of(points);
        let answer = sweep.answer();
        sources.stated.nodes = sources.stated.nodes.and(Some(answer.nodes));
        sources.stated.seq_length = sources.stated.seq_length.and(answer.seq_length);
        Ok(sweep)
    }

    fn of(points: Vec<SweepPoint>) -> Self {
        let mut sweep = Self { points, fewest_nodes: None, longest_seq_length: None };
        let answer = sweep.answer();
        if answer.fits {
            (sweep.fewest_nodes, sweep.longest_seq_length) = (Some(answer.nodes), answer.seq_length);
        }
        sweep
    }

    /// The longest sequence that fits, on the fewest nodes. Where nothing fits, the point that comes closest.
    pub fn answer(&self) -> &SweepPoint {
        let fitting = self.points.iter().filter(|point| point.fits);
        let needed_mib =
            |point: &SweepPoint| point.result.as_ref().map_or(f64::MAX, |result| result.needed_mib);
        let closest = || self.points.iter().min_by(|a, b| needed_mib(a).total_cmp(&needed_mib(b)));
        let longest = fitting.max_by_key(|point| (point.seq_length, Reverse(point.nodes)));
        longest.or_else(closest).unwrap_or(&self.points[0])
    }
}

impl SweepPoint {
    fn new(planner: &Planner, chosen: Result<Estimate, Refusal>) -> Self {
        let job = &planner.problem.workload;
        let result = chosen.as_ref().ok().map(|estimate| planner.baseline().priced(estimate));
        Self {
            nodes: job.cluster.devices.div_ceil(job.cluster.devices_per_node),
            devices: job.cluster.devices,
            seq_length: job.model.seq_length,
            fits: result.as_ref().is_some_and(|result| result.fits),
            result,
            cause: chosen.err().map(|refusal| refusal.to_string()),
        }
    }
}

//! What the report of one run draws, and draws its findings from.

use std::collections::BTreeMap;

use profile_agent_core::profile::{SlowPeer, Summary, median};
use serde::Serialize;

use super::collectives::CollectiveRow;
use super::step_memory::StepMemory;
use profile_agent_core::profile::timeline::Breakdown;

#[derive(Serialize)]
pub struct RankRow {
    pub rank: u32,
    pub stage: u32,
    pub host: String,
    pub step_ns: Option<f64>,
    pub parts: Option<Breakdown>,
    pub peak_bytes: Option<u64>,
    pub is_slow: bool,
}

/// One call, and how many a step has.
#[derive(Serialize)]
pub struct ModuleRow {
    pub path: String,
    pub class: String,
    pub stage: u32,
    pub calls: f64,
    pub forward_ns: Option<Summary>,
    pub backward_ns: Option<Summary>,
    /// Forward, backward and recompute over a whole step.
    pub step_ns: [f64; 3],
    pub activation_bytes: Option<f64>,
    pub peak_bytes: Option<f64>,
    pub parameter_bytes: Option<u64>,
    pub inputs: Option<String>,
    pub outputs: Option<String>,
}

#[derive(Serialize)]
pub struct Detail {
    pub modules: Vec<ModuleRow>,
    pub memory: Option<StepMemory>,
}

#[derive(Serialize)]
pub struct Data {
    pub ranks: Vec<RankRow>,
    pub modules: Vec<ModuleRow>,
    pub details: BTreeMap<u32, Detail>,
    /// The rank that ran out of memory, or else the one that held most.
    pub fullest: u32,
    /// Worst first.
    pub slow: Vec<SlowPeer>,
    pub limit_bytes: Option<u64>,
    pub collectives: Vec<CollectiveRow>,
    pub is_timed: bool,
}

impl Data {
    /// Whether a stage computes longer than the usual one also with the loss and the recomputing counted.
    pub fn is_busiest(&self, stage: u32) -> bool {
        let computing = |own: bool| {
            let ranks = self.ranks.iter().filter(|rank| (rank.stage == stage) == own);
            median(ranks.filter_map(|rank| Some(rank.parts?.computing())))
        };
        computing(true) > computing(false)
    }

    /// A part's share of a module step, on the median rank.
    pub fn share(&self, part: impl Fn(&Breakdown) -> f64) -> Option<f64> {
        let parts = self.ranks.iter().filter_map(|rank| rank.parts).filter(|parts| parts.total() > 0.0);
        median(parts.map(|parts| part(&parts) / parts.total()))
    }
}

//! The JSON that `simulate`, `search` and `predict` print.

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost::{Basis, Estimate};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{CostModelName, Planner};

#[derive(Debug, Default, Serialize)]
pub struct Document {
    pub results: Vec<Entry>,
    pub cost_model: CostModelName,
    pub memory_limit_mib: f64,
    /// Nothing was measured.
    pub first_answer: bool,
    pub unmodelled_flags: Vec<String>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub closest: Option<Entry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub why: Vec<String>,
    /// Where `-o` wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
}

impl Document {
    pub fn new(planner: &Planner, estimates: &[Estimate], detail: bool) -> Self {
        let problem = &planner.problem;
        Self {
            results: estimates
                .iter()
                .map(|estimate| Entry::new(estimate, &problem.workload, problem.limit_bytes, detail))
                .collect(),
            cost_model: problem.cost_model,
            memory_limit_mib: problem.limit_bytes / MIB,
            first_answer: planner.is_first_answer(),
            unmodelled_flags: planner.unmodelled_flags(),
            notes: problem.notes.clone(),
            ..Self::default()
        }
    }
}

/// One priced layout.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub layout: Layout,
    pub time_ms: f64,
    pub memory_mib: f64,
    /// With what lies outside the allocator, and the margin: the figure that must stay under the limit.
    pub needed_mib: f64,
    pub tokens_per_device_per_s: Option<f64>,
    pub fits: bool,
    pub stage_time_ms: Vec<f64>,
    pub stage_memory_mib: Vec<f64>,
    #[serde(flatten)]
    pub intervals: Option<Intervals>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageTerms>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Intervals {
    pub basis: Basis,
    pub time_interval_ms: [f64; 2],
    pub memory_interval_mib: [f64; 2],
}

#[derive(Clone, Debug, Serialize)]
pub struct StageTerms {
    time_ms: Map<String, Value>,
    memory_mib: Map<String, Value>,
}

impl Entry {
    pub fn new(estimate: &Estimate, workload: &Workload, limit_bytes: f64, detail: bool) -> Self {
        let terms = |terms: Vec<(&str, f64)>, unit: f64| {
            terms.into_iter().map(|(name, value)| (name.to_owned(), Value::from(value / unit))).collect()
        };
        let stages = estimate.stages.iter().filter(|_| detail).map(|stage| StageTerms {
            time_ms: terms(stage.time.named(), NS_PER_MS),
            memory_mib: terms(stage.memory.named(), MIB),
        });
        Self {
            layout: estimate.layout.clone(),
            time_ms: estimate.step_ns() / NS_PER_MS,
            memory_mib: estimate.memory_bytes() / MIB,
            needed_mib: estimate.needed_bytes() / MIB,
            tokens_per_device_per_s: estimate.tokens_per_device_per_s(workload),
            fits: estimate.fits(limit_bytes),
            stage_time_ms: estimate.stages.iter().map(|stage| stage.time.total() / NS_PER_MS).collect(),
            stage_memory_mib: estimate.stages.iter().map(|stage| stage.memory.total() / MIB).collect(),
            intervals: estimate.confidence.map(|confidence| Intervals {
                basis: confidence.basis,
                time_interval_ms: confidence.time.interval(estimate.step_ns() / NS_PER_MS),
                memory_interval_mib: confidence.memory.interval(estimate.memory_bytes() / MIB),
            }),
            stages: stages.collect(),
        }
    }
}

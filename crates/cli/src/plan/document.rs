//! The JSON that `simulate`, `search` and `predict` print.

use profile_agent_core::units::MIB;
use profile_agent_planner::{CostModelKind, Note, Planner, PricedLayout};
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct ResultsDocument {
    pub results: Vec<PricedLayout>,
    /// Only with a script: its own layout, or null where a note says why that has no price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original: Option<Option<PricedLayout>>,
    pub cost_model: CostModelKind,
    /// The name of the device whose rates were taken; null for a typical one.
    pub device: Option<String>,
    pub memory_limit_mib: f64,
    /// Nothing was measured.
    pub first_answer: bool,
    pub unmodelled_flags: Vec<String>,
    /// The flags that the table of flags lacks.
    pub unrecognised_flags: Vec<String>,
    pub notes: Vec<Note>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub closest: Option<PricedLayout>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub why: Vec<String>,
    /// Where `-o` wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
}

impl ResultsDocument {
    pub fn new(planner: &Planner, results: Vec<PricedLayout>, original: Option<PricedLayout>) -> Self {
        let problem = &planner.problem;
        Self {
            results,
            original: problem.script.is_some().then_some(original),
            cost_model: problem.cost_model,
            device: problem.evidence.device().map(|device| device.name.clone()),
            memory_limit_mib: problem.limit_bytes / MIB,
            first_answer: planner.is_first_answer(),
            unmodelled_flags: planner.unmodelled_flags(),
            unrecognised_flags: planner.unrecognised_flags(),
            notes: problem.notes.clone(),
            ..Self::default()
        }
    }
}

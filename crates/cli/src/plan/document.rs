//! The JSON that `simulate`, `search` and `predict` print.

use profile_agent_core::job::Layout;
use profile_agent_core::units::MIB;
use profile_agent_planner::{CostModelKind, Note, Planner, PricedLayout, Sweep};
use profile_agent_report::plan::{self, Answer};
use profile_agent_script::settled_flags;
use serde::Serialize;

use super::request::Request;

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
    /// Only where `--nodes` or `--seq-length` has several values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Sweep>,
    /// Only with `--model` and no script: all the flags of the chosen layout.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trainer_flags: Vec<String>,
    /// Only with `--rehearse`: each layout that was played, and what came of it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rehearsals: Vec<serde_json::Value>,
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

    /// Spells out the whole job in this layout, where there is no script to change.
    pub fn add_trainer_flags(&mut self, planner: &Planner, request: &Request, layout: &Layout) {
        if request.has_only_a_model() {
            self.trainer_flags =
                planner.settle(layout).map(|settled| settled_flags(&settled)).unwrap_or_default();
        }
    }

    /// One layout in a lead's units, as indented lines.
    pub fn facts(&self, priced: &PricedLayout) -> String {
        let original = self.original.iter().flatten().next();
        let answer =
            Answer { priced, original, limit_mib: self.memory_limit_mib, is_first_answer: self.first_answer };
        let mut text = answer.text();
        if !self.trainer_flags.is_empty() {
            text += &format!("\n\nFor the trainer: {}", self.trainer_flags.join(" "));
        }
        text
    }

    /// The sweep's table and answer, or else the table of the results. `None` where there are none.
    pub fn table(&self, with_original: bool) -> Option<String> {
        let original = self.original.iter().flatten().find(|_| with_original);
        match &self.sweep {
            Some(sweep) => Some(plan::sweep(sweep)),
            None => (!self.results.is_empty()).then(|| plan::summary(&self.results, original)),
        }
    }

    /// As it is printed: the results of a sweep are those of its points for which `is_result` holds.
    pub fn for_json(mut self, is_result: impl Fn(&PricedLayout) -> bool) -> Self {
        if let Some(sweep) = &self.sweep {
            self.results =
                sweep.points.iter().filter_map(|point| point.result.clone()).filter(is_result).collect();
        }
        self
    }
}

//! What a plan's page is about: the priced layouts, and the trials that a tune made of them.

use profile_agent_core::job::Layout;
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::{Overview, PricedLayout};
use serde::Serialize;

use super::answer::Answer;
use crate::html::count;
use crate::run as words;

/// One run that a tune made.
#[derive(Clone, Debug, Serialize)]
pub struct ReportedTrial {
    /// The whole job's layout, also where a cut-down run stood for it.
    pub layout: Layout,
    /// A smaller job ran, so its figures compare with its own prediction and with nothing else.
    pub cut_down: bool,
    /// Why it was run.
    pub reason: String,
    /// Before it ran.
    pub predicted_time_ms: Option<f64>,
    pub predicted_memory_mib: Option<f64>,
    pub result: TrialResult,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum TrialResult {
    Measured { time_ms: f64, memory_mib: Option<f64> },
    OutOfMemory,
    Failed { cause: String },
}

#[derive(Clone, Copy)]
pub(super) struct PlanSubject<'a> {
    pub overview: &'a Overview,
    /// In the order in which they ran; none for a search.
    pub trials: &'a [ReportedTrial],
}

/// A layout in words, such as `tp 2, dp 4, mbs 1, recompute of 3 layers`.
pub(super) fn layout_name(layout: &Layout) -> String {
    let mut name = words::layout(layout);
    if let Some(layers) = layout.recompute.count() {
        name += &format!(" of {}", count(layers as usize, "layer"));
    } else if layout.recompute.is_whole() {
        name += " of all layers";
    }
    if !layout.switches.is_empty() {
        name += &format!(", {}", layout.switches);
    }
    name
}

impl<'a> PlanSubject<'a> {
    pub fn name(&self, layout: &Layout) -> String {
        layout_name(&self.overview.workload.usual_form(layout))
    }

    /// The price of a layout that the page shows.
    pub fn priced(&self, layout: &Layout) -> Option<&'a PricedLayout> {
        let shown = self.overview.shown.iter().find(|shown| self.is_same(&shown.estimate.layout, layout))?;
        Some(&shown.priced)
    }

    pub fn answer(&self, priced: &'a PricedLayout) -> Answer<'a> {
        let overview = self.overview;
        Answer {
            priced,
            original: overview.original.as_ref().and_then(|own| self.priced(&own.layout)),
            limit_mib: overview.limit_bytes / MIB,
            is_first_answer: overview.is_first_answer,
        }
    }

    pub fn is_same(&self, one: &Layout, other: &Layout) -> bool {
        let workload = &self.overview.workload;
        workload.usual_form(one) == workload.usual_form(other)
    }

    /// The time of the last trial of the whole job in this layout.
    pub fn measured_ns(&self, layout: &Layout) -> Option<f64> {
        let own = self.trials.iter().filter(|trial| !trial.cut_down && self.is_same(&trial.layout, layout));
        own.rev().find_map(|trial| match trial.result {
            TrialResult::Measured { time_ms, .. } => Some(time_ms * NS_PER_MS),
            _ => None,
        })
    }
}

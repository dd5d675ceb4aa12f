//! The prices of a table's rows, which may be of several models.

use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, ModelSizes, Workload};
use profile_agent_core::trainers::Relation;

use crate::cost::{Estimate, Refusal};
use crate::note::Note;
use crate::planner::Planner;
use crate::priced::PricedLayout;
use crate::problem::{Problem, Sources};

pub struct TablePrediction {
    /// In the order of the rows.
    pub results: Vec<(Estimate, PricedLayout)>,
    pub is_first_answer: bool,
    /// Those of any row.
    pub unmodelled_flags: Vec<String>,
    pub unrecognised_flags: Vec<String>,
    pub notes: Vec<Note>,
}

/// Each model gets a planner of its own, which learns from that model's runs first.
pub fn predict(sources: &Sources, rows: &[(Workload, Layout)]) -> Result<TablePrediction, Refusal> {
    let mut planners: Vec<(Option<&ModelSizes>, Planner)> = Vec::new();
    let mut results = Vec::with_capacity(rows.len());
    let mut unmodelled = BTreeSet::new();
    let mut unrecognised = BTreeSet::new();
    for (job, layout) in rows {
        // Models without runs of their own all learn the same, and so share a planner.
        let key = Some(&job.model).filter(|model| {
            sources.table.iter().any(|run| run.workload.model.relation_to(model) == Relation::SameModel)
        });
        let place = match planners.iter().position(|(model, _)| *model == key) {
            Some(place) => place,
            None => {
                planners.push((key, Planner::new(Problem::of_job(sources, job.clone())?)));
                planners.len() - 1
            }
        };
        let planner = &planners[place].1;
        let estimate = planner.estimate_for(job, layout)?;
        let priced = PricedLayout::new(&estimate, job, &planner.problem);
        results.push((estimate, priced));
        unmodelled.extend(job.arguments.unpriced());
        unrecognised.extend(job.arguments.unrecognised());
    }

    // The planners share their evidence, and so all their notes but that on their own job's flags.
    let mut notes = planners.first().map(|(_, planner)| planner.problem.notes.clone()).unwrap_or_default();
    notes.retain(|note| !matches!(note, Note::UnmodelledFlags(_) | Note::UnrecognisedFlags(_)));
    let unmodelled_flags = Vec::from_iter(unmodelled);
    if !unmodelled_flags.is_empty() {
        notes.push(Note::UnmodelledFlags(unmodelled_flags.clone()));
    }
    let unrecognised_flags = Vec::from_iter(unrecognised);
    if !unrecognised_flags.is_empty() {
        notes.push(Note::UnrecognisedFlags(unrecognised_flags.clone()));
    }
    let is_first_answer = !sources.table.iter().any(|run| run.has_measurements());
    Ok(TablePrediction { results, is_first_answer, unmodelled_flags, unrecognised_flags, notes })
}

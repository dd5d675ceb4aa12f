//! What the trials so far have taught, and which to run next.

use std::path::Path;

use anyhow::{Result, ensure};
use profile_agent_core::job::{Cluster, Dimension, Layout};
use profile_agent_core::profile::Loaded;
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_formats::mindspeed;
use profile_agent_planner::Planner;
use profile_agent_planner::cost::Estimate;
use profile_agent_planner::search::Space;
use profile_agent_planner::search::cut_down::{SmallRun, mindspeed_runs};

use super::outcome::{Outcome, captured};
use super::store::{Record, Store};
use crate::plan::{self, Request};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Method {
    /// Each run is chosen for what it will teach.
    #[default]
    Adaptive,
    /// MindSpeed's fixed list of up to eight cut-down runs, under its folder names.
    Mindspeed,
}

/// What stays the same from trial to trial.
pub struct Course {
    pub request: Request,
    /// The captures that the request names.
    pub given: Loaded,
    pub space: Space,
    pub room: Cluster,
    pub method: Method,
    /// Measure the script's own layout first.
    pub baseline: bool,
}

pub struct Proposed {
    pub run: SmallRun,
    pub record: Record,
}

impl Course {
    /// The planner, after the trials of an output folder.
    pub fn learn(&self, folder: &Path, records: &[Record]) -> Result<Planner> {
        let mut captures = Loaded { runs: self.given.runs.clone(), warnings: self.given.warnings.clone() };
        let mut request = self.request.clone();
        let mut capacity = None;
        for record in records {
            match record.outcome {
                Some(Outcome::Measured { .. }) => {
                    captures.runs.extend(captured(&Store::place(folder, record)))
                }
                Some(Outcome::OutOfMemory { device_mib }) => capacity = capacity.or(device_mib),
                _ => {}
            }
        }
        if captures.runs.is_empty() {
            request.memory_limit = request.memory_limit.or(capacity.map(|mib| (mib * MIB) as u64));
        }
        let mut problem = plan::gather(&request, &captures)?.problem;
        if captures.runs.len() > self.given.runs.len() {
            problem.adopt_captured_sizes();
        }
        for record in records.iter().filter(|r| matches!(r.outcome, Some(Outcome::OutOfMemory { .. }))) {
            let workload = match record.stands_for {
                Some(_) => record.job.like(&problem.workload),
                None => problem.workload.clone(),
            };
            problem.add_out_of_memory(workload, record.layout.clone());
        }
        Ok(Planner::new(problem))
    }

    pub fn is_cut_down(&self, planner: &Planner) -> bool {
        self.room.devices < planner.problem.workload.cluster.devices
    }

    /// `avoided` are layouts that cannot be run. The last run of a budget goes to confirming the answer.
    pub fn propose(
        &self,
        planner: &Planner,
        records: &[Record],
        avoided: &[Layout],
        is_last: bool,
    ) -> Result<Option<Proposed>> {
        let problem = &planner.problem;
        let is_new =
            |run: &SmallRun| !records.iter().any(|record| record.is_of(run)) && !planner.has_run(run);
        let trial = |estimate: &Estimate, reason: &str| {
            let run = problem.cut_down(&estimate.layout, self.room).ok()?;
            (is_new(&run) && !avoided.contains(&estimate.layout))
                .then(|| self.proposed(planner, records, run, Some(estimate), reason))
        };
        let own = || trial(&planner.own_layout().ok()?, "the script's own layout");
        if self.baseline
            && let Some(own) = own()
        {
            return Ok(Some(own));
        }
        if self.method == Method::Mindspeed {
            let searches_context = self.space[Dimension::Cp].listed().is_none_or(|sizes| sizes != [1]);
            let runs = mindspeed_runs(&problem.workload, self.room, searches_context);
            ensure!(
                !runs.is_empty(),
                "none of MindSpeed's runs can be made: each needs more than 2,048 tokens on a device, and a \
                 layout that is legal on {} devices",
                self.room.devices
            );
            if let Some(run) = runs.into_iter().find(is_new) {
                let name = mindspeed::folder_name(&run.job, &run.layout);
                let mut proposed = self.proposed(planner, records, run, None, "on MindSpeed's list");
                proposed.record.name = name;
                return Ok(Some(proposed));
            }
        }
        let (advice, run) = planner.next_within(&self.space, self.room, avoided, is_new)?;
        let has_answer =
            advice.best_measured.is_some() || self.is_cut_down(planner) && !planner.is_first_answer();
        let confirmation = advice.best.as_ref().filter(|_| !self.is_cut_down(planner));
        let confirmation = confirmation.and_then(|best| trial(best, "it confirms the best layout"));
        let next = advice.next.as_ref().zip(run).filter(|_| self.method == Method::Adaptive);
        Ok(match (next, confirmation) {
            (_, Some(confirmation)) if is_last && !planner.is_first_answer() => Some(confirmation),
            (Some((next, run)), _) => {
                Some(self.proposed(planner, records, run, Some(&next.estimate), &next.reason))
            }
            (None, Some(confirmation)) if !has_answer || self.method == Method::Mindspeed => {
                Some(confirmation)
            }
            _ if has_answer => None,
            // The formulas may be wrong about this device, and only a run can show that.
            _ => own().filter(|_| planner.is_first_answer()).or_else(|| {
                trial(advice.closest.as_ref()?, "nothing seems to fit, and this needs least memory")
            }),
        })
    }

    fn proposed(
        &self,
        planner: &Planner,
        records: &[Record],
        run: SmallRun,
        whole: Option<&Estimate>,
        reason: &str,
    ) -> Proposed {
        let is_whole = run.job == planner.problem.workload;
        let predicted =
            planner.estimate_for(&run.job, &run.layout).ok().filter(|_| !planner.is_first_answer());
        let mut record = Record::new(records, &run, reason);
        record.stands_for = (!is_whole).then(|| whole.map_or(&run.layout, |whole| &whole.layout).clone());
        record.predicted_time_ms = predicted.as_ref().map(|estimate| estimate.step_ns() / NS_PER_MS);
        record.predicted_memory_mib = predicted.as_ref().map(|estimate| estimate.memory_bytes() / MIB);
        Proposed { run, record }
    }
}

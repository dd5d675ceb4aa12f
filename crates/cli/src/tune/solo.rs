//! A tune's runs on single devices: those that time layouts, and those that fill the operator database.

use std::path::Path;

use anyhow::Result;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::Layout;
use profile_agent_operators::{Database, Environment};
use profile_agent_planner::Planner;
use profile_agent_planner::cost::{Estimate, Ground};

use super::policy::TrialPolicy;
use super::progress::{Event, report};
use super::record::TrialRecord;
use super::runner::import_operators;
use super::settings::TrialSettings;
use super::store::TRIALS;
use crate::operator_lists;
use crate::rehearse::Solo;
use crate::screen::{Checks, Finding, Screener, SoloRuns};

/// Solo runs go on until so many of the fastest layouts have had one.
const CONTENDERS: usize = 3;
/// After so many in a row that could not go on, the fault is not the layouts'.
const FAILURES_IN_A_ROW: usize = 2;

pub struct SoloCampaign<'a, 's> {
    pub policy: &'a TrialPolicy,
    pub settings: &'a TrialSettings,
    pub screener: &'a mut Screener<'s>,
    pub folder: &'a Path,
    pub records: &'a [TrialRecord],
}

impl SoloCampaign<'_, '_> {
    /// Makes up to `most` solo runs. Returns whether more would have been worth making.
    pub fn time_layouts(&mut self, checks: &mut Checks, most: usize) -> Result<bool> {
        loop {
            let planner = self.policy.learn_with(self.folder, self.records, checks)?.planner;
            let made: Vec<_> = checks.of(Ground::Solo, &planner.problem.workload).collect();
            let failures = made.iter().rev().take_while(|check| matches!(check.finding, Finding::Unknown(_)));
            if failures.count() >= FAILURES_IN_A_ROW {
                checks.notes.push(format!(
                    "going on without solo runs: {FAILURES_IN_A_ROW} in a row could not go on"
                ));
                return Ok(false);
            }
            let made = made.len();
            let Some(layout) = self.next(&planner, checks, made)? else { return Ok(false) };
            if made >= most {
                return Ok(true);
            }
            // A rehearsal takes no device, and may spare the solo run.
            if !self.screener.check(checks, &planner, &layout)? {
                self.play(checks, &planner, &layout, &[])?;
            }
        }
    }

    /// The fastest contender without a solo run. The script's own layout comes second, so that the gain is over a
    /// time of the same kind.
    fn next(&self, planner: &Planner, checks: &Checks, made: usize) -> Result<Option<Layout>> {
        let (problem, space) = (&planner.problem, &self.policy.space);
        let is_open = |estimate: &Estimate| {
            let has_had_one = checks.find(Ground::Solo, &problem.workload, &estimate.layout).is_some();
            estimate.rests_on.time == Ground::Formulas && estimate.fits(problem.limit_bytes) && !has_had_one
        };
        let may_start =
            |own: &Estimate| !problem.evidence.refusals.rule_out(&problem.workload.usual_form(&own.layout));
        let own = planner.own_layout().ok().filter(|own| made > 0 && is_open(own) && may_start(own));
        let mut contenders = Vec::from_iter(own);
        for found in planner.search(space, CONTENDERS)?.results.iter().take(CONTENDERS) {
            contenders.push(planner.estimate(&found.layout)?);
        }
        Ok(contenders.into_iter().find(is_open).map(|estimate| estimate.layout))
    }

    /// Plays those stages of each rehearsed layout that call operators which the database lacks and that matter.
    pub fn record_missing_operators(&mut self, checks: &mut Checks, database: &Path) -> Result<()> {
        let planner = self.policy.learn_with(self.folder, self.records, checks)?.planner;
        let fitting = checks
            .of(Ground::Rehearsal, &planner.problem.workload)
            .filter(|check| check.finding == Finding::Fits);
        let rehearsed: Vec<_> =
            fitting.filter_map(|check| Some((check.layout.clone(), check.run.clone()?))).collect();
        for (layout, run) in rehearsed {
            let predictor =
                Database::open(database)?.predictor(&Environment::default(), Some(DeviceKind::Npu))?;
            let missing = operator_lists::missing(&run, &predictor);
            let mut stages: Vec<u32> = missing.iter().map(|operator| operator.stage).collect();
            stages.sort_unstable();
            stages.dedup();
            if !missing.is_empty() {
                report(Event::MeasuringOperators { count: missing.len(), layout: &layout });
                // Only some stages are played, so nothing is learnt of the layout.
                self.play(&mut Checks::default(), &planner, &layout, &stages)?;
            }
        }
        Ok(())
    }

    fn play(&self, checks: &mut Checks, planner: &Planner, layout: &Layout, stages: &[u32]) -> Result<()> {
        // Ranks on one CPU would slow each other, and only a first run shows that the job has an accelerator.
        let evidence = &planner.problem.evidence;
        let has_accelerator = evidence.hardware.kind() != DeviceKind::Cpu
            && (evidence.has_times() || evidence.device().is_some());
        let runs = SoloRuns {
            steps: Solo {
                module_steps: self.settings.module_steps.max(2),
                timed_steps: self.settings.timed_steps,
                records_operators: self.settings.database.is_some(),
            },
            devices: if has_accelerator { self.policy.room.devices_per_node as usize } else { 1 },
            folder: self.folder.join(TRIALS).join("solo"),
            time_limit: self.settings.time_limit,
        };
        let folder = self.screener.solo(checks, &planner.problem, layout, stages, &runs)?;
        folder
            .zip(self.settings.database.as_ref())
            .map_or(Ok(()), |(folder, database)| import_operators(&folder, database))
    }
}

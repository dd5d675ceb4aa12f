//! Runs trials until none is worth its cost, or the budget is spent.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_core::profile::median;
use profile_agent_formats::mindspeed;
use profile_agent_planner::cost::Ground;
use profile_agent_script::{Script, TrialScript};

use super::outcome::captured;
use super::policy::{Findings, Method, Proposed, TrialPolicy, failed_layouts};
use super::progress::{Event, report};
use super::record::TrialRecord;
use super::result::{Finished, Stop, Summary};
use super::resume;
use super::runner::TrialRunner;
use super::settings::TrialSettings;
use super::solo::SoloCampaign;
use super::store::Store;
use crate::screen::{Checks, Screener};

/// A script that cannot be given this many layouts in a row cannot be given any.
const REFUSALS: usize = 12;
/// After this many in a row, the cluster is likelier to be at fault than the layouts.
const FAILURES: usize = 3;
/// A trial's stored duration is cut to this, so that a damaged one cannot overflow a sum.
const MAX_SECONDS: f64 = 1e9;

/// For all the trials of a folder, those of earlier starts too.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub runs: usize,
    pub time: Option<Duration>,
}

pub struct Campaign<'a> {
    pub script: &'a Script,
    pub policy: TrialPolicy,
    pub settings: TrialSettings,
    pub budget: Budget,
    pub folder: &'a Path,
    /// Each candidate is rehearsed before it gets a run or is returned.
    pub rehearses: bool,
}

impl Campaign<'_> {
    /// Tells of the next trial, and returns it with its script. Nothing is run or written.
    pub fn preview(&self) -> Result<Option<(TrialRecord, TrialScript)>> {
        let (findings, _) = self.begin()?;
        let job = &findings.planner.problem.workload;
        if let Err(cause) = self.require_nodes() {
            report(Event::Trouble(&cause));
        }
        let mut records = Store::records_in(self.folder)?;
        records.retain(|record| record.outcome.is_some());
        resume::require_same_job(
            self.script,
            &self.settings,
            job,
            &std::path::absolute(self.folder)?,
            &records,
        )?;
        let findings = self.policy.learn(self.folder, &records)?;
        let next = self.next(&findings, &records, &mut failed_layouts(&records))?;
        if let Some((_, script)) = &next {
            report(Event::Changes { changes: &script.changes, permission: &self.settings.permission });
        }
        report(Event::Planned(next.as_ref().map(|(record, _)| record)));
        Ok(next)
    }

    pub fn run(mut self) -> Result<Summary> {
        let (findings, notes) = self.begin()?;
        if self.policy.method == Method::Solo && self.require_nodes().is_err() {
            // Nothing would start the other nodes, so only this one's devices are at hand.
            self.policy.room.devices = self.policy.room.devices_per_node;
        } else if self.budget.runs > 0 {
            self.require_nodes()?;
        }
        let job = &findings.planner.problem.workload;
        let settings = self.settings.clone();
        let mut runner = TrialRunner::open(self.script, &settings, job, self.folder)?;
        let mut screener = Screener::new(self.script, settings.dialect, self.rehearses)?;
        self.screen(&mut screener, &runner.records)?;
        let are_solo_runs_spent = self.run_solo(&mut screener, &runner.records)?;

        let (stopped, avoided) = self.run_trials(&mut runner, &mut screener)?;
        runner.require_result(1)?;
        let mut findings = self.policy.learn(self.folder, &runner.records)?;
        if findings.contest.leader().is_none() && self.rehearses && !runner.records.is_empty() {
            // No trial vouches for the answer, and the trials may have changed which one it is.
            self.screen(&mut screener, &runner.records)?;
            findings = self.policy.learn(self.folder, &runner.records)?;
        }
        let finished = Finished {
            script: self.script,
            dialect: self.settings.dialect,
            space: &self.policy.space,
            findings,
            trials: runner.records,
            rehearsals: self.policy.checks.all,
            avoided,
            stopped: if are_solo_runs_spent && stopped == Stop::Settled { Stop::Runs } else { stopped },
            notes,
        };
        finished.conclude(self.folder)
    }

    /// Rehearses until the best layout is known to start and fit.
    fn screen(&mut self, screener: &mut Screener, records: &[TrialRecord]) -> Result<()> {
        if self.rehearses {
            let mut checks = std::mem::take(&mut self.policy.checks);
            let plan = |checks: &Checks| Ok(self.policy.learn_with(self.folder, records, checks)?.planner);
            screener.settle(&mut checks, &self.policy.space, 1, &plan)?;
            self.policy.checks = checks;
        }
        Ok(())
    }

    /// Takes the solo runs out of the budget, and returns whether that was too small for them.
    fn run_solo(&mut self, screener: &mut Screener, records: &[TrialRecord]) -> Result<bool> {
        let mut checks = std::mem::take(&mut self.policy.checks);
        let Self { policy, settings, folder, .. } = &*self;
        let mut solo = SoloCampaign { policy, settings, screener, folder, records };
        let mut are_spent = false;
        if policy.method == Method::Solo {
            let job_devices =
                policy.learn_with(folder, &[], &checks)?.planner.problem.workload.cluster.devices;
            let kept_for_a_trial = usize::from(policy.room.devices >= job_devices && self.budget.runs > 1);
            are_spent = solo.time_layouts(&mut checks, self.budget.runs - kept_for_a_trial)?;
        } else if let Some(database) = settings.database.as_ref().filter(|_| self.budget.runs > 0) {
            solo.record_missing_operators(&mut checks, database)?;
        }
        let made = checks.all.iter().filter(|check| check.kind == Ground::Solo).count();
        self.budget.runs = self.budget.runs.saturating_sub(made);
        self.policy.checks = checks;
        Ok(are_spent)
    }

    /// Returns why it stopped, and the layouts that cannot be run.
    fn run_trials(
        &mut self,
        runner: &mut TrialRunner,
        screener: &mut Screener,
    ) -> Result<(Stop, Vec<Layout>)> {
        let earlier = runner.records.len();
        let mut unwritable = Vec::new();
        loop {
            let findings = self.policy.learn(self.folder, &runner.records)?;
            let mut avoided = [failed_layouts(&runner.records), unwritable.clone()].concat();
            if self.budget.runs == 0 && self.policy.method != Method::Solo {
                return Ok((Stop::Runs, avoided));
            }
            let known = avoided.len();
            let next = self.next(&findings, &runner.records, &mut avoided)?;
            unwritable.extend_from_slice(&avoided[known..]);
            let time_left = self.budget.time_left(&runner.records);
            let stopped = match next {
                None => Stop::Settled,
                Some(_) if runner.records.len() >= self.budget.runs => Stop::Runs,
                // A second start tries again, since the cause may have passed.
                Some(_) if failures_in_a_row(&runner.records[earlier..]) >= FAILURES => Stop::Failures,
                Some(_) if time_left < usual_time(&runner.records) || time_left.is_zero() => Stop::Minutes,
                Some((record, script)) => {
                    // MindSpeed's runs stand for no layout of the whole job.
                    let is_candidate = findings.planner.check(record.whole_layout()).is_ok()
                        && self.policy.method != Method::Mindspeed;
                    if is_candidate
                        && screener.check(
                            &mut self.policy.checks,
                            &findings.planner,
                            record.whole_layout(),
                        )?
                    {
                        continue;
                    }
                    match runner.run(record, script, time_left)? {
                        Some(record) => {
                            self.export(record)?;
                            continue;
                        }
                        None => Stop::Minutes,
                    }
                }
            };
            return Ok((stopped, avoided));
        }
    }

    /// What is known before any trial, and the notes that the user has been given on that.
    fn begin(&self) -> Result<(Findings, Vec<String>)> {
        if self.budget.runs > 0 && self.policy.method != Method::Solo {
            self.settings.require_reach(self.script)?;
        }
        let findings = self.policy.learn(self.folder, &[])?;
        let mut notes = Vec::new();
        if let Err(cause) = &self.policy.require_baseline(&findings.planner) {
            let event = Event::NoBaseline { cause };
            notes.push(event.to_string());
            report(event);
        }
        Ok((findings, notes))
    }

    fn require_nodes(&self) -> Result<()> {
        let room = self.policy.room;
        self.settings.require_nodes(self.script, room.devices / room.devices_per_node, room.devices_per_node)
    }

    /// Adds to `avoided` each layout that the script cannot be given.
    fn next(
        &self,
        findings: &Findings,
        records: &[TrialRecord],
        avoided: &mut Vec<Layout>,
    ) -> Result<Option<(TrialRecord, TrialScript)>> {
        let runs_left = self.budget.runs_left(records);
        let mut refusals = Vec::new();
        while let Some(Proposed { run, record }) =
            self.policy.propose(findings, records, avoided, runs_left)?
        {
            let layout = record.whole_layout();
            let folder = Store::place(&std::path::absolute(self.folder)?, &record);
            match self.settings.script(self.script, &findings.planner.problem.workload, &run, &folder) {
                Ok(script) => {
                    refusals.iter().for_each(|(layout, cause)| report(Event::PassedOver { layout, cause }));
                    return Ok(Some((record, script)));
                }
                Err(cause) => refusals.push((layout.clone(), cause)),
            }
            if refusals.len() >= REFUSALS || avoided.contains(layout) {
                break;
            }
            avoided.push(layout.clone());
        }
        match refusals.into_iter().next() {
            Some((_, cause)) if !records.iter().any(TrialRecord::is_evidence) => Err(cause),
            _ => Ok(None),
        }
    }

    /// Writes MindSpeed's files for a run of its list.
    fn export(&self, record: &TrialRecord) -> Result<()> {
        let folder = Store::place(self.folder, record);
        if self.policy.method == Method::Mindspeed
            && let (Some(run), Some(parent)) = (captured(&folder), folder.parent())
            && record.stands_for.is_some()
        {
            let mut export = mindspeed::export(&run, false)?;
            export.folder.clone_from(&record.name);
            export.write(parent)?;
        }
        Ok(())
    }
}

impl Budget {
    /// The trials that may still be made, where each takes as long as those before.
    pub fn runs_left(self, records: &[TrialRecord]) -> usize {
        let usual = usual_time(records);
        let in_time =
            if usual.is_zero() { f64::INFINITY } else { self.time_left(records).div_duration_f64(usual) };
        self.runs.saturating_sub(records.len()).min(in_time as usize)
    }

    fn time_left(self, records: &[TrialRecord]) -> Duration {
        let spent = Duration::from_secs_f64(records.iter().map(seconds).sum());
        self.time.map_or(Duration::MAX, |time| time.saturating_sub(spent))
    }
}

fn failures_in_a_row(records: &[TrialRecord]) -> usize {
    records.iter().rev().take_while(|record| !record.is_evidence()).count()
}

fn usual_time(records: &[TrialRecord]) -> Duration {
    let measured = records.iter().filter(|record| record.time_ms().is_some());
    Duration::from_secs_f64(median(measured.map(seconds)).unwrap_or(0.0))
}

fn seconds(record: &TrialRecord) -> f64 {
    record.seconds.clamp(0.0, MAX_SECONDS)
}

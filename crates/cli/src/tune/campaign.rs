//! Runs trials until none is worth its cost, or the budget is spent.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_core::profile::median;
use profile_agent_formats::mindspeed;
use profile_agent_planner::Planner;
use profile_agent_script::{Script, TrialScript};

use super::bench::{Bench, Setup};
use super::course::{Course, Method, Proposed};
use super::outcome::{Outcome, captured};
use super::result::{Stop, Summary};
use super::store::{Record, Store};
use crate::output::{self, printable};

/// A script that cannot be given this many layouts in a row cannot be given any.
const REFUSALS: usize = 12;
/// After this many in a row, the cluster is likelier to be at fault than the layouts.
const FAILURES: usize = 3;

/// For all the trials of a folder, those of earlier starts too.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub runs: usize,
    pub time: Option<Duration>,
}

pub struct Campaign<'a> {
    pub script: &'a Script,
    pub course: Course,
    pub setup: Setup,
    pub budget: Budget,
    pub folder: &'a Path,
}

impl Campaign<'_> {
    /// The next trial and its script. Nothing is run or written.
    pub fn preview(&self) -> Result<Option<(Proposed, TrialScript)>> {
        let mut records = Store::records_in(self.folder)?;
        records.retain(|record| record.outcome.is_some());
        let planner = self.course.learn(self.folder, &records)?;
        self.next(&planner, &records, &mut failed(&records))
    }

    pub fn run(&self) -> Result<Summary> {
        let mut planner = self.course.learn(self.folder, &[])?;
        let mut bench = Bench::open(self.script, &self.setup, &planner.problem.workload, self.folder)?;
        let (mut unwritable, earlier) = (Vec::new(), bench.records.len());
        loop {
            planner = self.course.learn(self.folder, &bench.records)?;
            let mut avoided = [failed(&bench.records), unwritable.clone()].concat();
            let known = avoided.len();
            let next = self.next(&planner, &bench.records, &mut avoided)?;
            unwritable.extend_from_slice(&avoided[known..]);
            let time_left = self.time_left(&bench.records);
            let stop = match next {
                None => Stop::Settled,
                Some(_) if bench.records.len() >= self.budget.runs => Stop::Runs,
                // A second start tries again, since the cause may have passed.
                Some(_) if failures_in_a_row(&bench.records[earlier..]) >= FAILURES => Stop::Failures,
                Some(_) if time_left < usual_time(&bench.records) || time_left.is_zero() => Stop::Minutes,
                Some((next, script)) => match bench.run(next.record, script, time_left)? {
                    Some(record) => {
                        self.keep(record)?;
                        continue;
                    }
                    None => Stop::Minutes,
                },
            };
            bench.require_result(1)?;
            return Summary::conclude(self, &planner, bench.records, avoided, stop);
        }
    }

    /// Adds to `avoided` each layout that the script cannot be given.
    fn next(
        &self,
        planner: &Planner,
        records: &[Record],
        avoided: &mut Vec<Layout>,
    ) -> Result<Option<(Proposed, TrialScript)>> {
        let is_last =
            records.len() + 1 >= self.budget.runs || self.time_left(records) < 2 * usual_time(records);
        let mut refusals: Vec<(Layout, _)> = Vec::new();
        while let Some(proposed) = self.course.propose(planner, records, avoided, is_last)? {
            let Proposed { run, record } = &proposed;
            let layout = record.whole_layout();
            let folder = Store::place(&std::path::absolute(self.folder)?, record);
            match self.setup.script(self.script, &planner.problem.workload, run, &folder) {
                Ok(script) => {
                    for (layout, cause) in refusals {
                        output::note(printable(&format!("passing over {}: {cause:#}", layout.flags())));
                    }
                    return Ok(Some((proposed, script)));
                }
                Err(cause) => refusals.push((layout.clone(), cause)),
            }
            if refusals.len() >= REFUSALS || avoided.contains(layout) {
                break;
            }
            avoided.push(layout.clone());
        }
        match refusals.into_iter().next() {
            Some((_, cause)) if !records.iter().any(Record::taught) => Err(cause),
            _ => Ok(None),
        }
    }

    fn time_left(&self, records: &[Record]) -> Duration {
        let spent =
            Duration::from_secs_f64(records.iter().map(|record| record.seconds.clamp(0.0, 1e9)).sum());
        self.budget.time.map_or(Duration::MAX, |time| time.saturating_sub(spent))
    }

    /// Passes a trial's results on to the other tools that were asked for.
    fn keep(&self, record: &Record) -> Result<()> {
        let folder = Store::place(self.folder, record);
        if self.course.method == Method::Mindspeed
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

fn failed(records: &[Record]) -> Vec<Layout> {
    let failures = records.iter().filter(|record| matches!(record.outcome, Some(Outcome::Failed { .. })));
    failures.map(|record| record.whole_layout().clone()).collect()
}

fn failures_in_a_row(records: &[Record]) -> usize {
    records.iter().rev().take_while(|record| !record.taught()).count()
}

fn usual_time(records: &[Record]) -> Duration {
    let measured = records.iter().filter(|record| matches!(record.outcome, Some(Outcome::Measured { .. })));
    Duration::from_secs_f64(median(measured.map(|record| record.seconds.clamp(0.0, 1e9))).unwrap_or(0.0))
}

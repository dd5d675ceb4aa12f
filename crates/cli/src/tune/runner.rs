//! Runs trials of one script into one folder, and keeps what came of them.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::io::write_whole;
use profile_agent_core::job::Workload;
use profile_agent_operators::{Database, Environment};
use profile_agent_planner::search::cut_down::SmallRun;
use profile_agent_script::{Change, Script, TrialScript};

use super::node::DISTANT_GRACE;
use super::orders::{self, ORDERS, Orders, SCRIPT};
use super::outcome::{captured, judge};
use super::progress::{Event, report};
use super::record::{Outcome, TrialRecord};
use super::resume;
use super::settings::TrialSettings;
use super::store::{Store, write_json};
use super::supplies;
use super::watch::{Ending, watch};
use crate::launch::family::{Family, Interrupted, POLL};
use crate::launch::preload;
use crate::operator_lists::operator_recordings;

/// When this many fail before any has run, the layouts are not to blame.
const FIRST_FAILURES: usize = 2;

pub struct TrialRunner<'a> {
    script: &'a Script,
    settings: &'a TrialSettings,
    store: Store,
    family: Family,
    /// The trials that have been judged, oldest first.
    pub records: Vec<TrialRecord>,
    /// The changes to the trials' scripts that the user has been told of.
    reported: Vec<Change>,
}

impl<'a> TrialRunner<'a> {
    /// Takes up the trials that `folder` holds. One that was cut off counts only if it got its result.
    pub fn open(
        script: &'a Script,
        settings: &'a TrialSettings,
        job: &Workload,
        folder: &Path,
    ) -> Result<Self> {
        preload::library()?;
        let store = Store::open(folder)?;
        let mut records = Store::records_in(store.folder())?;
        for record in records.iter_mut().filter(|record| record.outcome.is_none()) {
            record.outcome = Some(judge(record, &Store::place(store.folder(), record), ""));
            record.outcome.take_if(|outcome| matches!(outcome, Outcome::Failed { .. }));
            store.save(record)?;
        }
        resume::require_same_job(script, settings, job, store.folder(), &records)?;
        store.save_job(&resume::identity(script, job))?;
        // With nothing but failures, the user has come back after mending their cause.
        let has_run = records.iter().any(TrialRecord::is_evidence);
        let (records, void): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| has_run && record.outcome.is_some());
        void.iter().try_for_each(|record| store.discard(record))?;
        if has_run {
            report(Event::Resumed { trials: records.len(), folder });
        }
        Ok(Self { script, settings, store, family: Family::adopt()?, records, reported: Vec::new() })
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    pub fn find(&self, run: &SmallRun) -> Option<&TrialRecord> {
        self.records.iter().find(|record| record.is_of(run))
    }

    /// Runs one trial for `time_left` at most. `None` says that this was not enough.
    pub fn run(
        &mut self,
        mut record: TrialRecord,
        script: TrialScript,
        time_left: Duration,
    ) -> Result<Option<&TrialRecord>> {
        if let Some(signal) = self.family.signal() {
            bail!(interrupted(signal));
        }
        let permission = &self.settings.permission;
        let mut changes = script.changes.clone();
        changes.retain(|change| !self.reported.contains(change));
        report(Event::Changes { changes: &changes, permission });
        self.reported.extend(changes);
        report(Event::Started(&record));
        let folder = Store::place(self.folder(), &record);
        let orders = self.prepare(&record, &script, &folder)?;

        let started = Instant::now();
        let limit = self.settings.time_limit.min(time_left);
        let mut child = self.start(&record, &orders, &folder)?;
        let ending = watch(&mut child, &self.family, &folder, self.settings.steps(), limit);
        let stuck = self.end(&mut child, &orders, &folder);
        record.seconds = started.elapsed().as_secs_f64();
        let outcome = match &ending {
            Ending::Ended(how) => judge(&record, &folder, how),
            Ending::OutOfTime => {
                judge(&record, &folder, &format!("it was stopped at {:.0} s", limit.as_secs_f64()))
            }
            Ending::Interrupted(signal) => bail!(interrupted(*signal)),
        };
        let has_failed = matches!(outcome, Outcome::Failed { .. });
        if has_failed && matches!(ending, Ending::OutOfTime) && time_left < self.settings.time_limit {
            return self.store.discard(&record).map(|()| None);
        }
        record.outcome = Some(outcome);
        self.store.save(&record)?;
        report(Event::Finished { record: &record, folder: &folder });
        if has_failed {
            report(Event::Changes { changes: &script.changes, permission });
        }
        if let Some(database) = &self.settings.database {
            import_operators(&folder, database)?;
        }
        self.records.push(record);
        ensure!(stuck == 0, "{stuck} processes of the trial cannot be killed, and may hold its devices");
        self.require_result(FIRST_FAILURES)?;
        Ok(self.records.last())
    }

    /// Fails when there have been this many trials, and all have failed.
    pub fn require_result(&self, trials: usize) -> Result<()> {
        let has_run = self.records.iter().any(TrialRecord::is_evidence);
        match self.records.last() {
            Some(last) if self.records.len() >= trials && !has_run => bail!(
                "no trial has run. Mend the cause above and start again; the last one's script is {}",
                Store::place(self.folder(), last).join(SCRIPT).display()
            ),
            _ => Ok(()),
        }
    }

    /// Fills the trial's folder with all that its nodes need.
    fn prepare(&self, record: &TrialRecord, script: &TrialScript, folder: &Path) -> Result<Orders> {
        let orders = self.settings.orders(self.script, folder, record.number, record.job.nodes())?;
        self.store.start(record)?;
        write_whole(&folder.join(SCRIPT), &script.bytes, self.script.mode() & 0o750)?;
        supplies::store(folder, &script.supplies)?;
        write_json(&folder.join(resume::CONDITIONS), &script.conditions)?;
        write_json(&folder.join(ORDERS), &orders)?;
        orders::allow_to_run(folder)?;
        Ok(orders)
    }

    fn start(&self, record: &TrialRecord, orders: &Orders, folder: &Path) -> Result<Child> {
        let nodes = record.job.nodes().to_string();
        let launcher = self.settings.launcher.iter().map(|word| word.replace("{nodes}", &nodes).into());
        let own = [orders.own_program.clone().into_os_string(), "trial".into(), folder.into()];
        let words: Vec<OsString> = launcher.chain(own).collect();
        let log = File::create_new(folder.join("launcher.log"))?;
        let mut command = Command::new(&words[0]);
        // In a group of its own, so that Ctrl-C reaches this process alone and is never taken for a failure.
        command.args(&words[1..]).process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        command.spawn().with_context(|| format!("cannot run {}", words[0].display()))
    }

    /// Ends all that is left of a trial, and counts the processes that cannot be ended.
    fn end(&self, child: &mut Child, orders: &Orders, folder: &Path) -> usize {
        orders::call_off(folder);
        if orders.is_launched || orders.has_distant_ranks {
            // A launcher may pass on no signal, but it returns when its nodes have ended their parts.
            let called_off = Instant::now();
            while matches!(child.try_wait(), Ok(None)) && called_off.elapsed() < DISTANT_GRACE {
                thread::sleep(POLL);
            }
        }
        self.family.end()
    }
}

fn interrupted(signal: u8) -> Interrupted {
    Interrupted { signal, afterwards: "the same command goes on from the trials that are done" }
}

pub(super) fn import_operators(folder: &Path, database: &Path) -> Result<()> {
    let Some(run) = captured(folder) else { return Ok(()) };
    let device = &run.representative_rank().header.device;
    let environment = Environment {
        device: device.name.clone().filter(|_| device.kind() != Some(DeviceKind::Cpu)),
        ..Environment::default()
    };
    let mut database = Database::create(database)?;
    let mut new = 0;
    for recording in operator_recordings(folder) {
        match database.import_path(&recording, &environment) {
            Ok(files) => new += files.iter().map(|file| file.new_operators).sum::<u64>(),
            Err(cause) => report(Event::Trouble(&cause)),
        }
    }
    report(Event::OperatorsRecorded(new));
    Ok(())
}

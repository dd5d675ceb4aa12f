//! Runs trials of one script into one folder, and keeps what came of them.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::io::write_whole;
use profile_agent_core::job::Workload;
use profile_agent_core::settings;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_operators::{Database, Environment};
use profile_agent_planner::search::cut_down::SmallRun;
use profile_agent_script::{Change, Dialect, Inputs, Permission, Script, Trial, TrialScript};
use serde_json::{Value, json};

use super::logs::Logs;
use super::node::{self, Orders};
use super::outcome::{Outcome, captured, judge};
use super::store::{PROGRAM, Record, Store, write_json};
use super::watch::{Ending, watch};
use crate::launch::family::{Family, Interrupted};
use crate::launch::preload;
use crate::output::{self, printable};

/// When this many fail before any has run, the layouts are not to blame.
const FIRST_FAILURES: usize = 2;

/// How trials are run.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Starts a command once on each node. `{nodes}` in a word is the trial's number of them.
    pub launcher: Vec<String>,
    /// The variables and arguments that the user gave for the script.
    pub inputs: Inputs,
    pub dialect: Option<Dialect>,
    pub permission: Permission,
    pub module_steps: u64,
    pub timed_steps: u64,
    pub time_limit: Duration,
    pub memory_limit_bytes: Option<u64>,
    /// Trials record their operators into this database.
    pub database: Option<PathBuf>,
}

fn interrupted(signal: u8) -> Interrupted {
    Interrupted { signal, afterwards: "the same command goes on from the trials that are done" }
}

pub struct Bench<'a> {
    script: &'a Script,
    setup: &'a Setup,
    store: Store,
    family: Family,
    /// The trials that have been judged, oldest first.
    pub records: Vec<Record>,
    /// The changes to the trials' scripts that the user has been told of.
    said: Vec<Change>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            launcher: Vec::new(),
            inputs: Inputs::default(),
            dialect: None,
            permission: Permission::Harmless(Vec::new()),
            module_steps: 5,
            timed_steps: 1,
            time_limit: Duration::from_secs(30 * 60),
            memory_limit_bytes: None,
            database: None,
        }
    }
}

impl Setup {
    fn steps(&self) -> u64 {
        self.module_steps + self.timed_steps + u64::from(self.database.is_some())
    }

    /// The script of a trial in `folder`.
    pub fn script(
        &self,
        script: &Script,
        whole: &Workload,
        run: &SmallRun,
        folder: &Path,
    ) -> Result<TrialScript> {
        let (job, is_launched) = (&run.job, !self.launcher.is_empty());
        ensure!(
            !(is_launched && script.starts_its_nodes()),
            "{} reaches its nodes itself, so it takes no --launcher",
            script.path().display()
        );
        script.for_trial(&Trial {
            whole: &whole.model,
            job,
            layout: &run.layout,
            steps: self.steps(),
            folder: &node::folder_of_node(folder, 0),
            is_launched,
            dialect: self.dialect,
            start_folder: &env::current_dir()?,
            permission: &self.permission,
        })
    }

    /// Tells the user what a trial leaves out or redirects.
    pub fn list_changes(&self, changes: &[Change]) {
        if changes.is_empty() {
            return;
        }
        let remedy = match self.permission {
            Permission::Harmless(_) => " (--run-line N lets a line run as written)",
            Permission::AsWritten => "",
        };
        let lines: String =
            changes.iter().map(|change| format!("\n  {}", printable(&change.to_string()))).collect();
        output::note(format_args!("trials differ from the script{remedy}:{lines}"));
    }

    /// Fails where nothing would start the other nodes of a job.
    pub fn require_nodes(&self, script: &Script, nodes: u32, width: u32) -> Result<()> {
        ensure!(
            nodes == 1 || !self.launcher.is_empty() || script.starts_its_nodes(),
            "the trials need {nodes} nodes: give --launcher, as in --launcher 'srun -N{nodes}', or cut them down \
             to this node with --profile-devices {width}"
        );
        Ok(())
    }
}

impl<'a> Bench<'a> {
    /// Takes up the trials that `folder` holds. One that was cut off counts only if it got its result.
    pub fn open(script: &'a Script, setup: &'a Setup, job: &Workload, folder: &Path) -> Result<Self> {
        preload::library()?;
        let store = Store::open(folder, &identity(script, job))?;
        let mut records = Store::records_in(store.folder())?;
        for record in records.iter_mut().filter(|record| record.outcome.is_none()) {
            record.outcome = Some(judge(record, &Store::place(store.folder(), record), ""));
            record.outcome.take_if(|outcome| matches!(outcome, Outcome::Failed { .. }));
            store.save(record)?;
        }
        // With nothing but failures, the user has come back after mending their cause.
        let has_run = records.iter().any(Record::taught);
        let (records, void): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| has_run && record.outcome.is_some());
        void.iter().try_for_each(|record| store.discard(record))?;
        if has_run {
            output::note(format_args!("going on from the {} trials in {}", records.len(), folder.display()));
        }
        Ok(Self { script, setup, store, family: Family::adopt()?, records, said: Vec::new() })
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    pub fn find(&self, run: &SmallRun) -> Option<&Record> {
        self.records.iter().find(|record| record.is_of(run))
    }

    /// Runs one trial for `time_left` at most. `None` says that this was not enough.
    pub fn run(
        &mut self,
        mut record: Record,
        script: TrialScript,
        time_left: Duration,
    ) -> Result<Option<&Record>> {
        if let Some(signal) = self.family.signal() {
            bail!(interrupted(signal));
        }
        let folder = Store::place(self.folder(), &record);
        let TrialScript { bytes, changes, supplies } = script;
        let unsaid: Vec<Change> =
            changes.iter().filter(|change| !self.said.contains(change)).cloned().collect();
        self.setup.list_changes(&unsaid);
        self.said.extend(unsaid);
        let cut = if record.stands_for.is_some() { ", cut down" } else { "" };
        output::note(format_args!(
            "trial {}{cut}: {} ({})",
            record.number,
            record.layout.flags(),
            record.reason
        ));
        self.store.start(&record)?;
        write_whole(&folder.join(node::SCRIPT), &bytes, self.script.mode() & 0o750)?;
        node::store_supplies(&folder, &supplies)?;
        write_json(&folder.join(node::ORDERS), &self.orders(&record)?)?;

        let (started, limit) = (Instant::now(), self.setup.time_limit.min(time_left));
        let mut command = self.command(&record, &folder)?;
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let ending = watch(&mut child, &self.family, &folder, self.setup.steps(), limit);
        let stuck = self.family.end();
        record.seconds = started.elapsed().as_secs_f64();
        let outcome = match &ending {
            Ending::Ended(how) => judge(&record, &folder, how),
            Ending::OutOfTime => {
                judge(&record, &folder, &format!("it was stopped at {:.0} s", limit.as_secs_f64()))
            }
            Ending::Interrupted(signal) => bail!(interrupted(*signal)),
        };
        let has_failed = matches!(outcome, Outcome::Failed { .. });
        if has_failed && matches!(ending, Ending::OutOfTime) && time_left < self.setup.time_limit {
            return self.store.discard(&record).map(|()| None);
        }
        record.outcome = Some(outcome);
        self.store.save(&record)?;
        report(&record, &folder);
        if has_failed {
            self.setup.list_changes(&changes);
        }
        if let Some(database) = &self.setup.database {
            import_operators(&folder, database)?;
        }
        self.records.push(record);
        ensure!(stuck == 0, "{stuck} processes of the trial cannot be killed, and may hold its devices");
        self.require_result(FIRST_FAILURES)?;
        Ok(self.records.last())
    }

    /// Fails when there have been this many trials, and all have failed.
    pub fn require_result(&self, trials: usize) -> Result<()> {
        match self.records.last() {
            Some(last) if self.records.len() >= trials && !self.records.iter().any(Record::taught) => bail!(
                "no trial has run. Mend the cause above and start again; the last one's script is {}",
                Store::place(self.folder(), last).join(node::SCRIPT).display()
            ),
            _ => Ok(()),
        }
    }

    fn orders(&self, record: &Record) -> Result<Orders> {
        let Setup { module_steps, timed_steps, memory_limit_bytes, inputs, .. } = self.setup;
        let own = [
            ("module_steps", Some(module_steps.to_string())),
            ("timed_steps", Some(timed_steps.to_string())),
            ("start_step", Some("0".into())),
            ("stop", Some("1".into())),
            ("run_id", Some(format!("trial{}", record.number))),
            ("memory_limit", memory_limit_bytes.map(|bytes| format!("{bytes}B"))),
            ("operators", self.setup.database.as_ref().map(|_| "1".into())),
        ];
        let mut variables = inputs.variables.clone();
        variables.extend(own.into_iter().filter_map(|(key, value)| Some((settings::variable(key), value?))));
        Ok(Orders {
            working_folder: env::current_dir()?,
            nodes: if self.setup.launcher.is_empty() { 1 } else { record.job.nodes() },
            is_launched: !self.setup.launcher.is_empty(),
            program: self.script.program(),
            arguments: inputs.arguments.clone(),
            variables,
        })
    }

    fn command(&self, record: &Record, folder: &Path) -> Result<Command> {
        let nodes = record.job.nodes().to_string();
        let launcher = self.setup.launcher.iter().map(|word| word.replace("{nodes}", &nodes).into());
        let own = [env::current_exe()?.into_os_string(), "trial".into(), folder.into()];
        let words: Vec<std::ffi::OsString> = launcher.chain(own).collect();
        let log = File::create_new(folder.join("launcher.log"))?;
        let mut command = Command::new(&words[0]);
        // In a group of its own, so that Ctrl-C reaches this process alone and is never taken for a failure.
        command.args(&words[1..]).process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }
}

/// What a second start must share with the first. The layout, paths and the like may change.
fn identity(script: &Script, job: &Workload) -> BTreeMap<String, Value> {
    let mut identity: BTreeMap<String, Value> =
        serde_json::from_value(json!(script.model())).unwrap_or_default();
    identity.insert(PROGRAM.into(), script.program().into());
    identity.insert("the global batch size".into(), job.global_batch_size.into());
    identity.insert("the number of devices".into(), job.cluster.devices.into());
    identity
}

fn import_operators(folder: &Path, database: &Path) -> Result<()> {
    let Some(run) = captured(folder) else { return Ok(()) };
    let device = &run.representative_rank().header.device;
    let environment = Environment {
        device: device.name.clone().filter(|_| device.kind() != Some(DeviceKind::Cpu)),
        ..Environment::default()
    };
    let mut database = Database::create(database)?;
    let recordings =
        folder.read_dir()?.flatten().filter(|entry| entry.file_name().as_bytes().starts_with(b"operators-"));
    let mut new = 0;
    for recording in recordings {
        match database.import_path(&recording.path(), &environment) {
            Ok(files) => new += files.iter().map(|file| file.new_operators).sum::<u64>(),
            Err(cause) => output::note(printable(&format!("{cause:#}"))),
        }
    }
    output::note(format_args!("recorded {new} new operators"));
    Ok(())
}

fn report(record: &Record, folder: &Path) {
    let what = match &record.outcome {
        Some(Outcome::Measured { time_ms, memory_mib, .. }) => {
            let memory = memory_mib.map(|mib| format!(", {}", format_bytes(mib * MIB))).unwrap_or_default();
            format!("{} a step{memory}", format_ns(time_ms * NS_PER_MS))
        }
        Some(Outcome::Failed { cause }) => format!("failed: {cause}.\n{}", Logs::new(folder).ending()),
        _ => "out of memory".to_owned(),
    };
    output::note(format_args!("trial {}, after {:.0} s: {what}", record.number, record.seconds));
}

//! The output folder, from which a second start goes on.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use profile_agent_core::io::{DATA_MODE, read_json, write_whole};
use profile_agent_core::job::{Cluster, Layout, ModelSizes, Workload};
use profile_agent_formats::folder;
use profile_agent_planner::search::cut_down::SmallRun;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::outcome::Outcome;

pub const TRIALS: &str = "trials";
const RECORD: &str = "trial.json";
const JOB: &str = "job.json";
/// The one key that every job's identity has.
pub const PROGRAM: &str = "the program";

/// A workload without its flags, which may hold secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sizes {
    pub model: ModelSizes,
    pub devices: u32,
    pub devices_per_node: u32,
    pub global_batch_size: u32,
}

impl Sizes {
    pub fn of(job: &Workload) -> Self {
        let Cluster { devices, devices_per_node } = job.cluster;
        Self { model: job.model.clone(), devices, devices_per_node, global_batch_size: job.global_batch_size }
    }

    pub fn nodes(&self) -> u32 {
        self.devices.div_ceil(self.devices_per_node.max(1))
    }

    /// These sizes with `job`'s flags.
    pub fn like(&self, job: &Workload) -> Workload {
        Workload {
            model: self.model.or(&job.model),
            cluster: Cluster { devices: self.devices, devices_per_node: self.devices_per_node },
            global_batch_size: self.global_batch_size,
            switches: job.switches.clone(),
        }
    }
}

/// One trial, as its folder keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub number: u32,
    /// Its folder under `trials`.
    pub name: String,
    pub layout: Layout,
    pub job: Sizes,
    /// For a cut-down run, the whole job's layout.
    pub stands_for: Option<Layout>,
    pub reason: String,
    /// Before it ran.
    pub predicted_time_ms: Option<f64>,
    pub predicted_memory_mib: Option<f64>,
    /// `None` until it has been judged.
    pub outcome: Option<Outcome>,
    pub seconds: f64,
}

impl Record {
    /// The trial of `run` that follows `earlier` ones.
    pub fn new(earlier: &[Self], run: &SmallRun, reason: &str) -> Self {
        let number = earlier.iter().map(|record| record.number).max().unwrap_or(0) + 1;
        let Layout { tp, pp, dp, mbs, .. } = run.layout;
        Self {
            number,
            name: format!("{number:02}-tp{tp}-pp{pp}-dp{dp}-mbs{mbs}"),
            layout: run.job.usual_form(&run.layout),
            job: Sizes::of(&run.job),
            stands_for: None,
            reason: reason.to_owned(),
            predicted_time_ms: None,
            predicted_memory_mib: None,
            outcome: None,
            seconds: 0.0,
        }
    }

    /// The layout of the whole job, also where a cut-down run stood for it.
    pub fn whole_layout(&self) -> &Layout {
        self.stands_for.as_ref().unwrap_or(&self.layout)
    }

    /// Whether `run` would repeat this trial.
    pub fn is_of(&self, run: &SmallRun) -> bool {
        run.is_like(&self.job.like(&run.job), &self.layout)
    }
}

pub struct Store {
    folder: PathBuf,
    /// Held for as long as the folder is in use.
    _lock: File,
}

impl Store {
    /// Opens or starts the folder of a job, which `identity` tells from other jobs.
    pub fn open(folder: &Path, identity: &BTreeMap<String, Value>) -> Result<Self> {
        let folder = std::path::absolute(folder)?;
        let trials = folder.join(TRIALS);
        ensure!(!trials.is_symlink(), "{} is a symbolic link: remove it", trials.display());
        let is_ours = |job: BTreeMap<String, Value>| job.contains_key(PROGRAM);
        ensure!(
            !trials.join(JOB).exists() || read_json(&trials.join(JOB)).is_ok_and(is_ours),
            "{} was not written by tune, and would be replaced: choose another folder",
            trials.join(JOB).display()
        );
        folder::prepare(&trials)?;
        let path = trials.join(".lock");
        let mut options = OpenOptions::new();
        options.append(true).create(true).mode(DATA_MODE).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(&path).with_context(|| format!("cannot write {}", path.display()))?;
        // A file system without locks is no reason to refuse.
        if flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(rustix::io::Errno::WOULDBLOCK) {
            bail!("another tune is at work in {}: wait for it, or choose another folder", folder.display());
        }
        let store = Self { folder, _lock: lock };
        if Self::records_in(&store.folder)?.iter().any(Record::taught) {
            store.require_job(identity)?;
        }
        write_json(&trials.join(JOB), identity)?;
        Ok(store)
    }

    fn require_job(&self, identity: &BTreeMap<String, Value>) -> Result<()> {
        let known: BTreeMap<String, Value> = read_json(&self.folder.join(TRIALS).join(JOB))?;
        let Some(name) =
            identity.keys().chain(known.keys()).find(|name| identity.get(*name) != known.get(*name))
        else {
            return Ok(());
        };
        let shown = |value: Option<&Value>| value.map_or("not set".to_owned(), Value::to_string);
        bail!(
            "{} holds the trials of another job: {name} was {} and is now {}. Choose another folder",
            self.folder.display(),
            shown(known.get(name)),
            shown(identity.get(name))
        )
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The trials of an output folder, oldest first.
    pub fn records_in(folder: &Path) -> Result<Vec<Record>> {
        let entries = fs::read_dir(folder.join(TRIALS)).into_iter().flatten().flatten();
        let paths = entries.map(|entry| (entry.file_name(), entry.path().join(RECORD)));
        let read = |(name, path): (std::ffi::OsString, PathBuf)| {
            Ok(Record { name: name.to_string_lossy().into_owned(), ..read_json(&path)? })
        };
        let mut records = paths.filter(|(_, path)| path.is_file()).map(read).collect::<Result<Vec<_>>>()?;
        records.sort_by_key(|record| record.number);
        Ok(records)
    }

    /// Where a trial of an output folder lies.
    pub fn place(folder: &Path, record: &Record) -> PathBuf {
        folder.join(TRIALS).join(&record.name)
    }

    /// Makes a trial's folder, in place of what an earlier attempt left.
    pub fn start(&self, record: &Record) -> Result<()> {
        self.discard(record)?;
        let place = Self::place(&self.folder, record);
        fs::create_dir(&place).with_context(|| format!("cannot create {}", place.display()))?;
        self.save(record)
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        write_json(&Self::place(&self.folder, record).join(RECORD), record)
    }

    pub fn discard(&self, record: &Record) -> Result<()> {
        let place = Self::place(&self.folder, record);
        let has_files = place.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        ensure!(
            !has_files || place.join(RECORD).exists(),
            "{} was not written by tune, and would be replaced: move it, or choose another folder",
            place.display()
        );
        match fs::remove_dir_all(&place) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", place.display()))
            }
            _ => Ok(()),
        }
    }
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    Ok(write_whole(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes(), DATA_MODE)?)
}

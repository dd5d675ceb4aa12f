//! The output folder, from which a second start goes on.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use profile_agent_core::io::{DATA_MODE, read_json, write_whole};
use profile_agent_formats::folder;
use rustix::fs::{FlockOperation, flock};
use serde::Serialize;
use serde_json::Value;

use super::record::TrialRecord;

pub const TRIALS: &str = "trials";
const RECORD: &str = "trial.json";
const JOB: &str = "job.json";
/// The one key that every job's identity has.
pub const PROGRAM: &str = "the program";

/// A job's program, sizes, batch and devices, by name.
pub type Identity = BTreeMap<String, Value>;

pub struct Store {
    folder: PathBuf,
    /// Held for as long as the folder is in use.
    _lock: File,
}

impl Store {
    /// Opens or starts an output folder.
    pub fn open(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder)?;
        let trials = folder.join(TRIALS);
        ensure!(!trials.is_symlink(), "{} is a symbolic link: remove it", trials.display());
        let is_ours = |job: Identity| job.contains_key(PROGRAM);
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
        Ok(Self { folder, _lock: lock })
    }

    /// What tells the job of an output folder from others.
    pub fn job_in(folder: &Path) -> Result<Identity> {
        Ok(read_json(&folder.join(TRIALS).join(JOB))?)
    }

    pub fn save_job(&self, identity: &Identity) -> Result<()> {
        write_json(&self.folder.join(TRIALS).join(JOB), identity)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The trials of an output folder, oldest first.
    pub fn records_in(folder: &Path) -> Result<Vec<TrialRecord>> {
        let entries = fs::read_dir(folder.join(TRIALS)).into_iter().flatten().flatten();
        let paths = entries.map(|entry| (entry.file_name(), entry.path().join(RECORD)));
        let read = |(name, path): (std::ffi::OsString, PathBuf)| {
            Ok(TrialRecord { name: name.to_string_lossy().into_owned(), ..read_json(&path)? })
        };
        let mut records = paths.filter(|(_, path)| path.is_file()).map(read).collect::<Result<Vec<_>>>()?;
        records.sort_by_key(|record| record.number);
        Ok(records)
    }

    /// Where a trial of an output folder lies.
    pub fn place(folder: &Path, record: &TrialRecord) -> PathBuf {
        folder.join(TRIALS).join(&record.name)
    }

    /// Makes a trial's folder, in place of what an earlier attempt left.
    pub fn start(&self, record: &TrialRecord) -> Result<()> {
        self.discard(record)?;
        let place = Self::place(&self.folder, record);
        fs::create_dir(&place).with_context(|| format!("cannot create {}", place.display()))?;
        self.save(record)
    }

    pub fn save(&self, record: &TrialRecord) -> Result<()> {
        write_json(&Self::place(&self.folder, record).join(RECORD), record)
    }

    pub fn discard(&self, record: &TrialRecord) -> Result<()> {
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

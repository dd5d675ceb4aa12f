//! Verdicts that are kept with their captures, so that no layout of a job is rehearsed twice.
//!
//! A verdict is kept under all that its ranks were given. Trainers are checkouts that people edit, so a version
//! number would not tell them apart: a verdict holds while no file that its ranks imported or were pointed to changes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use null_cann::DRIVER_FILE;
use profile_agent_core::capture::find_captures;
use profile_agent_shell::path_of;
use serde::{Deserialize, Serialize};

use super::installation::digest;
use super::job::{Job, Program};
use super::progress::Observer;
use super::request::Request;
use super::verdict::Verdict;
use super::whole;
use crate::launch::family::Family;
use crate::launch::preload;

const FILE: &str = "verdict.json";
/// These differ from one shell to the next, and no trainer reads them. A name matches by its start.
const PASSING_VARIABLES: [&str; 16] = [
    "_",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "TERM",
    "COLORTERM",
    "COLUMNS",
    "LINES",
    "SSH_",
    "TMUX",
    "STY",
    "WINDOW",
    "DISPLAY",
    "XDG_SESSION",
    "DBUS_",
    "VSCODE_",
];
/// A folder that an argument names is looked at as far as this many entries.
const MOST_ENTRIES: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Kept {
    verdict: Verdict,
    sources: Vec<PathBuf>,
    /// Of the sources' sizes and times.
    stamp: String,
}

/// [`whole::rehearse`], whose captures and logs go to a folder of their own under `request.output`. The flag says
/// that the verdict was there already.
pub fn rehearse_or_recall(
    mut request: Request,
    family: &Family,
    observer: Observer<'_>,
) -> Result<(Verdict, bool)> {
    let shelf = std::path::absolute(&request.output)?;
    fs::create_dir_all(&shelf).with_context(|| format!("cannot write to {}", shelf.display()))?;
    let fresh = tempfile::Builder::new().prefix(".new-").tempdir_in(&shelf)?;
    let outputs = fresh.path().join("outputs");
    let job = match whole::job(&request, &outputs) {
        Ok(job) => job,
        Err(cause) => return Ok((Verdict::default().cut_short(&cause), false)),
    };
    let folder = shelf.join(key(&request, &job, &outputs));
    if let Some(verdict) = recall(&folder) {
        return Ok((verdict, true));
    }

    fs::remove_dir_all(&outputs)?;
    request.output = fresh.path().to_owned();
    let mut verdict = whole::rehearse(&request, family, observer)?;
    if verdict.starts.is_some() {
        let mut sources = std::mem::take(&mut verdict.sources);
        sources.retain(|path| path.to_str().is_some());
        let sources = Vec::from_iter(sources);
        let kept = Kept { verdict: verdict.clone(), stamp: stamp(&sources), sources };
        fs::write(fresh.path().join(FILE), serde_json::to_vec(&kept)?)?;
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::rename(fresh.path(), &folder).with_context(|| format!("cannot write {}", folder.display()))?;
    let moved = |path: &PathBuf| folder.join(path.file_name().unwrap_or_default());
    verdict.captures = verdict.captures.iter().map(moved).collect();
    verdict.logs = verdict.logs.as_ref().map(moved);
    Ok((verdict, false))
}

fn recall(folder: &Path) -> Option<Verdict> {
    let kept: Kept = serde_json::from_slice(&fs::read(folder.join(FILE)).ok()?).ok()?;
    let captures = find_captures(&[folder.to_owned()]).unwrap_or_default();
    (stamp(&kept.sources) == kept.stamp).then(|| Verdict {
        captures,
        logs: Some(folder.to_owned()),
        ..kept.verdict
    })
}

fn key(request: &Request, job: &Job, outputs: &Path) -> String {
    let mut variables = job.variables.clone();
    variables
        .retain(|name, _| !PASSING_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)));
    let command = (&job.python, &job.program, job.arguments.words(), &job.folder, job.cluster, &job.ranks);
    let device = (request.device(), request.limit_bytes(), request.solo);
    let wishes = (
        request.vocab_size,
        request.sample_length,
        request.depth,
        request.describes_layers,
        request.stops_when_over,
    );
    let given = format!("{command:?} {variables:?} {device:?} {wishes:?}");
    // Each rehearsal has its own place for what the job writes.
    let outputs = format!("{:?}", outputs.as_os_str());
    digest(given.replace(outputs.trim_matches('"'), "") + &stamp(&named_files(job, &outputs)))
}

/// This program's own files, and those that the job's arguments name: its program, its tokenizer, its dataset.
fn named_files(job: &Job, outputs: &str) -> Vec<PathBuf> {
    let own = [std::env::current_exe().ok(), preload::library().ok(), preload::companion(DRIVER_FILE).ok()];
    let mut files: BTreeSet<PathBuf> = own.into_iter().flatten().collect();
    let program = match &job.program {
        Program::File(file) => std::slice::from_ref(file),
        Program::Words(words) => words,
    };
    for word in
        program.iter().chain(&job.arguments.words()).filter(|word| !word.contains(outputs.trim_matches('"')))
    {
        let value = word.rsplit('=').next().unwrap_or_default();
        let path = job.folder.join(path_of(value));
        if path.is_file() {
            files.insert(path);
        } else if path.is_dir() && !value.is_empty() {
            files.extend(files_in(&path, OsStr::new("")));
        } else if let Some((folder, prefix)) =
            path.parent().zip(path.file_name()).filter(|_| value.contains('/'))
        {
            // Megatron names a dataset by the start of its files' names.
            files.extend(files_in(folder, prefix));
        }
    }
    files.into_iter().collect()
}

fn files_in(folder: &Path, prefix: &OsStr) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten().take(MOST_ENTRIES);
    let named =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_encoded_bytes()));
    named.map(|entry| entry.path()).filter(|path| path.is_file()).collect()
}

fn stamp(files: &[PathBuf]) -> String {
    let of_file =
        |path: &PathBuf| path.metadata().ok().map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
    digest(format!("{:?}", files.iter().map(|path| (path, of_file(path))).collect::<Vec<_>>()))
}

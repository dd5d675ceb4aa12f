//! The files and folders that each node's folder starts with.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use profile_agent_core::io::write_whole;
use profile_agent_formats::folder::prepare;
use profile_agent_script::Supplies;
use walkdir::WalkDir;

pub const FOLDER: &str = "supplies";
/// Copies of scripts may be run, and may hold secrets.
const MODE: u32 = 0o700;

pub fn store(trial: &Path, supplies: &Supplies) -> Result<()> {
    let root = trial.join(FOLDER);
    for name in &supplies.folders {
        prepare(&root.join(name))?;
    }
    for (name, content) in &supplies.files {
        let path = root.join(name);
        prepare(path.parent().unwrap_or(&root))?;
        write_whole(&path, content, MODE)?;
    }
    Ok(())
}

/// Each node gets its own copy, since its script may change the files.
pub fn copy_to_node(trial: &Path, node_folder: &Path) -> Result<()> {
    let root = trial.join(FOLDER);
    if !root.exists() {
        return Ok(());
    }
    for entry in WalkDir::new(&root).min_depth(1) {
        let entry = entry?;
        let copy = node_folder.join(entry.path().strip_prefix(&root)?);
        if entry.file_type().is_dir() {
            prepare(&copy)?;
        } else {
            fs::copy(entry.path(), &copy).with_context(|| format!("cannot write {}", copy.display()))?;
        }
    }
    Ok(())
}

/// What a file in a node's folder held before the trial began.
pub fn original_content(trial: &Path, file: &Path) -> Option<Vec<u8>> {
    let in_node: std::path::PathBuf = file.strip_prefix(trial).ok()?.iter().skip(1).collect();
    fs::read(trial.join(FOLDER).join(in_node)).ok()
}

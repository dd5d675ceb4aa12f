//! Which files the user means by the paths they give.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::{EXTENSION, Error};

/// Deep enough for `out/trial-3/node-0`.
const MAX_DEPTH: usize = 3;
const SAMPLE_RANKS: u64 = 32;
const SAMPLE_FILES: usize = 128;

/// The captures in or below each folder, and each file named outright; none twice.
pub fn find_captures(paths: &[PathBuf]) -> Result<Vec<PathBuf>, Error> {
    let mut found = Vec::new();
    for path in paths {
        let unreadable = |cause| Error::Io { path: path.clone(), cause };
        if !fs::metadata(path).map_err(unreadable)?.is_dir() {
            found.push(path.clone());
            continue;
        }
        let before = found.len();
        walk(path, &mut found);
        if found.len() == before {
            let other =
                fs::read_dir(path).map_err(unreadable)?.flatten().map(|entry| entry.file_name()).min();
            let other = other.map(|name| name.to_string_lossy().into_owned());
            return Err(Error::NoCaptures { folder: path.clone(), other });
        }
    }
    found.sort();
    let mut seen = BTreeSet::new();
    found.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
    Ok(found)
}

/// The newest captures of a few ranks that are spread over a job, and so over its pipeline stages.
pub fn sample_captures(folder: &Path, world_size: u32) -> Result<Vec<PathBuf>, Error> {
    let (last, gaps) = (u64::from(world_size.max(1)) - 1, SAMPLE_RANKS - 1);
    let ranks: BTreeSet<u64> = (0..=gaps).map(|place| place * last / gaps).collect();
    let named = |path: PathBuf| {
        let mut parts = path.file_name()?.to_str()?.strip_prefix("rank")?.split('-').map(str::parse::<u64>);
        let (rank, started) = (parts.next()?.ok()?, parts.next()?.ok()?);
        Some((!ranks.contains(&rank), Reverse(started), path))
    };
    let mut found: Vec<_> = find_captures(&[folder.to_owned()])?.into_iter().filter_map(named).collect();
    found.sort();
    // Where only some ranks measure, those may be other ones.
    let wanted = found.iter().filter(|(is_other, ..)| !is_other).count().max(SAMPLE_RANKS as usize);
    Ok(found.into_iter().take(wanted.min(SAMPLE_FILES)).map(|(.., path)| path).collect())
}

fn walk(folder: &Path, found: &mut Vec<PathBuf>) {
    // A folder of someone else's, such as lost+found, is no reason to refuse the rest.
    for entry in WalkDir::new(folder).follow_links(true).max_depth(MAX_DEPTH + 1).into_iter().flatten() {
        let is_capture = entry.path().extension().is_some_and(|e| e.eq_ignore_ascii_case(EXTENSION));
        if is_capture && entry.file_type().is_file() {
            found.push(entry.into_path());
        }
    }
}

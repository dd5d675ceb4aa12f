//! Which files the user means by the paths they give.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{EXTENSION, Error};

/// Deep enough for `out/trial-3/node-0`, and a bound on link loops.
const MAX_DEPTH: usize = 3;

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
        walk(path, 0, &mut found).map_err(unreadable)?;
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

fn walk(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|e| e.eq_ignore_ascii_case(EXTENSION)) && path.is_file() {
            found.push(path);
        } else if depth < MAX_DEPTH && path.is_dir() {
            // A folder of someone else's, such as lost+found, is no reason to refuse the rest.
            let _ = walk(&path, depth + 1, found);
        }
    }
    Ok(())
}

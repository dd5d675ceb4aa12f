//! What a trial printed, wherever in its folder that went.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use profile_agent_core::capture::EXTENSION;
use walkdir::WalkDir;

use super::exhaustion::{self, Exhaustion};
use super::supplies;
use crate::output::printable;

/// How much of each log's end is searched. Every rank adds its own trace after a failure.
const SEARCHED_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 7;
/// Files with these are no logs.
const OTHER_EXTENSIONS: [&str; 6] = [EXTENSION, "sh", "py", "json", "csv", "gz"];
const SHOWN_LINES: usize = 25;

pub struct Logs {
    trial: PathBuf,
    /// With their sizes.
    files: Vec<(PathBuf, u64)>,
    pub captures: usize,
    /// Of all files, so that it grows while the trial does anything.
    pub bytes: u64,
}

impl Logs {
    pub fn new(trial: &Path) -> Self {
        let mut logs = Self { trial: trial.to_owned(), files: Vec::new(), captures: 0, bytes: 0 };
        let entries = WalkDir::new(trial).max_depth(MAX_DEPTH).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != supplies::FOLDER).flatten() {
            let Some(file) = entry.metadata().ok().filter(fs::Metadata::is_file) else { continue };
            let extension = entry.path().extension().unwrap_or_default();
            logs.bytes += file.len();
            logs.captures += usize::from(extension == EXTENSION);
            if !OTHER_EXTENSIONS.iter().any(|other| extension == *other) {
                logs.files.push((entry.into_path(), file.len()));
            }
        }
        logs
    }

    fn texts(&self) -> impl Iterator<Item = (&Path, String)> {
        self.files.iter().filter_map(|(path, size)| {
            let bytes = self.new_end(path, *size).ok()?;
            Some((path.as_path(), String::from_utf8_lossy(&bytes).into_owned()))
        })
    }

    /// The end of a file, without what it held before the trial. A log that the script appends to and
    /// reads starts as a copy of the user's, with the errors of their earlier runs.
    fn new_end(&self, path: &Path, size: u64) -> io::Result<Vec<u8>> {
        let mut file = File::open(path)?;
        let original = supplies::original_content(&self.trial, path).unwrap_or_default();
        let mut bytes = Vec::new();
        (&file).take(original.len() as u64).read_to_end(&mut bytes)?;
        let inherited = if bytes == original { original.len() as u64 } else { 0 };
        bytes.clear();
        file.seek(SeekFrom::Start(size.saturating_sub(SEARCHED_BYTES).max(inherited)))?;
        file.take(SEARCHED_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The trainer's own report that it ran out of memory, where a log has one.
    pub fn exhaustion(&self) -> Option<Exhaustion> {
        let reports = self.texts().filter_map(|(_, text)| exhaustion::find(&text));
        reports.max_by_key(|report| report.device_bytes.is_some())
    }

    /// The end of the log that says most about a failure. A launcher's own report comes last and
    /// hides the cause, so the first error is shown too.
    pub fn ending(&self) -> String {
        let telling = |(_, text): &(&Path, String)| (text.lines().any(names_error), text.len());
        let Some((path, text)) = self.texts().filter(|(_, text)| !text.trim().is_empty()).max_by_key(telling)
        else {
            return "It printed nothing.".to_owned();
        };
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        let (earlier, last) = lines.split_at(lines.len().saturating_sub(SHOWN_LINES));
        let quoted =
            |line: &&str| format!("\n  | {}", printable(&line.chars().take(300).collect::<String>()));
        let first = earlier.iter().find(|line| names_error(line)).map(quoted);
        format!(
            "{}The end of {}:{}",
            first.map(|line| format!("The first error:{line}\n")).unwrap_or_default(),
            path.display(),
            last.iter().map(quoted).collect::<String>()
        )
    }
}

fn names_error(line: &str) -> bool {
    ["Error: ", "Exception: ", ": error: ", "profiling is off"].iter().any(|words| line.contains(words))
}

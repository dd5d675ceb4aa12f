//! What a trial printed, wherever in its folder that went.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use profile_agent_core::capture::EXTENSION;
use profile_agent_core::units::parse_size;

use super::node::SUPPLIES;
use crate::output::printable;

/// How much of each log's end is searched. Every rank adds its own trace after a failure.
const SEARCHED_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 5;
const SHOWN_LINES: usize = 25;

/// PyTorch's words on each device, CANN's code for a failed allocation, and the C++ and Python runtimes'.
const EXHAUSTED: [&str; 8] = [
    "OutOfMemoryError",
    "NPU out of memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "can't allocate memory",
    "EL0004",
    "std::bad_alloc",
    "\nMemoryError",
];

pub struct Logs {
    /// With their sizes.
    files: Vec<(PathBuf, u64)>,
    pub captures: usize,
    /// Of all files, so that it grows while the trial does anything.
    pub bytes: u64,
}

impl Logs {
    pub fn new(folder: &Path) -> Self {
        let mut logs = Self { files: Vec::new(), captures: 0, bytes: 0 };
        logs.walk(folder, 0);
        logs.files.sort();
        logs
    }

    fn walk(&mut self, folder: &Path, depth: usize) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (path, Ok(file)) = (entry.path(), entry.metadata()) else { continue };
            let extension = path.extension().unwrap_or_default();
            if file.is_dir() && depth < MAX_DEPTH && entry.file_name() != SUPPLIES {
                self.walk(&path, depth + 1);
            } else if file.is_file() {
                self.bytes += file.len();
                self.captures += usize::from(extension == EXTENSION);
                if ![EXTENSION, "sh", "json", "csv", "gz"].iter().any(|other| extension == *other) {
                    self.files.push((path, file.len()));
                }
            }
        }
    }

    fn texts(&self) -> impl Iterator<Item = (&Path, String)> {
        self.files.iter().filter_map(|(path, size)| {
            let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
            file.seek(SeekFrom::Start(size.saturating_sub(SEARCHED_BYTES))).ok()?;
            file.take(SEARCHED_BYTES).read_to_end(&mut bytes).ok()?;
            Some((path.as_path(), String::from_utf8_lossy(&bytes).into_owned()))
        })
    }

    pub fn show_exhaustion(&self) -> bool {
        self.texts().any(|(_, text)| EXHAUSTED.iter().any(|words| text.contains(words)))
    }

    /// From `NPU 0; 60.97 GiB total capacity` or `has a total capacity of 79.11 GiB`.
    pub fn device_bytes(&self) -> Option<u64> {
        self.texts().find_map(|(_, text)| {
            let (before, after) = text.split_once(" total capacity")?;
            let size = match after.strip_prefix(" of ") {
                Some(rest) => &rest[..rest.find("iB")? + 2],
                None => before.rsplit(';').next()?,
            };
            parse_size(size).ok()
        })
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

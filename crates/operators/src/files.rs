//! Finding and opening what profilers wrote.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use profile_agent_core::io::{InputError, decode};
use walkdir::WalkDir;

use crate::calls::Profile;
use crate::operator::Operator;
use crate::source::Source;
use crate::{kernel_details, trace};

/// `torch.profiler` starts a trace with these, and lists the devices before the events.
const TRACE_MARKS: [&str; 2] = ["\"schemaVersion\"", "\"deviceProperties\""];

impl Profile {
    /// Reads a `kernel_details.csv` or a PyTorch trace, plain or gzipped, whatever its name.
    pub fn read(path: &Path) -> Result<Self, InputError> {
        let mut profile = Self::default();
        profile.device = read_calls(path, true, |operator, duration_us| profile.add(operator, duration_us))?;
        Ok(profile)
    }

    /// Each call's operator in order, from a file that need not have durations.
    pub fn read_operators(path: &Path) -> Result<Vec<Operator>, InputError> {
        let mut operators = Vec::new();
        read_calls(path, false, |operator, _| operators.push(operator))?;
        Ok(operators)
    }
}

/// Visits each call with its microseconds, and returns the device's name.
fn read_calls(
    path: &Path,
    needs_times: bool,
    visit: impl FnMut(Operator, f64),
) -> Result<String, InputError> {
    let unreadable = |error: io::Error| InputError::new(path, format!("cannot read: {error}"));
    let source = Source::of(path).map_err(unreadable)?;
    if !is_json(&source.head().map_err(unreadable)?) {
        return kernel_details::parse(path, || source.open(), needs_times, visit);
    }
    // A trace's events refer to each other, so it is read whole.
    let mut bytes = Vec::new();
    source.open().and_then(|mut all| all.read_to_end(&mut bytes)).map_err(unreadable)?;
    let text = decode(&bytes).map_err(|cause| InputError::new(path, cause))?;
    drop(bytes);
    trace::parse(path, &text, visit)
}

/// A table's title may start with a bracket too.
fn is_json(text: &str) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    start.starts_with('{') || start == "[{" || start == "[]"
}

/// Every `kernel_details*.csv` and PyTorch trace under a folder, in order of path; or the file itself.
/// Links to folders are not followed.
pub fn find_profiles(path: &Path) -> Result<Vec<PathBuf>, InputError> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = Vec::new();
    for entry in WalkDir::new(path).sort_by_file_name() {
        let entry = entry.map_err(|error| {
            let folder = error.path().unwrap_or(path).to_owned();
            InputError::new(&folder, format!("cannot read: {}", io::Error::from(error).kind()))
        })?;
        if entry.path().is_file() && is_profile(entry.path()) {
            found.push(entry.into_path());
        }
    }
    Ok(found)
}

fn is_profile(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.trim_end_matches(".gz");
    let starts_as_trace = || {
        let head = Source::File(path).head().unwrap_or_default();
        TRACE_MARKS.iter().all(|mark| head.contains(mark))
    };
    let is_kernel_table = name.replace('-', "_").contains("kernel_details") && name.ends_with(".csv");
    is_kernel_table || name.ends_with(".pt.trace.json") || (name.ends_with(".json") && starts_as_trace())
}

//! Finding and opening what profilers wrote.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use profile_agent_core::io::{InputError, decode};
use profile_agent_core::units::format_bytes;
use walkdir::WalkDir;

use crate::calls::Profile;
use crate::operator::Operator;
use crate::{kernel_details, trace};

/// The limit on one file, after unpacking.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
/// `torch.profiler` starts a trace with these, and lists the devices before the events.
const TRACE_MARKS: [&str; 2] = ["\"schemaVersion\"", "\"deviceProperties\""];
const GZIP_MARK: &[u8] = b"\x1f\x8b";
const HEAD_BYTES: u64 = 4096;

impl Profile {
    /// Reads a `kernel_details.csv` or a PyTorch trace, plain or gzipped, whatever its name.
    pub fn read(path: &Path) -> Result<Self, InputError> {
        Self::parse(path, true)
    }

    /// As [`Profile::read`], for a file that need not have durations.
    pub fn read_operators(path: &Path) -> Result<Vec<Operator>, InputError> {
        Ok(Self::parse(path, false)?.calls.into_iter().map(|(operator, _)| operator).collect())
    }

    fn parse(path: &Path, needs_times: bool) -> Result<Self, InputError> {
        let too_large = || {
            let limit = format_bytes(MAX_FILE_BYTES as f64);
            InputError::new(path, format!("over the limit of {limit}: profile fewer steps"))
        };
        if fs::metadata(path).is_ok_and(|metadata| metadata.len() > MAX_FILE_BYTES) {
            return Err(too_large());
        }
        let bytes = unpack(path, MAX_FILE_BYTES + 1).map_err(|error| unreadable(path, &error))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(too_large());
        }
        let text = decode(&bytes).map_err(|cause| InputError::new(path, cause))?;
        drop(bytes);
        if is_json(&text) {
            trace::parse(path, &text)
        } else {
            kernel_details::parse(path, &text, needs_times)
        }
    }
}

/// A table's title may start with a bracket too.
fn is_json(text: &str) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    start.starts_with('{') || start == "[{" || start == "[]"
}

fn unreadable(path: &Path, error: &io::Error) -> InputError {
    InputError::new(path, format!("cannot read: {error}"))
}

fn unpack(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut bytes = Vec::new();
    if file.fill_buf()?.starts_with(GZIP_MARK) {
        MultiGzDecoder::new(file).take(max_bytes).read_to_end(&mut bytes)?;
    } else {
        file.take(max_bytes).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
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
        let head = unpack(path, HEAD_BYTES).unwrap_or_default();
        TRACE_MARKS.iter().all(|mark| String::from_utf8_lossy(&head).contains(mark))
    };
    let is_kernel_table = name.replace('-', "_").contains("kernel_details") && name.ends_with(".csv");
    is_kernel_table || name.ends_with(".pt.trace.json") || (name.ends_with(".json") && starts_as_trace())
}

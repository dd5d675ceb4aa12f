//! One rank played once: what it is told, and what it leaves in its folder. `play.py` is the other side.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context, Result};
use null_cann::{Dtype, Report, Settings, UnknownRead};
use profile_agent_core::capture::Step;
use profile_agent_core::capture::{Capture, find_captures};
use profile_agent_core::settings::variable;
use serde::{Deserialize, Serialize};

use super::verdict::{Layer, LengthSource};

pub const FOLDER_VARIABLE: &str = "PROFILE_AGENT_REHEARSAL";
pub const LOG_FILE: &str = "log";
/// Enough of a log's end to hold a refusal.
const LAST_LINES: usize = 6;

pub struct Play {
    pub rank: u32,
    pub folder: PathBuf,
    pub instructions: Instructions,
    pub driver: Settings,
}

#[derive(Clone, Debug, Serialize)]
pub struct Instructions {
    pub vocab_size: Option<u32>,
    pub sample_length: Option<u32>,
    /// Shared by the ranks of one round.
    pub samples_folder: PathBuf,
    pub describes_layers: bool,
    pub steps: u64,
    pub last_part: Part,
}

/// The parts of a play, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The model, the optimizer and the data loaders.
    Build,
    /// As much as leaves the files and the shapes that other ranks need from rank 0.
    Supplies,
    /// The steps and the evaluation.
    Steps,
    WorstRouting,
}

/// How far a rank has come. Peaks count from the start of the process until the second step has ended,
/// and from then on for each part alone.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub imported: bool,
    pub compiling: bool,
    pub steps: u32,
    /// A Megatron job tells it.
    pub stage: Option<u32>,
    /// Later stages can find their samples, and the shapes that this one sends.
    pub has_supplied: bool,
    /// It has done what it was told to. Only the worst routing may follow.
    pub has_finished: bool,
    pub routes: bool,
    /// A solo rank has waited for integers that only a peer has.
    pub has_awaited_integers: bool,
    pub first_step: Option<Memory>,
    pub second_step: Option<Memory>,
    pub evaluation: Option<Memory>,
    pub worst_case: Option<Memory>,
    pub micro_batches: Option<MicroBatches>,
    pub sample_length: Option<SampleLength>,
    pub notes: Vec<String>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Memory {
    pub allocated_bytes: u64,
    pub peak_bytes: u64,
    pub peak_reserved_bytes: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct MicroBatches {
    pub played: u32,
    pub whole: u32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct SampleLength {
    pub tokens: u32,
    pub source: LengthSource,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Failure {
    pub fault: Fault,
    pub words: String,
    pub missing_module: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// It would happen on a device too.
    Trainer,
    /// The device's memory ran out.
    Memory,
    Rehearsal,
    Unknown,
}

/// What a rank that has ended left behind.
pub struct Outcome {
    pub rank: u32,
    /// Its `failure` is set exactly when the rank did not get as far as it was told to.
    pub state: State,
    pub report: Report,
    pub capture: Option<Capture>,
    pub layers: Option<Vec<Layer>>,
    /// The files of the modules that it imported.
    pub sources: Vec<PathBuf>,
    pub folder: PathBuf,
}

impl Play {
    /// Writes the instructions, and returns the variables that lead the rank to them.
    pub fn prepare(&self) -> Result<BTreeMap<String, String>> {
        let text = |path: &Path| {
            path.to_str().map(str::to_owned).with_context(|| format!("{} is not UTF-8", path.display()))
        };
        let mut variables = BTreeMap::from([
            (FOLDER_VARIABLE.to_owned(), text(&self.folder)?),
            (variable("output"), text(&self.folder)?),
        ]);
        let driver = Settings { report: Some(self.folder.join("driver-live.json")), ..self.driver.clone() };
        for (name, value) in driver.variables() {
            variables.insert(name.to_owned(), text(value.as_ref())?);
        }
        fs::create_dir_all(&self.folder)?;
        fs::write(self.folder.join("instructions.json"), serde_json::to_vec(&self.instructions)?)?;
        Ok(variables)
    }

    pub fn outcome(&self, status: ExitStatus) -> Outcome {
        let log = self.folder.join(LOG_FILE);
        let mut state = State::read(&self.folder);
        let report = Report::read(&self.folder.join("driver.json")).unwrap_or_default();
        let captures = find_captures(std::slice::from_ref(&self.folder)).unwrap_or_default();
        let capture = captures.last().and_then(|path| Capture::read(path).ok());

        if let Some(capture) = &capture {
            state.fill_from(capture);
        }
        let layers = fs::read(self.folder.join("layers.json")).ok();
        let layers = layers.and_then(|bytes| serde_json::from_slice(&bytes).ok());

        let failure = if let Some(words) = &report.failure {
            Some(Failure::new(Fault::Rehearsal, format!("the null driver failed: {words}")))
        } else if state.has_finished {
            None
        } else {
            let failure = state.failure.take().unwrap_or_else(|| unexplained_end(&state, status, &log));
            Some(failure.doubted_by(&report, state.has_awaited_integers))
        };
        state.failure = failure;
        let listed = fs::read(self.folder.join("sources")).unwrap_or_default();
        let sources = listed.split(|byte| *byte == 0).map(|name| OsStr::from_bytes(name).into()).collect();
        Outcome { rank: self.rank, state, report, capture, layers, sources, folder: self.folder.clone() }
    }
}

impl State {
    pub fn read(folder: &Path) -> Self {
        let bytes = fs::read(folder.join("state.json")).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// On a CPU, only the agent counts memory.
    fn fill_from(&mut self, capture: &Capture) {
        let after = |steps: &[Step]| {
            let peak_bytes = steps.iter().filter_map(|step| step.peak_bytes).max()?;
            Some(Memory {
                allocated_bytes: steps.last()?.allocated_bytes?,
                peak_bytes,
                peak_reserved_bytes: 0,
            })
        };
        self.first_step = self.first_step.or(capture.steps.get(..1).and_then(after));
        self.second_step = self.second_step.or(after(&capture.steps).filter(|_| capture.steps.len() > 1));
    }
}

impl Failure {
    pub fn new(fault: Fault, words: String) -> Self {
        Self { fault, words, missing_module: None }
    }

    /// A trainer that was handed values which nobody computed may have died of those.
    fn doubted_by(self, report: &Report, has_awaited_integers: bool) -> Self {
        if self.fault == Fault::Rehearsal {
            return self;
        }
        if let Some(operators) = uncomputed_operators(report) {
            let cause =
                format!("the job needs results of {operators}, which the null driver does not compute");
            return Self::new(Fault::Rehearsal, format!("{cause}: {}", self.words));
        }
        if has_awaited_integers && self.fault == Fault::Trainer {
            return Self::new(
                Fault::Unknown,
                format!("it had awaited integers from a peer, and then: {}", self.words),
            );
        }
        // Sizes and counts have these types. Losses and flags, which every job reads, have others.
        let may_be_size = |read: &&UnknownRead| matches!(read.dtype, Dtype::Int32 | Dtype::Int64);
        match report.unknown_reads.iter().find(may_be_size).filter(|_| self.fault == Fault::Trainer) {
            Some(read) => {
                let cause = format!("it had read zeroes for integers from {}", read.operator);
                Self::new(Fault::Unknown, format!("{cause}, and then: {}", self.words))
            }
            None => self,
        }
    }
}

/// The operators whose integer results the job read, although they were not computed.
pub fn uncomputed_operators(report: &Report) -> Option<String> {
    let mut names: Vec<&str> = report.missing_values().iter().map(|read| read.operator.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| names.join(", "))
}

/// A rank that ended early with no exception: by a signal, or by `sys.exit` as an argument parser does.
fn unexplained_end(state: &State, status: ExitStatus, log: &Path) -> Failure {
    let log = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<&str> = log.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    let last_lines = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
    match status.code() {
        None => {
            Failure::new(Fault::Unknown, format!("the process was ended by {status}, after:\n{last_lines}"))
        }
        Some(0) => Failure::new(
            Fault::Unknown,
            format!(
                "the job ended after {} of the two optimizer steps that show its steady peak",
                state.steps
            ),
        ),
        // A shell gives these for a command that it cannot start, and for one that a signal ended.
        Some(126..) => Failure::new(Fault::Unknown, format!("{status}, after:\n{last_lines}")),
        Some(_) => {
            // This is how argparse refuses, after its long usage.
            let refusal =
                lines.iter().rfind(|line| line.contains(": error: ")).map(|line| (*line).to_owned());
            Failure::new(Fault::Trainer, refusal.unwrap_or(format!("{status}, after:\n{last_lines}")))
        }
    }
}

//! Works out what a script would start, from its syntax tree alone. Nothing is ever executed: what
//! only running could tell becomes an [`Unknown`], and so does all that derives from it.

#![forbid(unsafe_code)]

mod arithmetic;
mod builtins;
mod conditions;
mod control;
mod document;
mod environments;
mod expand;
mod inputs;
mod own_name;
mod parameters;
mod pattern;
mod programs;
mod simple;
mod sinks;
mod source;
mod state;
mod steps;
mod survey;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

pub use document::{Document, bytes_of, chars_of, path_of, raw_byte};
pub use environments::{is_known_environment, names_environment_tool};
pub use inputs::Inputs;
pub use own_name::{OwnName, OwnNameUse, own_folder_uses, starts_itself};
pub use sinks::{Feeder, Sink, is_stream};
use source::Source;
use state::{Flow, State, Variable};
pub use steps::{Record, Step, Trail, Workspace, trail_of};
pub use survey::{Site, survey};
pub use text::{
    Cell, MAIN_FILE, Span, Text, base_name, extent, first_unknown, is_placeholder, joined, string,
};

const MAX_STEPS: usize = 50_000;
const MAX_DEPTH: usize = 100;
/// Characters that all expansions together may produce.
const MAX_EXPANDED: usize = 1 << 20;
const STACK_BYTES: usize = 256 << 20;
/// The unknown that stands for the folder in which the script starts.
pub const START_FOLDER: usize = 0;

/// A piece of text that only running the script could tell.
#[derive(Clone, Debug, Default)]
pub struct Unknown {
    pub place: Span,
    pub cause: String,
    /// It is an argument that was not given, and so counts as empty where the script checks for that.
    pub absent: bool,
    /// What it may be, when it comes from a choice between branches.
    pub alternatives: Vec<Text>,
    /// A hash of the values it was made from, which tells whether an edit elsewhere changes it.
    pub inputs: u64,
}

/// A command that starts another program.
#[derive(Clone, Debug)]
pub struct Invocation {
    pub words: Vec<Text>,
    pub place: Span,
    pub folder: Text,
    exported: Vec<(String, Variable)>,
}

impl Invocation {
    /// The variables that the program gets.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &Text)> {
        self.exported.iter().filter_map(|(name, variable)| Some((name.as_str(), variable.get("0")?)))
    }
}

/// What the caller knows about the programs and the scheduler around a script.
pub struct Conventions {
    /// Whether a command starts another program that its words name. Only such commands are kept as invocations.
    pub starts_programs: fn(&[Cell]) -> bool,
    /// The variables that a scheduler will have set.
    pub scheduler_variables: Vec<(String, String)>,
}

/// All that was learnt from a script.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub files: Vec<(PathBuf, Document)>,
    pub invocations: Vec<Invocation>,
    pub unknowns: Vec<Unknown>,
    /// Here-documents and `echo` output that may end up in a file.
    pub outputs: Vec<Text>,
    pub sinks: Vec<Sink>,
    /// For each file read with `source`, the script's own command that led to it.
    pub sourced_at: BTreeMap<usize, Span>,
    pub warnings: Vec<(Span, String)>,
    /// The `exit` that ended the script.
    pub exit: Option<Span>,
    pub record: Record,
    /// The ways of the paths from which other paths were made, as `dirname` does.
    pub cut_paths: BTreeSet<Trail>,
    /// The ways of the paths that named a script to run.
    pub started_paths: BTreeSet<Trail>,
}

impl Trace {
    /// `file:line`, with the line that the place had before any edit.
    pub fn name(&self, place: Span) -> String {
        let (path, document) = &self.files[place.file];
        format!("{}:{}", path.display(), document.original_line(place.start))
    }

    pub fn line(&self, place: Span) -> usize {
        self.files[place.file].1.line(place.start)
    }

    pub fn document(&self) -> &Document {
        &self.files[MAIN_FILE].1
    }

    /// Equal for texts that are equal, and whose unknown parts have the same inputs.
    pub fn fingerprint(&self, text: &[Cell]) -> u64 {
        let mut hasher = DefaultHasher::new();
        for cell in text {
            cell.unknown()
                .map_or(u64::from(cell.ch), |unknown| self.unknowns[unknown].inputs)
                .hash(&mut hasher);
        }
        hasher.finish()
    }
}

/// A command's exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Known(bool),
    Unknown(usize),
}

const SUCCESS: Status = Status::Known(true);

impl Status {
    fn negated(self) -> Self {
        match self {
            Self::Known(value) => Self::Known(!value),
            unknown => unknown,
        }
    }
}

struct Shell<'a> {
    inputs: &'a Inputs,
    conventions: &'a Conventions,
    trace: Trace,
    state: State,
    /// Branches that left by `break`, `continue` or `return` under an unknown condition.
    departed: Vec<(State, usize)>,
    /// The words before the `bash -c` that is being followed, such as `srun`'s.
    wrapper: Vec<Text>,
    /// The command at work.
    place: Span,
    /// Where its name is written.
    site: Trail,
    /// Fingerprints of the variables read by the command or expansion at work.
    reads: Vec<u64>,
    substitution_depth: usize,
    depth: usize,
    steps: usize,
    expanded: usize,
}

pub fn evaluate(
    path: &Path,
    document: Document,
    inputs: &Inputs,
    conventions: &Conventions,
) -> Result<Trace> {
    with_large_stack(path, || Shell::run(path, document, inputs, conventions))
}

/// The parser recurses, and may panic on text that is no shell code.
fn with_large_stack<T: Send>(path: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let reader = std::thread::Builder::new().stack_size(STACK_BYTES);
        let outcome = reader.spawn_scoped(scope, work)?.join();
        outcome.unwrap_or_else(|_| Err(anyhow!("{}: cannot be parsed as a shell script", path.display())))
    })
}

impl<'a> Shell<'a> {
    fn run(
        path: &Path,
        document: Document,
        inputs: &'a Inputs,
        conventions: &'a Conventions,
    ) -> Result<Trace> {
        let code = text::written(MAIN_FILE, &document.chars);
        let mut shell = Self {
            inputs,
            conventions,
            state: State::initial(path, inputs, conventions),
            trace: Trace { files: vec![(path.to_owned(), document)], ..Trace::default() },
            departed: Vec::new(),
            wrapper: Vec::new(),
            place: Span::default(),
            site: Trail::new(),
            reads: Vec::new(),
            substitution_depth: 0,
            depth: 0,
            steps: 0,
            expanded: 0,
        };
        shell.unknown("the folder in which the script is started");
        shell.run_new_code(code)?;
        if let Flow::Exit(place) = shell.state.flow {
            shell.trace.exit = Some(place);
        }
        Ok(shell.trace)
    }

    fn run_code(&mut self, code: Text) -> Result<Status> {
        let source = Source::parse(code).map_err(|error| {
            anyhow!("{}: {}", self.trace.name(error.place.unwrap_or(self.place)), error.cause)
        })?;
        let source = std::rc::Rc::new(source);
        let mut status = SUCCESS;
        for list in &source.program.complete_commands {
            status = self.list(&source, list)?;
        }
        Ok(status)
    }

    fn error(&self, cause: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}: {cause}", self.trace.name(self.place))
    }

    /// Runs one step within the limits on time and depth.
    fn nested<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.trace.unknowns.len() >= text::MAX_UNKNOWNS {
            return Err(self.error(format_args!("the script takes more than {MAX_STEPS} steps to read")));
        }
        if self.depth >= MAX_DEPTH {
            return Err(self.error(format_args!("commands nest more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        let result = step(self);
        self.depth -= 1;
        result
    }

    fn unknown(&mut self, cause: impl Into<String>) -> usize {
        let mut hasher = DefaultHasher::new();
        self.reads.hash(&mut hasher);
        self.add_unknown(Unknown {
            place: self.place,
            cause: cause.into(),
            inputs: hasher.finish(),
            ..Unknown::default()
        })
    }

    /// Something computed from `origin`, and unknown for the same reason.
    fn derived(&mut self, origin: usize) -> usize {
        let Unknown { place, cause, .. } = self.trace.unknowns[origin].clone();
        let derived = self.unknown(cause);
        self.trace.unknowns[derived].place = place;
        derived
    }

    fn add_unknown(&mut self, unknown: Unknown) -> usize {
        if self.trace.unknowns.len() < text::MAX_UNKNOWNS {
            self.trace.unknowns.push(unknown);
        }
        self.trace.unknowns.len() - 1
    }

    /// Whether `text` is empty, or the unknown that hides the answer.
    fn is_empty(&mut self, text: &[Cell]) -> Status {
        if text.iter().any(|cell| cell.unknown().is_none() || cell.unknown() == Some(START_FOLDER)) {
            return Status::Known(false);
        }
        match text.iter().filter_map(Cell::unknown).find(|unknown| !self.trace.unknowns[*unknown].absent) {
            Some(unknown) => Status::Unknown(self.derived(unknown)),
            None => SUCCESS,
        }
    }
}

fn placeholder(unknown: usize) -> Text {
    vec![Cell::placeholder(unknown)]
}

//! The reader itself, and its limits. Each kind of syntax has its methods in a file of its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::{Result, anyhow};

use crate::document::Document;
use crate::inputs::{Conventions, Inputs};
use crate::source::Source;
use crate::state::{Flow, State};
use crate::status::{SUCCESS, Status};
use crate::text::{self, Cell, MAIN_FILE, START_FOLDER, Span, Text, Trail};
use crate::trace::{Trace, Unknown};

const MAX_STEPS: usize = 50_000;
pub const MAX_DEPTH: usize = 100;
/// Characters that all expansions together may produce.
const MAX_EXPANDED: usize = 1 << 20;
const STACK_BYTES: usize = 256 << 20;

pub struct Shell<'a> {
    pub inputs: &'a Inputs,
    pub conventions: &'a Conventions,
    pub trace: Trace,
    pub state: State,
    /// Branches that left by `break`, `continue` or `return` under an unknown condition.
    pub departed: Vec<(State, usize)>,
    /// The words before the `bash -c` that is being followed, such as `srun`'s.
    pub wrapper: Vec<Text>,
    /// The command at work.
    pub place: Span,
    /// Where its name is written.
    pub site: Trail,
    /// Fingerprints of the variables read by the command or expansion at work.
    pub reads: Vec<u64>,
    pub substitution_depth: usize,
    pub depth: usize,
    pub steps: usize,
    pub expanded: usize,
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
pub fn with_large_stack<T: Send>(path: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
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
            state: State::initial(path, inputs, (conventions.job_variables)(&document.whole(), &[])),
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

    pub fn run_code(&mut self, code: Text) -> Result<Status> {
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

    pub fn error(&self, cause: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}: {cause}", self.trace.name(self.place))
    }

    /// Runs one step within the limits on time and depth.
    pub fn nested<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.trace.unknowns.len() >= text::MAX_UNKNOWNS {
            return Err(self.error(format_args!("the script takes more than {MAX_STEPS} steps to read")));
        }
        if self.depth >= MAX_DEPTH {
            return Err(self.error(format_args!("commands nest more than {MAX_DEPTH} deep")));
        }
        self.check_expanded()?;
        self.depth += 1;
        let result = step(self);
        self.depth -= 1;
        result
    }

    pub fn check_expanded(&self) -> Result<()> {
        if self.expanded > MAX_EXPANDED {
            return Err(self.error(format_args!("the script expands to more than {MAX_EXPANDED} characters")));
        }
        Ok(())
    }

    pub fn unknown(&mut self, cause: impl Into<String>) -> usize {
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
    pub fn derived(&mut self, origin: usize) -> usize {
        let Unknown { place, cause, .. } = self.trace.unknowns[origin].clone();
        let derived = self.unknown(cause);
        self.trace.unknowns[derived].place = place;
        derived
    }

    pub fn add_unknown(&mut self, unknown: Unknown) -> usize {
        if self.trace.unknowns.len() < text::MAX_UNKNOWNS {
            self.trace.unknowns.push(unknown);
        }
        self.trace.unknowns.len() - 1
    }

    /// Whether `text` is empty, or the unknown that hides the answer.
    pub fn is_empty(&mut self, text: &[Cell]) -> Status {
        if text.iter().any(|cell| cell.unknown().is_none() || cell.unknown() == Some(START_FOLDER)) {
            return Status::Known(false);
        }
        match text.iter().filter_map(Cell::unknown).find(|unknown| !self.trace.unknowns[*unknown].absent) {
            Some(unknown) => Status::Unknown(self.derived(unknown)),
            None => SUCCESS,
        }
    }
}

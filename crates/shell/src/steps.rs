//! The full record of a reading: every command that ran, and every file that it named.
//!
//! It is kept only for a caller that is going to run the script, and so asks for it with a [`Workspace`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::text::{Cell, Span, Text};
use super::{START_FOLDER, Shell, Status, Trace};
use crate::document::{Document, path_of};

/// Where a word was written, and then each expansion that passed it on. It tells one command of the
/// code from another, also inside a string for `eval`.
pub type Trail = Vec<Span>;

pub fn trail_of(word: &[Cell]) -> Trail {
    word.first().map(Cell::trail).unwrap_or_default()
}

/// The files as a script that is about to run will find them.
#[derive(Clone, Debug, Default)]
pub struct Workspace {
    pub start_folder: PathBuf,
    /// What `$0` holds. Without it, the script seems to lie in the start folder.
    pub started_as: Option<PathBuf>,
    /// These are read in place of what is on the disk.
    pub edited_files: BTreeMap<PathBuf, Document>,
}

/// One run of one command.
#[derive(Clone, Debug)]
pub struct Step {
    /// Of the command's name as it is written.
    pub site: Trail,
    pub words: Vec<Text>,
    pub folder: Text,
    /// Which of [`Trace::invocations`] it led to.
    pub invocations: Range<usize>,
    pub is_function: bool,
    /// It runs more shell code, and that code is in [`Record::codes`].
    pub is_followed: bool,
}

/// A file, or a string that is run as shell code.
#[derive(Clone, Debug)]
pub struct Code {
    pub text: Text,
    /// The command that runs it.
    pub opener: Trail,
}

/// A script that was read with `source`, or given to another shell.
#[derive(Clone, Debug)]
pub struct Load {
    pub word: Text,
    /// Its place in [`Trace::files`].
    pub file: usize,
    pub is_sourced: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub steps: Vec<Step>,
    pub codes: Vec<Code>,
    pub loads: Vec<Load>,
    /// The word after each `<`, and the folder that it is meant from.
    pub inputs: Vec<(Text, Text)>,
    /// The redirections that turned out to name a stream such as `/dev/null`.
    pub stream_sites: Vec<Trail>,
}

impl Trace {
    /// A name for the file that `path` means in `folder`, which is the same for each way of writing it.
    /// What is unknown in it is named by its line and cause.
    pub fn file_named(&self, path: &[Cell], folder: &[Cell], start_folder: &Path) -> PathBuf {
        let spelled = |text: &[Cell]| -> String {
            let spell = |cell: &Cell| match cell.unknown() {
                None => cell.ch.to_string(),
                Some(START_FOLDER) => start_folder.to_string_lossy().into_owned(),
                Some(unknown) => {
                    let unknown = &self.unknowns[unknown];
                    format!("…{} {}", self.name(unknown.place), unknown.cause).replace('/', " ")
                }
            };
            text.iter().map(spell).collect()
        };
        let whole = path_of(&spelled(folder)).join(path_of(&spelled(path)));
        whole.components().filter(|part| *part != Component::CurDir).collect()
    }
}

impl Shell<'_> {
    pub(crate) fn is_recording(&self) -> bool {
        self.inputs.workspace.is_some()
    }

    /// Runs the command at [`Shell::site`], and records that it ran.
    pub(crate) fn recorded(
        &mut self,
        words: &[Text],
        is_function: bool,
        run: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        if !self.is_recording() {
            return run(self);
        }
        let index = self.trace.record.steps.len();
        let first_invocation = self.trace.invocations.len();
        let codes = self.trace.record.codes.len();
        self.trace.record.steps.push(Step {
            site: self.site.clone(),
            words: words.to_vec(),
            folder: self.state.folder.clone(),
            invocations: first_invocation..first_invocation,
            is_function,
            is_followed: false,
        });
        let status = run(self)?;
        let is_followed = self.trace.record.codes.len() > codes;
        let step = &mut self.trace.record.steps[index];
        step.invocations.end = self.trace.invocations.len();
        step.is_followed = is_followed;
        Ok(status)
    }

    pub(crate) fn record_code(&mut self, code: &Text) {
        if self.is_recording() {
            self.trace.record.codes.push(Code { text: code.clone(), opener: self.site.clone() });
        }
    }

    /// Runs a file or a string of code. A `$(...)` needs no record, since it stands in such code.
    pub(crate) fn run_new_code(&mut self, code: Text) -> Result<Status> {
        self.record_code(&code);
        self.run_code(code)
    }

    pub(crate) fn edited_file(&self, path: &Path) -> Option<&Document> {
        self.inputs.workspace.as_ref()?.edited_files.get(path)
    }
}

//! What reading a script gives.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use crate::document::{Document, path_of};
use crate::record::Record;
use crate::state::Variable;
use crate::text::{Cell, MAIN_FILE, START_FOLDER, Span, Text, Trail};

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
    pub(crate) exported: Vec<(String, Variable)>,
}

impl Invocation {
    /// The variables that the program gets.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &Text)> {
        self.exported.iter().filter_map(|(name, variable)| Some((name.as_str(), variable.get("0")?)))
    }
}

#[derive(Clone, Debug)]
pub struct Sink {
    pub path: Text,
    /// The folder that the path is meant from.
    pub folder: Text,
    pub place: Span,
    /// Where the redirection's word, or the name `tee`, is written.
    pub site: Trail,
    pub feeder: Feeder,
    /// After `>&`, bash expands the result again.
    pub is_expanded_twice: bool,
}

/// What writes to a sink.
#[derive(Clone, Debug)]
pub enum Feeder {
    /// A command, which made these of [`Trace::invocations`].
    Command(Range<usize>),
    /// `tee`, or all that follows an `exec`.
    Stream,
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
    /// For each variable that the script was given, where it first sets another value without regard to that.
    pub overridden: BTreeMap<String, (Span, String)>,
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

//! Edits a trial's script so that it changes none of the user's files and signals none of their processes.
//!
//! Only what is known to be harmless stays. Each edit is read back, and the script is looked over again
//! until nothing is left to object to.

mod commands;
mod copies;
mod files;
mod harmless;
mod outputs;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, bail};
use profile_agent_shell::{MAIN_FILE, Span};
use serde::Serialize;

use super::Script;
pub use commands::is_left_out;
pub use outputs::{is_output_option, is_output_variable};

/// A line that the user lets run as it is written: `12`, or `env.sh:12` for a file that the script reads.
#[derive(Clone, Debug, PartialEq)]
pub struct RunLine {
    file: Option<PathBuf>,
    line: usize,
}

impl FromStr for RunLine {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (file, line) = match text.rsplit_once(':') {
            Some((file, line)) => (Some(PathBuf::from(file)), line),
            None => (None, text),
        };
        let line = line.parse().ok().filter(|line| *line > 0);
        Ok(Self { file, line: line.ok_or("write a line's number, or FILE:NUMBER")? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    LeftOut,
    /// What it writes goes to the trial's folder.
    Redirected,
    /// The agent's variables are set anew there.
    PassedOn,
}

/// One way in which a trial differs from the user's script.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    pub file: PathBuf,
    pub line: usize,
    pub action: Action,
    /// The command, the flag or the path.
    pub what: String,
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match self.action {
            Action::LeftOut => "left out",
            Action::Redirected => "redirected to the trial's folder",
            Action::PassedOn => "LD_PRELOAD and the agent's settings are passed on",
        };
        write!(out, "{}:{}: {action}: {}", self.file.display(), self.line, self.what)
    }
}

/// What a trial's script expects in its node's folder, by path from there.
#[derive(Clone, Debug, Default)]
pub struct Supplies {
    pub files: BTreeMap<String, Vec<u8>>,
    pub folders: Vec<String>,
}

/// A trial's script while it is being made.
pub(super) struct Confinement<'a> {
    pub script: Script,
    pub changes: Vec<Change>,
    pub supplies: Supplies,
    run_lines: &'a [RunLine],
    /// The name in the trial's folder of each file that was moved there.
    moved: BTreeMap<PathBuf, String>,
}

impl<'a> Confinement<'a> {
    pub fn new(script: Script, run_lines: &'a [RunLine]) -> Result<Self> {
        for run_line in run_lines {
            let mut files = script.trace.files.iter().enumerate();
            let Some((_, (path, document))) = files.find(|(index, (path, _))| run_line.names(*index, path))
            else {
                bail!("--run-line: {} reads no file of that name", script.path().display())
            };
            if run_line.line > document.whole().lines().count() {
                bail!("--run-line: {} has no line {}", path.display(), run_line.line);
            }
        }
        let (changes, supplies, moved) = Default::default();
        Ok(Self { script, changes, supplies, run_lines, moved })
    }

    /// Leaves out or redirects all that is not known to be harmless.
    pub fn confine(&mut self) -> Result<()> {
        let flags = self.script.known_values();
        self.end_after_training()?;
        self.copy_instead_of_moving();
        self.leave_out_commands()?;
        self.accept_existing_folders()?;
        self.require_flags(&flags)?;
        self.redirect_files()?;
        self.drop_conditional_outputs()?;
        self.redirect_outputs()
    }

    /// A flag may come from a command that is now left out, with its value given by `--set`.
    fn require_flags(&self, before: &BTreeMap<String, String>) -> Result<()> {
        let after = self.script.flags.values();
        let is_changed = |(name, value): &(&String, &String)| {
            after.get(*name) != Some(value)
                && !after.get(*name).is_some_and(|now| now.contains(self.folder()))
        };
        let Some((name, _)) = before.iter().find(is_changed) else { return Ok(()) };
        let changes: String = self.changes.iter().map(|change| format!("\n  {change}")).collect();
        bail!("{name} depends on a command that trials leave out. Let its line run with --run-line:{changes}")
    }

    /// What the variable of the trial's folder holds while the script is read.
    pub fn folder(&self) -> &str {
        self.script.inputs.get(super::FOLDER_VARIABLE).unwrap_or_default()
    }

    fn start_folder(&self) -> &Path {
        self.script.inputs.workspace.as_ref().map_or(Path::new(""), |workspace| &workspace.start_folder)
    }

    fn is_in_folder(&self, path: &str) -> bool {
        Path::new(path).starts_with(self.folder())
    }

    /// Whether the user lets a line run on which one of these places stands.
    fn may_run(&self, script: &Script, places: &[Span]) -> bool {
        places.iter().any(|place| {
            let (path, document) = &script.trace.files[place.file];
            self.run_lines.iter().any(|run_line| {
                run_line.names(place.file, path) && run_line.line == document.original_line(place.start)
            })
        })
    }

    /// Lists a change at a place of the present script.
    pub fn note(&mut self, place: Span, action: Action, what: impl Into<String>) {
        let (path, document) = &self.script.trace.files[place.file];
        let file = path.strip_prefix(self.start_folder()).unwrap_or(path).to_owned();
        let change = Change {
            file,
            line: document.original_line(place.start),
            action,
            what: self.script.readable(&what.into()),
        };
        if !self.changes.contains(&change) {
            self.changes.push(change);
        }
    }
}

impl RunLine {
    fn names(&self, file: usize, path: &Path) -> bool {
        match &self.file {
            None => file == MAIN_FILE,
            Some(name) => path.ends_with(name.strip_prefix(".").unwrap_or(name)),
        }
    }
}

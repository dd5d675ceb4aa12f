//! What a script is given when it is started.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::document::Document;
use crate::text::Cell;

/// Names and values.
pub type Variables = Vec<(String, String)>;

#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// A variable of the script's environment, or one whose value only running it would tell.
    pub variables: Variables,
    /// The script's own arguments.
    pub arguments: Vec<String>,
    /// Set while a script is prepared to be run.
    pub workspace: Option<Workspace>,
}

impl Inputs {
    /// A variable's last value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }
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

/// What the caller knows about the programs and the scheduler around a script.
pub struct Conventions {
    /// Whether a command starts another program that its words name. Only such commands are kept as invocations.
    pub starts_programs: fn(&[Cell]) -> bool,
    /// The program that hands a script to the scheduler.
    pub submitter: &'static str,
    /// The variables that the scheduler sets for a script, from its text and the options that it is submitted with.
    pub job_variables: fn(&str, &[String]) -> Variables,
    /// How the names of the other variables start that a scheduler or a launcher may set.
    pub ambient_prefixes: &'static [&'static str],
    /// Whether those are set when the script runs.
    pub is_batch_job: bool,
}

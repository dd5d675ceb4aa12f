//! A copy of a script that finds the original's files from another folder.

use std::path::Path;

use anyhow::{Result, ensure};
use profile_agent_shell::{
    Document, MAIN_FILE, OwnName, OwnNameUse, Trace, chars_of, own_folder_uses, starts_itself,
};

use super::{Rewrite, Script};

pub const ORIGIN: &str = "ORIGINAL_SCRIPT";
/// Assigning to it changes `$0`, from bash 5.0 on.
const STARTED_NAME: &str = "BASH_ARGV0";

impl Script {
    /// A rewrite of this script that may be saved in any folder, and under any name.
    pub fn relocated(&self, rewrite: Rewrite) -> Result<Rewrite> {
        let Rewrite { bytes, mut notes } = rewrite;
        let rewritten =
            Self::evaluate(self.path(), Document::decode(&bytes)?, self.inputs.clone(), self.mode)?;
        Ok(Rewrite { bytes: rewritten.pinned(&mut notes)?.bytes(), notes })
    }

    /// As [`Self::relocated`], but a rewrite that finds its files from `path` as it is stays so.
    pub fn relocated_to(&self, rewrite: Rewrite, path: &Path) -> Result<Rewrite> {
        let folder = |path: &Path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
        if folder(path) != folder(self.path()) || self.path().is_symlink() {
            return self.relocated(rewrite);
        }
        // Beside the original, only a file that is named after the script can go missing.
        let document = Document::decode(&rewrite.bytes)?;
        let flags_as = |name: &Path| {
            let script = Self::evaluate(name, document.clone(), self.inputs.clone(), self.mode).ok()?;
            Some((script.flags.values(), script.trace.files.len()))
        };
        if flags_as(path) == flags_as(self.path()) {
            return Ok(rewrite);
        }
        self.relocated(rewrite)
    }

    /// The script's bytes with Unix line ends and no mark, to be run from any folder.
    pub(super) fn runnable(&self, notes: &mut Vec<String>) -> Result<Vec<u8>> {
        if self.trace.document().needs_conversion() {
            notes.push("saved with Unix line ends and without a byte order mark, as bash needs".into());
        }
        Ok(self.pinned(notes)?.for_bash().bytes())
    }

    /// The script with the original's path wherever it looks for files beside itself.
    fn pinned(&self, notes: &mut Vec<String>) -> Result<Document> {
        let uses = own_folder_uses(&self.trace, MAIN_FILE);
        let asking_file = self.sourced_file_that_asks();
        if uses.is_empty() && asking_file.is_none() {
            return Ok(self.trace.document().clone());
        }
        let original = std::path::absolute(self.path())?;
        let mut document = with_variables(self.trace.document(), &uses, |_| ORIGIN);
        let mut lines = assignment(ORIGIN, &original);
        notes.push(format!(
            "the script looks for files beside itself, so {ORIGIN} names {}",
            original.display()
        ));
        if let Some(file) = asking_file {
            ensure!(
                !starts_itself(&self.trace),
                "{}: it looks for files beside $0, which the script also starts, so a copy cannot do both; use \
                 ${{BASH_SOURCE[0]}} there",
                file.display()
            );
            lines += &format!("{STARTED_NAME}=${ORIGIN}\n");
            notes.push(format!(
                "{} looks for files beside $0, so the script sets $0 to the original, which needs bash 5",
                file.display()
            ));
        }
        if original.to_string_lossy().contains(char::is_whitespace) {
            notes
                .push("that path has a space in it: check that the script quotes what it makes of it".into());
        }
        document = with_first_command(&document, &lines);
        let copy = Self::evaluate(self.path(), document.clone(), self.inputs.clone(), self.mode);
        ensure!(
            copy.is_ok_and(|copy| self.is_same_job_as(&copy)),
            "{}: the script looks for files beside itself in a way that a copy cannot follow; quote \
             \"$(dirname \"$0\")\", or name that folder",
            self.path().display()
        );
        Ok(document)
    }

    /// A sourced file that takes its folder from `$0`. It is never edited.
    fn sourced_file_that_asks(&self) -> Option<&Path> {
        let mut loads = self.trace.record.loads.iter();
        let load = loads.find(|load| load.is_sourced && asks_for_started_script(&self.trace, load.file))?;
        Some(&self.trace.files[load.file].0)
    }

    /// Whether a copy reads as many files and passes the same flags, but for paths that are now absolute.
    fn is_same_job_as(&self, copy: &Self) -> bool {
        let values = copy.flags.values();
        let is_kept = |(name, value): (&String, &String)| {
            values.get(name).is_some_and(|now| now == value || now.contains('/') || now.contains('…'))
        };
        copy.trace.files.len() == self.trace.files.len() && self.known_values().iter().all(is_kept)
    }
}

/// Whether one of a trace's files takes a folder from `$0`.
pub fn asks_for_started_script(trace: &Trace, file: usize) -> bool {
    own_folder_uses(trace, file).iter().any(|own_use| own_use.name == OwnName::StartedScript)
}

/// A file that a script reads or calls, made to run from another folder. `started_as` is its `$0`.
pub fn pinned_copy(trace: &Trace, file: usize, started_as: &Path) -> Result<Document> {
    let (original, document) = &trace.files[file];
    let file_variable = format!("ORIGINAL_FILE_{file}");
    let started_variable = format!("{ORIGIN}_{file}");
    let variable = |name| match name {
        OwnName::ThisFile => file_variable.as_str(),
        OwnName::StartedScript => started_variable.as_str(),
    };
    let uses = own_folder_uses(trace, file);
    let mut copy = with_variables(document, &uses, variable);
    for (name, path) in [(OwnName::ThisFile, original.as_path()), (OwnName::StartedScript, started_as)] {
        if uses.iter().any(|own_use| own_use.name == name) {
            copy = with_first_command(&copy, &assignment(variable(name), &std::path::absolute(path)?));
        }
    }
    Ok(copy.for_bash())
}

/// The path keeps the bytes that the file system has for it, whatever the script's encoding.
fn assignment(variable: &str, path: &Path) -> String {
    let path = chars_of(path.as_os_str().as_encoded_bytes());
    format!("{variable}='{}'\n", path.replace('\'', "'\\''"))
}

fn with_variables<'v>(
    document: &Document,
    uses: &[OwnNameUse],
    variable: impl Fn(OwnName) -> &'v str,
) -> Document {
    let mut document = document.clone();
    for own_use in uses.iter().rev() {
        let name = variable(own_use.name);
        let next = document.chars.get(own_use.parameter.end);
        // `$0_old` is `$0` and a suffix, but a variable's name would run on into it.
        let runs_on = next.is_some_and(|c| c.is_ascii_alphanumeric() || *c == '_');
        let text = if runs_on { format!("{{{name}}}") } else { name.to_owned() };
        document = document.replaced(own_use.parameter.clone(), &text);
    }
    document
}

/// Slurm reads its options up to the first command, so `lines` go below the opening comments.
fn with_first_command(document: &Document, lines: &str) -> Document {
    let text = document.whole();
    let header =
        text.split_inclusive('\n').take_while(|line| line.trim().is_empty() || line.trim().starts_with('#'));
    let at = header.map(|line| line.chars().count()).sum();
    document.replaced(at..at, lines)
}

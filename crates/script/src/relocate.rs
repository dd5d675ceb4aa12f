//! A copy of a script that bash can run from another folder.

use std::path::Path;

use anyhow::{Result, ensure};
use profile_agent_shell::Document;

use super::Script;

const ORIGIN: &str = "ORIGINAL_SCRIPT";
/// Each way in which a script names its own file, and how the same expansion of another variable starts.
const FILE_NAMES: [(&str, &str); 3] =
    [("${BASH_SOURCE[0]", "${"), ("${BASH_SOURCE", "${"), ("$BASH_SOURCE", "$")];
/// The same for the script that was started, which in a sourced file is another.
const STARTED_NAMES: [(&str, &str); 2] = [("${0", "${"), ("$0", "$")];
/// Elsewhere `$0` is a usage text, awk's, or the script submitting itself.
const LOCATORS: [&str; 4] = ["dirname", "realpath", "readlink", "%/*"];

impl Script {
    /// The script's bytes with Unix line ends and no mark. Where it asks for its own folder, it gets
    /// the original's.
    pub(super) fn runnable(&self, notes: &mut Vec<String>) -> Result<Vec<u8>> {
        let document = self.trace.document();
        if document.needs_conversion() {
            notes.push("saved with Unix line ends and without a byte order mark, as bash needs".into());
        }
        let text = document.whole();
        let mut lines: Vec<String> = text.split('\n').map(|line| pinned(line, ORIGIN, ORIGIN)).collect();
        if lines.iter().eq(text.split('\n').collect::<Vec<_>>().iter()) {
            return Ok(document.for_bash(&text).bytes());
        }
        let original = std::path::absolute(self.path())?;
        insert_after_header(&mut lines, assignment(ORIGIN, &original));
        let original = original.to_string_lossy();
        let moved: Document = document.for_bash(&lines.join("\n"));
        let bytes = moved.bytes();
        let after = Self::evaluate(self.path(), moved, self.inputs.clone(), self.mode)?;
        let known = |script: &Self| {
            let mut values = script.known_values();
            values.retain(|name, _| self.known_values().contains_key(name));
            (values, script.trace.files.len())
        };
        ensure!(
            known(&after) == known(self),
            "{}: the script looks for files beside itself in a way that a copy cannot follow; name that folder",
            self.path().display()
        );
        notes.push(format!("the script looks for files beside itself, so {ORIGIN} names {original}"));
        Ok(bytes)
    }
}

/// A file that a script reads or calls, made to run from another folder. `number` tells it from other such files.
pub fn pinned_copy(
    document: &Document,
    number: usize,
    original: &Path,
    started_as: &Path,
) -> Result<Document> {
    let file_variable = format!("ORIGINAL_FILE_{number}");
    let started_variable = format!("{ORIGIN}_{number}");
    let text = document.whole();
    let mut lines: Vec<String> =
        text.split('\n').map(|line| pinned(line, &file_variable, &started_variable)).collect();
    for (variable, path) in [(file_variable, original), (started_variable, started_as)] {
        if lines.iter().any(|line| line.contains(&variable)) {
            insert_after_header(&mut lines, assignment(&variable, &std::path::absolute(path)?));
        }
    }
    Ok(document.for_bash(&lines.join("\n")))
}

fn assignment(variable: &str, path: &Path) -> String {
    format!("{variable}='{}'", path.to_string_lossy().replace('\'', "'\\''"))
}

/// Slurm reads its options up to the first command.
fn insert_after_header(lines: &mut Vec<String>, line: String) {
    let header = lines.iter().take_while(|line| line.trim().is_empty() || line.trim().starts_with('#'));
    lines.insert(header.count(), line);
}

fn pinned(line: &str, file_variable: &str, started_variable: &str) -> String {
    let mut line = line.to_owned();
    if line.trim_start().starts_with('#') || !LOCATORS.iter().any(|word| line.contains(word)) {
        return line;
    }
    for (own, start) in FILE_NAMES {
        line = line.replace(own, &format!("{start}{file_variable}"));
    }
    for (own, start) in STARTED_NAMES {
        line = line.replace(own, &format!("{start}{started_variable}"));
    }
    line
}

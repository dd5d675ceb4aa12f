//! A copy of a script that bash can run from another folder.

use anyhow::{Result, ensure};

use super::Script;
use super::document::Document;

const ORIGIN: &str = "ORIGINAL_SCRIPT";
/// Each way in which a script names itself, and how the same expansion of another variable starts.
const OWN_NAMES: [(&str, &str); 5] =
    [("${BASH_SOURCE[0]", "${"), ("${BASH_SOURCE", "${"), ("$BASH_SOURCE", "$"), ("${0", "${"), ("$0", "$")];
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
        let mut lines: Vec<String> = text.split('\n').map(pinned).collect();
        if lines.iter().eq(text.split('\n').collect::<Vec<_>>().iter()) {
            return Ok(document.for_bash(&text).bytes());
        }
        let original = std::path::absolute(self.path())?;
        let original = original.to_string_lossy();
        // Slurm reads its options up to the first command.
        let header = lines.iter().take_while(|line| line.trim().is_empty() || line.trim().starts_with('#'));
        lines.insert(header.count(), format!("{ORIGIN}='{}'", original.replace('\'', "'\\''")));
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

fn pinned(line: &str) -> String {
    if line.trim_start().starts_with('#') || !LOCATORS.iter().any(|word| line.contains(word)) {
        return line.to_owned();
    }
    OWN_NAMES
        .iter()
        .fold(line.to_owned(), |line, (own, start)| line.replace(own, &format!("{start}{ORIGIN}")))
}

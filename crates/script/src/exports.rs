//! Gives the training program an environment variable that its new layout needs.

use profile_agent_shell::{MAIN_FILE, Text, extent, first_unknown, string};

use super::Script;
use super::edits::Edit;

impl Script {
    /// The training program's variables, as far as their values are known.
    pub fn exported_values(&self) -> Vec<(String, String)> {
        let known =
            self.training_invocation().environment().filter(|(_, text)| first_unknown(text).is_none());
        known.map(|(name, text)| (name.to_owned(), string(text))).collect()
    }

    /// Where the script replaces a variable that it was given, as `file:line`, and with which value.
    pub fn override_of(&self, name: &str) -> Option<(String, &str)> {
        self.trace.overridden.get(name).map(|(place, value)| (self.trace.name(*place), value.as_str()))
    }

    /// The script with `name` exported as `value`. Where no edit has that effect, a note asks the user.
    pub(super) fn exporting(self, name: &str, value: &str, notes: &mut Vec<String>) -> Self {
        let is_right = |script: &Self| script.exported(name).is_some_and(|text| string(text) == value);
        if is_right(&self) {
            return self;
        }
        let values = self.flags.values();
        let mut results = self.export_edits(name, value).into_iter().filter_map(|edit| self.edited(&edit));
        match results.find(|after| is_right(after) && after.flags.values() == values) {
            Some(after) => {
                notes.push(format!("exported {name}={value}: the trainer refuses the new layout without it"));
                after
            }
            None => {
                notes.push(format!(
                    "the new layout needs {name}={value} in the trainer's environment: set it by hand"
                ));
                self
            }
        }
    }

    fn exported(&self, name: &str) -> Option<&Text> {
        self.training_invocation().environment().find(|(own, _)| *own == name).map(|(_, text)| text)
    }

    /// The script's own assignment, a line after its header, and a line before the training command.
    fn export_edits(&self, name: &str, value: &str) -> Vec<Edit> {
        let document = self.trace.document();
        let literal =
            self.exported(name).and_then(|text| extent(text).filter(|span| span.range().len() == text.len()));
        let literal = literal.filter(|span| span.file == MAIN_FILE);
        let mut edits =
            Vec::from_iter(literal.map(|span| Edit { range: span.range(), text: value.to_owned() }));

        // Slurm reads its options up to the first command.
        let text = document.whole();
        let is_header = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with('#');
        let header: Vec<&str> = text.split_inclusive('\n').take_while(is_header).collect();
        let is_directive = |line: &&str| line.starts_with("#!") || line.starts_with("#SBATCH");
        let last_directive = header.iter().rposition(is_directive).unwrap_or(0);
        let comments = header[last_directive..].iter().take_while(|line| !line.trim().is_empty());
        let lines = last_directive + comments.count();
        let mut starts = vec![header[..lines].iter().map(|line| line.chars().count()).sum()];
        if self.launch.place.file == MAIN_FILE {
            starts.push(document.line_start(self.launch.place.start));
        }
        edits.extend(
            starts.into_iter().map(|at| Edit { range: at..at, text: format!("export {name}={value}\n") }),
        );
        edits
    }
}

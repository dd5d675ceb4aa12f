//! Moves the files that a script writes into the trial's folder, and has their readers follow.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use profile_agent_shell::{self as shell, Sink, Span, Text, is_stream, string, trail_of};

use super::commands::is_left_out;
use super::harmless::{program_name, written_argument};
use super::{Action, Confinement};
use crate::Script;
use crate::launch::shown;
use crate::logs::file_name;

/// The commands whose arguments may be files that the script has written.
const READERS: [&str; 15] = [
    "cat", "head", "tail", "wc", "grep", "awk", "sed", "sort", "uniq", "cut", "paste", "jq", "cp", "test",
    "[",
];
/// A file that is changed and then read starts as a copy of the user's. Such files are settings.
const MAX_COPIED_BYTES: u64 = 16 << 20;
const NOWHERE: &str = "/dev/null";

/// A word that may name a file.
struct Mention {
    word: Text,
    file: PathBuf,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Written,
    Read,
    ReadByTraining,
}

impl Confinement<'_> {
    pub(super) fn redirect_files(&mut self) -> Result<()> {
        self.discard_unneeded_output()?;
        self.script = self.script.expanding_sinks_once();
        while let Some(sink) = self.script.trace.sinks.iter().find(|sink| self.must_move(&self.script, sink))
        {
            let file = self.script.trace.file_named(&sink.path, &sink.folder, self.start_folder());
            let place = sink.site.first().copied().unwrap_or(sink.place);
            self.move_file(&file, place)?;
        }
        // A variable that was changed for one file may have led the script into another branch.
        self.discard_unneeded_output()
    }

    fn must_move(&self, script: &Script, sink: &Sink) -> bool {
        let places = [sink.site.as_slice(), &[sink.place]].concat();
        !self.is_in_folder(&string(&sink.path)) && !self.may_run(script, &places)
    }

    /// Sends nowhere what is written by a command that was left out, or that the reader did not come to.
    /// The training then reads the user's own file, and not an empty one.
    fn discard_unneeded_output(&mut self) -> Result<()> {
        while let Some((code, is_left_out)) = self.unneeded_output(&self.script)?.into_iter().next() {
            let count = |script: &Script| self.unneeded_output(script).map_or(usize::MAX, |all| all.len());
            let before = count(&self.script);
            let is_gone =
                |after: &Script| count(after) < before && after.flags.values() == self.script.flags.values();
            let place = trail_of(&code).first().copied().unwrap_or(self.script.launch.place);
            let Some(after) = self.script.substitute(&code, NOWHERE, is_gone) else {
                bail!(self.cannot_move(&shown(&code), place))
            };
            if !is_left_out {
                self.note(place, Action::LeftOut, format!("writing to {}", shown(&code)));
            }
            self.script = after;
        }
        Ok(())
    }

    /// The words of such redirections, and whether their command was left out.
    fn unneeded_output(&self, script: &Script) -> Result<Vec<(Text, bool)>> {
        let trace = &script.trace;
        let survey = shell::survey(trace)?;
        let mut unneeded = Vec::new();
        for redirect in survey.redirects {
            let trail = trail_of(&redirect.code);
            let site = redirect.site.map(|site| &survey.sites[site]);
            let is_left_out = site.is_some_and(|site| is_left_out(&site.words) && !site.position.is_piped);
            let is_reached = trace.sinks.iter().any(|sink| sink.site == trail)
                || trace.record.stream_sites.contains(&trail);
            let is_safe = is_stream(&string(&redirect.path)) || self.may_run(script, &trail);
            if !is_safe && (is_left_out || !is_reached) {
                unneeded.push((redirect.code, is_left_out));
            }
        }
        Ok(unneeded)
    }

    pub(super) fn is_read_by_training(&self, file: &Path) -> bool {
        let mentions = self.mentions(&self.script);
        mentions.iter().any(|mention| mention.file == file && mention.role == Role::ReadByTraining)
    }

    /// Has every word that names `file` name one in the trial's folder.
    pub(super) fn move_file(&mut self, file: &Path, place: Span) -> Result<()> {
        let mut mentions = self.mentions(&self.script);
        mentions.retain(|mention| mention.file == file);
        let Some(first) = mentions.first() else { bail!(self.cannot_move(&file.to_string_lossy(), place)) };
        let written = shown(&first.word);
        let name = self.unused_name(&file_name(&first.word));
        let (code, path) = self.script.in_folder(&name);
        self.note(place, Action::Redirected, &written);
        let refusal = self.cannot_move(&written, place);
        if mentions.iter().any(|mention| mention.role != Role::Written) {
            self.start_from_copy(file, &name)?;
        }
        self.moved.insert(file.to_owned(), name);

        loop {
            let before = self.mentions(&self.script);
            let Some(next) = before.iter().position(|mention| mention.file == file) else { return Ok(()) };
            let is_moved = |after: &Script| {
                let after = self.mentions(after);
                let is_kept = |(old, new): (&Mention, &Mention)| {
                    shown(&old.word) == shown(&new.word) || (old.file == file && string(&new.word) == path)
                };
                before.len() == after.len()
                    && string(&after[next].word) == path
                    && before.iter().zip(&after).all(is_kept)
            };
            match self.script.substitute(&before[next].word, &code, is_moved) {
                Some(after) => self.script = after,
                None => bail!(refusal),
            }
        }
    }

    fn cannot_move(&self, path: &str, place: Span) -> String {
        let remedy = match self.folder().contains(char::is_whitespace) {
            true => "Choose an output folder without a space in its path",
            false => "Name the file more plainly",
        };
        format!(
            "{}: a trial would overwrite {path}, and cannot be kept from it. {remedy}, or let this line run \
             with --run-line",
            self.script.trace.name(place)
        )
    }

    fn unused_name(&self, name: &str) -> String {
        let is_free = |name: &String| name != "output.log" && !self.moved.values().any(|taken| taken == name);
        let numbered = (2..).map(|number| format!("{number}-{name}"));
        std::iter::once(name.to_owned()).chain(numbered).find(is_free).unwrap_or_default()
    }

    /// The script may append to the file or edit it, so the trial's must start as the user's is.
    fn start_from_copy(&mut self, file: &Path, name: &str) -> Result<()> {
        let Some(metadata) = file.metadata().ok().filter(fs::Metadata::is_file) else { return Ok(()) };
        // A log that the script searches afterwards may be of any size, and its old lines do not matter.
        if metadata.len() > MAX_COPIED_BYTES {
            ensure!(
                !self.is_read_by_training(file),
                "the script writes {}, which is too large to be copied for a trial",
                file.display()
            );
            return Ok(());
        }
        let content = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        self.supplies.files.insert(name.to_owned(), content);
        Ok(())
    }

    /// Every word that may name a file, in an order that no edit of a word changes.
    fn mentions(&self, script: &Script) -> Vec<Mention> {
        let trace = &script.trace;
        let mut mentions = Vec::new();
        let mut add = |word: &[shell::Cell], folder: &Text, role: Role| {
            let file = trace.file_named(word, folder, self.start_folder());
            mentions.push(Mention { word: word.to_vec(), file, role });
        };
        for sink in &trace.sinks {
            if self.must_move(script, sink) || self.is_in_folder(&string(&sink.path)) {
                add(&sink.path, &sink.folder, Role::Written);
            }
        }
        for (word, folder) in &trace.record.inputs {
            add(word, folder, Role::Read);
        }
        for step in trace.record.steps.iter().filter(|step| !step.is_function && !step.words.is_empty()) {
            let words: Vec<String> = step.words.iter().map(|word| string(word)).collect();
            let target = written_argument(&words);
            for (index, word) in step.words.iter().enumerate().skip(1) {
                if target == Some(index) {
                    add(word, &step.folder, Role::Written);
                } else if READERS.contains(&program_name(&words[0])) {
                    add(word, &step.folder, Role::Read);
                }
            }
        }
        let invocation = script.training_invocation();
        for word in script.launch.launcher.iter().skip(1).chain(&script.launch.arguments) {
            let value = word.iter().position(|cell| cell.ch == '=').map_or(0, |equals| equals + 1);
            add(&word[value..], &invocation.folder, Role::ReadByTraining);
        }
        // A variable of the user's own environment cannot be edited, and is not the script's doing.
        for (_, value) in invocation.environment().filter(|(_, value)| !trail_of(value).is_empty()) {
            add(value, &invocation.folder, Role::ReadByTraining);
        }
        mentions
    }
}

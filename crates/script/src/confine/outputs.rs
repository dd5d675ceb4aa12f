//! Points into the trial's folder whatever the training command is told to write to.
//!
//! Trainers have options that the table of flags lacks, and those go by the words in their name and value.

use std::path::Path;

use anyhow::{Result, bail};
use profile_agent_core::trainers::{Flag, Kind};
use profile_agent_shell::{Span, Text, is_stream, string, trail_of};

use super::{Action, Confinement};
use crate::Script;
use crate::edits::Edit;
use crate::launch::{flag_name, shown};
use crate::logs::file_name;

/// A name with one of these is an output's, even beside a word for an input, as in `--save-data-path`.
const WRITING_WORDS: &str =
    "save saves saved saving output outputs out dump dumps export write dest destination";
/// A name with one of these is an output's unless it also has a word for an input.
const PRODUCT_WORDS: &str = "ckpt ckpts checkpoint checkpoints log logs logging logger result results trace \
    traces profile profiles profiler profiling snapshot snapshots tensorboard tb wandb swanlab mlflow run runs \
    work exp experiment experiments report reports metrics stats summary artifacts backup";
const READING_WORDS: &str = "load resume restore pretrained pretrain from init input in src source data dataset \
    datasets tokenizer vocab merge merges config cfg ref reference teacher base hf hostfile cache spec";
const PLACE_WORDS: &str = "dir directory folder path file filename prefix root location to";

fn lists(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// The words of `--ckpt-dir`, `--save_path`, `--outputDir` or `--logdir`, in lower case.
fn words_of(name: &str) -> Vec<String> {
    let mut words = Vec::new();
    for word in name.to_lowercase().split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()) {
        let is_known = lists(PRODUCT_WORDS, word);
        let split =
            ["dir", "path", "file"].iter().find_map(|place| Some((word.strip_suffix(place)?, *place)));
        match split.filter(|(start, _)| !start.is_empty() && !is_known) {
            Some((start, place)) => words.extend([start.to_owned(), place.to_owned()]),
            None => words.push(word.to_owned()),
        }
    }
    words
}

fn has_any(words: &[String], list: &str) -> bool {
    words.iter().any(|word| lists(list, word))
}

fn may_be_path(value: &str) -> bool {
    let is_constant = lists("true false none null yes no on off auto", &value.to_lowercase());
    !is_stream(value) && !is_constant && value.parse::<f64>().is_err() && !value.contains("://")
}

fn has_output_name(words: &[String]) -> bool {
    has_any(words, WRITING_WORDS) || (has_any(words, PRODUCT_WORDS) && !has_any(words, READING_WORDS))
}

/// Whether an option's name or value suggests a path that the program writes to.
pub fn is_output_option(name: &str, value: &str) -> bool {
    let words = words_of(name);
    let Some(last) = words.last().filter(|_| may_be_path(value)) else { return false };
    match Flag::named(name).map(Flag::kind) {
        Some(Kind::Output) => return true,
        Some(Kind::Input | Kind::Inputs) => return false,
        _ => {}
    }
    let looks_like_path = value.contains('/');
    if has_output_name(&words) {
        let names_place = lists(PLACE_WORDS, last) || lists(WRITING_WORDS, last) || words.len() == 1;
        return names_place || looks_like_path || Path::new(value).extension().is_some();
    }
    if words == ["o"] {
        return true;
    }
    // `--model ./checkpoints/base` and `--tokenizer-model ./ckpt/tokenizer.model` are read.
    if has_any(&words, READING_WORDS) || has_any(&words, "model weights") && !lists(PLACE_WORDS, last) {
        return false;
    }
    let mut parts = words_of(value);
    // Whole projects lie under `/work` and `/run`.
    parts.retain(|part| !lists("work run", part));
    let names_path = looks_like_path || lists(PLACE_WORDS, last) || value.ends_with(".log");
    names_path && (has_any(&parts, WRITING_WORDS) || has_any(&parts, PRODUCT_WORDS))
}

/// Whether a variable of the training's environment suggests a path that the program writes to.
pub fn is_output_variable(name: &str, value: &str) -> bool {
    let words = words_of(name);
    let names_place = words.last().is_some_and(|last| lists(PLACE_WORDS, last));
    has_output_name(&words) && may_be_path(value) && (names_place || value.contains('/'))
}

/// For a variable that the script does not set. The user's environment has many whose names only hint at one.
fn is_surely_output_variable(name: &str) -> bool {
    let words = words_of(name);
    let names_place = words.last().is_some_and(|last| lists("dir path file", last));
    names_place && (has_any(&words, WRITING_WORDS) || has_any(&words, "ckpt checkpoint log logs"))
}

/// An option of the training command with its value.
struct Setting {
    /// The place among the command's words of the one that holds the value.
    index: usize,
    name: String,
    value: Text,
    places: Vec<Span>,
}

impl Confinement<'_> {
    pub(super) fn redirect_outputs(&mut self) -> Result<()> {
        while let Some(setting) = self.next_output() {
            self.redirect_option(&setting)?;
        }
        self.redirect_variables()?;
        // Without a folder for them, msrun puts its workers' logs where it is started.
        if self.script.launch.uses("msrun") && self.script.option("--log-dir").is_none() {
            let (code, path) = self.script.in_folder("launcher-logs");
            self.script = self.script.with_option("--log-dir", &code, &path)?;
        }
        Ok(())
    }

    fn next_output(&self) -> Option<Setting> {
        let launch = &self.script.launch;
        let words = &self.script.training_invocation().words;
        let is_output = |setting: &Setting| {
            let value = shown(&setting.value);
            let is_launchers = setting.index < launch.launcher.len();
            // Of a launcher's short options, only Slurm's `-e` is another name of an output.
            let is_error_log = is_launchers && setting.name == "-e" && launch.uses("srun");
            let is_program = setting.index == launch.launcher.len();
            (is_output_option(&setting.name, &value) || is_error_log)
                && !is_program
                && !self.is_in_folder(&value)
                && !self.may_run(&self.script, &setting.places)
        };
        (1..words.len()).filter_map(|index| setting_at(words, index)).find(is_output)
    }

    fn redirect_option(&mut self, setting: &Setting) -> Result<()> {
        let target = self.output_place(&setting.name, &setting.value);
        let (code, path) = self.script.in_folder(&target);
        let words = |script: &Script| -> Vec<String> {
            script.training_invocation().words.iter().map(|word| shown(word)).collect()
        };
        let mut expected = words(&self.script);
        let kept = expected[setting.index].len() - shown(&setting.value).len();
        expected[setting.index].replace_range(kept.., &path);

        let place = setting.places.first().copied().unwrap_or(self.script.launch.place);
        let what = format!("{} {}", setting.name, shown(&setting.value));
        if let Some(after) = self.script.substitute(&setting.value, &code, |after| words(after) == expected) {
            self.note(place, Action::Redirected, what);
            self.script = after;
            return Ok(());
        }
        // A string of flags cannot hold a path with a space, and a flag may hang on an unknown condition.
        let name = flag_name(&setting.name);
        if self.script.flags.get(&name).is_none() {
            bail!(
                "{}: a trial would write to {what}, and cannot be kept from it. Take the option out, or let \
                 this line run with --run-line",
                self.script.trace.name(place)
            );
        }
        self.note(place, Action::LeftOut, what);
        self.script = self.script.without_flag(&name)?;
        Ok(())
    }

    /// The flags that are passed only under a condition that the reader cannot decide are no words of
    /// the command, but alternatives of one. They go, since no edit of them could be read back.
    pub(super) fn drop_conditional_outputs(&mut self) -> Result<()> {
        for flag in self.script.flags.uses.clone() {
            let value = flag.values_if_passed.first().map(|value| shown(value)).unwrap_or_default();
            let Some(place) = self.script.flags.get(&flag.name).and_then(|flag| flag.place()) else {
                continue;
            };
            if is_output_option(&flag.name, &value)
                && !self.is_in_folder(&value)
                && !self.may_run(&self.script, &[place])
            {
                self.note(place, Action::LeftOut, format!("{} {value}", flag.name));
                self.script = self.script.without_flag(&flag.name)?;
            }
        }
        Ok(())
    }

    /// Sets each such variable anew for the training command alone, since the script may build other
    /// paths from it.
    fn redirect_variables(&mut self) -> Result<()> {
        let names: Vec<String> =
            self.script.training_invocation().environment().map(|(name, _)| name.to_owned()).collect();
        for name in names {
            let value_in = |script: &Script| {
                let mut environment = script.training_invocation().environment();
                environment.find(|(own, _)| *own == name).map(|(_, value)| value.clone()).unwrap_or_default()
            };
            let value = value_in(&self.script);
            let places = trail_of(&value);
            if places.is_empty() && !is_surely_output_variable(&name) {
                continue;
            }
            let place = places.last().copied().unwrap_or(self.script.launch.place);
            let text = shown(&value);
            if !is_output_variable(&name, &text)
                || self.is_in_folder(&text)
                || self.may_run(&self.script, &places)
            {
                continue;
            }
            let target = self.output_place(&name, &value);
            let (code, path) = self.script.in_folder(&target);
            let is_set = |after: &Script| {
                string(&value_in(after)) == path
                    && self.script.starts_as(after)
                    && after.flags.values() == self.script.flags.values()
            };
            let command = &self.script.trace.record.steps[self.script.training_step()].site;
            let prefixed = command.iter().rev().filter_map(|at| {
                let edit = Edit { range: at.start..at.start, text: format!("{name}=\"{code}\" ") };
                self.script.reread_files([(at.file, &edit)])
            });
            let after =
                prefixed.into_iter().find(is_set).or_else(|| self.script.substitute(&value, &code, is_set));
            let Some(after) = after else {
                bail!(
                    "{}: a trial would write to {name}={text}, and cannot be kept from it. Set the variable more \
                     plainly, or let this line run with --run-line",
                    self.script.trace.name(place)
                )
            };
            self.note(place, Action::Redirected, format!("{name}={text}"));
            self.script = after;
        }
        Ok(())
    }

    /// A place in the trial's folder that is a folder where the user's is, since scripts make such
    /// folders for the trainer.
    fn output_place(&mut self, name: &str, value: &Text) -> String {
        let words = words_of(name);
        let folder = format!("outputs/{}", words.join("-"));
        let from = &self.script.training_invocation().folder;
        let original = self.script.trace.file_named(value, from, self.start_folder());
        let names_file = words.last().is_some_and(|last| lists("file filename prefix", last));
        let names_folder = words.last().is_some_and(|last| lists("dir directory folder root", last));
        let has_extension = Path::new(&shown(value)).extension().is_some_and(|extension| {
            extension.len() <= 6 && extension.to_string_lossy().starts_with(char::is_alphabetic)
        });
        let is_file =
            names_file || original.is_file() || (has_extension && !names_folder && !original.is_dir());
        self.supplies.folders.push(folder.clone());
        if is_file { format!("{folder}/{}", file_name(value)) } else { folder }
    }
}

/// The option whose value is the word at `index`, or is in it: `--name value`, `--name=value` or `name=value`.
fn setting_at(words: &[Text], index: usize) -> Option<Setting> {
    let word = &words[index];
    let (name, value) = match word.iter().position(|cell| cell.ch == '=') {
        Some(equals) if !string(&word[..equals]).contains('/') => (&word[..equals], &word[equals + 1..]),
        _ if string(word).starts_with('-') => return None,
        _ => {
            let before = string(&words[index - 1]);
            (before.starts_with('-') && !before.contains('='))
                .then_some((&words[index - 1][..], &word[..]))?
        }
    };
    let places = [trail_of(name), trail_of(value)].concat();
    Some(Setting { index, name: string(name), value: value.to_vec(), places })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_is_told_by_its_name_or_its_value() {
        for (name, value) in [
            ("--ckpt-dir", "a"),
            ("--save_path", "a"),
            ("--outputDir", "a"),
            ("--logdir", "a"),
            ("--out", "a"),
            ("-o", "a"),
            ("--save-data-path", "/a"),
            ("trainer.output_dir", "a"),
            ("--keep-best", "./checkpoints/best"),
            ("--model-dir", "/home/me/output/7b"),
            ("--journal", "train.log"),
            ("--embedding-path", "a"),
        ] {
            assert!(is_output_option(name, value), "{name} {value}");
        }
        for (name, value) in [
            ("--save-interval", "100"),
            ("--save_strategy", "steps"),
            ("--ckpt-format", "torch_dist"),
            ("--log-level", "info"),
            ("--report_to", "none"),
            ("--data-path", "./output/data_text_document"),
            ("--data-cache-path", "/runs/cache"),
            ("--tokenizer-name-or-path", "./ckpt/qwen"),
            ("--model", "./checkpoints/base"),
            ("--load-checkpoint-dir", "/a"),
            ("--deepspeed_config", "output/ds.json"),
            ("--prompts", "/work/prompts.json"),
        ] {
            assert!(!is_output_option(name, value), "{name} {value}");
        }
    }
}

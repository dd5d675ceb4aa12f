//! Sends a trial's logs to its own folder, so that it overwrites none of the real job's.

use anyhow::{Result, bail};
use profile_agent_core::trainers::{Flag, flag};
use profile_agent_shell::{Feeder, Sink, Span, Text, string, trail_of};

use super::Script;
use super::edits::Edit;
use super::flags::FlagUse;
use super::launch::shown;

/// A trial's script finds its node's folder here.
pub const FOLDER_VARIABLE: &str = "PROFILE_AGENT_TRIAL";

/// The trainer's flags that name a place for logs, and the name of that place in a trial.
const LOG_FLAGS: [(Flag, &str); 15] = [
    (flag::TENSORBOARD_DIR, "tensorboard"),
    (flag::WANDB_SAVE_DIR, "wandb"),
    (flag::SWANLAB_SAVE_DIR, "swanlab"),
    (flag::LOG_DIR, "logs"),
    (flag::LOGGING_DIR, "logs"),
    (flag::LOG_FILE, "trainer.log"),
    (flag::OUTPUT_DIR, "output"),
    (flag::CONFIG_LOGGER_DIR, "config"),
    (flag::PROFILE_SAVE_PATH, "profile"),
    (flag::LOGITS_SAVE_DIR, "logits"),
    (flag::TTP_DUMP_DIR, "dumps"),
    (flag::FLIGHT_RECORDER_DUMP_PATH, "flight-recorder"),
    (flag::MOE_ROUTING_TRACE_PATH, "routing"),
    (flag::SAVE_CONFIG_FILEPATH, "config.yaml"),
    (flag::MEMORY_SNAPSHOT_PATH, "snapshot.pickle"),
];
const LOG_OPTIONS: [(&str, &str); 3] =
    [("--log-dir", "launcher-logs"), ("--output", "launcher.out"), ("--error", "launcher.err")];

/// Whether a trainer's flag is known to name a place for logs.
pub fn is_log_option(name: &str) -> bool {
    LOG_FLAGS.iter().any(|(flag, _)| flag.name() == name)
}

impl Script {
    /// Points the launcher's and the trainer's own options for logs into the trial's folder.
    pub(super) fn with_log_options_in_folder(&self) -> Result<Self> {
        let mut script = self.clone();
        let is_outside = |name: &str| self.option(name).is_some_and(|(_, path)| !self.is_in_folder(&path));
        for (name, file) in LOG_OPTIONS.into_iter().filter(|(name, _)| is_outside(name)) {
            let (code, path) = self.in_folder(file);
            script = script.with_option(name, &code, &path)?;
        }
        for (flag, file) in LOG_FLAGS {
            script = script.with_log_flag(flag.name(), file)?;
        }
        script.with_place_for_wandb()
    }

    /// The options that [`Self::with_log_options_in_folder`] changes, and where each is written.
    pub(super) fn log_options(&self) -> Vec<(&'static str, Span)> {
        let options = LOG_OPTIONS.iter().filter_map(|(name, _)| {
            let (at, _) = self.option(name).filter(|(_, path)| !self.is_in_folder(path))?;
            Some((*name, *trail_of(&self.launch.launcher[at]).first()?))
        });
        let flags = LOG_FLAGS
            .iter()
            .filter_map(|(flag, _)| Some((flag.name(), self.log_flag_outside(flag.name())?.place()?)));
        options.chain(flags).collect()
    }

    /// A flag that is passed, unless it points into the trial's folder already.
    fn log_flag_outside(&self, name: &str) -> Option<&FlagUse> {
        self.flags.get(name).filter(|flag| !flag.values.first().is_some_and(|path| self.is_in_folder(path)))
    }

    fn is_in_folder(&self, path: &Text) -> bool {
        string(path).starts_with(&self.in_folder("").1)
    }

    /// Points the redirections that write logs into the trial's folder.
    pub(super) fn with_logs_in_folder(&self) -> Result<Self> {
        let mut script = self.expanding_sinks_once();
        // Sinks keep their order, and one word in a loop or a function may be several of them.
        for index in self.logs() {
            script = script.with_log(index, &file_name(&self.trace.sinks[index].path))?;
        }
        Ok(script)
    }

    /// Writes `&> file` for `>& file`, which would run a `$(...)` in the folder's name.
    pub(super) fn expanding_sinks_once(&self) -> Self {
        let twice = |script: &Self| script.trace.sinks.iter().filter(|sink| sink.is_expanded_twice).count();
        let pairs = self.trace.document().chars.windows(2).enumerate();
        pairs.filter(|(_, pair)| pair == &['>', '&']).fold(self.clone(), |script, (at, _)| {
            let after =
                (twice(&script) > 0).then(|| script.reread(&Edit { range: at..at + 2, text: "&>".into() }));
            after.flatten().filter(|after| twice(after) < twice(&script)).unwrap_or(script)
        })
    }

    /// A file of the trial's folder as shell code, and as the path that this comes to.
    pub(super) fn in_folder(&self, file: &str) -> (String, String) {
        (
            format!("${{{FOLDER_VARIABLE}}}/{file}"),
            format!("{}/{file}", self.inputs.get(FOLDER_VARIABLE).unwrap_or_default()),
        )
    }

    /// Which sinks are logs. Others, such as a host file or DeepSpeed's settings, are read again.
    fn logs(&self) -> Vec<usize> {
        let (sinks, launch) = (&self.trace.sinks, &self.launch);
        let takes_output = |sink: &Sink| match &sink.feeder {
            Feeder::Stream => true,
            Feeder::Command(calls) => {
                self.trace.invocations[calls.clone()].iter().any(|call| call.place == launch.place)
            }
        };
        let outputs: Vec<String> =
            sinks.iter().filter(|s| takes_output(s)).map(|s| string(&s.path)).collect();
        let is_log = |sink: &Sink| {
            let path = string(&sink.path);
            let is_passed = launch.launcher.iter().chain(&launch.arguments).any(|word| {
                let word = string(word);
                word == path || word.ends_with(&format!("={path}"))
            });
            let is_fed_by_launch = matches!(sink.feeder, Feeder::Command(_)) && takes_output(sink);
            path.ends_with(".log") || is_fed_by_launch || (outputs.contains(&path) && !is_passed)
        };
        (0..sinks.len()).filter(|index| is_log(&sinks[*index])).collect()
    }

    fn with_log(&self, index: usize, file: &str) -> Result<Self> {
        let (sink, (code, path)) = (&self.trace.sinks[index], self.in_folder(file));
        if self.is_in_folder(&sink.path) {
            return Ok(self.clone());
        }
        let right = |after: &Self| {
            let (old, new) = (&self.trace.sinks, &after.trace.sinks);
            let is_kept =
                |(old, new): (&Sink, &Sink)| [shown(&old.path), path.clone()].contains(&shown(&new.path));
            old.len() == new.len()
                && string(&new[index].path) == path
                && !new[index].is_expanded_twice
                && old.iter().zip(new).all(is_kept)
                && self.starts_as(after)
                && self.flags.values() == after.flags.values()
        };
        match self.substitute(&sink.path, &code, right) {
            Some(script) => Ok(script),
            None => bail!(
                "{}: a trial would overwrite the log {}, and cannot be kept from it; move the redirection into {}",
                self.trace.name(sink.place),
                shown(&sink.path),
                self.path().display()
            ),
        }
    }

    /// Without a folder of its own, Megatron puts this tracker's files under `--save`, and fails without that.
    fn with_place_for_wandb(self) -> Result<Self> {
        let (folder, project) = (flag::WANDB_SAVE_DIR.name(), flag::WANDB_PROJECT.name());
        if self.flags.get(project).is_none() || self.flags.get(folder).is_some() {
            return Ok(self);
        }
        let (code, path) = self.in_folder("wandb");
        let right = |after: &Self| after.is_with(&self, folder, &path);
        match self.append(&self.launch.program, &format!("{folder}={code}"), right) {
            Some(script) => Ok(script),
            None => self.without_flag(project),
        }
    }

    /// Whether this is `before` but for one flag, which has `path` as its one word.
    fn is_with(&self, before: &Self, name: &str, path: &str) -> bool {
        let mut expected = before.flags.values();
        expected.insert(name.to_owned(), path.to_owned());
        let is_one_word = self.flags.get(name).is_some_and(|flag| flag.values.len() == 1);
        before.starts_as(self) && is_one_word && self.flags.values() == expected
    }

    fn with_log_flag(&self, name: &str, file: &str) -> Result<Self> {
        let Some(flag) = self.log_flag_outside(name) else { return Ok(self.clone()) };
        let (code, path) = self.in_folder(file);
        let right = |after: &Self| after.is_with(self, name, &path);
        match flag.values.first().and_then(|value| self.substitute(value, &code, right)) {
            Some(script) => Ok(script),
            // A string of flags cannot hold a path with a space. Then the trial goes without this log.
            None => self.without_flag(name),
        }
    }
}

/// A file's own name where that is plain and known.
pub fn file_name(path: &Text) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
    let path = shown(path);
    let name: String = path.rsplit('/').next().unwrap_or_default().chars().map(plain).take(100).collect();
    if name.contains(char::is_alphanumeric) { name } else { "script.log".into() }
}

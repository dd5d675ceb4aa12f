//! The training command of a script, for a caller that runs it without the script.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_shell::{
    Cell, Invocation, START_FOLDER, Text, Workspace, chars_of, is_known_environment, string,
};

use super::Script;
use super::launch::shown;

/// A word of the command, or why only running the script could tell it.
pub type Word = Result<String, UnknownWord>;

#[derive(Clone, Debug)]
pub struct UnknownWord {
    /// The word with `…` for what is unknown.
    pub shown: String,
    /// `file:line`.
    pub place: String,
    pub cause: String,
}

#[derive(Clone, Debug)]
pub struct TrainingCommand {
    /// The words before the program, such as `torchrun` and its options.
    pub launcher: Vec<Word>,
    pub program: Word,
    pub arguments: Vec<Word>,
    /// The exported variables: those that the script was read with, as it leaves them, and its own.
    pub variables: BTreeMap<String, Word>,
    pub folder: Word,
    /// The commands before the training that set up its environment and are known to be harmless:
    /// `source` of CANN's or conda's scripts, `conda activate` and `module load`.
    pub set_up: Vec<Vec<Word>>,
}

impl Script {
    /// What the script would start if it were started in `start_folder`.
    pub fn training_command(&self, start_folder: &Path) -> Result<TrainingCommand> {
        let started_as = Some(std::path::absolute(self.path())?);
        let script = self.in_workspace(Workspace {
            start_folder: start_folder.to_owned(),
            started_as,
            ..Workspace::default()
        })?;
        let invocation = script.training_invocation();
        let word = |text: &Text| script.word(text, start_folder);
        let words = |texts: &[Text]| texts.iter().map(word).collect::<Vec<_>>();
        let steps = &script.trace.record.steps[..script.training_step()];
        Ok(TrainingCommand {
            launcher: words(&script.launch.launcher),
            program: word(&script.launch.program),
            arguments: words(&script.launch.arguments),
            variables: invocation.environment().map(|(name, value)| (name.to_owned(), word(value))).collect(),
            folder: word(&invocation.folder),
            set_up: steps.iter().filter(|step| sets_up(&step.words)).map(|step| words(&step.words)).collect(),
        })
    }

    /// The script read again with a full record, as it would run in `start_folder`.
    pub(super) fn started_in(&self, start_folder: PathBuf) -> Result<Self> {
        self.in_workspace(Workspace { start_folder, ..Workspace::default() })
    }

    fn in_workspace(&self, workspace: Workspace) -> Result<Self> {
        let mut inputs = self.inputs.clone();
        inputs.workspace = Some(workspace);
        Self::evaluate(self.path(), self.trace.document().clone(), inputs, self.mode)
    }

    fn word(&self, text: &Text, start_folder: &Path) -> Word {
        if let Some(unknown) = text.iter().filter_map(Cell::unknown).find(|unknown| *unknown != START_FOLDER)
        {
            let unknown = &self.trace.unknowns[unknown];
            let place = self.trace.name(unknown.place);
            return Err(UnknownWord { shown: shown(text), place, cause: unknown.cause.clone() });
        }
        let start = Cell::placeholder(START_FOLDER).ch;
        Ok(string(text).replace(start, &chars_of(start_folder.as_os_str().as_encoded_bytes())))
    }

    /// Which of the trace's invocations start the training. There are several where a loop repeats it.
    pub(super) fn training_invocations(&self) -> Vec<usize> {
        let launch = &self.launch;
        let is_training = |invocation: &Invocation| {
            let program = invocation.words.get(launch.launcher.len());
            invocation.place == launch.place
                && invocation.words.len() == launch.launcher.len() + 1 + launch.arguments.len()
                && program.is_some_and(|program| shown(program) == shown(&launch.program))
        };
        let invocations = self.trace.invocations.iter().enumerate();
        invocations.filter(|(_, invocation)| is_training(invocation)).map(|(index, _)| index).collect()
    }

    pub(super) fn training_invocation(&self) -> &Invocation {
        &self.trace.invocations[self.training_invocations()[0]]
    }

    /// The place of the training command among the recorded steps. It is the innermost of those that lead to it.
    pub(super) fn training_step(&self) -> usize {
        let first = self.training_invocations()[0];
        self.trace.record.steps.iter().rposition(|step| step.invocations.contains(&first)).unwrap_or(0)
    }
}

pub(super) fn sets_up(words: &[Text]) -> bool {
    let words: Vec<String> = words.iter().take(2).map(|word| string(word)).collect();
    let [name, first] = words.as_slice() else { return false };
    match name.as_str() {
        "source" | "." => is_known_environment(first),
        "conda" | "mamba" | "micromamba" => ["activate", "deactivate"].contains(&first.as_str()),
        "module" => ["load", "unload", "purge", "use"].contains(&first.as_str()),
        _ => false,
    }
}

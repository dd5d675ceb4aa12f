//! All that a script gives its training and that may bear on time or memory, so that two scripts, or one
//! script on two days, can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::trainers::{Flag, Kind, Role, flag};
use profile_agent_shell::{Cell, Document, Inputs, Text, base_name, joined};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Script;
use super::launch::{flag_name, shown};
use super::logs::FOLDER_VARIABLE;
use super::relocate::ORIGIN;
use super::training::sets_up;

/// These only say when the training ends or how it is saved, though the table keeps them for its rules.
const FLAGS_WITHOUT_COST: [Flag; 4] =
    [flag::TRAIN_ITERS, flag::TRAIN_SAMPLES, flag::TRAIN_TOKENS, flag::CKPT_FORMAT];
/// The tokenizer decides the vocabulary.
const TOKENIZER_FLAGS: [Flag; 3] = [flag::TOKENIZER_MODEL, flag::TOKENIZER_NAME_OR_PATH, flag::VOCAB_FILE];
/// Under these, the data decides the length of a sequence.
const UNPADDED_FLAGS: [Flag; 2] = [flag::NO_PAD_TO_SEQ_LENGTHS, flag::VARIABLE_SEQ_LENGTHS];

/// The starts of the variables of CANN, torch_npu, PyTorch and their libraries. These count wherever they
/// were set; of the others, only those that the script or `--set` gives the training.
const RUNTIME_VARIABLES: &str = "ACL ASCEND_ ATB_ COMBINED_ENABLE CPU_AFFINITY_CONF CUBLAS CUDA_ CUDNN_ GLOO_ HCCL_ \
    INF_NAN_MODE LD_PRELOAD MALLOC_ MKL_ MULTI_STREAM_ NCCL_ NPU_ASD NVTE_ OMP_ PYTORCH_ STREAMS_PER_DEVICE \
    TASK_QUEUE_ENABLE TORCH_";
/// The starts and ends of variables that say where a job runs and reports, and not how.
const HARMLESS_STARTS: &str =
    "MASTER_ MLFLOW_ PROFILE_AGENT_ SLURM_ SWANLAB_ WANDB_ NCCL_DEBUG PYTHONUNBUFFERED";
const HARMLESS_ENDS: &str = "_ADDR _DIR _HOST _HOSTS _ID _IP _KEY _LOG_PATH _PASSWORD _PORT _PORT_RANGE _PROXY _RANK \
    _SECRET _TIMEOUT _TOKEN _VISIBLE_DEVICES";
/// Programs before the launcher that decide where or how fast the training runs.
const COSTLY_WRAPPERS: [&str; 7] = ["numactl", "taskset", "nice", "nsys", "msprof", "env", "conda"];
const SETTINGS_EXTENSIONS: [&str; 4] = ["json", "yaml", "yml", "toml"];
const MAX_SETTINGS_BYTES: u64 = 1 << 20;

/// By the name of a flag, a variable or a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conditions(BTreeMap<String, Condition>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Condition {
    /// A flag or variable that nobody knows may hold a secret, so only this is kept of every value.
    digest: String,
    /// The value, where it is known to be no secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
}

pub struct Difference {
    pub name: String,
    then: Option<Condition>,
    now: Option<Condition>,
}

impl Conditions {
    /// What differs `now`, and may bear on cost.
    pub fn differences(&self, now: &Self) -> Vec<Difference> {
        let is_unpadded = UNPADDED_FLAGS.iter().any(|flag| self.0.contains_key(flag.name()));
        let names: BTreeSet<&String> = self.0.keys().chain(now.0.keys()).collect();
        let mut differences = Vec::new();
        for name in names {
            let [then, now] = [self, now].map(|conditions| conditions.0.get(name).cloned());
            let is_same = then.as_ref().map(|own| &own.digest) == now.as_ref().map(|own| &own.digest);
            if !is_same && Flag::named(name).is_none_or(|flag| bears_on_cost(flag, is_unpadded)) {
                differences.push(Difference { name: name.clone(), then, now });
            }
        }
        differences
    }

    fn add(&mut self, name: impl Into<String>, value: &str, is_public: bool) {
        let is_public = is_public || value.is_empty() || value.len() <= 6 && value.parse::<f64>().is_ok();
        let digest = hex::encode(&Sha256::digest(value)[..8]);
        self.0.insert(name.into(), Condition { digest, value: is_public.then(|| value.to_owned()) });
    }
}

fn bears_on_cost(flag: Flag, is_unpadded: bool) -> bool {
    match flag.role() {
        Role::Harmless => TOKENIZER_FLAGS.contains(&flag) || is_unpadded && flag.kind() == Kind::Inputs,
        _ => !FLAGS_WITHOUT_COST.contains(&flag),
    }
}

impl Difference {
    /// Whether the user means this by `name`, which may spell a flag with underscores.
    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.name == flag_name(name)
    }

    /// Whether it is a flag that a trial sets for its layout, or for its cut-down sizes.
    pub fn is_set_by_trials(&self) -> bool {
        Flag::named(&self.name).is_some_and(|flag| matches!(flag.role(), Role::Layout | Role::Size))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match (self.then.as_ref().map(|own| &own.value), self.now.as_ref().map(|own| &own.value)) {
            (None, _) => write!(out, "{name} is new"),
            (_, None) => write!(out, "{name} is gone"),
            (Some(Some(then)), Some(Some(now))) => write!(out, "{name} was {then} and is now {now}"),
            _ => write!(out, "{name} has changed"),
        }
    }
}

impl Script {
    /// The conditions of the script as it is written. `given` are the variables that the user set for it.
    pub fn conditions(&self, start_folder: &Path, given: &[(String, String)]) -> Result<Conditions> {
        Ok(self.started_in(start_folder.to_owned())?.recorded_conditions(start_folder, given))
    }

    /// The conditions of a trial's script that was made from this one, and run with `given`. The files that
    /// it reads and the rest of the environment are taken as they are today.
    pub fn conditions_of_copy(&self, copy: &Path, start_folder: &Path, given: Inputs) -> Result<Conditions> {
        // The script may have moved since the copy noted its place.
        let mut document = Document::read(copy)?;
        let (text, assignment) = (document.whole(), format!("{ORIGIN}='"));
        if let Some(byte) = text.find(&assignment) {
            let start = text[..byte].chars().count();
            document = document.replaced(start..start, ": ");
        }
        let mut inputs = Inputs { arguments: given.arguments, ..self.inputs.clone() };
        inputs.variables.extend(given.variables.iter().cloned());
        for (name, path) in [(ORIGIN, self.path()), (FOLDER_VARIABLE, copy)] {
            inputs.variables.push((name.to_owned(), path.to_string_lossy().into_owned()));
        }
        Self::evaluate(self.path(), document, inputs, self.mode)?.conditions(start_folder, &given.variables)
    }

    /// For a script that was read with a workspace.
    pub(super) fn recorded_conditions(&self, start_folder: &Path, given: &[(String, String)]) -> Conditions {
        let mut conditions = Conditions::default();
        for (name, value) in self.flags.values() {
            let flag = Flag::named(&name);
            let is_private = flag.is_some_and(|flag| matches!(flag.kind(), Kind::Secret | Kind::Output));
            if !name.is_empty() && !is_private {
                let is_public = flag.is_some_and(|flag| flag.role() != Role::Harmless);
                conditions.add(name, &self.without_folder(&value), is_public);
            }
        }
        for (name, value) in self.costly_variables(given) {
            conditions.add(name, &value, starts_with_any(name, RUNTIME_VARIABLES));
        }
        for file in self.settings_files(start_folder) {
            let content = fs::read(&file).unwrap_or_default();
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            conditions.add(name, &String::from_utf8_lossy(&content), false);
        }
        for (name, lines) in [
            ("written-settings", self.written_settings()),
            ("environment-set-up", self.set_up_commands()),
            ("launcher-prefix", self.launcher_prefix()),
        ] {
            if !lines.is_empty() {
                conditions.add(name, &self.without_folder(&lines.join("\n")), false);
            }
        }
        conditions
    }

    /// Each trial has a folder of its own.
    fn without_folder(&self, text: &str) -> String {
        match self.inputs.get(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()) {
            Some(folder) => text.replace(folder, FOLDER_VARIABLE),
            None => text.to_owned(),
        }
    }

    fn costly_variables(&self, given: &[(String, String)]) -> Vec<(&str, String)> {
        let invocation = self.training_invocation();
        let paths = self.trace.sinks.iter().map(|sink| &sink.path);
        let passed: BTreeSet<_> =
            invocation.words.iter().chain(paths).flatten().filter_map(Cell::origin).collect();
        let mut variables = Vec::new();
        for (name, value) in invocation.environment() {
            let origins: Vec<_> = value.iter().filter_map(Cell::origin).collect();
            let is_scripts = !origins.is_empty() || self.inputs.get(name) != Some(&shown(value));
            // A variable that becomes a flag's value is judged as that flag.
            let is_passed = match origins.is_empty() {
                true => invocation.words.iter().any(|word| shown(word) == shown(value)),
                false => origins.iter().all(|place| passed.contains(place)),
            };
            let is_mentioned = || self.trace.files.iter().any(|(_, file)| file.whole().contains(name));
            let is_given = given.iter().any(|(own, _)| own == name) && !is_mentioned();
            let upper_case = name.to_uppercase();
            let is_harmless = starts_with_any(name, HARMLESS_STARTS)
                || HARMLESS_ENDS.split_whitespace().any(|end| upper_case.ends_with(end))
                || upper_case == "RANK"
                || self.without_folder(&shown(value)).starts_with(FOLDER_VARIABLE);
            if !is_harmless
                && (starts_with_any(name, RUNTIME_VARIABLES) || is_given || is_scripts && !is_passed)
            {
                let mut text = self.without_folder(&shown(value));
                // Of a search path, only the script's own part counts: the rest differs from login to login.
                if let Some(inherited) =
                    self.inputs.get(name).filter(|path| name.ends_with("PATH") && !path.is_empty())
                    && is_scripts
                {
                    text = text.replace(inherited, "");
                }
                variables.push((name, text));
            }
        }
        variables
    }

    /// The user's files of settings that the training is given, or that the script makes its own from.
    fn settings_files(&self, start_folder: &Path) -> BTreeSet<PathBuf> {
        let trace = &self.trace;
        let named = |word: &[Cell], folder: &Text| {
            let value = word.iter().position(|cell| cell.ch == '=').map_or(0, |equals| equals + 1);
            trace.file_named(&word[value..], folder, start_folder)
        };
        let mut files: BTreeSet<PathBuf> =
            trace.record.inputs.iter().map(|(word, at)| named(word, at)).collect();
        for step in trace.record.steps.iter().take(self.training_step() + 1) {
            let is_left_out = super::confine::is_left_out(&step.words);
            files.extend(step.words.iter().filter(|_| !is_left_out).map(|word| named(word, &step.folder)));
        }
        // The table knows what these are, and so whether they count.
        let folder = &self.training_invocation().folder;
        for passed in &self.flags.uses {
            if Flag::named(&passed.name).is_some_and(|flag| flag.role() == Role::Harmless) {
                for value in &passed.values {
                    files.remove(&named(value, folder));
                }
            }
        }
        for sink in &trace.sinks {
            files.remove(&named(&sink.path, &sink.folder));
        }
        let own_folder = self.inputs.get(FOLDER_VARIABLE);
        files.retain(|file| {
            let extension = file.extension().unwrap_or_default();
            SETTINGS_EXTENSIONS.iter().any(|known| extension == *known)
                && own_folder.is_none_or(|folder| !file.starts_with(folder))
                && file.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_SETTINGS_BYTES)
        });
        files
    }

    /// The JSON or YAML that the script writes for the training, and the edits that it makes to such a file.
    fn written_settings(&self) -> Vec<String> {
        let is_settings = |word: &Text| {
            let path = shown(word);
            SETTINGS_EXTENSIONS.iter().any(|extension| path.ends_with(&format!(".{extension}")))
        };
        if !self.launch.arguments.iter().any(is_settings) {
            return Vec::new();
        }
        let mut lines: Vec<String> = self.trace.outputs.iter().map(|text| shown(text)).collect();
        lines.retain(|text| text.contains("\":") || text.contains(": ") && text.contains('\n'));
        for step in self.trace.record.steps.iter().take(self.training_step()) {
            let is_edit =
                step.words.first().is_some_and(|name| ["sed", "jq"].contains(&base_name(name).as_str()));
            if is_edit && step.words.iter().any(is_settings) {
                lines.extend(step.words.iter().filter(|word| !is_settings(word)).map(|word| shown(word)));
            }
        }
        lines
    }

    fn set_up_commands(&self) -> Vec<String> {
        let steps = self.trace.record.steps.iter().take(self.training_step());
        steps.filter(|step| sets_up(&step.words)).map(|step| shown(&joined(&step.words))).collect()
    }

    /// From a wrapper such as `numactl` up to the launcher or the interpreter.
    fn launcher_prefix(&self) -> Vec<String> {
        let is_wrapper = |word: &&Text| COSTLY_WRAPPERS.contains(&base_name(word).as_str());
        let from_wrapper = self.launch.launcher.iter().skip_while(|word| !is_wrapper(word));
        let prefix = from_wrapper.take_while(|word| !super::reach::starts_ranks(word));
        prefix.map(|word| shown(word)).collect()
    }
}

fn starts_with_any(name: &str, starts: &str) -> bool {
    starts.split_whitespace().any(|start| name.starts_with(start))
}

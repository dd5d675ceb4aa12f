//! The scripts that `tune` writes: trials, which leave the user's files alone, and the one it returns.

use std::path::Path;

use anyhow::{Result, bail};
use profile_agent_core::job::{Layout, ModelSizes, Workload};
use profile_agent_core::trainers::{Flag, flag};
use profile_agent_shell::base_name;

use super::conditions::Conditions;
use super::confine::{Action, Change, Confinement, RunLine, Supplies};
use super::edits::Edit;
use super::launch::shown;
use super::launcher::{MASTER_VARIABLE, NODE_RANK_VARIABLE, RANK_VARIABLES};
use super::logs::FOLDER_VARIABLE;
use super::reach::COMMAND_VARIABLE;
use super::resize::resized;
use super::{ApplyOptions, Dialect, Rewrite, Script, rewrite};

/// Flags that read or write checkpoints, or need one.
const CHECKPOINT_FLAGS: [Flag; 17] = [
    flag::LOAD,
    flag::SAVE,
    flag::PRETRAINED_CHECKPOINT,
    flag::LORA_LOAD,
    flag::REF_MODEL,
    flag::MOE_USE_UPCYCLING,
    flag::USE_MP_ARGS_FROM_CHECKPOINT_ARGS,
    flag::CKPT_STEP,
    flag::USE_CHECKPOINT_ARGS,
    flag::EXIT_ON_MISSING_CHECKPOINT,
    flag::CKPT_CONVERT_FORMAT,
    flag::CKPT_CONVERT_SAVE,
    flag::MG_SAVE_DIR,
    flag::HF_SAVE_DIR,
    flag::ONLY_CONVERT_LAST_CHECKPOINT,
    flag::LOG_PROGRESS,
    flag::ASYNC_SAVE,
];
/// Flags that would end the job early, or make its first steps unlike the rest.
const DISTURBING_FLAGS: [Flag; 7] = [
    flag::EXIT_INTERVAL,
    flag::EXIT_DURATION_IN_MINS,
    flag::RAMPUP_BATCH_SIZE,
    flag::AUTO_SETTINGS,
    flag::PROFILE,
    flag::USE_PYTORCH_PROFILER,
    flag::RECORD_MEMORY_HISTORY,
];

/// One run of the job, or of a cut-down one.
pub struct Trial<'a> {
    pub whole: &'a ModelSizes,
    pub job: &'a Workload,
    pub layout: &'a Layout,
    pub steps: u64,
    /// What [`FOLDER_VARIABLE`] will hold on the first node.
    pub folder: &'a Path,
    /// Something else starts the script on each node, and says which node that is.
    pub is_launched: bool,
    pub dialect: Option<Dialect>,
    /// Where the script will be started.
    pub start_folder: &'a Path,
    pub permission: &'a Permission,
    /// The folder of the `profile-agent` that [`COMMAND_VARIABLE`] will name.
    pub command_folder: &'a Path,
    /// The variables that the user set for the script.
    pub given_variables: &'a [(String, String)],
}

/// What a trial may run of the user's script.
#[derive(Clone, Debug)]
pub enum Permission {
    /// What is known to be harmless, and these lines.
    Harmless(Vec<RunLine>),
    /// Everything but checkpoints, their conversion and logs.
    AsWritten,
}

impl Permission {
    pub fn new(as_written: bool, run_lines: Vec<RunLine>) -> Self {
        if as_written { Self::AsWritten } else { Self::Harmless(run_lines) }
    }
}

#[derive(Clone, Debug)]
pub struct TrialScript {
    pub bytes: Vec<u8>,
    /// What is left out or redirected, by file and line.
    pub changes: Vec<Change>,
    pub supplies: Supplies,
    pub conditions: Conditions,
}

impl Script {
    pub fn for_trial(&self, trial: &Trial) -> Result<TrialScript> {
        let command = trial.command_folder.join("profile-agent");
        let told = [
            (FOLDER_VARIABLE, &*trial.folder.to_string_lossy()),
            (COMMAND_VARIABLE, &*command.to_string_lossy()),
            // Values that the script cannot have by itself, so that each is known to come from its variable.
            (NODE_RANK_VARIABLE, "7919"),
            (MASTER_VARIABLE, "master.invalid"),
        ];
        let mut inputs = self.inputs.clone();
        inputs.variables.extend(told.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let mut script = Self { inputs, ..self.clone() }.started_in(trial.start_folder.to_owned())?;
        let interference = script.interference();
        let own_variables = script.inputs.variables.clone();
        if trial.is_launched {
            script = script.on_node(&own_variables, Some(0))?;
        }
        let run_lines = match trial.permission {
            Permission::Harmless(lines) => lines.as_slice(),
            Permission::AsWritten => &[],
        };
        let mut confinement = Confinement::new(script, run_lines)?;
        confinement.drop_checkpoints_and_move_logs()?;
        confinement.script = confinement.script.running(trial, trial.dialect.or(self.dialect()))?;
        // This comes after the layout, which may lead the script into other branches.
        confinement.apply(trial.permission)?;
        if trial.is_launched {
            // So may a node's rank, or its lack where the launcher sets another variable than the script reads.
            let last_node = (trial.job.cluster.devices - 1) / trial.job.cluster.devices_per_node;
            for rank in [Some(last_node.min(1)), Some(last_node), None] {
                confinement.script = confinement.script.on_node(&own_variables, rank)?;
                confinement.drop_checkpoints_and_move_logs()?;
                confinement.apply(trial.permission)?;
            }
        }
        confinement.require_no_remote_training()?;
        let conditions = confinement.script.recorded_conditions(trial.start_folder, trial.given_variables);
        confinement.pass_agent_on(interference)?;
        confinement.use_copies()?;

        let Confinement { script, mut changes, supplies, .. } = confinement;
        changes.sort();
        Ok(TrialScript { bytes: script.runnable(&mut Vec::new())?, changes, supplies, conditions })
    }

    /// The script as a node reads it that has these variables and this rank.
    fn on_node(&self, variables: &[(String, String)], rank: Option<u32>) -> Result<Self> {
        let mut inputs = self.inputs.clone();
        inputs.variables = variables.to_vec();
        if let Some(rank) = rank {
            inputs.variables.extend(RANK_VARIABLES.map(|name| (name.to_owned(), rank.to_string())));
        }
        match Self::evaluate(self.path(), self.trace.document().clone(), inputs, self.mode) {
            Ok(script) if script.launch.place == self.launch.place => Ok(script),
            _ => bail!(
                "{}: not every node starts the training with this command, and a trial can change only one. \
                 Start all nodes with the same command",
                self.trace.name(self.launch.place)
            ),
        }
    }

    /// The script with a trial's sizes, steps, layout and launcher.
    fn running(&self, trial: &Trial, dialect: Option<Dialect>) -> Result<Self> {
        let mut script = self.clone();
        let mut values = match trial.job.model == *trial.whole {
            true => script.flags.values(),
            false => resized(script.flags.values(), trial.whole, trial.job),
        };
        let steps = values.get(flag::TRAIN_ITERS.name()).and_then(|steps| steps.parse::<u64>().ok());
        if steps.is_some_and(|steps| steps < trial.steps) {
            values.insert(flag::TRAIN_ITERS.to_string(), trial.steps.to_string());
        }
        script = rewrite::rewrite(&script, &values, &mut Vec::new())?;
        script = script.for_job(trial.job, trial.layout, dialect, &mut Vec::new())?;
        let meets_elsewhere = trial.is_launched || self.nodes().is_some_and(|nodes| nodes > 1);
        if meets_elsewhere && !self.starts_its_nodes() {
            script = script.meeting_as_told()?;
        }
        Ok(script)
    }

    /// The whole job under `layout`, on the job's devices, to be run from any folder.
    pub fn for_training(&self, job: &Workload, layout: &Layout, dialect: Option<Dialect>) -> Result<Rewrite> {
        let mut notes = Vec::new();
        let script = self.for_job(job, layout, dialect, &mut notes)?;
        if self.devices().is_some_and(|own| own != job.cluster.devices) {
            notes.push(format!("its launcher now starts {} devices", job.cluster.devices));
        }
        Ok(Rewrite { bytes: script.runnable(&mut notes)?, notes })
    }

    fn for_job(
        &self,
        job: &Workload,
        layout: &Layout,
        dialect: Option<Dialect>,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let options = ApplyOptions {
            seq_length: None,
            global_batch_size: Some(job.global_batch_size),
            devices: Some(job.cluster.devices),
            dialect,
            like_tinker: false,
        };
        self.launching(job.cluster)?.with_layout(layout, &options, notes)
    }
}

impl Confinement<'_> {
    fn apply(&mut self, permission: &Permission) -> Result<()> {
        match permission {
            Permission::Harmless(_) => self.confine()?,
            Permission::AsWritten => self.leave_out_conversions()?,
        }
        self.move_remaining_logs()
    }

    fn drop_checkpoints_and_move_logs(&mut self) -> Result<()> {
        let mut names: Vec<String> = self.script.flags.values().into_keys().collect();
        names.retain(|name| is_left_out_of_trials(name));
        for name in names {
            let place = self.script.flags.get(&name).and_then(|flag| flag.place());
            self.note(place.unwrap_or(self.script.launch.place), Action::LeftOut, &name);
            self.script = self.script.without_flag(&name)?;
        }
        let after = self.script.with_log_options_in_folder()?;
        for (name, place) in self.script.log_options() {
            let is_kept = after.flags.get(name).is_some() || after.option(name).is_some();
            self.note(place, if is_kept { Action::Redirected } else { Action::LeftOut }, name);
        }
        self.script = after;
        Ok(())
    }

    /// Logs go to the trial's folder even from a line that runs as written, since trials are judged by them.
    fn move_remaining_logs(&mut self) -> Result<()> {
        let after = self.script.with_logs_in_folder()?;
        for (old, new) in self.script.trace.sinks.clone().iter().zip(&after.trace.sinks) {
            if shown(&old.path) != shown(&new.path) {
                self.note(old.place, Action::Redirected, shown(&old.path));
            }
        }
        self.script = after;
        Ok(())
    }

    /// Turns each command that converts a checkpoint into one that does nothing.
    fn leave_out_conversions(&mut self) -> Result<()> {
        let is_converter = |name: &String| name.contains("convert") && name.ends_with(".py");
        loop {
            let script = &self.script;
            let mut calls = script.trace.invocations.iter().filter(|call| call.place != script.launch.place);
            let conversion = calls.find_map(|call| {
                let program = call.words.iter().map(|word| base_name(word)).find(is_converter)?;
                Some((call.place, program))
            });
            let Some((place, program)) = conversion else { return Ok(()) };
            let edit = Edit { range: place.start..place.start, text: ": ".into() };
            let after = script.reread_files([(place.file, &edit)]).filter(|after| {
                after.trace.invocations.len() < script.trace.invocations.len()
                    && after.flags.values() == script.flags.values()
            });
            let Some(after) = after else {
                bail!(
                    "{}: a trial would convert a checkpoint here; take this command out",
                    script.trace.name(place)
                )
            };
            self.note(place, Action::LeftOut, program);
            self.script = after;
        }
    }
}

/// Whether a flag reads or writes checkpoints, or would disturb a short run.
pub fn is_left_out_of_trials(name: &str) -> bool {
    CHECKPOINT_FLAGS.iter().chain(&DISTURBING_FLAGS).any(|flag| flag.name() == name)
        // Dumps of activations and gradients go beside the checkpoint.
        || (name.starts_with("--save-") && name.ends_with("-interval") && name != flag::SAVE_INTERVAL.name())
        || name.starts_with("--non-persistent-")
        || (name.starts_with("--enable-") && name.ends_with("-convert"))
}

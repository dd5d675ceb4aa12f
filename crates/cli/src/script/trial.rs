//! The scripts that `tune` writes: trials, which leave the user's files alone, and the one it returns.

use std::path::Path;

use anyhow::{Result, ensure};
use profile_agent_core::strategy::{Layout, ModelSizes, Workload};

use super::edits::Edit;
use super::launch::base_name;
use super::launcher::{MASTER_VARIABLE, NODE_RANK_VARIABLE};
use super::logs::FOLDER_VARIABLE;
use super::resize::resized;
use super::settings::number;
use super::shell::MAIN_FILE;
use super::{ApplyOptions, Dialect, Rewrite, Script, rewrite};

/// Flags that read or write checkpoints, or need one.
const CHECKPOINT_FLAGS: [&str; 17] = [
    "--load",
    "--save",
    "--pretrained-checkpoint",
    "--lora-load",
    "--ref-model",
    "--moe-use-upcycling",
    "--use-mp-args-from-checkpoint-args",
    "--ckpt-step",
    "--use-checkpoint-args",
    "--exit-on-missing-checkpoint",
    "--ckpt-convert-format",
    "--ckpt-convert-save",
    "--mg-save-dir",
    "--hf-save-dir",
    "--only-convert-last-checkpoint",
    "--log-progress",
    "--async-save",
];
/// Flags that would end the job early, or make its first steps unlike the rest.
const DISTURBING_FLAGS: [&str; 7] = [
    "--exit-interval",
    "--exit-duration-in-mins",
    "--rampup-batch-size",
    "--auto-settings",
    "--profile",
    "--use-pytorch-profiler",
    "--record-memory-history",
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
}

impl Script {
    pub fn for_trial(&self, trial: &Trial) -> Result<Rewrite> {
        let told = [
            (FOLDER_VARIABLE, &*trial.folder.to_string_lossy()),
            // Values that the script cannot have by itself, so that each is known to come from its variable.
            (NODE_RANK_VARIABLE, "7919"),
            (MASTER_VARIABLE, "master.invalid"),
        ];
        let mut inputs = self.inputs.clone();
        inputs.variables.extend(told.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let mut script = Self::evaluate(self.path(), self.trace.document().clone(), inputs, self.mode)?;
        let mut notes = Vec::new();

        script = script.without_conversions(&mut notes)?;
        let unwanted: Vec<String> =
            script.flags.values().into_keys().filter(|name| is_unwanted(name)).collect();
        for name in &unwanted {
            script = rewrite::remove_all(&script, name)?;
        }
        notes.extend((!unwanted.is_empty()).then(|| format!("trials run without {}", unwanted.join(", "))));
        script = script.logging_to_its_folder()?;

        let mut values = match trial.job.model == *trial.whole {
            true => script.flags.values(),
            false => resized(script.flags.values(), trial.whole, trial.job),
        };
        if number(&values, "--train-iters").is_some_and(|steps| u64::from(steps) < trial.steps) {
            values.insert("--train-iters".into(), trial.steps.to_string());
        }
        script = rewrite::rewrite(&script, &values, &mut Vec::new())?;
        script =
            script.for_job(trial.job, trial.layout, trial.dialect.or(self.dialect()), &mut Vec::new())?;
        let meets_elsewhere = trial.is_launched || self.nodes().is_some_and(|nodes| nodes > 1);
        if meets_elsewhere && !self.starts_its_nodes() {
            script = script.meeting_as_told()?;
        }
        Ok(Rewrite { bytes: script.runnable(&mut Vec::new())?, notes })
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
            global_batch_size: Some(job.global_batch_size),
            devices: Some(job.cluster.devices),
            dialect,
            like_tinker: false,
        };
        self.launching(job.cluster)?.with_layout(layout, &options, notes)
    }

    /// Turns each command that converts a checkpoint into one that does nothing.
    fn without_conversions(&self, notes: &mut Vec<String>) -> Result<Self> {
        let converts = |script: &Self| {
            let mut calls = script.trace.invocations.iter().filter(|call| call.place != script.launch.place);
            let is_converter = |name: String| name.contains("convert") && name.ends_with(".py");
            calls
                .find(|call| call.words.iter().any(|word| is_converter(base_name(word))))
                .map(|call| call.place)
        };
        let mut script = self.clone();
        while let Some(place) = converts(&script) {
            let edit = Edit { range: place.start..place.start, text: ": ".into() };
            let after = (place.file == MAIN_FILE).then(|| script.reread(&edit)).flatten().filter(|after| {
                after.trace.invocations.len() < script.trace.invocations.len()
                    && after.flags.values() == script.flags.values()
            });
            let name = script.trace.name(place);
            ensure!(
                after.is_some(),
                "{name}: a trial would convert a checkpoint here; take this command out"
            );
            notes.push(format!("trials skip the conversion at {name}"));
            script = after.unwrap_or(script);
        }
        Ok(script)
    }
}

fn is_unwanted(name: &str) -> bool {
    CHECKPOINT_FLAGS.contains(&name)
        || DISTURBING_FLAGS.contains(&name)
        // Dumps of activations and gradients go beside the checkpoint.
        || (name.starts_with("--save-") && name.ends_with("-interval") && name != "--save-interval")
        || name.starts_with("--non-persistent-")
        || (name.starts_with("--enable-") && name.ends_with("-convert"))
}

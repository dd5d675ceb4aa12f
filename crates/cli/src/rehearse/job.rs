//! The job to rehearse: one training command, and the ranks that stand for its stages.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use profile_agent_core::job::Cluster;
use profile_agent_core::trainers::flag;

use super::command_line::{CommandLine, cannot_know};
use super::environment::{self, Variables, is_program, is_python};
use profile_agent_script::{Script, Word};
use profile_agent_shell::{chars_of, path_of};

const LAUNCHERS: [&str; 6] =
    ["torchrun", "msrun", "deepspeed", "mpirun", "torch.distributed.run", "torch.distributed.launch"];

pub struct Job {
    /// The interpreter that has the job's packages.
    pub python: PathBuf,
    pub program: Program,
    pub arguments: CommandLine,
    pub variables: Variables,
    pub folder: PathBuf,
    pub cluster: Cluster,
    pub ranks: Vec<u32>,
    pub notes: Vec<String>,
}

#[derive(Debug)]
pub enum Program {
    /// A file for [`Job::python`] to run.
    File(String),
    /// Any other words that come before the arguments, such as `python -m trainer`.
    Words(Vec<String>),
}

impl Job {
    /// `stages` are those to play, or none for all. Whatever the job would write goes below `outputs`.
    pub fn of_script(script: &Script, cluster: Cluster, stages: &[u32], outputs: &Path) -> Result<Self> {
        let command = script.training_command(&std::env::current_dir()?)?;
        let folder = path_of(&known(command.folder, "the folder in which the training starts")?);
        ensure!(folder.is_dir(), "the script starts its training in {}, which is not here", folder.display());
        let launcher: Vec<String> = command.launcher.into_iter().flatten().collect();
        let mut notes = Vec::new();
        let mut variables =
            environment::after_script(&command.set_up, command.variables, &folder, &mut notes)?;
        variables.extend(assignments(&launcher));
        environment::redirect_outputs(&mut variables, outputs, &mut notes);
        let python = environment::python(&launcher, &variables, &folder)?;

        let name = known(command.program, "the training program")?;
        let program = if launcher.last().is_some_and(|word| word == "-m") {
            Program::Words(vec![chars_of(python.as_os_str().as_encoded_bytes()), "-m".into(), name])
        } else {
            ensure!(
                folder.join(path_of(&name)).is_file(),
                "the script's program {} is not in {}: start from the folder that the script is started from",
                path_of(&name).display(),
                folder.display()
            );
            if name.ends_with(".py") { Program::File(name) } else { Program::Words(vec![name]) }
        };
        let arguments = CommandLine::harmless(command.arguments, outputs, &mut notes)?;
        let ranks = Pipeline::of(&arguments, cluster.devices).first_ranks(stages)?;
        Ok(Self { python, program, arguments, variables, folder, cluster, ranks, notes })
    }

    /// `words` start one rank, with no launcher.
    pub fn of_command(
        words: &[String],
        given: &[(String, String)],
        rank: u32,
        cluster: Cluster,
        outputs: &Path,
    ) -> Result<Self> {
        ensure!(
            rank < cluster.devices,
            "there is no rank {rank} among {}, as ranks count from 0",
            cluster.devices
        );
        let flags_start = words.iter().position(|word| word.starts_with("--")).unwrap_or(words.len());
        if let Some(launcher) =
            words[..flags_start].iter().find(|word| LAUNCHERS.iter().any(|name| is_program(word, name)))
        {
            bail!("{launcher} would start every rank: give the command of one, as in `python train.py`");
        }
        let folder = std::env::current_dir()?;
        let mut notes = Vec::new();
        let mut variables: Variables = std::env::vars_os().collect();
        variables.extend(given.iter().map(|(name, value)| (name.into(), value.into())));
        environment::redirect_outputs(&mut variables, outputs, &mut notes);
        let python = environment::python(words.get(..1).unwrap_or_default(), &variables, &folder)?;

        let (program, rest) = match words {
            [first, file, rest @ ..] if is_python(first) && file.ends_with(".py") => {
                ensure!(Path::new(file).is_file(), "the program {file} is not in {}", folder.display());
                (Program::File(file.clone()), rest)
            }
            _ => {
                let (start, rest) = words.split_at(flags_start.max(1).min(words.len()));
                (Program::Words(start.to_vec()), rest)
            }
        };
        let arguments = CommandLine::harmless(rest.iter().cloned().map(Ok).collect(), outputs, &mut notes)?;
        Ok(Self { python, program, arguments, variables, folder, cluster, ranks: vec![rank], notes })
    }

    /// With this level of its task queue, torch_npu takes workspaces from an allocator of their own.
    pub fn has_workspaces_apart(&self) -> bool {
        self.variables.get(OsStr::new("TASK_QUEUE_ENABLE")).is_some_and(|level| level == "2")
    }

    pub fn stage_of(&self, rank: u32) -> u32 {
        let Pipeline { stages, stride } = Pipeline::of(&self.arguments, self.cluster.devices);
        rank / stride % stages
    }

    /// The stages that none of `ranks` belongs to.
    pub fn stages_left_out(&self, ranks: &[u32]) -> Vec<u32> {
        let played: Vec<u32> = ranks.iter().map(|rank| self.stage_of(*rank)).collect();
        let stages = Pipeline::of(&self.arguments, self.cluster.devices).stages;
        (0..stages).filter(|stage| !played.contains(stage)).collect()
    }

    /// What torchrun would tell a rank. Nothing ever connects to the address.
    pub fn rank_variables(&self, rank: u32) -> BTreeMap<&'static str, String> {
        let Cluster { devices, devices_per_node } = self.cluster;
        BTreeMap::from([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", devices.to_string()),
            ("LOCAL_RANK", (rank % devices_per_node).to_string()),
            ("LOCAL_WORLD_SIZE", devices_per_node.to_string()),
            ("GROUP_RANK", (rank / devices_per_node).to_string()),
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", "29500".into()),
        ])
    }
}

fn known(word: Word, what: &str) -> Result<String> {
    word.map_err(|unknown| cannot_know(&unknown, what))
}

/// The variables that an `env` before the launcher sets.
fn assignments(launcher: &[String]) -> impl Iterator<Item = (OsString, OsString)> {
    let after_env = launcher.iter().skip_while(|word| !is_program(word, "env")).skip(1);
    let pairs = after_env.map_while(|word| word.split_once('='));
    pairs.map(|(name, value)| (name.into(), path_of(value).into()))
}

/// How Megatron deals its ranks out to pipeline stages.
struct Pipeline {
    stages: u32,
    /// From a rank to the one that follows it in its pipeline.
    stride: u32,
}

impl Pipeline {
    fn of(arguments: &CommandLine, devices: u32) -> Self {
        let size = |flag| arguments.value(flag).and_then(|value| value.parse().ok()).unwrap_or(1_u32).max(1);
        let stages = size(flag::PIPELINE_MODEL_PARALLEL_SIZE);
        if !devices.is_multiple_of(stages) {
            // The trainer will refuse this, and any rank can say so.
            return Self { stages: 1, stride: devices };
        }
        let stride = if arguments.has(flag::USE_TP_PP_DP_MAPPING) {
            size(flag::TENSOR_MODEL_PARALLEL_SIZE).saturating_mul(size(flag::CONTEXT_PARALLEL_SIZE))
        } else {
            devices / stages
        };
        Self { stages, stride }
    }

    /// The lowest rank of each stage. It is rank 0 of its tensor-parallel group, and so reads its own data.
    fn first_ranks(&self, wanted: &[u32]) -> Result<Vec<u32>> {
        if let Some(stage) = wanted.iter().find(|stage| **stage >= self.stages) {
            bail!("there is no stage {stage}: the job has {}, counted from 0", self.stages);
        }
        let stages = (0..self.stages).filter(|stage| wanted.is_empty() || wanted.contains(stage));
        Ok(stages.map(|stage| stage.saturating_mul(self.stride)).collect())
    }
}

//! What `tune` tells the processes of a trial. A launcher need pass on nothing but a command line: all
//! else is in the trial's folder, which the nodes share.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use profile_agent_core::io::{DATA_MODE, read_json, write_whole};
use profile_agent_core::settings;
use profile_agent_script::FOLDER_VARIABLE;
use serde::{Deserialize, Serialize};

use crate::launch::preload;

pub const ORDERS: &str = "node.json";
pub const SCRIPT: &str = "train.sh";
/// A trial goes on while this file is there. Signals do not cross ssh, pdsh or a container, and this does.
const RUNNING: &str = ".running";
/// The address of the first node, which that node writes.
pub const MASTER: &str = ".master";

/// The first release wrote only the fields up to `variables`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Orders {
    /// Where `tune` was started.
    pub working_folder: PathBuf,
    pub nodes: u32,
    pub is_launched: bool,
    /// The training program's file name.
    pub program: String,
    pub arguments: Vec<String>,
    /// Those that the user gave for the script.
    pub variables: Vec<(String, String)>,
    /// Those that the script was read with, for a node on which no scheduler has set them.
    pub scheduler_variables: Vec<(String, String)>,
    /// The agent's, by their keys.
    pub settings: Vec<(String, String)>,
    /// `profile-agent` itself.
    pub own_program: PathBuf,
    pub library: PathBuf,
    pub has_distant_ranks: bool,
    /// Each node gives the script its folder and this program by links with plain names.
    pub uses_links: bool,
    /// After this long, a trial ends also if `tune` is no longer there to end it.
    pub time_limit: Duration,
}

impl Orders {
    pub fn read(trial: &Path) -> Result<Self> {
        read_json(&trial.join(ORDERS))
            .context("every node must see the output folder of `tune` under the same path")
    }

    /// Gives a command the agent, and keeps what it and its trackers write in the trial's folder.
    pub fn apply(&self, command: &mut Command, trial: &Path, node_folder: &Path) -> Result<()> {
        command.env_remove(settings::variable("ranks")).env(settings::variable("output"), trial);
        command.envs(self.settings.iter().map(|(key, value)| (settings::variable(key), value)));
        for variable in [FOLDER_VARIABLE, "WANDB_DIR", "SWANLAB_LOG_DIR"] {
            command.env(variable, node_folder);
        }
        command.envs([("WANDB_MODE", "offline"), ("SWANLAB_MODE", "offline")]);
        command.env("MLFLOW_TRACKING_URI", node_folder.join("mlruns"));
        preload::preload_library(command, &self.library)
    }
}

pub fn folder_of_node(trial: &Path, rank: u32) -> PathBuf {
    trial.join(format!("node-{rank}"))
}

pub fn allow_to_run(trial: &Path) -> Result<()> {
    Ok(write_whole(&trial.join(RUNNING), b"", DATA_MODE)?)
}

/// Tells every process that watches the trial's folder to end its part.
pub fn call_off(trial: &Path) {
    // Another process of the trial may have removed it already.
    let _ = fs::remove_file(trial.join(RUNNING));
}

pub fn is_called_off(trial: &Path) -> bool {
    // NFS asks its server when a file is opened, and not for its metadata. A passing error ends no trial.
    let error = File::open(trial.join(RUNNING)).err().map(|error| error.kind());
    matches!(error, Some(ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle))
}

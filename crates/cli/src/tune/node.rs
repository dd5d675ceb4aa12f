//! One node's part of a trial. A launcher need pass on nothing but the command line: all else is in
//! the trial's folder, which the nodes share.

use std::fs::{self, File};
use std::net::ToSocketAddrs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use profile_agent_core::io::{DATA_MODE, read_json, write_whole};
use profile_agent_core::settings;
use profile_agent_formats::folder::prepare;
use profile_agent_script::{FOLDER_VARIABLE, MASTER_VARIABLE, NODE_RANK_VARIABLE, Supplies};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::launch::family::{Family, POLL};
use crate::launch::preload::preload;

pub const ORDERS: &str = "node.json";
pub const SCRIPT: &str = "train.sh";
const MASTER: &str = ".master";
/// What each node's folder starts with.
pub const SUPPLIES: &str = "supplies";
/// Copies of scripts may be run, and may hold secrets.
const SUPPLY_MODE: u32 = 0o700;

const RANK_VARIABLES: [&str; 6] =
    ["SLURM_NODEID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID"];
/// For the first node to start, and for a network file system to show its file.
const MASTER_PATIENCE: Duration = Duration::from_secs(300);
/// For a command that was put in the background to become the training program.
const START_UP: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Orders {
    /// Where `tune` was started.
    pub working_folder: PathBuf,
    pub nodes: u32,
    pub is_launched: bool,
    /// The training program's file name.
    pub program: String,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
}

pub fn folder_of_node(trial: &Path, rank: u32) -> PathBuf {
    trial.join(format!("node-{rank}"))
}

pub fn store_supplies(trial: &Path, supplies: &Supplies) -> Result<()> {
    let root = trial.join(SUPPLIES);
    for name in &supplies.folders {
        prepare(&root.join(name))?;
    }
    for (name, content) in &supplies.files {
        let path = root.join(name);
        prepare(path.parent().unwrap_or(&root))?;
        write_whole(&path, content, SUPPLY_MODE)?;
    }
    Ok(())
}

/// Each node gets its own copy, since its script may change the files.
fn take_supplies(trial: &Path, folder: &Path) -> Result<()> {
    let root = trial.join(SUPPLIES);
    if !root.exists() {
        return Ok(());
    }
    for entry in WalkDir::new(&root).min_depth(1) {
        let entry = entry?;
        let copy = folder.join(entry.path().strip_prefix(&root)?);
        if entry.file_type().is_dir() {
            prepare(&copy)?;
        } else {
            fs::copy(entry.path(), &copy).with_context(|| format!("cannot write {}", copy.display()))?;
        }
    }
    Ok(())
}

pub fn run(trial: &Path) -> Result<ExitCode> {
    let orders: Orders = read_json(&trial.join(ORDERS))
        .context("every node must see the output folder of `tune` under the same path")?;
    let family = Family::adopt()?;
    if !orders.is_launched {
        // Even a `tune` that is killed outright leaves no job behind.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    }
    let rank = claim_rank(trial, orders.nodes)?;
    let folder = folder_of_node(trial, rank);
    take_supplies(trial, &folder)?;
    let log = File::create_new(folder.join("output.log"))?;
    let mut command = Command::new("bash");
    command.arg(trial.join(SCRIPT)).args(&orders.arguments).current_dir(&orders.working_folder);
    command.env_remove(settings::variable("ranks")).envs(orders.variables.clone());
    command.env(settings::variable("output"), trial).env(NODE_RANK_VARIABLE, rank.to_string());
    command.env(MASTER_VARIABLE, master_address(trial, rank, &orders, &family)?);
    command.env(FOLDER_VARIABLE, &folder).envs([("WANDB_DIR", &folder), ("SWANLAB_LOG_DIR", &folder)]);
    command.envs([("WANDB_MODE", "offline"), ("SWANLAB_MODE", "offline")]);
    command.env("MLFLOW_TRACKING_URI", folder.join("mlruns"));
    preload(&mut command)?;
    let mut shell = command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
        .context("cannot run bash")?;

    let mut ended = None;
    while family.signal().is_none() {
        ended = ended.or(shell.try_wait()?.map(|status| (status, Instant::now())));
        // The script may have left the job running in the background.
        let is_over = |(_, when): (_, Instant)| match when.elapsed() < START_UP {
            true => !family.runs(""),
            false => !family.runs(&orders.program),
        };
        if ended.is_some_and(is_over) {
            break;
        }
        thread::sleep(POLL);
    }
    family.end();
    let code = ended.and_then(|(status, _)| status.code().or(status.signal().map(|signal| 128 + signal)));
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

/// The rank that the launcher gives this node, or else the first that no other node has taken.
fn claim_rank(trial: &Path, nodes: u32) -> Result<u32> {
    let given = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.trim().parse().ok());
    let mut ranks = given.filter(|rank| *rank < nodes).into_iter().chain(0..nodes);
    ranks.find(|rank| fs::create_dir(folder_of_node(trial, *rank)).is_ok()).with_context(|| {
        format!(
            "the launcher started more than the {nodes} nodes of this trial: it must start one task a node"
        )
    })
}

fn master_address(trial: &Path, rank: u32, orders: &Orders, family: &Family) -> Result<String> {
    if orders.nodes == 1 {
        return Ok("127.0.0.1".into());
    }
    let path = trial.join(MASTER);
    if rank == 0 {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let resolves = |host: &String| (host.as_str(), 0).to_socket_addrs().is_ok();
        let given = env::var("MASTER_ADDR").ok().filter(|address| !address.is_empty());
        let address = given.or(env::var("SLURMD_NODENAME").into_iter().chain([host]).find(resolves));
        let address =
            address.context("this node's name does not resolve: have the launcher set MASTER_ADDR")?;
        write_whole(&path, address.as_bytes(), DATA_MODE)?;
    }
    let started = Instant::now();
    loop {
        // Listing the folder makes NFS forget that the file was missing.
        let _ = fs::read_dir(trial).map(Iterator::count);
        if let Ok(address) = fs::read_to_string(&path) {
            return Ok(address);
        }
        ensure!(started.elapsed() < MASTER_PATIENCE && family.signal().is_none(), "node 0 did not start");
        thread::sleep(POLL);
    }
}

//! The processes that stand between `tune` and a trial's ranks: one that runs the script on each node, and
//! one wherever the script has to pass the agent on.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::ToSocketAddrs;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use profile_agent_core::io::{DATA_MODE, write_whole};
use profile_agent_script::{COMMAND_VARIABLE, MASTER_VARIABLE, NODE_RANK_VARIABLE, RANK_VARIABLES};
use tempfile::TempDir;

use super::orders::{self, MASTER, Orders, SCRIPT, folder_of_node};
use super::supplies;
use crate::launch::family::{Family, GRACE, POLL};

/// Where a node makes its links. `TMPDIR` might have a space as well.
pub const LINK_PARENT: &str = "/tmp";
/// For the first node to start, and for a network file system to show its file.
const MASTER_PATIENCE: Duration = Duration::from_secs(300);
/// For a command that was put in the background to become the training program.
const START_UP: Duration = Duration::from_secs(2);
/// How often the trial's folder is asked whether to go on. It may be on a network, and have many askers.
const ASKING_INTERVAL: Duration = Duration::from_secs(1);
/// For ranks that get no signal to hear that the trial is called off, and to be killed if they stay.
pub const DISTANT_GRACE: Duration = GRACE.saturating_add(Duration::from_secs(3));

/// Runs the trial's script on this node.
pub fn run(trial: &Path) -> Result<ExitCode> {
    let orders = Orders::read(trial)?;
    let family = Family::adopt()?;
    if !orders.is_launched {
        // Even a `tune` that is killed outright leaves no job behind.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    }
    let rank = claim_rank(trial, orders.nodes)?;
    let mut folder = folder_of_node(trial, rank);
    supplies::copy_to_node(trial, &folder)?;
    let log = File::create_new(folder.join("output.log"))?;
    let mut own_program = orders.own_program.clone();
    let links =
        orders.uses_links.then(|| tempfile::Builder::new().prefix("profile-agent-").tempdir_in(LINK_PARENT));
    let links = links.transpose()?;
    if let Some(links) = &links {
        folder = link(links, "node", &folder)?;
        own_program = link(links, "profile-agent", &own_program)?;
    }

    let mut command = Command::new("bash");
    command.arg(trial.join(SCRIPT)).args(&orders.arguments).current_dir(&orders.working_folder);
    command.envs(orders.scheduler_variables.iter().filter(|(name, _)| env::var_os(name).is_none()).cloned());
    command.envs(orders.variables.clone()).env(COMMAND_VARIABLE, own_program);
    command.env(NODE_RANK_VARIABLE, rank.to_string());
    command.env(MASTER_VARIABLE, master_address(trial, rank, &orders, &family)?);
    orders.apply(&mut command, trial, &folder)?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let mut shell = command.spawn().context("cannot run bash")?;

    let status = follow(&mut shell, &family, &orders, trial)?;
    if orders.has_distant_ranks {
        // Signalled now, ssh or pdsh would return while its ranks still hold their devices.
        orders::call_off(trial);
        let called_off = Instant::now();
        while family.runs(&orders.program) && called_off.elapsed() < DISTANT_GRACE {
            thread::sleep(POLL);
        }
    }
    family.end();
    Ok(exit_code(status))
}

/// Runs a command of a trial's script with the agent, in whatever environment a launcher has left.
pub fn enter(node_folder: &Path, words: &[OsString]) -> Result<ExitCode> {
    let unseen = || {
        format!("every node must see the output folder of `tune`, and {} is missing", node_folder.display())
    };
    let resolved = node_folder.canonicalize().with_context(unseen)?;
    let trial = resolved.parent().with_context(unseen)?;
    let orders = Orders::read(trial)?;
    let (program, arguments) = words.split_first().context("no command to run")?;
    let family = Family::adopt()?;
    let mut command = Command::new(program);
    command.args(arguments);
    if env::var_os(COMMAND_VARIABLE).is_none() {
        command.env(COMMAND_VARIABLE, &orders.own_program);
    }
    orders.apply(&mut command, trial, node_folder)?;
    let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    let status = follow(&mut child, &family, &orders, trial)?;
    family.end();
    Ok(exit_code(status))
}

/// Waits for a command, and for the training that it may leave in the background. `None` says that the
/// trial has to end first.
fn follow(child: &mut Child, family: &Family, orders: &Orders, trial: &Path) -> Result<Option<ExitStatus>> {
    let started = Instant::now();
    let mut asked = started;
    let mut ended: Option<(ExitStatus, Instant)> = None;
    while family.signal().is_none() && started.elapsed() < orders.time_limit.saturating_add(GRACE) {
        if ended.is_none() {
            ended = child.try_wait()?.map(|status| (status, Instant::now()));
        }
        if let Some((_, when)) = ended {
            let awaited = if when.elapsed() < START_UP { "" } else { &orders.program };
            if !family.runs(awaited) {
                break;
            }
        }
        if asked.elapsed() >= ASKING_INTERVAL {
            asked = Instant::now();
            if orders::is_called_off(trial) {
                break;
            }
        }
        thread::sleep(POLL);
    }
    Ok(ended.map(|(status, _)| status))
}

fn exit_code(status: Option<ExitStatus>) -> ExitCode {
    let code = status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
    code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
}

fn link(links: &TempDir, name: &str, target: &Path) -> Result<PathBuf> {
    let path = links.path().join(name);
    symlink(target, &path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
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

//! `profile-agent run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use profile_agent_core::settings::{self, Settings};

use crate::launch::preload::preload;

/// Runs a training command under the agent.
///
/// The command takes this process's place, so its signals and exit status are its own. Each flag sets the
/// variable of the same name: --module-steps is PROFILE_AGENT_MODULE_STEPS.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent run -o out --stop -- torchrun --nproc-per-node 8 train.py")]
pub struct RunOptions {
    /// Folder for captures and next.json
    #[arg(short, long, value_name = "DIR", env = "PROFILE_AGENT_OUTPUT")]
    output: PathBuf,
    /// Comma-separated globs over dotted paths; a name without dots matches the last component
    /// [default: the model's blocks]
    #[arg(long, value_name = "GLOBS")]
    modules: Option<String>,
    /// Steps measured module by module [default: 5]
    #[arg(long, value_name = "N", value_parser = checked("module_steps"))]
    module_steps: Option<String>,
    /// Steps timed whole, after those [default: 5]
    #[arg(long, value_name = "N", value_parser = checked("timed_steps"))]
    timed_steps: Option<String>,
    /// The step at which the window opens [default: 0]
    #[arg(long, value_name = "N", value_parser = checked("start_step"))]
    start_step: Option<String>,
    /// The ranks that measure, as in 0,8-15 [default: all]
    #[arg(long, value_parser = checked("ranks"))]
    ranks: Option<String>,
    /// End the job, with status 0, after the last timed step
    #[arg(long)]
    stop: bool,
    /// Record the operators of one more step with the framework's profiler, for `ops import`
    #[arg(long)]
    operators: bool,
    /// Ties the ranks of one run together [default: from the launcher]
    #[arg(long, value_name = "ID")]
    run_id: Option<String>,
    /// For the proposal, in MiB or with a unit [default: the device's memory]
    #[arg(long, value_name = "SIZE", value_parser = checked("memory_limit"))]
    memory_limit: Option<String>,
    /// Where a rank's capture stops growing, in MiB or with a unit [default and most: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = checked("max_size"))]
    max_size: Option<String>,
    /// auto, torch-npu, acl, torch or cpu [default: auto]
    #[arg(long, value_parser = checked("backend"))]
    backend: Option<String>,
    /// sync waits for the device around each module; events does not [default: sync]
    #[arg(long, value_name = "METHOD", value_parser = checked("timing"))]
    timing: Option<String>,
    /// A tracing filter, such as debug [default: warn]
    #[arg(long, value_name = "FILTER")]
    log: Option<String>,
    /// The training command, unchanged
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn checked(key: &'static str) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| Settings::default().set(key, text).map(|()| text.to_owned())
}

pub fn run(arguments: RunOptions) -> Result<ExitCode> {
    let (program, rest) = arguments.command.split_first().context("no command to run")?;
    let mut command = Command::new(program);
    // Launch scripts change directory.
    command.args(rest).env(settings::variable("output"), std::path::absolute(&arguments.output)?);
    let flags = [
        ("modules", arguments.modules),
        ("module_steps", arguments.module_steps),
        ("timed_steps", arguments.timed_steps),
        ("start_step", arguments.start_step),
        ("ranks", arguments.ranks),
        ("stop", arguments.stop.then(|| "1".into())),
        ("operators", arguments.operators.then(|| "1".into())),
        ("run_id", arguments.run_id),
        ("memory_limit", arguments.memory_limit),
        ("max_size", arguments.max_size),
        ("backend", arguments.backend),
        ("timing", arguments.timing),
        ("log", arguments.log),
    ];
    command.envs(flags.into_iter().filter_map(|(key, value)| Some((settings::variable(key), value?))));
    preload(&mut command)?;
    Err(command.exec()).with_context(|| format!("cannot run {}", program.display()))
}

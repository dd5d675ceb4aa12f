//! `profile-agent trigger`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use profile_agent_core::capture::Trigger;

use crate::output;

/// Opens a new window in a job that is already running under the agent.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent trigger out --timed-steps 20")]
pub struct TriggerOptions {
    /// The job's output folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Steps measured module by module [default: as the job was started]
    #[arg(long, value_name = "N")]
    module_steps: Option<u64>,
    /// Steps timed whole, after those [default: as the job was started]
    #[arg(long, value_name = "N")]
    timed_steps: Option<u64>,
    /// Wait for this step, so that all ranks open the window together [default: the next one]
    #[arg(long, value_name = "N")]
    start_step: Option<u64>,
}

pub fn run(arguments: TriggerOptions) -> Result<ExitCode> {
    let TriggerOptions { folder, module_steps, timed_steps, start_step } = arguments;
    ensure!(folder.is_dir(), "{} is not a folder: name the output folder of a running job", folder.display());
    ensure!((module_steps, timed_steps) != (Some(0), Some(0)), "a window of no steps measures nothing");
    let id = jiff::Timestamp::now().as_nanosecond().to_string();
    Trigger { id, start_step, module_steps, timed_steps }.write(&folder)?;
    output::note(format_args!("asked the job in {} for a new window; `show` will have it", folder.display()));
    Ok(ExitCode::SUCCESS)
}

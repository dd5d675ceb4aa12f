//! `profile-agent show`.

use std::process::ExitCode;

use anyhow::Result;
use profile_agent_report::run;

use super::captures::{self, Captures};
use crate::output;

/// Prints a run's time and memory, module by module.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent show out\n  profile-agent show node0 node1 --rank 8")]
pub struct ShowOptions {
    #[command(flatten)]
    captures: Captures,
    /// Show this rank alone [default: each pipeline stage, with its ranks merged]
    #[arg(long)]
    rank: Option<u32>,
    /// Add each module's input and output shapes
    #[arg(long)]
    shapes: bool,
    /// List the runs instead
    #[arg(long, conflicts_with_all = ["rank", "shapes", "run"])]
    list: bool,
}

pub fn run(arguments: ShowOptions) -> Result<ExitCode> {
    output::print(match arguments.list {
        true => run::list(&captures::load(&arguments.captures.paths)?),
        false => run::show(&arguments.captures.one_run()?, arguments.rank, arguments.shapes)?,
    })?;
    Ok(ExitCode::SUCCESS)
}

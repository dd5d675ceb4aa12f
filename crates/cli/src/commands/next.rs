//! `profile-agent next`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Error, Result};
use clap::value_parser;
use profile_agent_core::search::next::{Question, propose};
use profile_agent_core::units::parse_size;

use super::{captures, next_candidate};
use crate::{output, report};

/// Says which micro-batch size and recompute setting to profile next, and which to train with.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent next out --memory-limit 60GiB")]
pub struct Arguments {
    /// Output folders; all their runs are learnt from
    #[arg(required_unless_present = "candidates", value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// Choose among the rows of this table of layouts instead
    #[arg(long, value_name = "LAYOUTS.csv", conflicts_with_all = ["paths", "global_batch_size", "micro_batch_size"])]
    candidates: Option<PathBuf>,
    /// With --candidates: the runs made so far, which may be none
    #[arg(long, value_name = "KNOWN.csv", requires = "candidates", conflicts_with = "paths")]
    runs: Option<PathBuf>,
    /// In MiB or with a unit [default: the run's limit, else its device's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<u64>,
    /// Keep this global batch [default: a Megatron job's own; a plain loop keeps its number of micro-batches]
    #[arg(long, value_name = "G", value_parser = value_parser!(u32).range(1..))]
    global_batch_size: Option<u32>,
    /// Also predict these sizes
    #[arg(long, value_name = "B,...", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    micro_batch_size: Vec<u32>,
    /// Print the document that the library writes as next.json
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    if let Some(candidates) = &arguments.candidates {
        return next_candidate::run(
            arguments.runs.as_deref(),
            candidates,
            arguments.memory_limit,
            arguments.json,
        );
    }
    let question = Question {
        memory_limit_bytes: arguments.memory_limit,
        global_batch_size: arguments.global_batch_size,
        micro_batch_sizes: arguments.micro_batch_size,
    };
    let proposal = propose(&captures::load(&arguments.paths)?, &question).map_err(Error::msg)?;
    match arguments.json {
        true => output::print_json(&proposal)?,
        false => output::print(report::proposal::show(&proposal))?,
    }
    Ok(ExitCode::SUCCESS)
}

//! `profile-agent diff`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use profile_agent_core::profile::Run;
use profile_agent_report::diff::{Thresholds, compare};

use super::captures::Captures;
use crate::output::{self, printable};

const TIME_THRESHOLD: f64 = 0.10;
const MEMORY_THRESHOLD: f64 = 0.02;

/// Says what got slower or larger from one run to another.
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 when something got slower or larger beyond the threshold and the noise.

Example:
  profile-agent diff before after --threshold 5")]
pub struct DiffOptions {
    /// The run to compare with: an output folder or a capture
    #[arg(value_name = "A")]
    before: PathBuf,
    /// The new run
    #[arg(value_name = "B")]
    after: PathBuf,
    /// The change that counts, in percent [default: 10 for time, 2 for memory]
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    threshold: Option<f64>,
    /// Another threshold for memory
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    memory_threshold: Option<f64>,
    /// A's run, as `show --list` prints it [default: the newest]
    #[arg(long, value_name = "ID")]
    run_a: Option<String>,
    /// B's run [default: the newest]
    #[arg(long, value_name = "ID")]
    run_b: Option<String>,
    /// Take all runs of the newest one's model and layout in each folder, which shows the noise between runs
    #[arg(long, conflicts_with_all = ["run_a", "run_b"])]
    repeats: bool,
    /// List the figures that did not change too
    #[arg(long)]
    all: bool,
    /// Print one JSON document, with every figure
    #[arg(long)]
    json: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse::<f64>().ok();
    percent
        .filter(|p| p.is_finite() && *p >= 0.0)
        .map(|p| p / 100.0)
        .ok_or("write a percentage, such as 5 or 2.5%")
}

fn side(path: &Path, run: Option<String>, repeats: bool) -> Result<Vec<Run>> {
    let captures = Captures { paths: vec![path.to_owned()], run };
    if !repeats {
        return Ok(vec![captures.one_run_or("--run-a or --run-b")?]);
    }
    let mut runs = super::captures::load(&captures.paths)?;
    let newest = runs.split_off(runs.len() - 1);
    let is_repeat = |run: &Run| {
        run.layout() == newest[0].layout() && profile_agent_core::profile::same_model(run, &newest[0]).is_ok()
    };
    runs.retain(is_repeat);
    runs.extend(newest);
    Ok(runs)
}

pub fn run(arguments: DiffOptions) -> Result<ExitCode> {
    let DiffOptions { before, after, threshold, memory_threshold, run_a, run_b, repeats, all, json } =
        arguments;
    let thresholds = Thresholds {
        time: threshold.unwrap_or(TIME_THRESHOLD),
        memory: memory_threshold.or(threshold).unwrap_or(MEMORY_THRESHOLD),
    };
    let comparison = compare(&side(&before, run_a, repeats)?, &side(&after, run_b, repeats)?, thresholds)?;
    comparison.notes.iter().for_each(|note| output::note(printable(note)));
    let printed = if json { output::print_json(&comparison) } else { output::print(comparison.show(all)) };
    // Also where the reader has gone, as under `| head`.
    if comparison.regressed {
        return Ok(ExitCode::FAILURE);
    }
    printed?;
    Ok(ExitCode::SUCCESS)
}

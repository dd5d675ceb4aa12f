//! `predict`: the time and memory of each layout in a table.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use profile_agent_core::units::{MIB, parse_size};
use profile_agent_formats::runs::read_layouts;
use profile_agent_planner::predict;
use profile_agent_report as report;

use super::view::ResultView;
use crate::device_option::DeviceOption;
use crate::output::{self, printable};
use crate::plan::{self, Request, ResultsDocument};

const EXAMPLE: &str = "docs/planning.md lists the columns of both tables.

Example:
  profile-agent predict layouts.csv --runs known.csv --device h100";

#[derive(Args)]
#[command(after_help = EXAMPLE)]
pub struct PredictOptions {
    /// The layouts to predict, one a row.
    #[arg(value_name = "LAYOUTS.csv")]
    layouts: PathBuf,
    /// Measured runs to learn from.
    #[arg(long, value_name = "KNOWN.csv")]
    runs: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceOption,
    /// A device's memory, in MiB or with a unit [default: the named device's, else 57000 or what the known runs needed].
    #[arg(long, value_name = "MIB", value_parser = parse_size)]
    memory_limit: Option<u64>,
    #[command(flatten)]
    view: ResultView,
}

pub fn run(PredictOptions { layouts, runs, device, memory_limit, view }: PredictOptions) -> Result<ExitCode> {
    let rows = read_layouts(&layouts)?;
    let request = Request { runs, device, memory_limit, ..Request::default() };
    let no_captures = plan::load_captures(&[])?;
    let (sources, _) = plan::read_sources(&request, &no_captures)?;
    let prediction = predict(&sources, &rows)?;
    prediction.notes.iter().for_each(|note| output::note(printable(&note.to_string())));

    let mut results = Vec::with_capacity(rows.len());
    let mut details = String::new();
    for (number, (estimate, priced)) in (1..).zip(prediction.results) {
        results.push(if view.detail { priced.with_terms(&estimate) } else { priced });
        if view.detail && !view.json {
            details += &format!("\n\n#{number}: {}", report::plan::details(&estimate));
        }
    }
    if view.json {
        output::print_json(&ResultsDocument {
            results,
            device: sources.stated.device.as_ref().map(|device| device.name.clone()),
            memory_limit_mib: sources.memory_limit_bytes() / MIB,
            first_answer: prediction.is_first_answer,
            unmodelled_flags: prediction.unmodelled_flags,
            unrecognised_flags: prediction.unrecognised_flags,
            notes: prediction.notes,
            ..ResultsDocument::default()
        })?;
    } else {
        output::print(report::plan::summary(&results, None) + &details)?;
    }
    Ok(ExitCode::SUCCESS)
}

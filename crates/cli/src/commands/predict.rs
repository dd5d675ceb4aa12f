//! `predict`: the time and memory of each layout in a table.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use profile_agent_core::units::{MIB, parse_size};
use profile_agent_formats::runs::{read_layouts, read_runs};
use profile_agent_planner::cost::{CostModel, unmodelled_flags};

use super::simulate::View;
use crate::output::{self, printable};
use crate::plan::{self, Calibration, Document, Entry};

const EXAMPLE: &str = "docs/planning.md lists the columns of both tables.

Example:
  profile-agent predict layouts.csv --runs known.csv --memory-limit 76000";

#[derive(Args)]
#[command(after_help = EXAMPLE)]
pub struct Arguments {
    /// The layouts to predict, one a row.
    #[arg(value_name = "LAYOUTS.csv")]
    layouts: PathBuf,
    /// Measured runs to learn from.
    #[arg(long, value_name = "KNOWN.csv")]
    runs: Option<PathBuf>,
    /// A device's memory, in MiB or with a unit [default: 57000, or what the known runs needed].
    #[arg(long, value_name = "MIB", value_parser = parse_size)]
    memory_limit: Option<u64>,
    #[command(flatten)]
    view: View,
}

pub fn run(Arguments { layouts, runs, memory_limit, view }: Arguments) -> Result<ExitCode> {
    let layouts = read_layouts(&layouts)?;
    let mut runs = runs.as_deref().map(read_runs).transpose()?.unwrap_or_default();
    let limit_bytes = plan::settle_limit(&mut runs, memory_limit.map(|bytes| bytes as f64));
    let unmodelled: BTreeSet<_> =
        layouts.iter().flat_map(|(workload, _)| unmodelled_flags(&workload.switches)).collect();
    let mut document = Document {
        memory_limit_mib: limit_bytes / MIB,
        first_answer: runs.iter().all(|run| run.step_ns.is_none() && run.stage_memory_bytes.is_empty()),
        unmodelled_flags: unmodelled.into_iter().collect(),
        ..Document::default()
    };
    if document.first_answer {
        document.notes.push(
            "nothing is measured, so these are first answers from the sizes and a typical device".into(),
        );
    }
    if !document.unmodelled_flags.is_empty() {
        document.notes.push(format!(
            "these flags affect cost and are not modelled: {}",
            document.unmodelled_flags.join(", ")
        ));
    }
    document.notes.iter().for_each(|note| output::note(printable(note)));

    let (mut calibration, mut details) = (Calibration::new(runs), String::new());
    for (number, (workload, layout)) in (1..).zip(&layouts) {
        let estimate = calibration.model_for(workload).estimate(workload, layout)?;
        document.results.push(Entry::new(&estimate, workload, limit_bytes, view.detail));
        if view.detail && !view.json {
            details += &format!("\n\n#{number}: {}", plan::details(&estimate));
        }
    }
    match view.json {
        true => output::print_json(&document)?,
        false => output::print(plan::summary(&document.results) + &details)?,
    }
    Ok(ExitCode::SUCCESS)
}

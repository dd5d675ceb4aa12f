//! `simulate`: the time and memory of one layout.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use profile_agent_core::job::Layout;

use super::layout_flags::LayoutFlags;
use crate::output::{self, printable};
use crate::plan::{self, Document, Planner, Problem, Request};

const EXAMPLE: &str = "Example:
  profile-agent simulate out --nodes 4 --devices-per-node 8 --global-batch-size 256 \\
      --tp 2 --pp 4 --sp 1 --num-layer-list 7,9,9,7 --detail";

#[derive(Args)]
#[command(after_help = EXAMPLE, mut_arg("tp", |tp| tp.required(true)), mut_arg("pp", |pp| pp.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    request: Request,
    #[command(flatten, next_help_heading = "Layout")]
    layout: LayoutFlags,
    #[command(flatten, next_help_heading = "Output")]
    view: View,
}

#[derive(Args, Clone, Copy, Default)]
pub struct View {
    /// Show each stage's time and memory, term by term.
    #[arg(long)]
    pub detail: bool,
    /// Print one JSON document.
    #[arg(long)]
    pub json: bool,
}

pub fn run(Arguments { request, layout: flags, view }: Arguments) -> Result<ExitCode> {
    simulate(request, flags.stated()?.unwrap_or_default(), view)
}

pub fn simulate(mut request: Request, layout: Layout, view: View) -> Result<ExitCode> {
    request.listed_layers = layout.num_layer_list.iter().copied().reduce(u32::saturating_add);
    let planner = Planner::new(Problem::gather(&request)?);
    planner.problem.notes.iter().for_each(|note| output::note(printable(note)));
    let layout = planner.complete(layout);
    planner.check(&layout)?;
    let estimates = [planner.estimate(&layout)?];
    let document = Document::new(&planner, &estimates, view.detail);
    if view.json {
        output::print_json(&document)?;
    } else {
        output::print(plan::summary(&document.results))?;
        if view.detail {
            output::print(format_args!("\n{}", plan::details(&estimates[0])))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

//! `simulate`: the time and memory of one layout.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use profile_agent_core::job::Layout;

use super::layout_flags::LayoutFlags;
use crate::output::{self, printable};
use crate::plan::{self, Document, Planner, Problem, Request};

const EXAMPLE: &str =
    "With no layout flag, the script's own layout is priced. With any, each one left out means off, or 1.

Examples:
  profile-agent simulate --script train.sh --device 910b2
  profile-agent simulate out --nodes 4 --devices-per-node 8 --global-batch-size 256 \\
      --tp 2 --pp 4 --sp 1 --num-layer-list 7,9,9,7 --detail";

#[derive(Args)]
#[command(
    after_help = EXAMPLE,
    mut_arg("tp", |tp| tp.required_unless_present("script")),
    mut_arg("pp", |pp| pp.required_unless_present("script"))
)]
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
    simulate(request, flags.stated()?, view)
}

/// Without a layout, it prices the script's own.
pub fn simulate(mut request: Request, layout: Option<Layout>, view: View) -> Result<ExitCode> {
    let listed = layout.iter().flat_map(|layout| &layout.num_layer_list);
    request.listed_layers = listed.copied().reduce(u32::saturating_add);
    let planner = Planner::new(Problem::gather(&request)?);
    planner.problem.notes.iter().for_each(|note| output::note(printable(note)));
    let layout = match layout {
        Some(layout) => layout,
        None => planner.problem.script.as_ref().context("give --tp and --pp, or --script")?.layout()?,
    };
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

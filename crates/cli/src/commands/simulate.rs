//! `simulate`: the time and memory of one layout.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use profile_agent_core::job::Layout;
use profile_agent_planner::Planner;
use profile_agent_report as report;
use profile_agent_script::Script;

use super::layout_flags::LayoutFlags;
use super::view::ResultView;
use crate::output::{self, printable};
use crate::plan::{self, Request, ResultsDocument};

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
    view: ResultView,
}

pub fn run(Arguments { request, layout: flags, view }: Arguments) -> Result<ExitCode> {
    let own_layout = || {
        let script = request.script.as_deref().context("give --script, or a layout")?;
        Script::read_with(script, request.inputs.clone().into())?.layout()
    };
    let layout = flags.over(own_layout)?;
    simulate(request, layout, view)
}

/// Without a layout, it prices the script's own.
pub fn simulate(mut request: Request, layout: Option<Layout>, view: ResultView) -> Result<ExitCode> {
    let listed = layout.iter().flat_map(|layout| &layout.num_layer_list);
    request.listed_layers = listed.copied().reduce(u32::saturating_add);
    let planner = Planner::new(plan::gather(&request, &plan::load_captures(&request.profiles)?)?.problem);
    let own = planner.own_layout();
    let estimate = layout.clone().map_or_else(|| own.clone(), |layout| planner.simulate(layout))?;
    planner.problem.notes.iter().for_each(|note| output::note(printable(&note.to_string())));
    let own_layout = planner.problem.script.as_ref().and_then(|script| script.layout.as_ref().ok());
    if let Some(asked) = layout.as_ref().or(own_layout) {
        planner.settle(asked)?.changes.iter().for_each(output::note);
    }
    let results = vec![view.priced(&planner, &estimate)];
    let original = own.ok().map(|own| view.priced(&planner, &own));
    if view.json {
        output::print_json(&ResultsDocument::new(&planner, results, original))?;
        return Ok(ExitCode::SUCCESS);
    }
    let other = original.filter(|original| original.layout != estimate.layout);
    output::print(report::plan::summary(&results, other.as_ref()))?;
    if view.detail {
        output::print(format_args!("\n{}", report::plan::details(&estimate)))?;
    }
    Ok(ExitCode::SUCCESS)
}

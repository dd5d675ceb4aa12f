//! `simulate`: the time and memory of one layout.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use profile_agent_core::job::Layout;
use profile_agent_core::trainers::Change;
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
pub struct SimulateOptions {
    #[command(flatten)]
    request: Request,
    #[command(flatten, next_help_heading = "Layout")]
    layout: LayoutFlags,
    #[command(flatten, next_help_heading = "Output")]
    view: ResultView,
}

pub fn run(SimulateOptions { request, layout: flags, view }: SimulateOptions) -> Result<ExitCode> {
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
    let price =
        |planner: &Planner| layout.clone().map_or_else(|| planner.own_layout(), |one| planner.simulate(one));
    let (gathered, sweep) = plan::gather_swept(&request, price)?;
    let planner = Planner::new(gathered.problem);
    let estimate = price(&planner)?;
    planner.problem.notes.iter().for_each(|note| output::note(printable(&note.to_string())));
    let baseline = planner.baseline();
    let priced = view.priced(&baseline, &estimate);
    // The switches that a configuration is given are none of the user's.
    if !request.has_only_a_model() {
        let is_in_the_answer =
            |change: &Change| !view.json && priced.comparison.is_some() && change.affects_training();
        let own_layout = planner.problem.script.as_ref().and_then(|script| script.layout.as_ref().ok());
        let changes = layout.as_ref().or(own_layout).map(|asked| planner.settle(asked)).transpose()?;
        let changes = changes.iter().flat_map(|settled| &settled.changes);
        changes.filter(|change| !is_in_the_answer(change)).for_each(output::note);
    }
    let original = baseline.own().map(|own| view.priced(&baseline, own));
    let is_other = original.as_ref().is_some_and(|original| original.layout != estimate.layout);
    let mut document = ResultsDocument { sweep, ..ResultsDocument::new(&planner, vec![priced], original) };
    document.add_trainer_flags(&planner, &request, &estimate.layout);
    if view.json {
        output::print_json(&document.for_json(|_| true))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut parts = Vec::from_iter(document.table(is_other));
    parts.extend(view.detail.then(|| report::plan::details(&estimate)));
    let priced = &document.results[0];
    parts.push(format!("Layout: {}\n{}", priced.flags, document.facts(priced)));
    output::print(parts.join("\n\n"))?;
    Ok(ExitCode::SUCCESS)
}

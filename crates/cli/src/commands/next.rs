//! `profile-agent next`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result};
use profile_agent_core::job::Dimension;
use profile_agent_core::profile::Loaded;
use profile_agent_planner::search::Space;
use profile_agent_planner::search::next::{Question, propose, states_its_model};
use profile_agent_report as report;
use profile_agent_script::{ApplyOptions, layout_flags};
use serde_json::json;

use super::next_candidate;
use crate::output::{self, printable};
use crate::plan::{self, Bounds, CutDown, Entry, Planner, Problem, Request};

const EXAMPLE: &str =
    "A plain PyTorch loop states no model, so only its micro-batch size and recompute vary, and
--micro-batch-size names further sizes to predict.

Examples:
  profile-agent next out --memory-limit 60GiB
  profile-agent next out --script train.sh --nodes 4 --tp 2-8
  profile-agent next --runs known.csv --candidates layouts.csv";
/// The layouts that are shown to people.
const SHOWN: usize = 8;

/// Says which layout to profile next and why, and which to train with.
#[derive(clap::Args)]
#[command(
    after_help = EXAMPLE,
    // Unlike `mut_arg`, this keeps the positional arguments in their order.
    mut_args(|arg| if arg.get_id() == "profiles" { arg.required_unless_present("candidates") } else { arg })
)]
pub struct Arguments {
    #[command(flatten)]
    request: Request,
    /// Choose among the rows of this table of layouts; --runs may then have no rows yet.
    #[arg(
        long,
        value_name = "LAYOUTS.csv",
        conflicts_with_all = ["profiles", "script", "nodes", "devices_per_node", "global_batch_size", "num_layers", "db", "Bounds"]
    )]
    candidates: Option<PathBuf>,
    /// The devices at hand, where they are fewer than the job's. The run is then cut down.
    #[arg(long, value_name = "N", conflicts_with = "candidates", value_parser = clap::value_parser!(u32).range(1..))]
    profile_devices: Option<u32>,
    /// Print the document that the library writes as next.json.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    bounds: Bounds,
}

pub fn run(Arguments { request, candidates, profile_devices, json, bounds }: Arguments) -> Result<ExitCode> {
    if let Some(candidates) = &candidates {
        return next_candidate::run(request.runs.as_deref(), candidates, request.memory_limit, json);
    }
    let (captures, space) = (plan::load_captures(&request.profiles)?, bounds.space());
    let asks_for_layouts = request.script.is_some()
        || request.runs.is_some()
        || request.db.is_some()
        || request.nodes.or(request.devices_per_node).or(request.num_layers).or(profile_devices).is_some()
        || space != Space::default().with(Dimension::Mbs, space[Dimension::Mbs].clone());
    match asks_for_layouts || captures.runs.last().is_none_or(states_its_model) {
        true => among_layouts(&request, &captures, &space, profile_devices, json)?,
        false => for_plain_loop(&request, &captures, &space, json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn among_layouts(
    request: &Request,
    captures: &Loaded,
    space: &Space,
    at_hand: Option<u32>,
    json: bool,
) -> Result<()> {
    let planner = Planner::new(Problem::with_captures(request, captures)?);
    let problem = &planner.problem;
    problem.notes.iter().for_each(|note| output::note(printable(note)));
    let (advice, small) = match at_hand.filter(|devices| *devices < problem.workload.cluster.devices) {
        Some(devices) => {
            planner.next_within(space, problem.room(devices), &[], |run| !planner.has_run(run))?
        }
        None => (planner.next(space, &[])?, None),
    };
    let small = small.map(|run| CutDown::new(problem, run)).transpose()?;
    let mut proposal = planner.proposal(&advice).learnt_from(&captures.runs);
    if let Some(script) = &problem.script {
        let options = ApplyOptions { dialect: script.dialect(), ..ApplyOptions::default() };
        for chosen in proposal.next.iter_mut().chain(&mut proposal.best).chain(&mut proposal.re_profile) {
            match layout_flags(&chosen.layout, problem.workload.model.num_layers, &options) {
                Ok(flags) => chosen.trainer_flags = flags,
                Err(refusal) => output::note(printable(&format!("{refusal:#}"))),
            }
        }
    }
    if json {
        let mut document = json!(proposal);
        small.inspect(|small| document["next"]["cut_down"] = json!(small));
        return Ok(output::print_json(&document)?);
    }
    let fitting = advice.candidates.iter().filter(|estimate| estimate.fits(problem.limit_bytes));
    let entries: Vec<_> = (0..)
        .zip(fitting)
        .filter(|&(place, estimate)| {
            place < SHOWN
                || advice.best_measured.as_ref() == Some(estimate)
                || advice.next.as_ref().is_some_and(|next| next.estimate == *estimate)
        })
        .map(|(_, estimate)| Entry::new(estimate, &problem.workload, problem.limit_bytes, false))
        .collect();
    let table = (!entries.is_empty()).then(|| plan::summary(&entries));
    output::print(report::proposal::show_with(table, &proposal))?;
    Ok(small.map_or(Ok(()), output::print)?)
}

fn for_plain_loop(request: &Request, captures: &Loaded, space: &Space, json: bool) -> Result<()> {
    captures.warnings.iter().for_each(|warning| output::note(printable(warning)));
    let sizes = space[Dimension::Mbs].listed().filter(|sizes| !sizes.contains(&0));
    let question = Question {
        memory_limit_bytes: request.memory_limit,
        global_batch_size: request.global_batch_size,
        micro_batch_sizes: sizes
            .context("for a plain loop, --micro-batch-size takes sizes above 0, as in 4,8")?,
    };
    let proposal = propose(&captures.runs, &question).map_err(Error::msg)?;
    Ok(if json { output::print_json(&proposal) } else { output::print(report::proposal::show(&proposal)) }?)
}

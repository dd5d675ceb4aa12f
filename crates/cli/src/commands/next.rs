//! `profile-agent next`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::profile::{RankProfile, Run};
use profile_agent_core::trainers::settle;
use profile_agent_core::units::MIB;
use profile_agent_formats::runs::read_layouts;
use profile_agent_operators::{Database, Environment, Predictor};
use profile_agent_planner::Note;
use profile_agent_planner::proposal::{Proposal, propose, propose_among_rows};
use profile_agent_report as report;
use profile_agent_script::{
    ApplyOptions, Script, layout_flags, settled_flags, settled_layout_flags, size_flags,
};

use crate::operator_lists;
use crate::output::{self, printable};
use crate::plan::{self, Bounds, Request};

const EXAMPLE: &str =
    "A plain PyTorch loop states no model, so only its micro-batch size and recompute vary, and
--micro-batch-size names further sizes to predict. Under FSDP, resharding and the size of the shard group
vary too, and --nodes or --devices-per-node plan for another number of ranks.

Examples:
  profile-agent next out --memory-limit 60GiB
  profile-agent next out --script train.sh --nodes 4 --tp 2-8
  profile-agent next --runs known.csv --candidates layouts.csv";

/// Says which layout to profile next and why, and which to train with.
#[derive(clap::Args)]
#[command(
    after_help = EXAMPLE,
    // Unlike `mut_arg`, this keeps the positional arguments in their order.
    mut_args(|arg| if arg.get_id() == "profiles" { arg.required_unless_present("candidates") } else { arg })
)]
pub struct NextOptions {
    #[command(flatten)]
    request: Request,
    /// Choose among the rows of this table of layouts; --runs may then have no rows yet.
    #[arg(
        long,
        value_name = "LAYOUTS.csv",
        conflicts_with_all = ["profiles", "script", "model", "nodes", "seq_length", "sample_length", "devices_per_node", "global_batch_size", "num_layers", "db", "Bounds"]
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

pub fn run(
    NextOptions { request, candidates, profile_devices, json, bounds }: NextOptions,
) -> Result<ExitCode> {
    let captures = plan::load_captures(&request.profiles)?;
    let (sources, script) = plan::read_sources(&request, &captures)?;
    let mut proposal = match &candidates {
        Some(path) => {
            propose_among_rows(&sources, &read_layouts(path)?).with_context(|| path.display().to_string())?
        }
        None => propose(&sources, &bounds.space(), profile_devices)?,
    };
    // The text has what the best layout does to the training beside that layout.
    let notes = proposal.notes.iter().filter(|note| json || !matches!(note, Note::Effect(_)));
    notes.for_each(|note| output::note(printable(&note.to_string())));
    if let Some(path) = &request.db {
        let wanted = Environment { device: request.db_device.clone(), ..Environment::default() };
        add_missing_operators(
            &mut proposal,
            &captures.runs,
            &Database::open(path)?.predictor(&wanted, Some(DeviceKind::Npu))?,
        );
    }
    add_trainer_flags(&mut proposal, script.as_ref(), request.has_only_a_model())?;
    if json {
        output::print_json(&proposal)?;
    } else {
        output::print(report::proposal::show(&proposal))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Spells the chosen layouts in the script's dialect, and a cut-down run in the trainer's flags.
fn add_trainer_flags(proposal: &mut Proposal, script: Option<&Script>, has_only_a_model: bool) -> Result<()> {
    let Proposal { job: Some(job), next, best, re_profile, .. } = proposal else { return Ok(()) };
    if let Some(small) = next.as_mut().and_then(|next| next.cut_down.as_mut()) {
        let options =
            ApplyOptions { global_batch_size: Some(small.job.global_batch_size), ..ApplyOptions::default() };
        small.trainer_flags = size_flags(script, &job.model, &small.job);
        small.trainer_flags.extend(layout_flags(&small.layout, small.job.model.num_layers, &options)?);
    }
    if script.is_none() && !has_only_a_model {
        return Ok(());
    }
    for chosen in next.iter_mut().chain(best).chain(re_profile) {
        match settle(job, chosen.layout()) {
            Ok(settled) if has_only_a_model => chosen.trainer_flags = settled_flags(&settled),
            Ok(settled) => chosen.trainer_flags = settled_layout_flags(&settled),
            Err(refusal) => output::note(refusal),
        }
    }
    Ok(())
}

/// A layout that does not fit will not be trained with, so its operators do not matter.
fn add_missing_operators(proposal: &mut Proposal, runs: &[Run], predictor: &Predictor) {
    let limit_bytes = proposal.memory_limit_mib * MIB;
    let has_room =
        |rank: &RankProfile| rank.need.is_some_and(|need| need.total_bytes() as f64 <= limit_bytes);
    for run in runs.iter().filter(|run| run.ranks.iter().all(has_room)) {
        let known = &mut proposal.missing_operators;
        for missing in operator_lists::missing(run, predictor) {
            if !known.iter().any(|own| own.name == missing.name && own.shapes == missing.shapes) {
                known.push(missing);
            }
        }
    }
}

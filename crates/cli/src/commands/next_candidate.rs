//! `next --candidates`: which row of a table of layouts to run next.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use profile_agent_core::job::Workload;
use profile_agent_formats::runs::{read_layouts, read_runs};
use profile_agent_planner::cost::{CostModel, Estimate};
use profile_agent_planner::search::choose_run;
use serde::Serialize;

use crate::output;
use crate::plan::{self, Calibration, Entry};

/// With no limit given and no failure seen, the device may be this much larger than is assumed.
const UNKNOWN_DEVICE: f64 = 2.5;

#[derive(Serialize)]
struct Document {
    next: Option<Next>,
    best: Option<Entry>,
    candidate: Option<usize>,
}

#[derive(Serialize)]
struct Next {
    #[serde(flatten)]
    entry: Entry,
    /// The row, from 0.
    candidate: usize,
    reason: String,
    flags: String,
}

/// Step times compare only between runs that do the same work on as many devices.
fn same_job(a: &Workload, b: &Workload) -> bool {
    (&a.model, a.cluster.devices, a.global_batch_size) == (&b.model, b.cluster.devices, b.global_batch_size)
}

pub fn run(
    runs: Option<&Path>,
    candidates: &Path,
    memory_limit: Option<u64>,
    json: bool,
) -> Result<ExitCode> {
    let layouts = read_layouts(candidates)?;
    let mut runs = runs.map(read_runs).transpose()?.unwrap_or_default();
    let limit_bytes = plan::settle_limit(&mut runs, memory_limit.map(|bytes| bytes as f64));
    let limit_is_known = memory_limit.is_some() || runs.iter().any(|run| run.out_of_memory);
    let job = layouts.first().map(|(workload, _)| workload).or(runs.last().map(|run| &run.workload)).cloned();
    let Some(job) = job else { bail!("{} has no rows, and no run is known", candidates.display()) };
    if let Some(index) = layouts.iter().position(|(workload, _)| !same_job(workload, &job)) {
        bail!(
            "{}: candidate {index} differs from candidate 0 in its model, devices or global batch size, \
             so their times cannot be compared",
            candidates.display()
        );
    }
    let timed = runs.iter().filter(|run| run.step_ns.is_some() && same_job(&run.workload, &job));
    let timed: Vec<_> = timed.map(|run| (run.workload.clone(), run.layout.clone())).collect();
    let mut calibration = Calibration::new(runs);
    let model = calibration.model_for(&job);
    let price = |rows: &[_]| -> Result<Vec<Estimate>> {
        rows.iter().map(|(workload, layout)| Ok(model.estimate(workload, layout)?)).collect()
    };
    let (known, estimates) = (price(&timed)?, price(&layouts)?);
    let fastest = |estimates: &[Estimate]| {
        estimates
            .iter()
            .filter(|estimate| estimate.fits(limit_bytes))
            .min_by(|a, b| a.step_ns().total_cmp(&b.step_ns()))
            .cloned()
    };
    let best_known = fastest(&known);
    let best_known_ns = best_known.as_ref().map(Estimate::step_ns);
    let choice = choose_run(
        &estimates,
        best_known_ns,
        limit_bytes * if limit_is_known { 1.0 } else { UNKNOWN_DEVICE },
        |_| 1.0,
    );
    let entry = |estimate: &Estimate| Entry::new(estimate, &job, limit_bytes, false);
    let document = Document {
        next: choice.map(|choice| Next {
            entry: entry(&estimates[choice.index]),
            candidate: choice.index,
            reason: choice.reason(&estimates[choice.index].layout, &model.layouts_finished(), best_known_ns),
            flags: plan::describe(&estimates[choice.index].layout),
        }),
        best: best_known.or_else(|| fastest(&estimates)).as_ref().map(entry),
        candidate: choice.map(|choice| choice.index),
    };
    if json {
        output::print_json(&document)?;
        return Ok(ExitCode::SUCCESS);
    }
    output::print(match &document.next {
        Some(next) => format!("Run candidate {}, {}: {}.", next.candidate, next.flags, next.reason),
        None => "No further run is worth its cost.".to_owned(),
    })?;
    if let Some(best) = document.best {
        output::print(format_args!("\nBest so far:\n{}", plan::summary(&[best])))?;
    }
    Ok(ExitCode::SUCCESS)
}

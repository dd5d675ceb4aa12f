//! The whole job's step. Nothing in a rehearsal measures one, and a solo run measures only its compute.

use anyhow::{Context, Result, ensure};
use profile_agent_core::profile::{self, Run};
use profile_agent_core::units::NS_PER_MS;
use profile_agent_planner::cost::{self, Ground, SoloStep};
use profile_agent_planner::device::Hardware;
use profile_agent_planner::{Planner, Problem, Sources, Stated};

use super::request::{Request, Subject};
use super::verdict::Verdict;
use crate::plan::script_job;

/// Gives the verdict its time, or a note on why it has none.
pub fn predict(request: &Request, verdict: &mut Verdict) {
    let step_ns =
        profile::load(&verdict.captures).map_err(Into::into).and_then(|loaded| match request.solo {
            Some(_) => of_solo_run(request, &loaded.runs, verdict),
            None => by_formulas(request, &loaded.runs),
        });
    match step_ns {
        Ok(ns) => verdict.time_ms = Some(ns / NS_PER_MS),
        Err(cause) => verdict.notes.push(format!("no time is predicted for it: {cause:#}")),
    }
}

/// The captures tell what a script may leave open, such as the vocabulary.
fn by_formulas(request: &Request, runs: &[Run]) -> Result<f64> {
    let is_sharded = runs.iter().any(|run| run.sharding().is_some());
    ensure!(!is_sharded, "the formulas do not price FSDP; `--on-device` times it");
    let script = match &request.subject {
        Subject::Script { script, .. } => Some(script_job(script)),
        Subject::Command { .. } => None,
    };
    let stated = Stated {
        device: request.device().cloned(),
        nodes: Some(request.cluster.devices.div_ceil(request.cluster.devices_per_node)),
        devices_per_node: Some(request.cluster.devices_per_node),
        ..Stated::default()
    };
    let sources =
        Sources { captures: runs, script, stated, links: request.links.clone(), ..Sources::default() };
    Ok(Planner::new(Problem::new(&sources)?).own_layout()?.step_ns())
}

fn of_solo_run(request: &Request, runs: &[Run], verdict: &mut Verdict) -> Result<f64> {
    let run = runs.last().context("it left no capture")?;
    let solo = SoloStep::of(run).context("no rank finished a second step")?;
    let named = request.device.clone().map(Hardware::Known);
    let hardware = named.or_else(|| cost::captured_hardware(runs)).unwrap_or_default();
    if run.stages().len() < solo.stages.len() {
        verdict
            .notes
            .push("in the step's time, a stage that was not played counts as the nearest that was".into());
    }
    if request.links.collectives.is_empty() && request.cluster.devices > 1 {
        verdict.notes.push(
            "its collectives are priced from the device's description; --bandwidth gives measured ones"
                .into(),
        );
    }
    verdict.rests_on.time = Ground::Solo;
    Ok(cost::solo_step_ns(&solo, &request.links, &hardware))
}

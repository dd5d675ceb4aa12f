//! The planner's prediction of the rehearsed job's step. Nothing in a rehearsal measures one.

use std::path::PathBuf;

use anyhow::Result;
use profile_agent_core::profile;
use profile_agent_core::units::NS_PER_MS;
use profile_agent_planner::{Planner, Problem, Sources, Stated};

use super::request::{Request, Subject};
use crate::plan::script_job;

/// The captures tell what a script may leave open, such as the vocabulary.
pub fn predicted_ms(request: &Request, captures: &[PathBuf]) -> Result<f64> {
    let loaded = profile::load(captures)?;
    let script = match &request.subject {
        Subject::Script { script, .. } => Some(script_job(script)),
        Subject::Command { .. } => None,
    };
    let stated = Stated {
        device: Some(request.device.clone()),
        nodes: Some(request.cluster.devices.div_ceil(request.cluster.devices_per_node)),
        devices_per_node: Some(request.cluster.devices_per_node),
        ..Stated::default()
    };
    let sources = Sources { captures: &loaded.runs, script, stated, ..Sources::default() };
    Ok(Planner::new(Problem::new(&sources)?).own_layout()?.step_ns() / NS_PER_MS)
}

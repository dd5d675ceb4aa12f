//! Whether the trials in an output folder are of the job that is being tuned now.

use std::env;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use profile_agent_core::io::read_json;
use profile_agent_core::job::Workload;
use profile_agent_planner::search::cut_down::SmallRun;
use profile_agent_script::{Conditions, Inputs, Script};
use serde_json::json;

use super::orders::{Orders, SCRIPT};
use super::record::TrialRecord;
use super::settings::TrialSettings;
use super::store::{Identity, PROGRAM, Store};

/// In a trial's folder.
pub const CONDITIONS: &str = "conditions.json";

pub fn identity(script: &Script, job: &Workload) -> Identity {
    let mut identity: Identity = serde_json::from_value(json!(script.model())).unwrap_or_default();
    identity.insert(PROGRAM.into(), script.program().into());
    identity.insert("the global batch size".into(), job.global_batch_size.into());
    identity.insert("the number of devices".into(), job.cluster.devices.into());
    identity
}

/// Fails where one of the trials would not cost the same if it were run today.
///
/// Each trial is compared with the one that today's script gives for its layout. The script's own layout
/// may therefore change, and with it every value that follows from a layout.
pub fn require_same_job(
    script: &Script,
    settings: &TrialSettings,
    job: &Workload,
    folder: &Path,
    records: &[TrialRecord],
) -> Result<()> {
    let mut trials: Vec<&TrialRecord> = records.iter().filter(|record| record.is_evidence()).collect();
    if trials.is_empty() {
        return Ok(());
    }
    require_same_sizes(&Store::job_in(folder)?, &identity(script, job), folder)?;
    let as_written = script.conditions(&env::current_dir()?, &settings.inputs.variables)?;
    trials.sort_by(|a, b| a.layout.cmp(&b.layout));
    trials.dedup_by(|a, b| a.layout == b.layout && a.job == b.job);
    for record in trials {
        let place = Store::place(folder, record);
        let trial_job = if record.stands_for.is_some() { record.job.with_flags_of(job) } else { job.clone() };
        let run = SmallRun { job: trial_job, layout: record.layout.clone() };
        let then = conditions_of(&place, script)?;
        let mut differences = then.differences(&as_written);
        match settings.script(script, job, &run, &place) {
            // What a trial shares with the script as it is written has not changed, however trials are made today.
            Ok(today) => {
                let mut of_trial = then.differences(&today.conditions);
                of_trial.retain(|difference| differences.iter().any(|other| other.name == difference.name));
                differences = of_trial;
            }
            // The script can no longer be given that layout, which may be the doing of a change.
            Err(_) => differences.retain(|difference| !difference.is_set_by_trials()),
        }
        differences
            .retain(|difference| !settings.ignored_changes.iter().any(|name| difference.is_named(name)));
        if let Some(first) = differences.first() {
            let list: Vec<String> = differences.iter().map(ToString::to_string).collect();
            bail!(
                "{} holds the trials of another job: {}. Choose another folder, or go on with \
                 --ignore-change={} if that bears on neither time nor memory",
                folder.display(),
                list.join("; "),
                first.name
            );
        }
    }
    Ok(())
}

fn require_same_sizes(then: &Identity, now: &Identity, folder: &Path) -> Result<()> {
    let mut changes = Vec::new();
    for (name, new) in now {
        // A size that only one side states is a flag's coming or going, which the trials' conditions show.
        if let Some(old) = then.get(name).filter(|old| *old != new && !old.is_null() && !new.is_null()) {
            changes.push(format!("{name} was {old} and is now {new}"));
        }
    }
    ensure!(
        changes.is_empty(),
        "{} holds the trials of another job: {}. Choose another folder",
        folder.display(),
        changes.join("; ")
    );
    Ok(())
}

/// The conditions under which a trial ran. The first release kept none, but it kept the trial's script.
fn conditions_of(trial: &Path, script: &Script) -> Result<Conditions> {
    let path = trial.join(CONDITIONS);
    if path.exists() {
        return Ok(read_json(&path)?);
    }
    let orders = Orders::read(trial)?;
    // It listed the agent's settings among the user's variables, and conditions leave those out.
    let given = Inputs { variables: orders.variables, arguments: orders.arguments, workspace: None };
    script.conditions_of_copy(&trial.join(SCRIPT), &env::current_dir()?, given)
}

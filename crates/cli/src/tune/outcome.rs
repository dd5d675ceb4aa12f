//! Judges a trial by its captures and its output. Its exit status says little: scripts end in `| tee`.

use std::path::Path;

use profile_agent_core::profile::{self, Run};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost;

use super::logs::Logs;
use super::record::{Outcome, TrialRecord};

/// The newest run that a trial captured.
pub fn captured(folder: &Path) -> Option<Run> {
    profile::load(&[folder.to_owned()]).ok()?.runs.pop()
}

/// Whether every rank has closed its window.
pub fn is_whole(run: &Run) -> bool {
    run.missing_ranks().is_empty() && run.ranks.iter().all(|rank| rank.complete)
}

/// `ending` says how the trial ended, for when nothing better is known.
pub fn judge(record: &TrialRecord, folder: &Path, ending: &str) -> Outcome {
    let run = captured(folder);
    let failed = |cause: String| Outcome::Failed { cause };
    if let Some(run) = run.as_ref().filter(|run| is_whole(run)) {
        return match mismatch(record, run) {
            Some(cause) => failed(cause),
            None => measured(run).unwrap_or_else(|| failed("it timed no step".into())),
        };
    }
    let logged = Logs::new(folder).exhaustion();
    if run.as_ref().is_some_and(|run| run.out_of_memory().is_some()) || logged.is_some() {
        let device_bytes = logged.and_then(|exhaustion| exhaustion.device_bytes);
        return Outcome::OutOfMemory { device_mib: device_bytes.map(|bytes| bytes as f64 / MIB) };
    }
    failed(match run {
        None => format!("{ending}, and no rank began to train"),
        Some(run) => match (run.missing_ranks().first(), run.ranks.iter().map(|rank| rank.steps.len()).min())
        {
            (Some((rank, _)), _) => format!("{ending}, and rank {rank} left no capture"),
            (None, steps) => format!("{ending} after {} steps, with the window open", steps.unwrap_or(0)),
        },
    })
}

fn measured(run: &Run) -> Option<Outcome> {
    let measured = cost::evidence(std::slice::from_ref(run)).runs.pop()?;
    let peak = measured.stage_memory_bytes.iter().map(|(_, bytes)| *bytes).reduce(f64::max);
    Some(Outcome::Measured {
        time_ms: measured.step_ns? / NS_PER_MS,
        memory_mib: peak.map(|bytes| bytes / MIB),
        needed_mib: peak.map(|bytes| (bytes + measured.outside_bytes.unwrap_or(0.0)) / MIB),
    })
}

/// A trainer that overrides its flags would have another layout's figures learnt as this one's.
fn mismatch(record: &TrialRecord, run: &Run) -> Option<String> {
    let (ran, asked) = (run.representative_rank().job.layout.as_ref()?, &record.layout);
    let is_as_asked = ran.divides_like(asked) && ran.mbs == asked.mbs;
    (!is_as_asked).then(|| {
        format!(
            "the trainer did not follow its flags, and ran {} on {} devices",
            ran.flags(),
            run.world_size()
        )
    })
}

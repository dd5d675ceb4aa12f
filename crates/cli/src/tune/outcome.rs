//! Judges a trial by its captures and its output. Its exit status says little: scripts end in `| tee`.

use std::path::Path;

use profile_agent_core::job::Layout;
use profile_agent_core::profile::{self, Run};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost;
use serde::{Deserialize, Serialize};

use super::logs::Logs;
use super::store::Record;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Measured {
        time_ms: f64,
        /// The allocator's peak on the fullest rank.
        memory_mib: Option<f64>,
        /// With what the device held beside its allocator.
        needed_mib: Option<f64>,
    },
    OutOfMemory {
        /// The device's memory, where the error names it.
        device_mib: Option<f64>,
    },
    Failed {
        cause: String,
    },
}

impl Record {
    /// A CPU never runs out at the limit, and a device may have more than the limit.
    pub fn fits(&self, limit_bytes: f64) -> bool {
        matches!(self.outcome, Some(Outcome::Measured { needed_mib, .. }) if needed_mib.unwrap_or(0.0) * MIB <= limit_bytes)
    }

    /// Whether the cost model has something to learn from it.
    pub fn taught(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Measured { .. } | Outcome::OutOfMemory { .. }))
    }
}

/// The newest run that a trial captured.
pub fn captured(folder: &Path) -> Option<Run> {
    profile::load(&[folder.to_owned()]).ok()?.runs.pop()
}

/// Whether every rank has closed its window.
pub fn is_whole(run: &Run) -> bool {
    run.missing_ranks().is_empty() && run.ranks.iter().all(|rank| rank.complete)
}

/// `ending` says how the trial ended, for when nothing better is known.
pub fn judge(record: &Record, folder: &Path, ending: &str) -> Outcome {
    let run = captured(folder);
    let failed = |cause: String| Outcome::Failed { cause };
    if let Some(run) = run.as_ref().filter(|run| is_whole(run)) {
        return match mismatch(record, run) {
            Some(cause) => failed(cause),
            None => measured(run).unwrap_or_else(|| failed("it timed no step".into())),
        };
    }
    let logs = Logs::new(folder);
    if run.as_ref().is_some_and(|run| run.out_of_memory().is_some()) || logs.show_exhaustion() {
        return Outcome::OutOfMemory { device_mib: logs.device_bytes().map(|bytes| bytes as f64 / MIB) };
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
fn mismatch(record: &Record, run: &Run) -> Option<String> {
    let (ran, asked) = (run.representative_rank().job.layout.as_ref()?, &record.layout);
    let sizes = |layout: &Layout| (layout.tp, layout.pp, layout.dp, layout.cp, layout.ep, layout.mbs);
    (sizes(ran) != sizes(asked)).then(|| {
        format!(
            "the trainer did not follow its flags, and ran {} on {} devices",
            ran.flags(),
            run.world_size()
        )
    })
}

//! Works out the next configuration beside the job, and writes it as `next.json`.

use std::panic;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use profile_agent_core::io::{DATA_MODE, write_whole};
use profile_agent_core::profile::{self, Run, same_model};
use profile_agent_core::units::MIB;
use profile_agent_planner::Sources;
use profile_agent_planner::proposal::{Proposal, propose};
use profile_agent_planner::search::Space;

use super::injection;
use crate::system::without_write_signals;

/// Enough for a small folder, so that `next.json` is there when the step returns. A large one is
/// read while the job goes on.
const HOLD_THE_JOB: Duration = Duration::from_millis(250);
/// The longest wait at exit, or for a caller who asks.
const PATIENCE: Duration = Duration::from_secs(60);

const NO_SIZE: &str = "nothing to propose without the micro-batch size: dimension 0 of the model's first \
                       tensor input, or layout.mbs in pa_job_describe";

type Answer = Result<String, String>;

#[derive(Clone, Default)]
pub struct PendingProposal(Arc<(Mutex<Option<Answer>>, Condvar)>);

impl PendingProposal {
    /// Starts on the captures in `folder`, for the run that holds `capture`. Only the rank that
    /// `publishes` writes the file and the line.
    pub fn start(folder: PathBuf, capture: PathBuf, publishes: bool) -> Self {
        let proposal = Self::default();
        let shared = proposal.clone();
        let work = move || {
            let answer = panic::catch_unwind(|| answer(&folder, &capture, publishes));
            let answer = answer.unwrap_or_else(|_| Err("internal error".into()));
            if let (Err(cause), true) = (&answer, publishes) {
                tracing::warn!("captured into {}, but no proposal: {cause}", folder.display());
            }
            shared.give(answer);
        };
        if let Err(error) = std::thread::Builder::new().name("profile-agent".into()).spawn(work) {
            proposal.give(Err(format!("cannot start a thread: {error}")));
        }
        proposal.wait_for(HOLD_THE_JOB);
        proposal
    }

    /// The JSON document.
    pub fn wait(&self) -> Answer {
        self.wait_for(PATIENCE).unwrap_or_else(|| Err("reading the captures takes too long".into()))
    }

    fn wait_for(&self, limit: Duration) -> Option<Answer> {
        let (answer, ready) = &*self.0;
        let mut answer = answer.lock();
        ready.wait_while_for(&mut answer, |answer| answer.is_none(), limit);
        answer.clone()
    }

    fn give(&self, answer: Answer) {
        *self.0.0.lock() = Some(answer);
        self.0.1.notify_all();
    }
}

fn answer(folder: &Path, capture: &Path, publishes: bool) -> Answer {
    injection::pass("proposal");
    let mut runs = profile::load_sample(folder, capture).map_err(|error| error.to_string())?;
    let is_own = |run: &Run| run.ranks.iter().any(|rank| rank.path == capture);
    let own = runs.remove(runs.iter().position(is_own).ok_or("this run's capture is gone")?);
    let drifting = own.ranks.iter().any(|rank| rank.drift() != Default::default());
    // A folder may hold other models' runs, which teach nothing about this one.
    runs.retain(|run| same_model(run, &own).is_ok());
    let has_size = own.layout().known_mbs().is_some();
    runs.push(own);
    let sources = Sources { captures: &runs, ..Sources::default() };
    let proposal = match propose(&sources, &Space::default(), None) {
        Ok(proposal) => proposal,
        Err(_) if !has_size => Proposal {
            summary: NO_SIZE.to_owned(),
            memory_limit_mib: sources.memory_limit_bytes() / MIB,
            ..Proposal::default()
        },
        Err(refusal) => return Err(refusal.to_string()),
    };
    let document = serde_json::to_string_pretty(&proposal).map_err(|error| error.to_string())? + "\n";
    if publishes {
        let path = folder.join("next.json");
        without_write_signals(|| write_whole(&path, document.as_bytes(), DATA_MODE))
            .map_err(|error| error.to_string())?;
        let caution =
            if drifting { "; the window was still drifting, so consider a later start step" } else { "" };
        tracing::warn!("{}{caution} ({})", proposal.summary, path.display());
    }
    Ok(document)
}

//! The proposal for a job that states its model, and so can be given any layout.

use profile_agent_core::job::Workload;
use profile_agent_core::profile::Run;
use profile_agent_core::units::{MIB, NS_PER_MS};

use super::{Block, Candidate, Proposal};
use crate::cost::{self, Estimate, FullModel};
use crate::search::{Advice, Excluded, ReProfile, Space, advise};

/// Megatron jobs do, and the C++ trainers that describe themselves in full.
pub fn states_its_model(run: &Run) -> bool {
    let (job, model) = (&run.representative_rank().job, run.model());
    let sizes = [model.num_layers, model.hidden_size, model.seq_length, job.global_batch_size];
    sizes.iter().all(|size| size.is_some_and(|size| size > 0)) && run.layout().known_mbs().is_some()
}

/// `None` where the `full` model cannot price the job.
pub(super) fn propose(runs: &[Run], limit_bytes: f64) -> Option<Proposal> {
    let workload = cost::workload_of(runs.last()?);
    workload.check_limits().ok()?;
    let model = FullModel::fit(&cost::evidence(runs), &workload);
    let advice = advise(&model, &workload, &Space::default(), limit_bytes, Excluded::default()).ok()?;
    Some(Proposal::from_advice(&advice, &model, &workload, limit_bytes).learnt_from(runs))
}

impl Proposal {
    pub fn from_advice(advice: &Advice, model: &FullModel, workload: &Workload, limit_bytes: f64) -> Self {
        let plain = |estimate: &Estimate| Candidate::priced(estimate, workload, limit_bytes);
        let with_blocks =
            |estimate: &Estimate| Candidate { blocks: blocks(model, workload, estimate), ..plain(estimate) };
        let to_re_profile = |run: &ReProfile| {
            let estimate = advice.candidates.iter().find(|estimate| estimate.layout == run.layout)?;
            let (count, percent) = (run.missing, 100.0 * run.share);
            let reason = format!(
                "it may win, and {count} operators with {percent:.0}% of its time are only estimated"
            );
            Some(Candidate { reason: Some(reason), ..plain(estimate) })
        };
        let mut proposal = Self {
            next: advice.next.as_ref().map(|next| Candidate {
                reason: Some(next.reason.clone()),
                chance_to_fit: Some(next.chance_to_fit),
                ..with_blocks(&next.estimate)
            }),
            best: advice.best.as_ref().map(with_blocks),
            summary: String::new(),
            memory_limit_mib: limit_bytes / MIB,
            partial: false,
            runs: Vec::new(),
            re_profile: advice.re_profile.iter().filter_map(to_re_profile).collect(),
            candidates: advice.candidates.iter().chain(&advice.closest).map(plain).collect(),
        };
        proposal.summary = proposal.summarize();
        proposal
    }

    /// Names the captured runs, oldest first.
    pub fn learnt_from(self, runs: &[Run]) -> Self {
        Self {
            partial: runs.last().is_some_and(|run| run.stages().len() < run.layout().pp as usize),
            runs: runs.iter().map(|run| run.id.clone()).collect(),
            ..self
        }
    }
}

impl Candidate {
    fn priced(estimate: &Estimate, workload: &Workload, limit_bytes: f64) -> Self {
        let (time_ms, memory_mib) = (estimate.step_ns() / NS_PER_MS, estimate.memory_bytes() / MIB);
        Self {
            layout: estimate.layout.clone(),
            flags: Some(estimate.layout.flags()),
            global_batch_size: Some(workload.global_batch_size.into()),
            time_ms: Some(time_ms),
            memory_mib: Some(memory_mib),
            samples_per_s: Some(f64::from(workload.global_batch_size) * 1e3 / time_ms),
            tokens_per_device_per_s: estimate.tokens_per_device_per_s(workload),
            fits: estimate.fits(limit_bytes),
            basis: estimate.confidence.map(|confidence| confidence.basis),
            stage_time_ms: estimate.stages.iter().map(|stage| stage.time.total() / NS_PER_MS).collect(),
            stage_memory_mib: estimate.stages.iter().map(|stage| Some(stage.memory.total() / MIB)).collect(),
            time_interval_ms: estimate.confidence.map(|confidence| confidence.time.interval(time_ms)),
            memory_interval_mib: estimate.confidence.map(|confidence| confidence.memory.interval(memory_mib)),
            ..Self::default()
        }
    }
}

fn blocks(model: &FullModel, workload: &Workload, estimate: &Estimate) -> Vec<Block> {
    let pricing = model.pricing(workload, &estimate.layout);
    pricing.map(|pricing| pricing.blocks()).unwrap_or_default().into_iter().map(Block::from).collect()
}

//! What to profile next, and what to train with, from captures alone.
//!
//! A job that states its model may take any layout. For a plain loop, only the micro-batch size and
//! recompute vary.

mod document;
mod whole;

use std::collections::BTreeSet;

use profile_agent_core::job::{Dimension, Layout};
use profile_agent_core::profile::{Run, same_model};
use profile_agent_core::units::{MIB, format_bytes};

use crate::cost::blocks::{Basis, BlockModel, Setting};
pub use document::{Block, Candidate, Proposal};
pub use whole::states_its_model;

const DEFAULT_LIMIT_BYTES: u64 = 57000 << 20;
/// Sizes are offered up to this multiple of the largest that was measured.
const REACH: u32 = 4;
/// An unmeasured setting must leave this share of the limit free: the error that tests allow its memory.
const MARGIN: f64 = 0.05;
/// A smaller gain in throughput is not worth a run.
const WORTHWHILE_GAIN: f64 = 0.03;

/// What the user says of a plain loop, over what the captures say.
#[derive(Clone, Debug, Default)]
pub struct Question {
    pub memory_limit_bytes: Option<u64>,
    pub global_batch_size: Option<u32>,
    /// Sizes to predict beside the usual ones.
    pub micro_batch_sizes: Vec<u32>,
}

/// Learns from the runs, oldest first; for a plain loop, from those in the newest one's parallel layout.
pub fn propose(runs: &[Run], question: &Question) -> Result<Proposal, String> {
    let newest = runs.last().ok_or("there are no runs to learn from")?;
    runs.iter().try_for_each(|run| same_model(run, newest))?;
    let base = newest.layout();
    let alike: Vec<&Run> = runs.iter().filter(|run| rest_of(&run.layout()) == rest_of(&base)).collect();
    let representative = newest.representative_rank();
    let limit = [
        question.memory_limit_bytes,
        representative.header.memory_limit_bytes,
        representative.header.device.total_bytes,
    ];
    let limit_bytes = limit.into_iter().flatten().next().unwrap_or(DEFAULT_LIMIT_BYTES);
    let is_as_run = question.global_batch_size.is_none() && question.micro_batch_sizes.is_empty();
    if is_as_run
        && states_its_model(newest)
        && let Some(proposal) = whole::propose(runs, limit_bytes as f64)
    {
        return Ok(proposal);
    }
    let plan = Plan {
        limit_bytes,
        global_batch: question.global_batch_size.or(representative.job.global_batch_size),
        micro_batches: alike
            .iter()
            .rev()
            .find_map(|run| run.representative_rank().micro_batches)
            .unwrap_or(1),
        tokens_per_sample: newest.model().seq_length,
        failed: failures(&alike),
        base,
    };
    let mut proposal = Proposal {
        next: None,
        best: None,
        summary: String::new(),
        memory_limit_mib: plan.limit_bytes as f64 / MIB,
        partial: newest.stages().len() < plan.base.pp as usize,
        runs: alike.iter().map(|run| run.id.clone()).collect(),
        re_profile: Vec::new(),
        candidates: Vec::new(),
    };
    match BlockModel::fit(&alike) {
        Some(model) => plan.choose(&model, &question.micro_batch_sizes, &mut proposal)?,
        None => proposal.next = Some(plan.retreat()?),
    }
    proposal.summary = proposal.summarize();
    Ok(proposal)
}

fn rest_of(layout: &Layout) -> Layout {
    let mut rest = Layout { mbs: 1, ..layout.clone() };
    rest.set(Dimension::Recompute, 0);
    rest
}

fn setting_of(layout: &Layout) -> Setting {
    Setting { mbs: layout.mbs, recompute: layout.recompute.is_whole() }
}

/// The settings whose newest run ran out of memory.
fn failures(runs: &[&Run]) -> BTreeSet<Setting> {
    let mut failed = BTreeSet::new();
    for run in runs.iter().filter(|run| run.layout().known_mbs().is_some()) {
        let setting = setting_of(&run.layout());
        if run.out_of_memory().is_some() {
            failed.insert(setting);
        } else if !run.representative_rank().steps.is_empty() {
            failed.remove(&setting);
        }
    }
    failed
}

struct Plan {
    base: Layout,
    limit_bytes: u64,
    /// Where it is known it stays. Otherwise the number of micro-batches stays, as in a plain loop.
    global_batch: Option<u32>,
    micro_batches: u32,
    tokens_per_sample: Option<u32>,
    failed: BTreeSet<Setting>,
}

impl Plan {
    fn layout(&self, setting: Setting) -> Layout {
        let mut layout = Layout { mbs: setting.mbs, ..self.base.clone() };
        layout.set(Dimension::Recompute, setting.recompute.into());
        layout
    }

    /// `None` where the global batch cannot be cut into micro-batches of this size.
    fn micro_batches(&self, mbs: u32) -> Option<u32> {
        let Some(global) = self.global_batch else { return Some(self.micro_batches) };
        let across_ranks = mbs.checked_mul(self.base.dp)?;
        let count = global.checked_div(across_ranks).filter(|_| global % across_ranks == 0)?;
        (count > 0 && (self.base.vpp <= 1 || count % self.base.pp.max(1) == 0)).then_some(count)
    }

    fn has_failed(&self, setting: Setting) -> bool {
        self.failed.iter().any(|failed| failed.mbs <= setting.mbs && (failed.recompute || !setting.recompute))
    }

    fn sizes(&self, measured: &[Setting], asked: &[u32]) -> Result<BTreeSet<u32>, String> {
        let indivisible = |what: String| {
            let (global, dp) = (self.global_batch.unwrap_or(0), self.base.dp);
            format!("the global batch of {global} cannot be cut into {what} on dp {dp}")
        };
        if let Some(mbs) = asked.iter().find(|mbs| self.micro_batches(**mbs).is_none()) {
            return Err(indivisible(format!("micro-batches of {mbs}")));
        }
        let reach = measured.iter().map(|setting| setting.mbs).max().unwrap_or(1).saturating_mul(REACH);
        let powers = (0..u32::BITS).map(|power| 1_u32 << power);
        // Beside the powers of two, the sizes halfway between them, and any small one that divides the batch.
        let usual = powers.flat_map(|mbs| [mbs, mbs.saturating_add(mbs / 2)]);
        let usual =
            usual.chain(1..if self.global_batch.is_some() { 64 } else { 1 }).filter(|mbs| *mbs <= reach);
        let sizes = usual.chain(measured.iter().map(|setting| setting.mbs)).chain(asked.iter().copied());
        let sizes: BTreeSet<u32> = sizes.filter(|mbs| self.micro_batches(*mbs).is_some()).collect();
        if sizes.is_empty() { Err(indivisible("micro-batches".into())) } else { Ok(sizes) }
    }

    fn candidate(&self, model: &BlockModel, setting: Setting) -> Option<Candidate> {
        let micro_batches = self.micro_batches(setting.mbs)?;
        let cost = model.predict(setting, micro_batches);
        let room = self.limit_bytes as f64 * if cost.basis == Basis::Measured { 1.0 } else { 1.0 - MARGIN };
        let fits = !self.has_failed(setting) && cost.peak_bytes().is_none_or(|bytes| bytes <= room);
        Some(Candidate::new(self.layout(setting), micro_batches, self.tokens_per_sample, cost, fits))
    }

    fn choose(&self, model: &BlockModel, asked: &[u32], proposal: &mut Proposal) -> Result<(), String> {
        let measured = model.measured();
        let modes: &[bool] = if model.has_layers() { &[false, true] } else { &[false] };
        let sizes = self.sizes(&measured, asked)?;
        let settings =
            modes.iter().flat_map(|&recompute| sizes.iter().map(move |&mbs| Setting { mbs, recompute }));
        let candidates: Vec<Candidate> =
            settings.filter_map(|setting| self.candidate(model, setting)).collect();

        let fitting = || candidates.iter().filter(|candidate| candidate.fits);
        let is_measured = |candidate: &&Candidate| candidate.basis == Some(Basis::Measured);
        let best = fastest(fitting());
        let proven = fastest(fitting().filter(is_measured));
        let one_size = measured.iter().all(|setting| setting.mbs == measured[0].mbs);
        let other_size = fastest(fitting().filter(|candidate| candidate.layout.mbs != measured[0].mbs));
        let limit = format_bytes(self.limit_bytes as f64);
        let next = match (best, proven, other_size) {
            (None, ..) => None,
            (Some(best), None, _) => Some((
                best,
                format!("nothing measured so far fits in {limit}, and this is the fastest that should"),
            )),
            (_, _, Some(other)) if one_size => Some((
                other,
                format!(
                    "only mbs {} is measured, and a second size tells fixed costs from those that grow; \
                     this is the fastest other one that should fit in {limit}",
                    measured[0].mbs
                ),
            )),
            (Some(best), Some(proven), _) => {
                let gain = best.speed() / proven.speed() - 1.0;
                let reason = format!(
                    "it should be {:.0}% faster than the best measured, and fit in {limit}",
                    100.0 * gain
                );
                (gain >= WORTHWHILE_GAIN).then_some((best, reason))
            }
        };
        proposal.next =
            next.map(|(candidate, reason)| Candidate { reason: Some(reason), ..candidate.clone() });
        // A gain too small to be worth a run is too small to prefer a guess to a measurement.
        proposal.best = if proposal.next.is_some() { best } else { proven.or(best) }.cloned();
        proposal.candidates = candidates.into_iter().map(|c| Candidate { blocks: Vec::new(), ..c }).collect();
        Ok(())
    }

    /// With nothing but failures to go by, the next setting that needs less.
    fn retreat(&self) -> Result<Candidate, String> {
        let failed = self.failed.first().ok_or(
            "no run has both a finished step and a known micro-batch size (dimension 0 of the model's first \
             tensor input), so there is nothing to predict from",
        )?;
        let smaller =
            (1..=(failed.mbs / 2).min(1 << 16)).rev().find(|mbs| self.micro_batches(*mbs).is_some());
        let setting =
            smaller.map_or(Setting { recompute: true, ..*failed }, |mbs| Setting { mbs, ..*failed });
        if self.has_failed(setting) {
            return Err(format!(
                "mbs {} ran out of memory even with recompute: use more devices",
                failed.mbs
            ));
        }
        let reason = format!("mbs {} ran out of memory before it finished a step", failed.mbs);
        Ok(Candidate::unpredicted(self.layout(setting), reason))
    }
}

fn fastest<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> Option<&'a Candidate> {
    candidates.reduce(|best, other| if other.speed() > best.speed() { other } else { best })
}

//! The proposal for a loop that states no model, so that only its micro-batch size and recompute can vary.

use std::collections::BTreeSet;

use profile_agent_core::job::{Dimension, Layout};
use profile_agent_core::profile::{Run, same_model};
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes};

use super::document::{Candidate, Price, PricedBlock, PricedSetting, Proposal};
use crate::cost::blocks::{BlockModel, Failure, LoopSetting};
use crate::cost::{Basis, Ground, Refusal, ground_of};
use crate::problem::Sources;
use crate::search::Space;

/// Sizes are offered up to this multiple of the largest that was measured.
const REACH: u32 = 4;
/// Where the global batch is known, every size under this one that divides it is offered.
const SMALL_SIZES: u32 = 64;
/// After a failure, a smaller size is looked for from here down at most.
const LARGEST_RETREAT: u32 = 1 << 16;
/// An unmeasured setting must leave this share of the limit free: the error that tests allow its memory.
const MARGIN: f64 = 0.05;
/// A smaller gain in throughput is not worth a run.
const WORTHWHILE_GAIN: f64 = 0.03;

/// Learns from the captures that have the newest one's parallel layout.
pub(super) fn propose(sources: &Sources, space: &Space) -> Result<Proposal, Refusal> {
    let runs = sources.captures;
    let newest = runs.last().ok_or_else(|| refusal("there are no runs to learn from"))?;
    for run in runs {
        same_model(run, newest).map_err(Refusal::Unknown)?;
    }
    let asked_sizes = (space[Dimension::Mbs].listed().filter(|sizes| !sizes.contains(&0)))
        .ok_or_else(|| refusal("for a plain loop, --micro-batch-size takes sizes above 0, as in 4,8"))?;
    let base = newest.layout();
    let alike: Vec<&Run> =
        runs.iter().filter(|run| without_setting(&run.layout()) == without_setting(&base)).collect();
    let training = PlainLoop {
        limit_bytes: sources.memory_limit_bytes(),
        global_batch: sources.stated.global_batch_size.or(newest.representative_rank().job.global_batch_size),
        micro_batches: alike
            .iter()
            .rev()
            .find_map(|run| run.representative_rank().micro_batches)
            .unwrap_or(1),
        tokens_per_sample: newest.model().seq_length,
        failed: failures(&alike),
        base,
    };
    let proposal = match LoopModel::fit(&alike) {
        Some(model) => training.choose(&model, &asked_sizes)?,
        None => Proposal { next: Some(training.retreat(&alike)?), ..Proposal::default() },
    };
    let proposal = Proposal {
        memory_limit_mib: training.limit_bytes / MIB,
        partial: newest.stages().len() < training.base.pp as usize,
        runs: alike.iter().map(|run| run.id.clone()).collect(),
        notes: sources.notes.clone(),
        ..proposal
    };
    Ok(proposal.summarized())
}

fn refusal(cause: impl Into<String>) -> Refusal {
    Refusal::Unknown(cause.into())
}

fn without_setting(layout: &Layout) -> Layout {
    let mut rest = Layout { mbs: 1, ..layout.clone() };
    rest.set(Dimension::Recompute, 0);
    rest
}

/// The settings whose newest run ran out of memory.
fn failures(runs: &[&Run]) -> BTreeSet<LoopSetting> {
    let mut failed = BTreeSet::new();
    for run in runs.iter().filter(|run| run.layout().known_mbs().is_some()) {
        let setting = LoopSetting::of(&run.layout());
        if run.out_of_memory().is_some() {
            failed.insert(setting);
        } else if !run.representative_rank().steps.is_empty() {
            failed.remove(&setting);
        }
    }
    failed
}

/// Rehearsals count for memory, and only real runs for time.
struct LoopModel {
    memory: BlockModel,
    time: Option<BlockModel>,
}

impl LoopModel {
    fn fit(runs: &[&Run]) -> Option<Self> {
        let (rehearsals, real): (Vec<&Run>, Vec<&Run>) =
            runs.iter().partition(|run| ground_of(run) != Ground::Trial);
        let time = BlockModel::fit(&real);
        // A later run of a setting displaces an earlier one, and a real run is to displace a rehearsal.
        Some(Self { memory: BlockModel::fit(&[rehearsals, real].concat())?, time })
    }
}

struct PlainLoop {
    base: Layout,
    limit_bytes: f64,
    /// Where it is known it stays. Otherwise the number of micro-batches stays.
    global_batch: Option<u32>,
    micro_batches: u32,
    tokens_per_sample: Option<u32>,
    failed: BTreeSet<LoopSetting>,
}

impl PlainLoop {
    fn layout(&self, setting: LoopSetting) -> Layout {
        let mut layout = Layout { mbs: setting.mbs, ..self.base.clone() };
        layout.set(Dimension::Recompute, setting.recompute.into());
        layout
    }

    /// `None` where the global batch cannot be cut into micro-batches of this size.
    fn micro_batches(&self, mbs: u32) -> Option<u32> {
        let Some(global) = self.global_batch else { return Some(self.micro_batches) };
        let across_ranks = mbs.checked_mul(self.base.dp)?;
        let count = global.checked_div(across_ranks).filter(|_| global % across_ranks == 0)?;
        let suits_schedule = self.base.vpp <= 1 || count % self.base.pp.max(1) == 0;
        (count > 0 && suits_schedule).then_some(count)
    }

    /// Whether this setting, or one that needs no more memory, ran out of it.
    fn has_failed(&self, setting: LoopSetting) -> bool {
        self.failed.iter().any(|failed| failed.mbs <= setting.mbs && (failed.recompute || !setting.recompute))
    }

    fn sizes(&self, measured: &[LoopSetting], asked: &[u32]) -> Result<BTreeSet<u32>, Refusal> {
        let indivisible = |what: &str| {
            let global = self.global_batch.unwrap_or(0);
            refusal(format!("the global batch of {global} cannot be cut into {what} on dp {}", self.base.dp))
        };
        if let Some(mbs) = asked.iter().find(|mbs| self.micro_batches(**mbs).is_none()) {
            return Err(indivisible(&format!("micro-batches of {mbs}")));
        }
        let mut sizes = BTreeSet::new();
        for power_of_two in (0..u32::BITS).map(|power| 1_u32 << power) {
            sizes.extend([power_of_two, power_of_two.saturating_add(power_of_two / 2)]);
        }
        if self.global_batch.is_some() {
            sizes.extend(1..SMALL_SIZES);
        }
        let largest_measured = measured.iter().map(|setting| setting.mbs).max().unwrap_or(1);
        sizes.retain(|mbs| *mbs <= largest_measured.saturating_mul(REACH));
        sizes.extend(measured.iter().map(|setting| setting.mbs));
        sizes.extend(asked);
        sizes.retain(|mbs| self.micro_batches(*mbs).is_some());
        if sizes.is_empty() { Err(indivisible("micro-batches")) } else { Ok(sizes) }
    }

    fn price(&self, model: &LoopModel, setting: LoopSetting) -> Option<PricedSetting> {
        let micro_batches = self.micro_batches(setting.mbs)?;
        let cost = model.memory.predict(setting, micro_batches);
        let timed = model.time.as_ref().map(|time| time.predict(setting, micro_batches));
        let step_ns = timed.as_ref().map(|timed| timed.step_ns);
        let margin = if cost.basis == Basis::Measured { 0.0 } else { MARGIN };
        let has_room = cost.peak_bytes().is_none_or(|bytes| bytes <= self.limit_bytes * (1.0 - margin));
        let layout = self.layout(setting);
        let product = |sizes: &[u32]| sizes.iter().map(|size| f64::from(*size)).product::<f64>();
        let samples = product(&[layout.mbs, layout.dp, micro_batches]);
        let devices = product(&[layout.tp, layout.pp, layout.cp, layout.dp]);
        let samples_per_s = step_ns.filter(|ns| *ns > 0.0).map(|ns| samples * 1e9 / ns);
        let tokens_per_s =
            samples_per_s.zip(self.tokens_per_sample).map(|(rate, tokens)| rate * f64::from(tokens));
        Some(PricedSetting {
            layout,
            global_batch_size: Some(samples as u64),
            time_ms: step_ns.map(|ns| ns / NS_PER_MS),
            memory_mib: cost.peak_bytes().map(|bytes| bytes / MIB),
            samples_per_s,
            tokens_per_device_per_s: tokens_per_s.map(|rate| rate / devices),
            fits: has_room && !self.has_failed(setting),
            basis: timed.map(|timed| timed.basis),
            stage_memory_mib: cost.stages.iter().map(|stage| Some(stage.peak_bytes? / MIB)).collect(),
        })
    }

    fn with_blocks(&self, model: &LoopModel, priced: &PricedSetting) -> Candidate {
        let timed =
            model.time.as_ref().map(|time| time.predict(LoopSetting::of(&priced.layout), self.micro_batches));
        let stages = timed.map(|timed| timed.stages).unwrap_or_default();
        let blocks = stages.into_iter().flat_map(|stage| stage.blocks).map(PricedBlock::from);
        Candidate { blocks: blocks.collect(), ..candidate(priced.clone()) }
    }

    fn choose(&self, model: &LoopModel, asked_sizes: &[u32]) -> Result<Proposal, Refusal> {
        let measured = model.time.as_ref().map(BlockModel::measured).unwrap_or_default();
        let sizes = self.sizes(&model.memory.measured(), asked_sizes)?;
        let modes: &[bool] = if model.memory.has_layers() { &[false, true] } else { &[false] };
        let mut weighed = Vec::new();
        for &recompute in modes {
            weighed.extend(sizes.iter().filter_map(|&mbs| self.price(model, LoopSetting { mbs, recompute })));
        }
        let fastest = fastest_fitting(&weighed, |_| true);
        let fastest_measured = fastest_fitting(&weighed, |priced| priced.basis == Some(Basis::Measured));
        let next = fastest.and_then(|fastest| self.next_run(&weighed, &measured, fastest, fastest_measured));
        // A gain too small to be worth a run is too small to prefer a guess to a measurement.
        let best = if next.is_some() { fastest } else { fastest_measured.or(fastest) };
        Ok(Proposal {
            next: next.map(|(priced, reason)| Candidate {
                reason: Some(reason),
                ..self.with_blocks(model, priced)
            }),
            best: best.map(|priced| self.with_blocks(model, priced)),
            candidates: weighed.iter().cloned().map(candidate).collect(),
            ..Proposal::default()
        })
    }

    /// The setting to run and why, or `None` when no run is worth its cost.
    fn next_run<'a>(
        &self,
        weighed: &'a [PricedSetting],
        measured: &[LoopSetting],
        fastest: &'a PricedSetting,
        fastest_measured: Option<&PricedSetting>,
    ) -> Option<(&'a PricedSetting, String)> {
        let limit = format_bytes(self.limit_bytes);
        if measured.is_empty() {
            return Some((
                fastest,
                format!("nothing is timed yet, and this is the largest that should fit in {limit}"),
            ));
        }
        let Some(fastest_measured) = fastest_measured else {
            let reason =
                format!("nothing measured so far fits in {limit}, and this is the fastest that should");
            return Some((fastest, reason));
        };
        let first_size = measured[0].mbs;
        if measured.iter().all(|setting| setting.mbs == first_size)
            && let Some(other) = fastest_fitting(weighed, |priced| priced.layout.mbs != first_size)
        {
            let reason = format!(
                "only mbs {first_size} is measured, and a second size tells fixed costs from those that grow; \
                 this is the fastest other one that should fit in {limit}"
            );
            return Some((other, reason));
        }
        let gain = speed(fastest) / speed(fastest_measured) - 1.0;
        let reason =
            format!("it should be {:.0}% faster than the best measured, and fit in {limit}", 100.0 * gain);
        (gain >= WORTHWHILE_GAIN).then_some((fastest, reason))
    }

    /// The largest smaller micro-batch that a failure leaves room for. Recompute costs more time, and comes second.
    fn remedy(&self, failed: LoopSetting, failure: &Failure) -> Result<Candidate, Refusal> {
        let with = |recompute| {
            (1..=failed.mbs.min(LARGEST_RETREAT)).rev().map(move |mbs| LoopSetting { mbs, recompute })
        };
        let is_open =
            |setting: &LoopSetting| self.micro_batches(setting.mbs).is_some() && !self.has_failed(*setting);
        let fitting = with(failed.recompute)
            .chain(with(true))
            .filter(is_open)
            .find(|setting| failure.fits(*setting, self.limit_bytes));
        let room = format_bytes(failure.capacity_bytes().min(self.limit_bytes));
        let needed = format_bytes(failure.peak_bytes(failed));
        let mut reason = format!(
            "mbs {} ran out of memory: it needs about {needed}, and there was room for {room}",
            failed.mbs
        );
        if fitting.is_none() {
            reason += &format!(
                ". No size should fit, even with recompute. Weights, gradients and optimizer state take about {}",
                format_bytes(failure.fixed_bytes())
            );
        }
        // The need is only an estimate, so the smallest size is still worth a try.
        let smallest = || with(failed.recompute).rfind(is_open).or_else(|| with(true).rfind(is_open));
        let setting =
            fitting.or_else(smallest).ok_or_else(|| refusal(format!("{reason}: use more devices")))?;
        let priced = PricedSetting {
            layout: self.layout(setting),
            memory_mib: Some(failure.peak_bytes(setting) / MIB),
            fits: fitting.is_some(),
            ..PricedSetting::default()
        };
        Ok(Candidate { reason: Some(reason), ..candidate(priced) })
    }

    /// With nothing but failures to go by, the next setting that needs less.
    fn retreat(&self, runs: &[&Run]) -> Result<Candidate, Refusal> {
        let Some(failed) = self.failed.first() else {
            return Err(refusal(
                "no run has both a finished step and a known micro-batch size (dimension 0 of the model's first \
                 tensor input), so there is nothing to predict from",
            ));
        };
        let of_that_setting = runs.iter().rev().filter(|run| LoopSetting::of(&run.layout()) == *failed);
        if let Some(failure) = of_that_setting.flat_map(|run| &run.ranks).find_map(Failure::of) {
            return self.remedy(*failed, &failure);
        }
        let half = (failed.mbs / 2).min(LARGEST_RETREAT);
        let setting = match (1..=half).rev().find(|mbs| self.micro_batches(*mbs).is_some()) {
            Some(mbs) => LoopSetting { mbs, ..*failed },
            None => LoopSetting { recompute: true, ..*failed },
        };
        if self.has_failed(setting) {
            return Err(refusal(format!(
                "mbs {} ran out of memory even with recompute: use more devices",
                failed.mbs
            )));
        }
        let unpriced = PricedSetting { layout: self.layout(setting), fits: true, ..PricedSetting::default() };
        let reason = format!("mbs {} ran out of memory before it finished a step", failed.mbs);
        Ok(Candidate { reason: Some(reason), ..candidate(unpriced) })
    }
}

fn candidate(priced: PricedSetting) -> Candidate {
    Price::Setting(Box::new(priced)).into()
}

fn speed(priced: &PricedSetting) -> f64 {
    priced.samples_per_s.unwrap_or(0.0)
}

/// Of equally fast ones, the first. Without times, a larger micro-batch counts as faster, and recompute as slower.
fn fastest_fitting(
    weighed: &[PricedSetting],
    wanted: impl Fn(&PricedSetting) -> bool,
) -> Option<&PricedSetting> {
    let fitting = weighed.iter().filter(|priced| priced.fits && wanted(priced));
    let is_faster = |one: &PricedSetting, other: &PricedSetting| match one.time_ms {
        Some(_) => speed(one) > speed(other),
        None => one.layout.recompute == other.layout.recompute && one.layout.mbs > other.layout.mbs,
    };
    fitting.reduce(|best, other| if is_faster(other, best) { other } else { best })
}

//! The proposal for a loop that states no model, so that only its micro-batch size, recompute and sharding can vary.

use std::collections::BTreeSet;

use profile_agent_core::job::{Dimension, Layout};
use profile_agent_core::profile::{Run, same_model};
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes};

use super::document::{Candidate, PricedBlock, PricedSetting, Proposal};
use super::loop_job::LoopJob;
use super::loop_model::LoopModel;
use super::retreat;
use crate::cost::blocks::LoopSetting;
use crate::cost::{Basis, Refusal, ShardCluster, captured_hardware};
use crate::device::Hardware;
use crate::note::Note;
use crate::problem::Sources;
use crate::search::Space;

/// Sizes are offered up to this multiple of the largest that was measured.
const REACH: u32 = 4;
/// Where the global batch is known, every size under this one that divides it is offered.
const SMALL_SIZES: u32 = 64;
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
    let hardware = sources.stated.device.clone().map(Hardware::Known).or_else(|| captured_hardware(runs));
    let cluster = ShardCluster {
        hardware: &hardware.unwrap_or_default(),
        links: &sources.links,
        ranks: ranks_to_plan_for(sources, newest),
        devices_per_node: sources.stated.devices_per_node.unwrap_or(newest.devices_per_node()),
    };
    let mut notes = sources.notes.clone();
    if newest.sharding().is_some_and(|sharding| sharding.has_several_groups) {
        let cause = "parts of the model, such as its experts, are sharded over groups of their own";
        if cluster.ranks != newest.layout().dp {
            return Err(refusal(format!(
                "{cause}, so it cannot be predicted on other ranks: rehearse it there"
            )));
        }
        notes.push(Note::Reading(format!("{cause}, so only the micro-batch size and recompute are varied")));
    }
    let alike: Vec<&Run> =
        runs.iter().filter(|run| without_setting(run) == without_setting(newest)).collect();
    let training = LoopJob::new(sources, newest, &alike, cluster.ranks);
    let proposal = match LoopModel::fit(&alike, training.sharding.clone(), &cluster) {
        Some(own) => {
            let others = training.other_shardings(cluster.devices_per_node).into_iter();
            let others: Vec<_> =
                others.filter_map(|other| LoopModel::fit(&alike, Some(other), &cluster)).collect();
            training.choose(&own, &others, &asked_sizes)?
        }
        None => Proposal { next: Some(retreat::after_failures(&training)?), ..Proposal::default() },
    };
    let proposal = Proposal {
        memory_limit_mib: training.limit_bytes / MIB,
        partial: newest.stages().len() < training.base.pp as usize,
        runs: alike.iter().map(|run| run.id.clone()).collect(),
        notes,
        ..proposal
    };
    Ok(proposal.summarized())
}

fn refusal(cause: impl Into<String>) -> Refusal {
    Refusal::Unknown(cause.into())
}

/// Only a job under FSDP is planned for another number of ranks.
fn ranks_to_plan_for(sources: &Sources, newest: &Run) -> u32 {
    let (stated, dp) = (&sources.stated, newest.layout().dp);
    if newest.sharding().is_none() || stated.nodes.or(stated.devices_per_node).is_none() {
        return dp;
    }
    let per_node = newest.devices_per_node().max(1);
    let nodes = stated.nodes.unwrap_or(newest.world_size().div_ceil(per_node));
    nodes.saturating_mul(stated.devices_per_node.unwrap_or(per_node)).max(1)
}

/// What runs must share to be learnt from together.
fn without_setting(run: &Run) -> (Layout, bool) {
    let is_sharded = run.sharding().is_some();
    let mut rest = Layout { mbs: 1, ..run.layout() };
    rest.set(Dimension::Recompute, 0);
    if is_sharded {
        rest.dp = 1;
    }
    (rest, is_sharded)
}

impl LoopJob<'_> {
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
        let cost = model.memory(setting, micro_batches);
        let timed = model.time(setting, micro_batches);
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
            sharding: model.sharding.clone(),
            global_batch_size: Some(samples as u64),
            time_ms: step_ns.map(|ns| ns / NS_PER_MS),
            memory_mib: cost.peak_bytes().map(|bytes| bytes / MIB),
            samples_per_s,
            tokens_per_device_per_s: tokens_per_s.map(|rate| rate / devices),
            fits: has_room && !self.has_failed(setting, model.sharding.as_ref()),
            basis: timed.map(|timed| timed.basis),
            stage_memory_mib: cost.stages.iter().map(|stage| Some(stage.peak_bytes? / MIB)).collect(),
        })
    }

    fn with_blocks(&self, model: &LoopModel, priced: &PricedSetting) -> Candidate {
        let timed = model.time(LoopSetting::of(&priced.layout), self.micro_batches);
        let stages = timed.map(|timed| timed.stages).unwrap_or_default();
        let blocks = stages.into_iter().flat_map(|stage| stage.blocks).map(PricedBlock::from);
        Candidate { blocks: blocks.collect(), ..priced.clone().into() }
    }

    fn price_all(&self, model: &LoopModel, sizes: &BTreeSet<u32>) -> Vec<PricedSetting> {
        let modes: &[bool] = if model.has_layers() { &[false, true] } else { &[false] };
        let mut weighed = Vec::new();
        for &recompute in modes {
            weighed.extend(sizes.iter().filter_map(|&mbs| self.price(model, LoopSetting { mbs, recompute })));
        }
        weighed
    }

    /// `model` is of the job's own sharding.
    fn choose(
        &self,
        model: &LoopModel,
        others: &[LoopModel],
        asked_sizes: &[u32],
    ) -> Result<Proposal, Refusal> {
        let all_models = || others.iter().chain([model]);
        let measured: Vec<_> = all_models().flat_map(LoopModel::timed_settings).collect();
        let known: Vec<_> = all_models().flat_map(LoopModel::known_settings).collect();
        let sizes = self.sizes(&known, asked_sizes)?;
        let weighed = self.price_all(model, &sizes);
        let resharded: Vec<_> = others.iter().flat_map(|other| self.price_all(other, &sizes)).collect();
        let fastest = fastest_of_any_sharding(&weighed, &resharded, |_| true);
        let fastest_measured =
            fastest_of_any_sharding(&weighed, &resharded, |priced| priced.basis == Some(Basis::Measured));
        let next = fastest.and_then(|fastest| self.next_run(&weighed, &measured, fastest, fastest_measured));
        // A gain too small to be worth a run is too small to prefer a guess to a measurement.
        let best = if next.is_some() { fastest } else { fastest_measured.or(fastest) };
        Ok(Proposal {
            next: next.map(|(priced, reason)| Candidate {
                reason: Some(reason),
                ..self.with_blocks(model, priced)
            }),
            best: best.map(|priced| self.with_blocks(model, priced)),
            candidates: weighed.iter().cloned().map(Candidate::from).collect(),
            other_shardings: resharded.clone(),
            ..Proposal::default()
        })
    }

    /// The setting to run and why, or `None` when no run is worth its cost.
    fn next_run<'p>(
        &self,
        weighed: &'p [PricedSetting],
        measured: &[LoopSetting],
        fastest: &'p PricedSetting,
        fastest_measured: Option<&PricedSetting>,
    ) -> Option<(&'p PricedSetting, String)> {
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
}

fn speed(priced: &PricedSetting) -> f64 {
    priced.samples_per_s.unwrap_or(0.0)
}

/// The job keeps its sharding, unless another is worth the change or nothing fits without one.
fn fastest_of_any_sharding<'a>(
    own: &'a [PricedSetting],
    others: &'a [PricedSetting],
    wanted: impl Fn(&PricedSetting) -> bool + Copy,
) -> Option<&'a PricedSetting> {
    match (fastest_fitting(own, wanted), fastest_fitting(others, wanted)) {
        (Some(own), Some(other)) if speed(other) > (1.0 + WORTHWHILE_GAIN) * speed(own) => Some(other),
        (own, other) => own.or(other),
    }
}

fn fastest_fitting(
    weighed: &[PricedSetting],
    wanted: impl Fn(&PricedSetting) -> bool,
) -> Option<&PricedSetting> {
    PricedSetting::fastest_fitting(weighed.iter().filter(|priced| wanted(priced)))
}

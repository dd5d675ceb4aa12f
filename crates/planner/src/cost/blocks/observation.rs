//! What one rank of one run says about its stage.

use std::collections::HashMap;

use profile_agent_core::capture::ModuleKind;
use profile_agent_core::job::Layout;
use profile_agent_core::profile::{ModuleProfile, PassProfile, RankProfile};

use super::activations::Activations;
use super::moment::{Moment, MomentBytes};
use super::sharded::add_highest_step;
use crate::cost::BlockEstimate;
use crate::cost::from_runs::{allocator_peak_bytes, rank_outside_bytes};

/// What the model of a plain loop varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoopSetting {
    pub mbs: u32,
    pub recompute: bool,
}

impl LoopSetting {
    pub fn of(layout: &Layout) -> Self {
        Self { mbs: layout.mbs, recompute: layout.recompute.is_whole() }
    }

    /// `None` where the capture does not tell its micro-batch size.
    pub(super) fn known(layout: &Layout) -> Option<Self> {
        layout.known_mbs().map(|_| Self::of(layout))
    }
}

pub(super) struct Observation {
    pub setting: LoopSetting,
    pub complete: bool,
    /// Whether there are layers that recompute would apply to.
    pub has_layers: bool,
    pub micro_batches: u32,
    pub step_ns: f64,
    pub optimizer_ns: f64,
    pub blocks: Vec<BlockEstimate>,
    /// Each block's place, by its path.
    places: HashMap<String, usize>,
    pub levels: Vec<(Moment, MomentBytes)>,
    /// What the device held beyond the worst moment: the allocator's cache, and memory outside it.
    pub unexplained_bytes: f64,
    /// One micro-batch without recompute, and what recompute adds to it.
    passes_ns: f64,
    repeated_ns: f64,
}

impl Observation {
    pub fn of(rank: &RankProfile) -> Option<Self> {
        let layout = rank.layout();
        let setting = LoopSetting::known(&layout)?;
        // A rehearsed step has no time, and serves for memory alone.
        let step_ns = rank.best_step_ns().or((!rank.steps.is_empty()).then_some(0.0))?;
        let optimizer_ns = rank.optimizer_ns().map_or(0.0, |ns| ns.median);
        let micro_batches = rank.micro_batches.unwrap_or(1);
        let layers = || rank.blocks().filter(|block| block.kind().is_layer());
        let recomputed_ns: f64 = layers().map(|layer| micro_batch_ns(rank, layer, &layer.recompute)).sum();
        let both_passes = |module: &ModuleProfile| {
            micro_batch_ns(rank, module, &module.forward) + micro_batch_ns(rank, module, &module.backward)
        };
        // The whole model's time is best, since it holds what happens between the blocks.
        let from_roots = rank.of_kind(ModuleKind::Root).map(both_passes).sum::<f64>() - recomputed_ns;
        let from_blocks = rank.blocks().map(both_passes).sum();
        let from_step = (step_ns - optimizer_ns).max(0.0) / f64::from(micro_batches);
        let passes_ns = [from_roots, from_blocks].into_iter().find(|ns| *ns > 0.0).unwrap_or(from_step);
        let in_flight = layout.pp.saturating_sub(rank.job.stage).clamp(1, micro_batches);
        let mut levels = levels(rank, setting.recompute, f64::from(in_flight));
        add_highest_step(rank, setting.recompute, &mut levels);
        let worst = levels.iter().map(|(_, level)| level.under(setting.recompute)).fold(0.0, f64::max);
        let blocks: Vec<_> = rank.blocks().filter(|block| block.forward.calls > 0).map(block_cost).collect();
        Some(Self {
            places: blocks.iter().enumerate().map(|(place, block)| (block.path.clone(), place)).collect(),
            setting,
            complete: rank.complete,
            has_layers: layers().any(|layer| layer.forward.calls > 0),
            micro_batches,
            step_ns,
            optimizer_ns,
            blocks,
            unexplained_bytes: footprint(rank).map_or(0.0, |bytes| (bytes as f64 - worst).max(0.0)),
            levels,
            passes_ns,
            repeated_ns: match setting.recompute {
                true => recomputed_ns,
                false => layers().map(|layer| micro_batch_ns(rank, layer, &layer.forward)).sum(),
            },
        })
    }

    pub fn block(&self, path: &str) -> Option<&BlockEstimate> {
        self.blocks.get(*self.places.get(path)?)
    }

    pub fn micro_batch_ns(&self, recompute: bool) -> f64 {
        self.passes_ns + if recompute { self.repeated_ns } else { 0.0 }
    }
}

fn time(pass: &PassProfile) -> f64 {
    pass.ns.map_or(0.0, |ns| ns.median)
}

/// One micro-batch's time in one of a module's passes. A module may be called several times for each.
fn micro_batch_ns(rank: &RankProfile, module: &ModuleProfile, pass: &PassProfile) -> f64 {
    let calls_of_first = rank.modules.iter().map(|module| module.forward.calls).find(|calls| *calls > 0);
    let calls = if module.info.recomputes_inside { pass.calls } else { module.forward.calls };
    let repeats = (calls as f64 / calls_of_first.unwrap_or(1) as f64).round();
    repeats * time(pass)
}

fn block_cost(block: &ModuleProfile) -> BlockEstimate {
    BlockEstimate {
        path: block.info.path.clone(),
        forward_ns: time(&block.forward),
        backward_ns: time(&block.backward),
        activation_bytes: block.keeping_pass().change_bytes.map(|bytes| bytes.median),
    }
}

/// The most that the rank took of its device.
fn footprint(rank: &RankProfile) -> Option<u64> {
    Some(allocator_peak_bytes(rank)?.saturating_add(rank_outside_bytes(rank).unwrap_or(0)))
}

fn bytes(level: Option<u64>) -> Option<f64> {
    level.map(|bytes| bytes as f64)
}

fn parameter_bytes(block: &ModuleProfile) -> f64 {
    block.info.parameter_bytes.unwrap_or(0) as f64
}

/// What a rank holds whatever its micro-batch size.
struct LastingBytes {
    between_steps: f64,
    /// When a forward pass begins.
    resident: f64,
    /// The gradients that a backward pass allocates, where they are not resident.
    new_gradients: f64,
    parameters: f64,
}

impl LastingBytes {
    fn of(rank: &RankProfile, in_flight: f64) -> Self {
        let between_steps = bytes(rank.highest(|step| step.allocated_bytes)).unwrap_or(0.0);
        let parameters = rank.blocks().map(parameter_bytes).sum();
        // Within a pipeline, earlier micro-batches are still held when a later one enters.
        let first = rank.modules.first().filter(|_| in_flight == 1.0);
        let Some((first, resident)) =
            first.and_then(|first| Some((first, bytes(first.forward.level_at_entry)?)))
        else {
            return Self { between_steps, resident: between_steps, new_gradients: 0.0, parameters };
        };
        let after_backward = bytes(first.backward.level_at_end).unwrap_or(resident);
        let new_gradients = (after_backward - resident).clamp(0.0, parameters);
        Self { between_steps, resident, new_gradients, parameters }
    }
}

/// What is allocated at each moment of a step. `in_flight` counts the micro-batches that the stage holds at once.
fn levels(rank: &RankProfile, recomputed: bool, in_flight: f64) -> Vec<(Moment, MomentBytes)> {
    let lasting = LastingBytes::of(rank, in_flight);
    let mut levels = levels_in_passes(rank, recomputed, in_flight, &lasting);
    if levels.is_empty()
        && let Some(kept) = bytes(rank.highest(|step| step.passes_peak_bytes.or(step.peak_bytes)))
    {
        levels.push((Moment::Passes, MomentBytes::new(kept, 0.0, lasting.between_steps)));
    }
    if let Some(kept) = bytes(rank.highest(|step| step.optimizer_peak_bytes)) {
        levels.push((Moment::Optimizer, MomentBytes::new(kept, 0.0, kept)));
    }
    levels
}

fn levels_in_passes(
    rank: &RankProfile,
    recomputed: bool,
    in_flight: f64,
    lasting: &LastingBytes,
) -> Vec<(Moment, MomentBytes)> {
    let activations = Activations::of(rank);
    // In a run that recomputed only some layers, the setting frees nothing of the others.
    let freeable_of = |block: &ModuleProfile| {
        if recomputed && !block.is_recomputed_whole() { 0.0 } else { activations.freeable_bytes(block) }
    };
    let freeable_in_all: f64 = rank.blocks().map(freeable_of).sum();
    let mut levels = Vec::new();
    let mut add = |moment, measured: Option<u64>, freeable_so_far: f64, fixed: f64| {
        let Some(measured) = bytes(measured) else { return };
        let freeable = freeable_so_far + (in_flight - 1.0) * freeable_in_all;
        // Under recompute the measured level lacks what the recomputed layers freed.
        let kept = if recomputed { measured + freeable } else { measured };
        levels.push((moment, MomentBytes::new(kept, freeable, fixed)));
    };

    let mut freeable_so_far = 0.0;
    let mut parameters_so_far = 0.0;
    for module in rank.modules.iter().filter(|module| module.forward.calls > 0) {
        let ModuleProfile { forward, backward, recompute, info, .. } = module;
        let path = || info.path.clone();
        if module.kind() == ModuleKind::Root {
            add(Moment::BeforeBackward(path()), backward.level_before, freeable_in_all, lasting.resident);
            continue;
        }
        // When backward reaches a module, it and those after it have their gradients.
        let share_with_gradients = 1.0 - parameters_so_far / lasting.parameters.max(1.0);
        let fixed_in_backward = lasting.resident + share_with_gradients * lasting.new_gradients;
        let in_backward = backward.level_within.max(recompute.level_within);
        add(Moment::BeforeForward(path()), forward.level_before, freeable_so_far, lasting.resident);
        add(Moment::InForward(path()), forward.level_within, freeable_so_far, lasting.resident);
        add(Moment::InBackward(path()), in_backward, freeable_so_far, fixed_in_backward);
        freeable_so_far += freeable_of(module);
        add(Moment::BeforeBackward(path()), backward.level_before, freeable_so_far, fixed_in_backward);
        parameters_so_far += parameter_bytes(module);
    }
    levels
}

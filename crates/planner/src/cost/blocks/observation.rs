//! What one rank of one run says about its stage.

use profile_agent_core::capture::{ModuleKind, TensorShape};
use profile_agent_core::profile::{ModuleProfile, PassProfile, RankProfile};

use crate::cost::BlockEstimate;
use crate::cost::from_runs::{allocator_peak_bytes, rank_outside_bytes};

/// What the model of a plain loop varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoopSetting {
    pub mbs: u32,
    pub recompute: bool,
}

/// A point in a step, named alike in every run. Those in the passes have their module's path.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Moment {
    BeforeForward(String),
    InForward(String),
    BeforeBackward(String),
    InBackward(String),
    Optimizer,
    /// Stands in where no module was measured.
    Passes,
}

/// Allocated bytes at a moment.
pub(super) struct MomentBytes {
    /// With every activation kept, whether or not the run recomputed.
    kept: f64,
    /// How much of that recompute frees.
    freeable: f64,
    /// The part that the micro-batch size does not change: weights, gradients, optimizer state.
    pub fixed: f64,
}

impl MomentBytes {
    pub fn under(&self, recompute: bool) -> f64 {
        if recompute { self.kept - self.freeable } else { self.kept }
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
        let setting = LoopSetting { mbs: layout.known_mbs()?, recompute: layout.recompute.is_whole() };
        // A rehearsed step has no time, and serves for memory alone.
        let step_ns = rank.best_step_ns().or((!rank.steps.is_empty()).then_some(0.0))?;
        let optimizer_ns = rank.optimizer_ns().map_or(0.0, |ns| ns.median);
        let micro_batches = rank.micro_batches.unwrap_or(1);
        let per_micro_batch = |module: &ModuleProfile, pass: &PassProfile| {
            let first_calls = rank.modules.iter().map(|m| m.forward.calls).find(|calls| *calls > 0);
            let repeats = (module.forward.calls as f64 / first_calls.unwrap_or(1) as f64).round();
            repeats * time(pass)
        };
        let both = |m: &ModuleProfile| per_micro_batch(m, &m.forward) + per_micro_batch(m, &m.backward);
        let layers = || rank.blocks().filter(|block| block.kind().is_layer());
        let recomputed_ns: f64 = layers().map(|layer| per_micro_batch(layer, &layer.recompute)).sum();
        let whole: f64 = rank.of_kind(ModuleKind::Root).map(both).sum();
        let passes_ns = [whole - recomputed_ns, rank.blocks().map(both).sum()]
            .into_iter()
            .find(|ns| *ns > 0.0)
            .unwrap_or((step_ns - optimizer_ns).max(0.0) / f64::from(micro_batches));
        let in_flight = layout.pp.saturating_sub(rank.job.stage).clamp(1, micro_batches);
        let levels = levels(rank, setting.recompute, f64::from(in_flight));
        let worst = levels.iter().map(|(_, level)| level.under(setting.recompute)).fold(0.0, f64::max);
        Some(Self {
            setting,
            complete: rank.complete,
            has_layers: layers().any(|layer| layer.forward.calls > 0),
            micro_batches,
            step_ns,
            optimizer_ns,
            blocks: rank.blocks().filter(|block| block.forward.calls > 0).map(block_cost).collect(),
            unexplained_bytes: footprint(rank).map_or(0.0, |bytes| (bytes as f64 - worst).max(0.0)),
            levels,
            passes_ns,
            repeated_ns: match setting.recompute {
                true => recomputed_ns,
                false => layers().map(|layer| per_micro_batch(layer, &layer.forward)).sum(),
            },
        })
    }

    pub fn block(&self, path: &str) -> Option<&BlockEstimate> {
        self.blocks.iter().find(|block| block.path == path)
    }

    pub fn micro_batch_ns(&self, recompute: bool) -> f64 {
        self.passes_ns + if recompute { self.repeated_ns } else { 0.0 }
    }
}

fn time(pass: &PassProfile) -> f64 {
    pass.ns.map_or(0.0, |ns| ns.median)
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

/// What recomputing a block frees: all that it keeps, but for its output.
fn freeable(block: &ModuleProfile) -> f64 {
    let output: f64 = block.info.output_shapes.iter().flatten().map(TensorShape::bytes).sum();
    let kept = block.keeping_pass().change_bytes.map_or(0.0, |bytes| bytes.median);
    if block.kind().is_layer() { (kept - output).max(0.0) } else { 0.0 }
}

fn levels(rank: &RankProfile, recomputed: bool, in_flight: f64) -> Vec<(Moment, MomentBytes)> {
    let bytes = |level: Option<u64>| level.map(|bytes| bytes as f64);
    let between_steps = bytes(rank.highest(|step| step.allocated_bytes)).unwrap_or(0.0);
    let first = rank.modules.first();
    // Within a pipeline, earlier micro-batches are still held when a later one enters.
    let at_entry = first.filter(|_| in_flight == 1.0).and_then(|m| bytes(m.forward.level_at_entry));
    let resident = at_entry.unwrap_or(between_steps);
    let after_backward = first.filter(|_| at_entry.is_some()).and_then(|m| bytes(m.backward.level_at_end));
    let parameters = |block: &ModuleProfile| block.info.parameter_bytes.unwrap_or(0) as f64;
    let all_parameters: f64 = rank.blocks().map(parameters).sum();
    let new_gradients = after_backward.map_or(0.0, |level| (level - resident).clamp(0.0, all_parameters));

    // Under recompute the measured levels lack what the recomputed layers freed.
    let freed =
        |block: &ModuleProfile| if recomputed && block.recompute.calls > 0 { freeable(block) } else { 0.0 };
    let counted = |block: &ModuleProfile| if recomputed { freed(block) } else { freeable(block) };
    let whole_stack: f64 = rank.blocks().map(counted).sum();
    let mut levels = Vec::new();
    let mut add = |moment, level: Option<f64>, stack: f64, fixed| {
        let freeable = stack + (in_flight - 1.0) * whole_stack;
        let kept = level.map(|level| if recomputed { level + freeable } else { level });
        levels.extend(kept.map(|kept| (moment, MomentBytes { kept, freeable, fixed })));
    };

    let (mut below, mut parameters_below) = (0.0, 0.0);
    for module in rank.modules.iter().filter(|module| module.forward.calls > 0) {
        let (forward, backward, path) = (&module.forward, &module.backward, || module.info.path.clone());
        if module.kind() == ModuleKind::Root {
            add(Moment::BeforeBackward(path()), bytes(backward.level_before), whole_stack, resident);
            continue;
        }
        let gradients = new_gradients * (1.0 - parameters_below / all_parameters.max(1.0));
        add(Moment::BeforeForward(path()), bytes(forward.level_before), below, resident);
        add(Moment::InForward(path()), bytes(forward.level_within), below, resident);
        let within = bytes(backward.level_within.max(module.recompute.level_within));
        add(Moment::InBackward(path()), within, below, resident + gradients);
        below += counted(module);
        add(Moment::BeforeBackward(path()), bytes(backward.level_before), below, resident + gradients);
        parameters_below += parameters(module);
    }
    let no_modules = levels.is_empty();
    let mut add_fixed = |moment, kept: Option<f64>, fixed: Option<f64>| {
        levels.extend(
            kept.map(|kept| (moment, MomentBytes { kept, freeable: 0.0, fixed: fixed.unwrap_or(kept) })),
        );
    };
    add_fixed(Moment::Optimizer, bytes(rank.highest(|step| step.optimizer_peak_bytes)), None);
    if no_modules {
        let passes = rank.highest(|step| step.passes_peak_bytes.or(step.peak_bytes));
        add_fixed(Moment::Passes, bytes(passes), Some(between_steps));
    }
    levels
}

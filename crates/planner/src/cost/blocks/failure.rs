//! What a run that ran out of memory would have needed, from the part of a step that it got through.

use profile_agent_core::capture::{ModuleKind, OutOfMemory, Pass};
use profile_agent_core::profile::{ModuleProfile, RankProfile, median};

use super::LoopSetting;
use super::activations::Activations;
use super::moment::ShardedBytes;
use super::sharded::{self, ShardChange};

/// A loss holds the logits, their softmax and the gradient of each, in fp32.
const LOGITS_HELD_BY_LOSS: f64 = 4.0;
/// A backward pass holds a gradient for each tensor that it works on.
const BACKWARD_OVER_FORWARD: f64 = 2.0;
/// Adam keeps two moments of each trained weight, and its step a third tensor.
const OPTIMIZER_OVER_WEIGHTS: f64 = 3.0;
/// So much of the room stays free, since all of this is an estimate.
const MARGIN: f64 = 0.1;

#[derive(Clone)]
pub struct Failure {
    setting: LoopSetting,
    capacity_bytes: f64,
    /// Weights, gradients and optimizer state, also those that the step had yet to make.
    fixed_bytes: f64,
    sharded: ShardedBytes,
    /// These are for the failed micro-batch size: what all blocks keep without recompute, and how much of
    /// that it frees.
    kept_bytes: f64,
    freeable_bytes: f64,
    /// The most that a layer needs beside that, and that the loss needs.
    layer_bytes: f64,
    loss_bytes: f64,
    layers: f64,
}

impl Failure {
    /// `None` where the capture does not show the micro-batch size, or how much memory there was.
    pub fn of(rank: &RankProfile) -> Option<Self> {
        let (failure, layout) = (rank.out_of_memory.as_ref()?, rank.layout());
        let called = || rank.blocks().filter(|block| block.forward.calls > 0);
        let allocated = failure.allocated_bytes? as f64;
        let requested = failure.requested_bytes().unwrap_or(0) as f64;
        let capacity =
            failure.capacity_bytes.or(rank.header.memory_limit_bytes).or(rank.header.device.total_bytes)?;

        let at_start = rank.modules.iter().find_map(|module| module.forward.level_at_entry);
        let at_start =
            rank.highest(|step| step.allocated_bytes).or(at_start).or(rank.job.parameter_bytes)? as f64;
        let trained = rank.job.trained_bytes.or(rank.job.parameter_bytes).unwrap_or(0) as f64;
        let has_buffers = rank.job.has_gradient_buffers();
        let gradients = if has_buffers { 0.0 } else { trained };
        let optimizer = if rank.steps.is_empty() { OPTIMIZER_OVER_WEIGHTS * trained } else { 0.0 };

        let activations = Activations::of(rank);
        let kept_bytes = |block: &ModuleProfile| activations.kept_bytes(block);
        let layers = rank.blocks().filter(|block| block.kind().is_layer()).count() as f64;
        let of_a_layer = |figure: &dyn Fn(&ModuleProfile) -> f64| {
            median(called().filter(|block| block.kind().is_layer()).map(figure))
        };
        // Where not even one layer ran, what the failed one held and asked for is the least that each keeps.
        let so_far = (allocated - at_start).max(0.0) + requested;
        let (kept_by_layer, freed) = match of_a_layer(&kept_bytes) {
            Some(kept) => (kept, of_a_layer(&|layer| activations.freeable_bytes(layer)).unwrap_or(0.0)),
            None => (BACKWARD_OVER_FORWARD * so_far, 0.0),
        };
        let others = called().filter(|block| !block.kind().is_layer() && block.kind() != ModuleKind::Tail);
        let forward_peak = of_a_layer(&|layer| layer.forward.peak_bytes.map_or(0.0, |bytes| bytes.max));
        let mut estimate = Self {
            setting: LoopSetting::known(&layout)?,
            // The request did not fit, whatever was said to be free.
            capacity_bytes: (capacity as f64).min(if requested > 0.0 {
                allocated + requested
            } else {
                f64::INFINITY
            }),
            fixed_bytes: at_start + gradients + optimizer + sharded::gathered_at_peak(rank),
            sharded: ShardedBytes {
                shards: at_start + gradients + optimizer,
                freed_by_resharding: sharded::gathered_layers(rank).sum(),
            },
            kept_bytes: layers * kept_by_layer + others.map(kept_bytes).sum::<f64>(),
            freeable_bytes: layers * freed,
            layer_bytes: forward_peak.unwrap_or(kept_by_layer),
            loss_bytes: LOGITS_HELD_BY_LOSS * logits_bytes(rank, failure),
            layers,
        };
        // The step went on past the failure, so the estimate may not be under what that alone took.
        let missed = allocated + BACKWARD_OVER_FORWARD * requested - estimate.peak_bytes(estimate.setting);
        if failure.pass.is_none() {
            estimate.fixed_bytes += missed.max(0.0);
        } else {
            estimate.kept_bytes += missed.max(0.0);
        }
        Some(estimate)
    }

    /// The same need, had the run been sharded otherwise.
    pub fn under(&self, change: ShardChange) -> Self {
        Self { fixed_bytes: self.fixed_bytes + change.added_bytes(self.sharded), ..self.clone() }
    }

    pub fn peak_bytes(&self, setting: LoopSetting) -> f64 {
        let share = f64::from(setting.mbs) / f64::from(self.setting.mbs);
        let (kept, in_layer) = match setting.recompute {
            true => (
                self.kept_bytes - self.freeable_bytes,
                self.layer_bytes + self.freeable_bytes / self.layers.max(1.0),
            ),
            false => (self.kept_bytes, self.layer_bytes),
        };
        self.fixed_bytes + share * (kept + in_layer.max(self.loss_bytes))
    }

    /// `limit_bytes` is one that the user states.
    pub fn fits(&self, setting: LoopSetting, limit_bytes: f64) -> bool {
        self.peak_bytes(setting) <= (1.0 - MARGIN) * self.capacity_bytes.min(limit_bytes)
    }

    pub fn capacity_bytes(&self) -> f64 {
        self.capacity_bytes
    }

    pub fn fixed_bytes(&self) -> f64 {
        self.fixed_bytes
    }
}

/// One copy of the failed micro-batch's logits, in fp32.
fn logits_bytes(rank: &RankProfile, failure: &OutOfMemory) -> f64 {
    let (model, mbs) = (&rank.job.model, rank.layout().mbs);
    let stated = model
        .vocab_size
        .zip(model.seq_length)
        .map(|(words, length)| 4.0 * f64::from(words) * f64::from(length) * f64::from(mbs));
    let tails = || rank.of_kind(ModuleKind::Tail);
    let outputs = tails().flat_map(|tail| tail.info.output_shapes.iter().flatten());
    let seen = outputs.map(|tensor| 4.0 * tensor.shape.iter().map(|size| *size as f64).product::<f64>());
    let failed_in_tail = failure.pass == Some(Pass::Forward)
        && tails().any(|tail| Some(&tail.info.path) == failure.module.as_ref());
    let requested = failure.requested_bytes().filter(|_| failed_in_tail).map(|bytes| bytes as f64);
    // Before the output layer has run, its weights tell the vocabulary.
    let from_weights = tails().filter_map(|tail| {
        let hidden = rank.blocks().find_map(|block| {
            block.info.output_shapes.as_ref()?.first().filter(|_| block.forward.calls > 0)
        })?;
        let width = *hidden.shape.last()? as f64;
        let elements: f64 = hidden.shape.iter().map(|size| *size as f64).product();
        let words = tail.info.parameter_bytes? as f64 / (width * hidden.bytes() / elements);
        Some(4.0 * words * elements / width).filter(|bytes| bytes.is_finite() && stated.is_none())
    });
    seen.chain(stated).chain(requested).chain(from_weights).fold(0.0, f64::max)
}

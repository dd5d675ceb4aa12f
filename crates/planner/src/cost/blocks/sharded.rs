//! Memory under FSDP. Gathered weights and whole gradients come and go within a step, and do not grow with the
//! batch. Shards shrink with their group, and a layer that does not reshard keeps its weights until backward.

use std::collections::HashMap;

use profile_agent_core::capture::{ModuleKind, Sharding};
use profile_agent_core::profile::{ModuleProfile, RankProfile};

use super::activations::Activations;
use super::moment::{Moment, MomentBytes, ShardedBytes};

/// The plainest loss adds the softmax and a gradient to the logits.
const FURTHER_LOGITS_IN_LOSS: f64 = 2.0;
/// As a block's backward ends under resharding, the next layer is gathered and the one after it is on its way.
const LAYERS_GATHERED_AHEAD: f64 = 2.0;

/// Small tensors, such as norms' statistics, blur a comparison of sizes by up to this factor.
const ROUGHLY: f64 = 1.1;

/// From the sharding that was captured to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShardChange {
    /// A rank's shards, as a multiple of the captured ones.
    pub shard_ratio: f64,
    /// 1 where layers stop resharding, -1 where they begin to, and else 0.
    pub gathered_sign: f64,
}

impl ShardChange {
    pub const NONE: Self = Self { shard_ratio: 1.0, gathered_sign: 0.0 };

    pub fn between(captured: &Sharding, wanted: &Sharding) -> Self {
        Self {
            shard_ratio: f64::from(captured.shard_size) / f64::from(wanted.shard_size.max(1)),
            gathered_sign: f64::from(i8::from(captured.reshards) - i8::from(wanted.reshards)),
        }
    }

    pub(super) fn added_bytes(&self, parts: ShardedBytes) -> f64 {
        (self.shard_ratio - 1.0) * parts.shards + self.gathered_sign * parts.freed_by_resharding
    }
}

/// What the blocks up to some point of the forward pass hold.
#[derive(Clone, Copy, Default)]
struct Held {
    activations: f64,
    gathered: f64,
    /// The gathered weights of the last layer among them.
    last_layer: f64,
    /// What the last block's backward pass takes for the gradients of its activations.
    in_last_backward: f64,
}

/// A collective's buffer now and then lives a little longer, so a timed step may peak above every module step.
/// That is likeliest where they peak, and says nothing of the other moments.
pub(super) fn add_highest_step(rank: &RankProfile, recomputed: bool, levels: &mut [(Moment, MomentBytes)]) {
    let Some(peak_bytes) = rank.peak_bytes().filter(|_| rank.job.sharding.is_some()) else { return };
    let in_passes = levels.iter_mut().filter(|(moment, _)| moment.path().is_some()).map(|(_, level)| level);
    let highest = in_passes.rev().max_by(|a, b| a.under(recomputed).total_cmp(&b.under(recomputed)));
    let in_optimizer = rank.highest(|step| step.optimizer_peak_bytes);
    if let Some(level) = highest.filter(|_| in_optimizer < Some(peak_bytes)) {
        level.kept += (peak_bytes as f64 - level.under(recomputed)).max(0.0);
    }
}

/// Finds each moment's sharded parts, and raises its fixed part to all that the activations leave unexplained.
pub(super) fn explain(rank: &RankProfile, levels: &mut [(Moment, MomentBytes)]) {
    let Some(sharding) = &rank.job.sharding else { return };
    let activations = Activations::of(rank);
    let kept = |block: &ModuleProfile| activations.kept_bytes(block).max(0.0);
    let called = || rank.blocks().filter(|block| block.forward.calls > 0);
    let logits: f64 = rank.of_kind(ModuleKind::Tail).map(kept).sum();
    let loss_bytes =
        called().last().and_then(seen_in_loss).unwrap_or(0.0).max(FURTHER_LOGITS_IN_LOSS * logits);

    // What is held before each block, and last after all of them.
    let mut sums = vec![Held::default()];
    let mut places: HashMap<&str, usize> = HashMap::new();
    for (place, block) in called().enumerate() {
        let mut held = sums[place];
        held.activations += kept(block);
        held.in_last_backward = 0.0;
        if block.kind().is_layer() && !sharding.is_one_unit {
            held.last_layer = sharding.gathered_bytes(block.info.parameter_bytes.unwrap_or(0));
            held.gathered += held.last_layer;
            held.in_last_backward = activation_gradients(block, kept(block), held.last_layer);
        } else if sharding.ends_are_units && matches!(block.kind(), ModuleKind::Head | ModuleKind::Tail) {
            held.gathered += sharding.gathered_bytes(block.info.parameter_bytes.unwrap_or(0));
        }
        sums.push(held);
        places.insert(&block.info.path, place);
    }
    let all = sums[sums.len() - 1];
    // Each of these is a moment's activations, and the weights that resharding frees at it.
    let in_loss = (all.activations + loss_bytes, all.gathered);
    let in_forward = |place: usize| (sums[place + 1].activations, sums[place].gathered);
    let in_backward = |place: usize| {
        let freed = sums[place].gathered - LAYERS_GATHERED_AHEAD * sums[place].last_layer;
        (sums[place + 1].activations + sums[place + 1].in_last_backward, freed.max(0.0))
    };

    // FSDP's own hook can put the start of the whole model's backward inside that of its last block.
    let in_last_block = called().last().and_then(|block| block.backward.level_within);
    let is_of_last_block = |path: &str| {
        let root = rank.of_kind(ModuleKind::Root).find(|root| root.info.path == path);
        root.is_some_and(|root| root.backward.level_before == in_last_block)
    };
    let unsharded = unsharded_lasting_bytes(rank);
    for (moment, level) in levels {
        level.sharded.shards = (level.fixed - unsharded).max(0.0);
        let Some(path) = moment.path() else { continue };
        let (activations, freed) = match (&*moment, places.get(path.as_str()).copied()) {
            (Moment::BeforeForward(_), Some(place)) => (sums[place].activations, sums[place].gathered),
            (Moment::InForward(_), Some(place)) => in_forward(place),
            (Moment::InBackward(_), Some(place)) => in_backward(place),
            // The level before a call covers the call before it, which in backward is the next block's.
            (Moment::BeforeBackward(_), Some(place)) if place + 1 < places.len() => in_backward(place + 1),
            (Moment::BeforeBackward(_), None) if !places.is_empty() && is_of_last_block(path) => {
                in_backward(places.len() - 1)
            }
            (Moment::BeforeForward(_), None) => (all.activations, all.gathered),
            _ => in_loss,
        };
        level.sharded.freed_by_resharding = freed;
        level.fixed = level.fixed.max(level.kept - activations);
    }
}

/// A layer's backward pass makes gradients of its activations and of its weights. Where the latter do not explain
/// what the pass takes, that is shared out by the sizes of the two, since one batch size cannot tell them apart.
fn activation_gradients(layer: &ModuleProfile, activations: f64, weights: f64) -> f64 {
    let taken = layer.backward.peak_bytes.map_or(0.0, |bytes| bytes.median);
    let recomputed = if layer.is_recomputed_whole() { activations } else { 0.0 };
    let taken = (taken - recomputed).max(0.0);
    // As the pass ends, the activations are gone, and the weights' gradients are copied to be reduced into a shard.
    let at_end = 2.0 * weights + layer.info.parameter_bytes.unwrap_or(0) as f64 - activations;
    if taken <= ROUGHLY * at_end {
        return 0.0;
    }
    taken * activations / (activations + weights).max(1.0)
}

/// What the loss took and gave back before the last block's backward, where that stands out from its forward.
fn seen_in_loss(last_block: &ModuleProfile) -> Option<f64> {
    let ModuleProfile { forward, backward, .. } = last_block;
    let highest = backward.level_before.filter(|level| Some(*level) > forward.level_within)?;
    Some(highest.saturating_sub(backward.level_at_entry?) as f64)
}

/// What a rank holds between steps beside its shards, such as buffers and a matrix library's workspace.
fn unsharded_lasting_bytes(rank: &RankProfile) -> f64 {
    let job = &rank.job;
    let shards = [job.parameter_bytes, job.trained_bytes, job.optimizer_bytes].into_iter().flatten().sum();
    rank.highest(|step| step.allocated_bytes).unwrap_or(0).saturating_sub(shards) as f64
}

/// The most that is gathered at once, for a run that did not get far enough to show it.
pub(super) fn gathered_at_peak(rank: &RankProfile) -> f64 {
    /// A layer's weights and gradients, a copy of those for the reduction, and the next layer's weights.
    const LAYERS_IN_BACKWARD: f64 = 4.0;
    let Some(sharding) = &rank.job.sharding else { return 0.0 };
    let layers: f64 = gathered_layers(rank).sum();
    let largest_layer = gathered_layers(rank).fold(0.0, f64::max);
    let outermost = (sharding.gathered_bytes(rank.job.parameter_bytes.unwrap_or(0)) - layers).max(0.0);
    let left_gathered = if sharding.reshards { 0.0 } else { layers };
    // What lies outside the layers stays gathered, and has whole gradients.
    2.0 * outermost + LAYERS_IN_BACKWARD * largest_layer + left_gathered
}

/// The whole weights of each layer that is sharded by itself.
pub(super) fn gathered_layers(rank: &RankProfile) -> impl Iterator<Item = f64> {
    let sharding = rank.job.sharding.as_ref().filter(|sharding| !sharding.is_one_unit);
    let layers = rank.blocks().filter(|block| block.kind().is_layer());
    layers.filter_map(move |layer| Some(sharding?.gathered_bytes(layer.info.parameter_bytes?)))
}

//! Under FSDP, gathered weights and whole gradients come and go within a step, and do not grow with the batch.

use std::collections::HashMap;

use profile_agent_core::capture::ModuleKind;
use profile_agent_core::profile::{ModuleProfile, RankProfile, median};

use super::observation::{Moment, MomentBytes, kept_bytes};

/// A loss adds the softmax and a gradient to the logits.
const FURTHER_LOGITS_IN_LOSS: f64 = 2.0;

/// Raises each moment's fixed part to all that the activations leave unexplained.
pub(super) fn find_fixed_parts(rank: &RankProfile, levels: &mut [(Moment, MomentBytes)]) {
    let Some(sharding) = &rank.job.sharding else { return };
    let gathered = |block: &ModuleProfile| {
        block.info.parameter_bytes.unwrap_or(0) as f64 * f64::from(sharding.shard_size)
    };
    let layers = || rank.blocks().filter(|block| block.kind().is_layer() && block.forward.calls > 0);
    // A layer frees the buffers of the one before it, so the first and the last are not typical.
    let of_a_layer = median(
        layers().map(|layer| kept_bytes(layer) - if sharding.reshards { 0.0 } else { gathered(layer) }),
    );
    let own = |block: &ModuleProfile| match of_a_layer.filter(|_| block.kind().is_layer()) {
        Some(bytes) => bytes.max(0.0),
        None => kept_bytes(block).max(0.0),
    };

    // For each module, the activations that are held while it runs.
    let logits: f64 = rank.of_kind(ModuleKind::Tail).map(own).sum();
    let mut held: HashMap<&str, (f64, f64)> = HashMap::new();
    let mut so_far = 0.0;
    for block in rank.blocks().filter(|block| block.forward.calls > 0) {
        held.insert(&block.info.path, (so_far, so_far + own(block)));
        so_far += own(block);
    }
    let in_loss = so_far + FURTHER_LOGITS_IN_LOSS * logits;
    for module in rank.modules.iter().filter(|module| !module.is_block()) {
        held.insert(&module.info.path, (so_far, in_loss));
    }
    let last_block =
        rank.blocks().filter(|block| block.forward.calls > 0).last().map(|block| &block.info.path);
    for (moment, level) in levels {
        let activations = match moment {
            Moment::BeforeBackward(path) if Some(&*path) == last_block => Some(in_loss),
            Moment::BeforeForward(path) => held.get(path.as_str()).map(|(before, _)| *before),
            Moment::InForward(path) | Moment::BeforeBackward(path) | Moment::InBackward(path) => {
                held.get(path.as_str()).map(|(_, within)| *within)
            }
            Moment::Optimizer | Moment::Passes => None,
        };
        level.fixed = activations.map_or(level.fixed, |bytes| level.fixed.max(level.kept - bytes));
    }
}

//! What each block of a rank keeps for its backward pass.

use profile_agent_core::capture::{ModuleKind, Sharding};
use profile_agent_core::profile::{ModuleProfile, RankProfile, median};

pub(super) struct Activations {
    /// Under FSDP a layer also frees the buffers of the one before it, so the median stands for all.
    of_a_sharded_layer: Option<f64>,
}

impl Activations {
    pub fn of(rank: &RankProfile) -> Self {
        let of_a_sharded_layer = rank.job.sharding.as_ref().and_then(|sharding| {
            let layers = rank.blocks().filter(|block| block.kind().is_layer() && block.forward.calls > 0);
            median(
                layers.map(|layer| (growth_bytes(layer) - weights_left_gathered(layer, sharding)).max(0.0)),
            )
        });
        Self { of_a_sharded_layer }
    }

    /// What a block keeps without recompute.
    pub fn kept_bytes(&self, block: &ModuleProfile) -> f64 {
        match self.of_a_sharded_layer {
            Some(bytes) if block.kind().is_layer() => bytes,
            // These are often sharded by themselves too, and keep nothing but their output.
            Some(_) if matches!(block.kind(), ModuleKind::Head | ModuleKind::Tail) => {
                block.info.output_bytes()
            }
            _ => growth_bytes(block),
        }
    }

    /// What recomputing a block frees: all that it keeps, but for its output.
    pub fn freeable_bytes(&self, block: &ModuleProfile) -> f64 {
        if block.kind().is_layer() {
            (self.kept_bytes(block) - block.info.output_bytes()).max(0.0)
        } else {
            0.0
        }
    }
}

/// How much more is allocated after the pass that keeps the block's activations.
fn growth_bytes(block: &ModuleProfile) -> f64 {
    let pass = block.keeping_pass();
    let parts = if block.info.recomputes_inside { pass.calls / block.forward.calls.max(1) } else { 1 };
    pass.change_bytes.map_or(0.0, |bytes| bytes.median * parts.max(1) as f64)
}

/// A repeated forward finds its weights gathered already.
fn weights_left_gathered(layer: &ModuleProfile, sharding: &Sharding) -> f64 {
    if sharding.reshards || sharding.is_one_unit || layer.is_recomputed_whole() {
        return 0.0;
    }
    sharding.gathered_bytes(layer.info.parameter_bytes.unwrap_or(0))
}

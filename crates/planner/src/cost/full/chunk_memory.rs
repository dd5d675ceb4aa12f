//! What one micro-batch leaves in a chunk's layers, under each way of recomputing and swapping.

use std::ops::Range;

use profile_agent_core::job::Recompute;
use profile_agent_core::trainers::RecomputeMethod;

use super::block_costs::ScaledWork;
use super::holdings::BlockHoldings;
use super::options::{LayerCount, ZeroMemory};
use super::parameters::Footprints;
use super::placement::{Chunk, StagePlacement};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ChunkBytes {
    pub kept: f64,
    /// The most short-lived tensors of any one layer.
    pub working: f64,
    /// The most by which running recomputed layers again exceeds what the chunk has freed by then.
    pub recomputing: f64,
    /// The sum of the squares of what its layers keep beyond that where their experts are the busiest.
    pub uneven_squares: f64,
}

impl StagePlacement<'_> {
    pub fn chunk_bytes(&self, sizes: &Footprints, chunk: &Chunk) -> ChunkBytes {
        let layers = &self.costs.blocks.layers;
        let kept = |layer: &ScaledWork| self.kept_by(sizes, layer);
        let (recomputed, group) = (self.recomputed(chunk), self.recomputed_together());
        let (dropped, most_dropped) = self.dropped(sizes, chunk);
        let kept_whole = layers.sum(self.not_recomputed(chunk), kept) - dropped;
        let groups = (recomputed.len() as u32).div_ceil(group);
        let mut largest_group = layers.max(recomputed.clone(), |layer| kept(layer) + layer.holds.uneven);
        if group > 1 {
            for start in recomputed.clone().step_by(group as usize) {
                let end = start.saturating_add(group).min(recomputed.end);
                largest_group = largest_group.max(layers.sum(start..end, kept));
            }
        }
        // A recomputed layer also saves its batch's own mask, which each chunk makes anew.
        let mask = if groups > 0 { self.batch_mask_bytes() } else { 0.0 };
        let has_experts = self.costs.model.experts.is_some();
        let squared = |layer: &ScaledWork| layer.holds.uneven.powi(2);
        ChunkBytes {
            kept: kept_whole + f64::from(groups) * self.saved_input_bytes() + mask,
            uneven_squares: if has_experts { layers.sum(self.not_recomputed(chunk), squared) } else { 0.0 },
            working: layers.max(chunk.layers.clone(), |layer| self.working_of(sizes, layer)),
            // The chunk's other layers are freed before a recomputed one runs again.
            recomputing: (largest_group - kept_whole).max(most_dropped),
        }
    }

    /// Under the method `uniform`, so many layers keep one input, and all of them run again together.
    fn recomputed_together(&self) -> u32 {
        match self.costs.model.options.recompute_method {
            RecomputeMethod::Uniform { group } if self.layout.recompute == Recompute::Full => group,
            _ => 1,
        }
    }

    fn saved_input_bytes(&self) -> f64 {
        let is_split = self.costs.model.saving.distributes_inputs && !self.layout.sp;
        self.costs.hidden_bytes / if is_split { f64::from(self.layout.tp) } else { 1.0 }
    }

    /// What the switches that reach only some of a chunk's layers take from them together, and the most that any
    /// one layer has to compute again for that.
    fn dropped(&self, sizes: &Footprints, chunk: &Chunk) -> (f64, f64) {
        let options = &self.costs.model.options;
        let (mut total, mut most) = (0.0, 0.0f64);
        let mut take = |reached: Range<u32>, is_computed_again: bool, part: fn(&BlockHoldings) -> f64| {
            let bytes = |layer: &ScaledWork| sizes.activations * layer.scale.kept * part(&layer.holds);
            total += self.costs.blocks.layers.sum(reached.clone(), bytes);
            if is_computed_again {
                most = most.max(self.costs.blocks.layers.max(reached, bytes));
            }
        };
        if let count @ LayerCount::First(_) = options.recompute_norm {
            take(self.counted(chunk, count), false, |holds| holds.droppable.norm_outputs);
        }
        if let count @ LayerCount::First(_) = options.recompute_activation_function {
            take(self.counted(chunk, count), false, |holds| holds.droppable.activations);
        }
        if let ZeroMemory::FirstProduct(count) = options.zero_memory {
            take(self.counted(chunk, count), true, |holds| holds.droppable.expert_products);
        }
        if let Some(modules) = options.swap_attention {
            take(self.swapped(chunk), false, |holds| holds.swapped);
            if !modules.mlp {
                take(self.mlp_recomputed(chunk), true, |holds| holds.droppable.mlp);
            }
        }
        (total, most)
    }

    /// What one layer keeps for its backward pass.
    pub fn kept_by(&self, sizes: &Footprints, ScaledWork { holds, scale, .. }: &ScaledWork) -> f64 {
        let scores = if self.layout.recompute.is_selective() { 0.0 } else { holds.kept_scores };
        let own = sizes.hidden_states * holds.kept_hidden + holds.kept_split + scores;
        let gathered_share = sizes.gathered + if self.layout.pp == 1 { sizes.run_ahead } else { 0.0 };
        sizes.activations * scale.kept * own + gathered_share * holds.gathered
    }

    /// What one layer needs above that while it runs.
    pub fn working_of(&self, sizes: &Footprints, ScaledWork { holds, scale, .. }: &ScaledWork) -> f64 {
        let scores = if self.layout.recompute.is_selective() { scale.kept * holds.kept_scores } else { 0.0 };
        sizes.working * scale.working * holds.working + scores
    }
}

//! A stage's peak memory.

use super::block_costs::ScaledWork;
use super::parameters::Footprints;
use super::placement::{Chunk, StagePlacement};
use crate::cost::MemoryTerms;
use crate::cost::schedule::chunks_in_flight;

// The scatter of a peak, as multiples of the usual one. They were chosen with the residuals of the H100 table
// in view.
/// That of a peak of nothing but weights, gradients and optimizer state, which can be counted.
const COUNTED_SCATTER: f64 = 0.5;
/// What a peak of nothing but activations and buffers has beyond that.
const UNCOUNTED_SCATTER: f64 = 1.5;
/// What a peak of nothing but gathered inputs has beyond that. How many of them stay is up to the allocator.
const GATHERED_SCATTER: f64 = 8.0;

/// What the layers of a stage hold for one micro-batch, in bytes.
#[derive(Default)]
struct LayerBytes {
    /// Kept by all its chunks together.
    kept: f64,
    /// The most short-lived tensors of any one layer.
    working: f64,
    /// The most by which running a recomputed layer again exceeds what its chunk has freed by then.
    recomputing: f64,
}

impl StagePlacement<'_> {
    pub fn memory(&self, sizes: &Footprints, stage: u32, chunks: &[Chunk]) -> MemoryTerms {
        let model = &self.costs.model;
        let moved_layers = self.moved_layers(sizes, stage, chunks);
        let parameters = self.parameters(stage, chunks, moved_layers);
        let weight_bytes = parameters.all() * model.element;
        let resident_share = 1.0 / self.swapped_optimizer_parts().unwrap_or(1.0);
        let passes = self.worst_moment(sizes, stage, chunks, moved_layers);
        let allocated = MemoryTerms {
            weights: sizes.weights * weight_bytes,
            gradients: sizes.weights * parameters.all() * model.options.gradient,
            optimizer: sizes.optimizer * parameters.owned * model.options.optimizer * resident_share,
            // Unfused attention reads one mask, of a byte a pair of tokens.
            masks: if model.flash { 0.0 } else { model.sequence.powi(2) },
            working: passes.working + self.bucket_share(sizes) * weight_bytes + sizes.fixed_bytes,
            ..passes
        };
        let reserve = sizes.reserve * allocated.total() + sizes.logits_again * self.reallocated_logits(stage);
        MemoryTerms { reserve, ..allocated }
    }

    /// The buffers of data-parallel communication, as a share of the weights.
    fn bucket_share(&self, sizes: &Footprints) -> f64 {
        match (self.dense_replicas() > 1, self.layout.dist_opt) {
            (false, _) => 0.0,
            (true, false) => sizes.buckets,
            (true, true) => sizes.sharded_buckets,
        }
    }

    /// The logits' bytes, where a later micro-batch of the step has to allocate them again.
    fn reallocated_logits(&self, stage: u32) -> f64 {
        let tail = &self.costs.blocks.tail.holds;
        if self.has_output(stage) && self.micro_batches() > 1 { tail.kept_split + tail.working } else { 0.0 }
    }

    fn chunks_in_flight(&self, stage: u32) -> f64 {
        f64::from(chunks_in_flight(stage, self.layout.pp, self.layout.vpp, self.micro_batches()))
    }

    /// How much of the usual scatter a peak with these terms has.
    pub fn memory_scatter(
        &self,
        sizes: &Footprints,
        stage: u32,
        chunks: &[Chunk],
        terms: &MemoryTerms,
    ) -> f64 {
        let total = terms.total() - terms.correction;
        let uncounted_share = 1.0 - (terms.weights + terms.gradients + terms.optimizer) / total;
        let mut gathered = 0.0;
        if sizes.gathered > 0.0 {
            for chunk in chunks {
                gathered +=
                    self.costs.blocks.layers.sum(self.not_recomputed(chunk), |layer| layer.holds.gathered);
            }
        }
        let gathered_in_flight = gathered * self.chunks_in_flight(stage) / chunks.len() as f64;
        let gathered_share = gathered_in_flight / (total + gathered_in_flight);
        COUNTED_SCATTER + UNCOUNTED_SCATTER * uncounted_share + GATHERED_SCATTER * gathered_share
    }

    /// The layers that a trainer which balances arithmetic gives a stage beyond an even share.
    fn moved_layers(&self, sizes: &Footprints, stage: u32, chunks: &[Chunk]) -> f64 {
        let [own] = chunks else { return 0.0 };
        if sizes.balancing <= 0.0 || !self.layout.num_layer_list.is_empty() {
            return 0.0;
        }
        let layers = f64::from(self.costs.model.layers);
        let output_in_layers = self.costs.work.output_in_layers();
        let share = (layers + output_in_layers) / f64::from(self.layout.pp);
        // A stage takes layers until it has passed its share.
        let first_layer = |stage: u32| {
            if stage == 0 { 0.0 } else { ((f64::from(stage) * share).floor() + 1.0).min(layers) }
        };
        let balanced_count = first_layer(stage + 1) - first_layer(stage);
        let even_count = own.layers.len() as f64;
        (sizes.balancing * (balanced_count - even_count)).max(-even_count)
    }

    /// What one layer keeps for its backward pass.
    fn kept_by(&self, sizes: &Footprints, ScaledWork { holds: work, scale, .. }: &ScaledWork) -> f64 {
        let scores = if self.layout.recompute.is_selective() { 0.0 } else { work.kept_scores };
        let own = sizes.hidden_states * work.kept_hidden + work.kept_split + scores;
        let gathered_share = sizes.gathered + if self.layout.pp == 1 { sizes.run_ahead } else { 0.0 };
        sizes.activations * scale.kept * own + gathered_share * work.gathered
    }

    /// What one layer needs above that while it runs.
    fn working_of(&self, sizes: &Footprints, ScaledWork { holds: work, scale, .. }: &ScaledWork) -> f64 {
        let scores = if self.layout.recompute.is_selective() { scale.kept * work.kept_scores } else { 0.0 };
        sizes.working * scale.working * work.working + scores
    }

    fn layer_bytes(&self, sizes: &Footprints, chunks: &[Chunk], moved_layers: f64) -> LayerBytes {
        let layers = &self.costs.blocks.layers;
        let kept = |layer: &ScaledWork| self.kept_by(sizes, layer);
        let mut bytes = LayerBytes::default();
        for chunk in chunks.iter().filter(|chunk| !chunk.layers.is_empty()) {
            let recomputed = self.recomputed(chunk);
            let kept_whole = layers.sum(self.not_recomputed(chunk), kept);
            let kept_inputs = recomputed.len() as f64 * self.costs.hidden_bytes;
            bytes.kept += (kept_whole + kept_inputs) * (1.0 + moved_layers / chunk.layers.len() as f64);
            bytes.working =
                bytes.working.max(layers.max(chunk.layers.clone(), |layer| self.working_of(sizes, layer)));
            // The chunk's other layers are freed before a recomputed one runs again.
            bytes.recomputing = bytes.recomputing.max(layers.max(recomputed, kept) - kept_whole);
        }
        bytes
    }

    /// Activations and short-lived tensors where they are largest: in the first layer to run backward, in a
    /// recomputed layer, in the embedding's backward pass, or in the loss.
    fn worst_moment(
        &self,
        sizes: &Footprints,
        stage: u32,
        chunks: &[Chunk],
        moved_layers: f64,
    ) -> MemoryTerms {
        let (costs, blocks) = (self.costs, &self.costs.blocks);
        let layers = self.layer_bytes(sizes, chunks, moved_layers);
        let in_flight = self.chunks_in_flight(stage);
        let depth = chunks.len() as f64;
        let one_chunk = layers.kept / depth + sizes.boundary * costs.hidden_bytes;
        let mut activations = in_flight * one_chunk;
        if stage == 0 {
            // The embedding's output is counted as the chunk's boundary.
            let embedding = blocks.head.scale.kept * blocks.head.holds.kept() - costs.hidden_bytes;
            activations += in_flight / depth * embedding.max(0.0);
        }

        let none = MemoryTerms::default();
        let in_layers =
            MemoryTerms { activations, recompute: layers.recomputing, working: layers.working, ..none };
        let in_embedding = (stage == 0).then_some(MemoryTerms {
            activations: activations - one_chunk,
            working: blocks.head.scale.working * blocks.head.holds.working,
            ..none
        });
        let in_loss = self.has_output(stage).then(|| {
            let ScaledWork { holds: work, scale, .. } = &blocks.tail;
            let predictions = costs.model.prediction_layers;
            let logits = (1.0 + predictions) * sizes.logits * scale.kept * work.kept();
            let prediction_layers = predictions * self.kept_by(sizes, blocks.layers.get(self.last_layer()));
            MemoryTerms {
                activations: activations + logits + prediction_layers,
                working: sizes.logits * scale.working * work.working,
                ..none
            }
        });
        let mut worst = in_layers;
        for moment in [in_embedding, in_loss].into_iter().flatten() {
            if moment.total() > worst.total() {
                worst = moment;
            }
        }
        worst
    }
}

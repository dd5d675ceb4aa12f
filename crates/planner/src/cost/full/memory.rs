//! A stage's peak memory.

use super::block_costs::ScaledWork;
use super::parameters::Footprints;
use super::placement::{Chunk, StageParameters, StagePlacement};
use crate::cost::MemoryTerms;

// The scatter of a peak, as multiples of the usual one. They were chosen with the residuals of the H100 table
// in view.
/// That of a peak of nothing but weights, gradients and optimizer state, which can be counted.
const COUNTED_SCATTER: f64 = 0.5;
/// What a peak of nothing but activations and buffers has beyond that.
const UNCOUNTED_SCATTER: f64 = 1.5;
/// The same under MindSpeed, whose rehearsals lie closer to the formulas.
const MINDSPEED_SCATTER: f64 = 0.7;
/// What a peak of nothing but gathered inputs has beyond that. How many of them stay is up to the allocator.
const GATHERED_SCATTER: f64 = 8.0;
/// A peak of an architecture that the formulas do not follow has this much more.
const UNFAMILIAR_SCATTER: f64 = 3.0;

/// Under `--o2-optimizer` a step converts both moments of a tensor to fp32, and still has one of the tensor before.
const WIDENED_MOMENTS_BYTES: f64 = 12.0;

impl StagePlacement<'_> {
    pub fn memory(&self, sizes: &Footprints, stage: u32, chunks: &[Chunk]) -> MemoryTerms {
        let model = &self.costs.model;
        let moved_layers = self.moved_layers(sizes, stage, chunks);
        let parameters = self.parameters(stage, chunks, moved_layers);
        let passes = self.worst_moment(sizes, stage, chunks, moved_layers);
        // The optimizer's copies of 16-bit gradients are freed as a step starts, so the passes reuse their space.
        let passes = without(passes, parameters.owned * model.options.gradient_copy);
        let step =
            MemoryTerms { working: self.optimizer_step_bytes(stage, &parameters), ..MemoryTerms::default() };
        let worst = if step.total() > passes.total() { step } else { passes };
        let state = self.state(sizes, &parameters);
        let allocated = MemoryTerms {
            weights: state.weights,
            gradients: state.gradients,
            optimizer: state.optimizer,
            masks: self.mask_bytes(),
            working: worst.working + self.bucket_share(sizes) * state.weights + sizes.fixed_bytes,
            ..worst
        };
        let reserve = sizes.reserve * allocated.total() + sizes.logits_again * self.reallocated_logits(stage);
        MemoryTerms { reserve, ..allocated }
    }

    /// What a stage holds between steps.
    pub fn state(&self, sizes: &Footprints, parameters: &StageParameters) -> MemoryTerms {
        let options = &self.costs.model.options;
        let resident = if self.swapped_optimizer_parts().is_some() { 0.0 } else { parameters.owned };
        MemoryTerms {
            weights: sizes.weights * parameters.weight_bytes,
            gradients: sizes.weights * parameters.all() * options.gradient,
            optimizer: sizes.optimizer * resident * options.optimizer,
            ..MemoryTerms::default()
        }
    }

    /// What the optimizer's step needs beside the state that stays on the device.
    fn optimizer_step_bytes(&self, stage: u32, parameters: &StageParameters) -> f64 {
        let (options, blocks) = (&self.costs.model.options, &self.costs.blocks);
        let table = match stage == 0 || self.has_output(stage) {
            true => blocks.tail.holds.parameters.min(parameters.owned),
            false => 0.0,
        };
        match self.swapped_optimizer_parts() {
            // A part has whole tensors, and so at least the largest.
            Some(parts) => (parameters.owned / parts).max(table) * options.optimizer,
            None if options.has_narrow_moments => table * WIDENED_MOMENTS_BYTES,
            None => 0.0,
        }
    }

    /// The buffers of data-parallel communication, as a share of the weights.
    fn bucket_share(&self, sizes: &Footprints) -> f64 {
        let has_buffers = self.dense_replicas() > 1 && !self.costs.model.saving.reduces_in_place;
        match (has_buffers, self.layout.dist_opt) {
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
        let gathered_in_flight = gathered * f64::from(self.chunks_in_flight(stage)) / chunks.len() as f64;
        let gathered_share = gathered_in_flight / (total + gathered_in_flight);
        let is_guess = self.costs.model.is_unfamiliar && !self.costs.has_measured_sizes;
        let unfamiliar = if is_guess { UNFAMILIAR_SCATTER } else { 0.0 };
        let uncounted =
            if self.costs.model.saving.is_mindspeed { MINDSPEED_SCATTER } else { UNCOUNTED_SCATTER };
        COUNTED_SCATTER + uncounted * uncounted_share + GATHERED_SCATTER * gathered_share + unfamiliar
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

    /// Activations and short-lived tensors where they are largest: in the first layer to run backward, in a
    /// recomputed layer, in the embedding's backward pass, or in the loss.
    fn worst_moment(
        &self,
        sizes: &Footprints,
        stage: u32,
        chunks: &[Chunk],
        moved_layers: f64,
    ) -> MemoryTerms {
        let (costs, head) = (self.costs, &self.costs.blocks.head);
        let mut in_layers = MemoryTerms::default();
        let mut uneven_squares = 0.0;
        let mut kept_by = |chunk: &Chunk| {
            let bytes = self.chunk_bytes(sizes, chunk);
            uneven_squares += bytes.uneven_squares;
            in_layers.working = in_layers.working.max(bytes.working);
            in_layers.recompute = in_layers.recompute.max(bytes.recomputing);
            let moved_share = moved_layers / chunk.layers.len().max(1) as f64;
            // The embedding's output is counted as its chunk's boundary.
            let embedding = head.scale.kept * head.holds.kept() - costs.hidden_bytes;
            let embedding = if stage == 0 && chunk.level == 0 { embedding.max(0.0) } else { 0.0 };
            bytes.kept * (1.0 + moved_share) + self.boundary_bytes(sizes) + embedding
        };
        // A search comes here very often, and nearly always with one chunk.
        let (first_chunk, activations) = if let [chunk] = chunks {
            let kept = kept_by(chunk);
            (kept, self.most_in_flight(stage, &[kept]))
        } else {
            let kept: Vec<f64> = chunks.iter().map(kept_by).collect();
            (kept[0], self.most_in_flight(stage, &kept))
        };

        // Another rank is the busiest in each layer, so the excesses add up as independent errors do.
        let activations = activations + uneven_squares.sqrt();

        // The gradient of tied weights waits for the embedding's, and is then added to it.
        let table_gradient =
            costs.blocks.tail.holds.parameters * costs.model.element * costs.trained_scale.min(1.0);
        let is_waiting = costs.model.tied && self.layout.pp == 1;
        let waiting = if is_waiting { table_gradient } else { 0.0 };
        in_layers = MemoryTerms { activations, working: in_layers.working + waiting, ..in_layers };
        let in_embedding = (stage == 0).then(|| MemoryTerms {
            activations: activations - first_chunk,
            working: (head.scale.working * head.holds.working).max(3.0 * waiting),
            ..MemoryTerms::default()
        });
        let in_loss = self.has_output(stage).then(|| self.in_loss(sizes, activations));
        let mut worst = in_layers;
        for moment in [in_embedding, in_loss].into_iter().flatten() {
            if moment.total() > worst.total() {
                worst = moment;
            }
        }
        worst
    }

    /// What a chunk holds between itself and its neighbours, beside its layers' inputs.
    fn boundary_bytes(&self, sizes: &Footprints) -> f64 {
        let (model, is_pipelined) = (&self.costs.model, self.layout.pp > 1);
        let hidden_states = if model.options.has_reference_model && is_pipelined {
            // The reference model's hidden state travels beside the policy's.
            2.0
        } else if model.saving.is_mindspeed && is_pipelined && !model.options.overlap_passes {
            // The schedule frees an output once it is sent.
            0.0
        } else {
            1.0
        };
        sizes.boundary * self.costs.hidden_bytes * hidden_states
    }

    /// The peak in the loss, after those of multi-token prediction, or in such a layer once they are freed.
    fn in_loss(&self, sizes: &Footprints, activations: f64) -> MemoryTerms {
        let blocks = &self.costs.blocks;
        let ScaledWork { holds, scale, .. } = &blocks.tail;
        let predictions = self.costs.model.prediction_layers;
        let last_layer = blocks.layers.get(self.last_layer());
        let logits = sizes.logits * scale.kept * holds.kept();
        let prediction = self.kept_by(sizes, last_layer) + self.costs.prediction_inputs.kept() + logits;
        let in_prediction = predictions.min(1.0) * (self.working_of(sizes, last_layer) - 2.0 * logits);
        MemoryTerms {
            activations: activations + logits + predictions * prediction,
            working: (sizes.logits * scale.working * holds.working).max(in_prediction),
            ..MemoryTerms::default()
        }
    }
}

/// The terms of a moment, less `freed` bytes that are not held then: first of its short-lived tensors.
fn without(mut terms: MemoryTerms, mut freed: f64) -> MemoryTerms {
    for term in [&mut terms.working, &mut terms.recompute, &mut terms.activations] {
        let taken = freed.min(*term).max(0.0);
        *term -= taken;
        freed -= taken;
    }
    terms
}

//! A stage's peak memory.

use std::ops::Range;

use super::parameters::Footprints;
use super::placed::Placed;
use super::shaped::Part;
use crate::cost::MemoryTerms;
use crate::cost::schedule::chunks_in_flight;

impl Placed<'_> {
    pub fn memory(&self, sizes: &Footprints, stage: u32, chunks: &[Range<u32>]) -> MemoryTerms {
        let (model, layout) = (&self.shaped.model, self.layout);
        let moved = self.moved_layers(sizes, stage, chunks);
        let parameters = self.parameters_with(stage, chunks, moved);
        let count = parameters.dense + parameters.expert;
        let resident = 1.0 / self.swapped_optimizer_parts().unwrap_or(1.0);
        let share = if layout.dist_opt { sizes.sharded_buckets } else { sizes.buckets };
        let buckets = if layout.dp * layout.cp > 1 { share * count * model.element } else { 0.0 };
        let passes = self.worst_moment(sizes, stage, chunks, moved);
        let allocated = MemoryTerms {
            weights: sizes.weights * count * model.element,
            gradients: sizes.weights * count * model.options.gradient,
            optimizer: sizes.optimizer * parameters.owned * model.options.optimizer * resident,
            // Unfused attention reads one mask, of a byte a pair of tokens.
            masks: if model.flash { 0.0 } else { model.sequence.powi(2) },
            working: passes.working + buckets + sizes.fixed_bytes,
            ..passes
        };
        let tail = &self.shaped.parts.tail.work;
        let logits = if self.is_last(stage) && self.micro_batches() > 1 {
            tail.kept_split + tail.working
        } else {
            0.0
        };
        MemoryTerms { reserve: sizes.reserve * allocated.total() + sizes.logits_again * logits, ..allocated }
    }

    /// How much of the usual scatter a peak has. Weights and optimizer state can be counted, so it
    /// grows with the rest, and most with the gathered inputs: what stays of those is the allocator's whim.
    pub fn memory_weight(
        &self,
        sizes: &Footprints,
        stage: u32,
        chunks: &[Range<u32>],
        terms: &MemoryTerms,
    ) -> f64 {
        let total = terms.total() - terms.correction;
        let counted = terms.weights + terms.gradients + terms.optimizer;
        let layers = &self.shaped.parts.layers;
        let gathered: f64 = chunks
            .iter()
            .map(|chunk| layers.sum(self.recomputed(chunk).1, |layer| layer.work.gathered))
            .sum();
        let in_flight = chunks_in_flight(stage, self.layout.pp, self.layout.vpp, self.micro_batches());
        let at_stake =
            if sizes.gathered > 0.0 { gathered * f64::from(in_flight) / chunks.len() as f64 } else { 0.0 };
        0.5 + 1.5 * (1.0 - counted / total) + 8.0 * at_stake / (total + at_stake)
    }

    /// The layers that a trainer which balances arithmetic gives a stage beyond an even share.
    fn moved_layers(&self, sizes: &Footprints, stage: u32, chunks: &[Range<u32>]) -> f64 {
        let ([own], true) = (chunks, sizes.balancing > 0.0 && self.layout.num_layer_list.is_empty()) else {
            return 0.0;
        };
        let (parts, layers) = (&self.shaped.parts, f64::from(self.shaped.model.layers));
        let output_layer = parts.tail.work.matmul_flops / parts.layers.get(0).work.matmul_flops;
        // A stage takes layers until it has passed its share.
        let share = (layers + output_layer) / f64::from(self.layout.pp);
        let start = |stage: u32| {
            if stage == 0 { 0.0 } else { ((f64::from(stage) * share).floor() + 1.0).min(layers) }
        };
        let count = own.len() as f64;
        (sizes.balancing * (start(stage + 1) - start(stage) - count)).max(-count)
    }

    /// Activations and short-lived tensors where they are largest: in the loss, in the first layer
    /// to run backward, in a recomputed layer, or in the embedding's backward pass.
    fn worst_moment(&self, sizes: &Footprints, stage: u32, chunks: &[Range<u32>], moved: f64) -> MemoryTerms {
        let gathered = sizes.gathered + if self.layout.pp == 1 { sizes.run_ahead } else { 0.0 };
        let (shaped, layout) = (self.shaped, self.layout);
        let (parts, layers) = (&shaped.parts, &shaped.parts.layers);
        let kept = |Part { work, scale }: &Part| {
            let scores = if layout.recompute.is_selective() { 0.0 } else { work.kept_scores };
            let own = sizes.hidden_states * work.kept_hidden + work.kept_split + scores;
            sizes.activations * scale.kept * own + gathered * work.gathered
        };
        let working = |Part { work, scale }: &Part| {
            let scores = if layout.recompute.is_selective() { scale.kept * work.kept_scores } else { 0.0 };
            sizes.working * scale.working * work.working + scores
        };

        let (mut all_chunks, mut layer_working, mut repeated) = (0.0, 0.0f64, 0.0f64);
        for chunk in chunks {
            let (recomputed, plain) = self.recomputed(chunk);
            let plain = layers.sum(plain, kept);
            all_chunks +=
                (plain + recomputed.len() as f64 * shaped.hidden_bytes) * (1.0 + moved / chunk.len() as f64);
            layer_working = layer_working.max(layers.max(chunk.clone(), working));
            // The chunk's other layers are freed before a recomputed one runs again.
            repeated = repeated.max(layers.max(recomputed, kept) - plain);
        }
        let micro_batches = self.micro_batches();
        let in_flight = f64::from(chunks_in_flight(stage, layout.pp, layout.vpp, micro_batches));
        let one_chunk = all_chunks / chunks.len() as f64 + sizes.boundary * shaped.hidden_bytes;
        let embedded = match stage {
            0 => (parts.head.scale.kept * parts.head.work.kept() - shaped.hidden_bytes).max(0.0),
            _ => 0.0,
        };
        let activations = in_flight * one_chunk + in_flight / chunks.len() as f64 * embedded;

        let moment = |activations, recompute, working| MemoryTerms {
            activations,
            recompute,
            working,
            ..MemoryTerms::default()
        };
        let mut worst = moment(activations, repeated, layer_working);
        let mut consider =
            |other: MemoryTerms| worst = if other.total() > worst.total() { other } else { worst };
        if stage == 0 {
            consider(moment(
                activations - one_chunk,
                0.0,
                parts.head.scale.working * parts.head.work.working,
            ));
        }
        if self.is_last(stage) {
            let (Part { work, scale }, extra) = (&parts.tail, shaped.model.prediction_layers);
            let tails = (1.0 + extra) * sizes.logits * scale.kept * work.kept();
            let predictions = extra * kept(layers.get(self.prediction_layer()));
            consider(moment(
                activations + tails + predictions,
                0.0,
                sizes.logits * scale.working * work.working,
            ));
        }
        worst
    }
}

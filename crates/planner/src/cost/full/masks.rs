//! The masks and buffers that have an entry for each pair of tokens, and outlast a step.

use super::layer_kind::Mixer;
use super::placement::StagePlacement;

impl StagePlacement<'_> {
    pub fn mask_bytes(&self) -> f64 {
        let model = &self.costs.model;
        let has_one_mask = !model.flash || (model.saving.has_shared_mask && self.layout.cp == 1);
        let shared = if has_one_mask { model.sequence.powi(2) } else { 0.0 };
        self.batch_mask_bytes().max(shared) + self.score_buffer_bytes()
    }

    /// MindSpeed-LLM's fine-tuning gives each sequence of a batch a mask, of a byte for each pair.
    pub fn batch_mask_bytes(&self) -> f64 {
        let model = &self.costs.model;
        if !model.saving.has_mask_a_sequence || self.layout.cp > 1 {
            return 0.0;
        }
        // DPO's batch has every sequence once for each model.
        let models = if model.options.has_reference_model { 2.0 } else { 1.0 };
        models * self.pairs()
    }

    /// Megatron's unfused attention has one buffer for its scores, and so has an indexer's unfused loss.
    fn score_buffer_bytes(&self) -> f64 {
        let model = &self.costs.model;
        let bytes = self.pairs() * model.heads / f64::from(self.layout.tp) * model.element;
        if matches!(model.kinds.get(0).mixer, Mixer::Sparse(_)) && !model.saving.fuses_indexer_loss {
            bytes
        } else if !model.flash && model.saving.has_score_buffer {
            bytes / f64::from(self.layout.cp)
        } else {
            0.0
        }
    }

    /// The pairs of tokens in a micro-batch.
    fn pairs(&self) -> f64 {
        let model = &self.costs.model;
        f64::from(self.layout.mbs) * model.options.sequences_a_sample() * model.sequence.powi(2)
    }
}

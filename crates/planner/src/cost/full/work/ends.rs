//! The embedding, and the output layer with its loss.

use super::{BlockWork, Collective, Exchange, FP32_BYTES, Kernels, WorkCounter};
use crate::cost::full::projections::Projection;
use crate::cost::full::role::Role;
use crate::cost::full::saving::LossKind;

/// The embedding's output: the lookup, its mask, and the transposed copy.
const EMBEDDING_TOUCHES: f64 = 4.0;
const EMBEDDING_CALLS: f64 = 16.0;
/// The logits in fp32, over the loss's maximum, subtraction, exponential, sum and division; and in one kernel.
const LOGIT_TOUCHES: f64 = 8.0;
const FUSED_LOGIT_TOUCHES: f64 = 3.0;
/// Backward, they are scaled in place and cast.
const LOGIT_GRADIENT_TOUCHES: f64 = 3.0;
const LOSS_CALLS: f64 = 28.0;

impl WorkCounter<'_> {
    pub fn head(&self) -> BlockWork {
        let mut work = BlockWork::default();
        let (passes, bytes) = (&mut work.mixer, self.share.whole_hidden_bytes());
        let exchange = Exchange::new(Collective::Gather, self.tensor_group(), bytes);
        let lookup = Kernels::moving(EMBEDDING_TOUCHES * bytes, EMBEDDING_CALLS);
        passes.forward.kernels += lookup;
        passes.forward.exchange(exchange.times(if self.share.shape.sp() { 1.0 } else { 2.0 }));
        if self.model.options.adapters.is_none() || self.model.saving.trains_embedding {
            // The lookup's gradient is dense: it is zeroed in fp32, cast, and added to the sum.
            let bytes_a_weight = 2.0 * (FP32_BYTES + self.model.element + self.model.options.gradient);
            let weights = self.share.vocabulary() * self.model.hidden;
            passes.backward.kernels += lookup + Kernels::moving(bytes_a_weight * weights, 0.0);
            passes.backward.exchange(exchange.times(if self.share.shape.sp() { 1.0 } else { 0.0 }));
        }
        work
    }

    /// The final norm, the output layer and the loss.
    pub fn tail(&self) -> BlockWork {
        let (model, share) = (self.model, &self.share);
        let mut work = BlockWork::default();
        let passes = &mut work.mixer;
        passes.add_elementwise(self.norm(share.own_tokens * model.hidden));

        // Each chunk of the tokens, and each slice of the vocabulary, is a product of its own.
        let is_whole = share.shape.tp() == 1 && share.shape.cp() == 1;
        let chunks = model
            .options
            .loss_chunk
            .filter(|_| is_whole)
            .map_or(1.0, |chunk| (model.sequence / chunk).ceil());
        let slices = self.implementation.output_slices;
        let piece = Projection {
            role: Role::MlpIn,
            tokens: share.tokens / chunks,
            inputs: model.hidden,
            outputs: share.vocabulary() / slices,
            copies: 1.0,
        };
        let is_trained = model.options.adapters.is_none() || model.saving.trains_output;
        let products = self.products(piece, is_trained).times(chunks * slices);
        passes.add_products(products);
        self.column_exchanges(passes, products, model.hidden);

        let logits = share.tokens * share.vocabulary();
        if slices > 1.0 {
            passes.add_elementwise(Kernels::moving(2.0 * logits * model.element, 1.0));
        }
        if model.options.has_reference_model {
            // DPO joins both models' logits, and takes the logarithm of their softmax beside the usual loss.
            passes.add_elementwise(Kernels::unfused(
                logits * (2.0 * model.element + LOGIT_TOUCHES * FP32_BYTES),
                LOSS_CALLS,
            ));
        }
        let touches = if model.saving.loss == LossKind::Plain { LOGIT_TOUCHES } else { FUSED_LOGIT_TOUCHES };
        let loss = |touches: f64| Kernels {
            logit_bytes: logits * (model.element + FP32_BYTES * touches),
            calls: LOSS_CALLS * chunks,
            ..Kernels::default()
        };
        passes.forward.kernels += loss(touches);
        passes.backward.kernels += loss(LOGIT_GRADIENT_TOUCHES);
        work
    }
}

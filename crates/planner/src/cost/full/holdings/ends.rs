//! What the embedding, the output layer and the loss hold.

use super::{BlockHoldings, FP32_BYTES};
use crate::cost::full::projections::DeviceShare;
use crate::cost::full::saving::LossKind;

/// DPO joins both models' logits, converts them to fp32 and takes a log-softmax of the policy's half. Its backward
/// pass then has this many times the policy's logits at once, and more where the log-softmax is split among ranks.
const PREFERENCE_LOGIT_COPIES: f64 = 10.0;
const SPLIT_PREFERENCE_LOGIT_COPIES: f64 = 12.0;
/// A chunk's logits, and in fp32 their copy, the log-softmax and the gradients of both, and the gradient cast back.
const CHUNK_LOGIT_COPIES: f64 = 10.0;
/// Ascend's product copies its operands and its result to a workspace where an inner axis is longer than this.
const LONGEST_ALIGNED_AXIS: f64 = 65535.0;
/// For a long inner axis and a small result, every core has its own sum, which takes this much for each number.
const SPLIT_SUM_BYTES: f64 = 192.0;
const SHORTEST_SPLIT_AXIS: f64 = 27392.0;
const LARGEST_SPLIT_RESULT: f64 = 3.1e6;

impl BlockHoldings {
    pub fn head(share: &DeviceShare) -> Self {
        let (model, saving) = (share.model, &share.model.saving);
        let table = share.vocabulary() * model.hidden;
        let mut holds = Self::with_table(share, table, saving.trains_embedding);
        let positions = Self::with_table(share, saving.learned_positions * model.hidden, false);
        holds.parameters += positions.parameters;
        holds.frozen += positions.frozen;
        holds.kept_hidden = share.hidden_bytes() + share.mask_bytes();
        // The lookup's gradient is dense, and Ascend's kernel for it has a workspace as large.
        let gradients = if saving.is_mindspeed { 2.0 } else { 1.0 };
        holds.working = gradients * holds.table_gradient_bytes(share) + share.whole_hidden_bytes();
        holds
    }

    /// The final norm, the output layer and the loss.
    pub fn tail(share: &DeviceShare) -> Self {
        let (model, saving) = (share.model, &share.model.saving);
        let mut holds = Self::with_table(share, share.vocabulary() * model.hidden, saving.trains_output);
        holds.kept_hidden = (1.0 + saving.norm_copies) * share.hidden_bytes();
        let gradient = holds.table_gradient_bytes(share);
        let logits = share.tokens * share.vocabulary() * model.element;
        let wide_logits = share.tokens * share.vocabulary() * FP32_BYTES;
        let is_unsplit = share.shape.tp() == 1 && share.shape.cp() == 1;
        let chunk = model.options.loss_chunk.filter(|_| is_unsplit);
        let (kept, highest) = match (chunk, saving.loss) {
            // Each chunk computes its gradients at once, and the output layer's are summed until backward.
            (Some(tokens), _) => {
                let chunk_logits = logits * (tokens / model.sequence).min(1.0);
                (gradient, 2.0 * gradient + CHUNK_LOGIT_COPIES * chunk_logits + 2.0 * share.hidden_bytes())
            }
            _ if model.options.has_reference_model => {
                let copies = if share.shape.tp() > 1 {
                    SPLIT_PREFERENCE_LOGIT_COPIES
                } else {
                    PREFERENCE_LOGIT_COPIES
                };
                (2.0 * logits, copies * logits)
            }
            (None, LossKind::Plain) => (wide_logits, wide_logits + logits),
            (None, LossKind::Compiled) => (wide_logits, 2.0 * wide_logits + logits),
            (None, LossKind::InPlace) => (logits, logits),
        };
        let in_output_backward =
            if chunk.is_some() { 0.0 } else { output_backward_bytes(share, logits, gradient) };
        holds.kept_split = kept;
        holds.working = highest.max(in_output_backward) - kept;
        holds
    }

    /// What a layer of multi-token prediction has beyond a layer like the model's last: two norms, and the
    /// projection of their joined outputs.
    pub fn prediction_inputs(share: &DeviceShare) -> Self {
        let model = share.model;
        let mut holds = Self::with_table(share, 2.0 * model.hidden * model.hidden / share.tp, false);
        holds.kept_hidden = (2.0 + 2.0 * model.saving.norm_copies) * share.hidden_bytes();
        holds
    }

    /// Under LoRA a table is frozen, and where it is trained, that is as a copy.
    fn with_table(share: &DeviceShare, parameters: f64, is_copied: bool) -> Self {
        let is_frozen = share.model.options.adapters.is_some();
        Self {
            parameters: if is_frozen && !is_copied { 0.0 } else { parameters },
            frozen: if is_frozen { parameters * share.model.element } else { 0.0 },
            ..Self::default()
        }
    }

    fn table_gradient_bytes(&self, share: &DeviceShare) -> f64 {
        self.parameters * share.model.element
    }
}

/// The gradients of the logits and of the output layer's weight, with the workspace of either product.
fn output_backward_bytes(share: &DeviceShare, logits: f64, gradient: f64) -> f64 {
    let operands = logits + gradient + share.whole_hidden_bytes();
    let result = share.tokens * share.model.hidden;
    if !share.model.saving.is_mindspeed {
        operands
    } else if gradient > 0.0 && share.vocabulary() > LONGEST_ALIGNED_AXIS {
        2.0 * operands
    } else if share.vocabulary() >= SHORTEST_SPLIT_AXIS && result < LARGEST_SPLIT_RESULT {
        operands.max(logits + SPLIT_SUM_BYTES * result)
    } else {
        operands
    }
}

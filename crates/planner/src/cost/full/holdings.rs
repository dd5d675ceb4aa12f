//! What a block holds on one device: its parameters, and the tensors of one micro-batch.

use super::layer_kind::{FeedForward, LayerKind, Mixer};
use super::options::LayerCount;
use super::projections::{DeviceShare, Role};

const FP32_BYTES: f64 = 4.0;

/// Sizes are bytes, but for the counts of parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct BlockHoldings {
    /// Those that are trained, outside the routed experts and in them.
    pub parameters: f64,
    pub expert_parameters: f64,
    /// The weights that have neither gradients nor optimizer state.
    pub frozen: f64,
    /// Kept for backward: as wide as the hidden state, split by `tp`, and attention scores.
    pub kept_hidden: f64,
    pub kept_split: f64,
    pub kept_scores: f64,
    /// The part of that which a layer under `--swap-attention` moves to the host and back.
    pub swapped: f64,
    /// Inputs gathered under sequence parallelism, which Megatron gathers again rather than keep.
    pub gathered: f64,
    /// Short-lived, above what is kept.
    pub working: f64,
}

impl BlockHoldings {
    pub fn trained_parameters(&self) -> f64 {
        self.parameters + self.expert_parameters
    }

    pub fn kept(&self) -> f64 {
        self.kept_hidden + self.kept_split + self.kept_scores
    }

    pub fn head(share: &DeviceShare) -> Self {
        let parameters = share.vocabulary() * share.model.hidden;
        Self {
            parameters,
            kept_hidden: share.hidden_bytes() + share.mask_bytes(),
            // The lookup's gradient is dense.
            working: parameters * share.model.element + share.whole_hidden_bytes(),
            ..Self::default()
        }
    }

    /// The final norm, the output layer and the loss.
    pub fn tail(share: &DeviceShare) -> Self {
        let logits = share.tokens * share.vocabulary();
        Self {
            parameters: share.vocabulary() * share.model.hidden,
            kept_hidden: 2.0 * share.hidden_bytes(),
            kept_split: FP32_BYTES * logits,
            working: share.model.element * logits,
            ..Self::default()
        }
    }

    pub fn layer(share: &DeviceShare, kind: LayerKind) -> Self {
        let (model, hidden, element) = (share.model, share.hidden_bytes(), share.model.element);
        let norm_outputs = if model.options.recompute_norm == LayerCount::None { 2.0 } else { 0.0 };
        let mut holds = Self {
            parameters: 2.0 * model.hidden,
            kept_hidden: (2.0 + norm_outputs) * hidden + 2.0 * share.mask_bytes(),
            gathered: if share.shape.sp() { 2.0 * share.whole_hidden_bytes() } else { 0.0 },
            working: 2.0 * share.whole_hidden_bytes(),
            ..Self::default()
        };
        if kind.mixer != Mixer::None {
            let [queries, key_values, outputs] = share.attention_widths();
            let scores = share.tokens * model.sequence * share.heads();
            if model.flash {
                let statistics = FP32_BYTES * share.heads();
                holds.kept_split += share.tokens * ((queries + key_values + outputs) * element + statistics);
            } else {
                holds.kept_split += 2.0 * share.tokens * (queries + outputs) * element;
                holds.kept_scores = scores * if model.dropout { 2.0 * element + 1.0 } else { element };
                holds.working += 2.0 * scores * element;
            }
        }
        if model.options.swap_attention.is_some() {
            holds.swapped = holds.kept() - hidden;
            holds.working += holds.swapped;
            (holds.kept_hidden, holds.kept_split, holds.kept_scores) = (hidden, 0.0, 0.0);
        }
        let keeps_activation = model.options.recompute_activation_function == LayerCount::None;
        for projection in share.projections(kind) {
            if projection.role.is_routed() {
                holds.expert_parameters += projection.parameters();
            } else {
                holds.parameters += projection.parameters();
            }
            let token_bytes = projection.tokens * element;
            match projection.role {
                Role::MlpIn | Role::ExpertIn => {
                    holds.kept_split += token_bytes * projection.outputs;
                    holds.working += token_bytes * projection.outputs;
                }
                Role::MlpOut | Role::ExpertOut if keeps_activation => {
                    holds.kept_split += token_bytes * projection.inputs;
                }
                _ => {}
            }
        }
        if let Some(experts) = model.experts.filter(|_| kind.feed_forward == FeedForward::Experts) {
            let dispatched = share.routed_tokens(experts) * model.hidden * element;
            holds.kept_hidden += (share.expert_tp + 1.0) * dispatched;
            holds.working += dispatched * share.expert_tp;
        }
        holds
    }
}

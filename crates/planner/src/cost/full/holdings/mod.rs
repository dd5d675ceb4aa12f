//! What a block holds on one device: its weights, and the tensors of one micro-batch.

mod ends;
mod feed_forward;
mod mixers;

use super::layer_kind::{FeedForward, LayerKind, Mixer};
use super::options::LayerCount;
use super::projections::{DeviceShare, Projection};
use super::role::Role;

const FP32_BYTES: f64 = 4.0;
/// QLoRA holds a weight in four bits, and a 16-bit scale for every 64 of them.
const QUANTIZED_BYTES: f64 = 0.5 + 2.0 / 64.0;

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
    /// The parts of it that a layer drops where a switch reaches only some layers.
    pub droppable: Droppable,
    /// What the rank whose experts get most tokens keeps beyond all that.
    pub uneven: f64,
    /// Inputs gathered under sequence parallelism, which Megatron gathers again rather than keep.
    pub gathered: f64,
    /// Short-lived, above what is kept.
    pub working: f64,
}

/// Kept tensors that can be computed again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Droppable {
    pub norm_outputs: f64,
    /// The outputs of the activation function.
    pub activations: f64,
    /// The outputs of the first product of an expert layer.
    pub expert_products: f64,
    /// All that the MLP keeps beside its input.
    pub mlp: f64,
}

/// What one half of a layer holds between its norm and its residual sum.
#[derive(Clone, Copy, Debug, Default)]
struct HalfLayer {
    kept_hidden: f64,
    kept_split: f64,
    kept_scores: f64,
    uneven: f64,
    working: f64,
}

impl HalfLayer {
    fn kept(&self) -> f64 {
        self.kept_hidden + self.kept_split + self.kept_scores
    }
}

impl BlockHoldings {
    pub fn trained_parameters(&self) -> f64 {
        self.parameters + self.expert_parameters
    }

    pub fn weight_bytes(&self, element: f64) -> f64 {
        self.trained_parameters() * element + self.frozen
    }

    pub fn kept(&self) -> f64 {
        self.kept_hidden + self.kept_split + self.kept_scores
    }

    pub fn layer(share: &DeviceShare, kind: LayerKind) -> Self {
        let model = share.model;
        let projections = share.projections(kind);
        let mixer = mixers::holdings(share, kind.mixer, &projections);
        let (mlp, droppable) = feed_forward::holdings(share, kind.feed_forward, &projections);
        let has_mixer = kind.mixer != Mixer::None;
        let has_mlp = kind.feed_forward != FeedForward::None;
        let halves = f64::from(u8::from(has_mixer) + u8::from(has_mlp));
        let keeps_gathered = share.shape.sp() && !model.saving.is_mindspeed;
        let mut holds = Self {
            kept_hidden: halves * around_a_half(share) + mixer.kept_hidden + mlp.kept_hidden,
            kept_split: mixer.kept_split + mlp.kept_split,
            kept_scores: mixer.kept_scores,
            uneven: mlp.uneven,
            droppable: Droppable { norm_outputs: halves * share.hidden_bytes(), ..droppable },
            gathered: if keeps_gathered { halves * share.whole_hidden_bytes() } else { 0.0 },
            working: 2.0 * share.whole_hidden_bytes() + mixer.working.max(mlp.working),
            ..Self::default()
        };
        holds.add_weights(share, halves * model.hidden, &projections);
        holds.drop_what_no_layer_keeps(share);
        if let Some(modules) = model.options.swap_attention {
            // A tensor that is a view of a larger one is never swapped.
            let of_mixer = mixer.kept() - mixers::viewed_bytes(share, kind.mixer) + share.hidden_bytes();
            let of_mixer = if modules.attention && has_mixer { of_mixer } else { 0.0 };
            holds.swapped = of_mixer + if modules.mlp { holds.droppable.mlp } else { 0.0 };
            // Backward fetches a layer's tensors while the layer after it still runs.
            holds.working += holds.swapped;
        }
        holds
    }

    fn add_weights(&mut self, share: &DeviceShare, norm_weights: f64, projections: &[Projection]) {
        let element = share.model.element;
        let Some(adapters) = share.model.options.adapters else {
            self.parameters += norm_weights;
            return projections.iter().for_each(|each| self.add_trained(each.role, each.parameters()));
        };
        self.frozen += norm_weights * element;
        let mut unpacked: f64 = 0.0;
        for projection in projections {
            let is_quantized = adapters.quantizes_base && projection.role != Role::Router;
            self.frozen += projection.parameters() * if is_quantized { QUANTIZED_BYTES } else { element };
            if is_quantized {
                unpacked = unpacked.max(projection.inputs * projection.outputs * element);
            }
            if adapters.adapts(projection.role) {
                let widths = projection.inputs + projection.outputs;
                self.add_trained(projection.role, projection.copies * adapters.rank * widths);
                self.kept_split += projection.tokens * adapters.rank * element;
            } else if matches!(projection.role, Role::AttentionIn | Role::MlpIn) {
                self.drop_input(share, projection);
            }
        }
        self.working += unpacked;
    }

    /// A frozen linear layer keeps no input, since only the gradient of its weight would need it.
    fn drop_input(&mut self, share: &DeviceShare, projection: &Projection) {
        let is_norm_output = projection.inputs == share.model.hidden;
        let bytes = if is_norm_output { share.hidden_bytes().min(self.droppable.norm_outputs) } else { 0.0 };
        self.kept_hidden -= bytes;
        self.droppable.norm_outputs -= bytes;
    }

    fn add_trained(&mut self, role: Role, parameters: f64) {
        if role.is_routed() {
            self.expert_parameters += parameters;
        } else {
            self.parameters += parameters;
        }
    }

    /// A switch that reaches every layer belongs to the block, so that a measured block is set beside its like.
    fn drop_what_no_layer_keeps(&mut self, share: &DeviceShare) {
        let options = &share.model.options;
        let recomputed = &share.model.saving.recomputed;
        if options.recompute_norm == LayerCount::All || recomputed.norms {
            self.kept_hidden -= std::mem::take(&mut self.droppable.norm_outputs);
        }
        if options.recompute_activation_function == LayerCount::All {
            let bytes = std::mem::take(&mut self.droppable.activations);
            self.kept_split -= bytes;
            self.droppable.mlp -= bytes;
        }
        if options.recompute_activation_function != LayerCount::None {
            self.working += self.droppable.activations;
        }
    }
}

/// Each half of a layer keeps its norm's input and output, and the mask of its dropout.
fn around_a_half(share: &DeviceShare) -> f64 {
    let saving = &share.model.saving;
    let norms = if saving.has_post_norms { 2.0 } else { 1.0 };
    share.hidden_bytes() * (1.0 + norms * saving.norm_copies) + share.mask_bytes()
}

/// The bytes of the gradients of these layers' weights, each of which exists until it is added to its buffer.
fn weight_gradient_bytes(share: &DeviceShare, parameters: f64) -> f64 {
    if share.model.options.adapters.is_some() { 0.0 } else { parameters * share.model.element }
}

//! What a block computes and sends for one micro-batch on one device, counted from the model's sizes.

use super::architecture::{Architecture, Experts};
use super::layer_kind::{FeedForward, LayerKind, Mixer};
use super::options::LayerCount;
use super::projections::{DeviceShare, Role};
use crate::cost::{AttentionCall, BlockShape, TimedKernel};

const FP32_BYTES: f64 = 4.0;
/// A product takes a multiplication and an addition for each weight and token.
const FLOPS_A_WEIGHT: f64 = 2.0;

// Kernel launches, as multiples of a dense layer's. They are rough counts of the calls in Megatron's modules.
const EMBEDDING_LAUNCHES: f64 = 0.4;
const OUTPUT_LAUNCHES: f64 = 0.8;
const LATENT_ATTENTION_LAUNCHES: f64 = 0.4;
const RING_HOP_LAUNCHES: f64 = 0.2;
const EXPERT_LAUNCHES: f64 = 1.5;

// How often a tensor is read or written in a forward pass.
/// The embedding's output: the lookup, its mask, and the transposed copy.
const EMBEDDING_TOUCHES: f64 = 4.0;
/// The logits in fp32, over the loss's maximum, subtraction, exponential, sum and division.
const LOGIT_TOUCHES: f64 = 8.0;
/// The hidden state: two norms that read and write it, and two residual sums of two inputs and an output.
const HIDDEN_STATE_TOUCHES: f64 = 10.0;
/// The dispatched tokens: sorted by rank and by expert, and both undone.
const DISPATCH_TOUCHES: f64 = 8.0;

/// A figure for the forward pass, and one for the backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct PassPair {
    pub forward: f64,
    pub backward: f64,
}

impl PassPair {
    pub fn times(self, factor: f64) -> Self {
        Self { forward: factor * self.forward, backward: factor * self.backward }
    }
}

/// Counts are of the forward pass; sizes are bytes unless named otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct BlockWork {
    pub matmul_flops: f64,
    pub attention_flops: f64,
    /// The part of the products that an operator database times, and its time forward and backward.
    pub looked_up_flops: f64,
    pub matmul_ns: PassPair,
    /// The same for fused attention.
    pub attention_ns: Option<PassPair>,
    /// Read and written by the attention core, and by everything else.
    pub score_traffic: f64,
    pub traffic: f64,
    /// Kernel launches, as a multiple of a dense layer's.
    pub launches: f64,
    /// Gathers or scatters of the hidden state over the tensor-parallel group; an all-reduce is two.
    pub forward_exchanges: f64,
    pub backward_exchanges: f64,
    /// Keys and values; and those with queries and the attention output.
    pub key_values: f64,
    pub attention_tensors: f64,
    /// Sent to the experts.
    pub dispatched: f64,
}

/// The time of so many calls of a kernel, where a database tells it.
pub(super) type LookUp<'a> = &'a dyn Fn(TimedKernel, f64) -> Option<f64>;

/// Counts the work of an architecture's blocks at one shape.
#[derive(Clone, Copy)]
pub(super) struct WorkCounter<'a> {
    share: DeviceShare<'a>,
    model: &'a Architecture,
    shape: BlockShape,
    look_up: LookUp<'a>,
}

impl<'a> WorkCounter<'a> {
    pub fn new(model: &'a Architecture, shape: BlockShape, expert_tp: u32, look_up: LookUp<'a>) -> Self {
        Self { share: DeviceShare::new(model, shape, expert_tp), model, shape, look_up }
    }

    /// Adds a linear layer's work.
    fn linear(&self, work: &mut BlockWork, tokens: f64, inputs: f64, outputs: f64) {
        let flops = FLOPS_A_WEIGHT * tokens * inputs * outputs;
        work.matmul_flops += flops;
        let product = |m: f64, k: f64, n: f64| {
            (self.look_up)(TimedKernel::MatMul { m: m as u64, k: k as u64, n: n as u64 }, 1.0)
        };
        match (
            product(tokens, inputs, outputs),
            product(tokens, outputs, inputs),
            product(outputs, tokens, inputs),
        ) {
            (Some(forward), Some(input_gradient), Some(weight_gradient)) => {
                work.looked_up_flops += flops;
                work.matmul_ns.forward += forward;
                work.matmul_ns.backward += input_gradient + weight_gradient;
            }
            _ => work.traffic += self.model.element * (tokens * (inputs + outputs) + inputs * outputs),
        }
    }

    pub fn head(&self) -> BlockWork {
        BlockWork {
            traffic: EMBEDDING_TOUCHES * self.share.whole_hidden_bytes(),
            launches: EMBEDDING_LAUNCHES,
            forward_exchanges: if self.shape.sp() { 1.0 } else { 2.0 },
            backward_exchanges: if self.shape.sp() { 1.0 } else { 0.0 },
            ..BlockWork::default()
        }
    }

    /// The final norm, the output layer and the loss.
    pub fn tail(&self) -> BlockWork {
        let (model, share) = (self.model, &self.share);
        let logits = share.tokens * share.vocabulary();
        let mut work = BlockWork {
            // The norm reads and writes the hidden state, and the loss converts the logits to fp32.
            traffic: 2.0 * share.hidden_bytes() + logits * (model.element + FP32_BYTES * LOGIT_TOUCHES),
            launches: OUTPUT_LAUNCHES,
            forward_exchanges: if self.shape.sp() { 1.0 } else { 0.0 },
            backward_exchanges: 2.0,
            ..BlockWork::default()
        };
        self.linear(&mut work, share.tokens, model.hidden, share.vocabulary());
        work
    }

    pub fn layer(&self, kind: LayerKind) -> BlockWork {
        let (model, share) = (self.model, &self.share);
        let mut work = BlockWork {
            // Attention and the MLP each have a norm, a residual sum and a dropout mask.
            traffic: HIDDEN_STATE_TOUCHES * share.hidden_bytes() + 2.0 * share.mask_bytes(),
            launches: 1.0,
            // Each has an all-reduce in each pass. Under sequence parallelism, backward gathers its input again.
            forward_exchanges: 4.0,
            backward_exchanges: if self.shape.sp() { 6.0 } else { 4.0 },
            ..BlockWork::default()
        };
        // The router decides the experts' shapes anew in every step, so no database has them.
        let by_formula = Self { look_up: &|_, _| None, ..*self };
        let repeats_activation = model.options.recompute_activation_function != LayerCount::None;
        for projection in share.projections(kind) {
            let counter = if projection.role.is_routed() { &by_formula } else { self };
            counter.linear(&mut work, projection.tokens, projection.inputs, projection.outputs);
            // The product above read one expert's weights, and each of the others has its own.
            work.traffic +=
                (projection.copies - 1.0) * projection.inputs * projection.outputs * model.element;
            if matches!(projection.role, Role::MlpOut | Role::ExpertOut) {
                let touches = share.gates() + 1.0 + f64::from(u8::from(repeats_activation));
                work.traffic += touches * projection.tokens * projection.inputs * model.element;
            }
        }
        if matches!(kind.mixer, Mixer::Attention { .. } | Mixer::Sparse(_)) {
            self.attention(&mut work);
        }
        if let Some(experts) = model.experts.filter(|_| kind.feed_forward == FeedForward::Experts) {
            self.dispatch(&mut work, experts);
        }
        work
    }

    fn attention(&self, work: &mut BlockWork) {
        let (model, tokens, element) = (self.model, self.share.tokens, self.model.element);
        let [queries, key_values, outputs] = self.share.attention_widths();
        if model.latent.is_some() {
            work.launches += LATENT_ATTENTION_LAUNCHES;
        }
        work.key_values = tokens * key_values * element;
        work.attention_tensors = work.key_values + tokens * (queries + outputs) * element;
        work.traffic += 2.0 * work.attention_tensors;
        // Each further hop of a ring is a call and a send, and its output is merged into the sum in fp32.
        let hops = f64::from(self.shape.cp() / model.options.context.ulysses_size(self.shape.cp()) - 1);
        work.launches += RING_HOP_LAUNCHES * hops;
        work.traffic += hops * tokens * outputs * (element + 2.0 * FP32_BYTES);
        let scores = tokens * model.sequence * self.share.heads();
        let flops = FLOPS_A_WEIGHT * scores * (model.key_width + model.value_width);
        if model.flash {
            // A fused kernel skips the masked half.
            work.attention_flops = flops / 2.0;
            work.attention_ns = self.fused_attention_ns(self.share.heads(), self.share.kv_heads());
        } else {
            work.attention_flops = flops;
            // With dropout, it writes the scores before and after it, and a byte of mask.
            let written = scores * if model.dropout { 2.0 * element + 1.0 } else { element };
            work.score_traffic = 2.0 * (scores * element + written);
        }
    }

    /// Under context parallelism, one call for each hop of the ring, on the heads that Ulysses leaves.
    fn fused_attention_ns(&self, heads: f64, kv_heads: f64) -> Option<PassPair> {
        let ulysses = f64::from(self.model.options.context.ulysses_size(self.shape.cp()));
        let ring = f64::from(self.shape.cp()) / ulysses;
        let call = AttentionCall {
            batch: self.shape.mbs().into(),
            heads: (heads / ulysses).ceil() as u64,
            key_value_heads: (kv_heads / ulysses).ceil() as u64,
            length: (self.model.sequence / ring) as u64,
            head_width: self.model.key_width as u64,
        };
        let [forward, backward] = [TimedKernel::Attention(call), TimedKernel::AttentionBackward(call)]
            .map(|kernel| (self.look_up)(kernel, ring));
        Some(PassPair { forward: forward?, backward: backward? })
    }

    fn dispatch(&self, work: &mut BlockWork, experts: Experts) {
        work.dispatched = self.share.routed_tokens(experts) * self.model.hidden * self.model.element;
        work.traffic += DISPATCH_TOUCHES * work.dispatched * self.share.expert_tp;
        work.launches += EXPERT_LAUNCHES;
    }
}

//! What a block does and keeps for one micro-batch on one device, counted from the model's sizes.

use super::architecture::{Architecture, Experts, Latent};
use crate::cost::{AttentionCall, BlockShape, TimedKernel};

/// How much the loads of single experts differ, relative to their mean. It is assumed.
const EXPERT_LOAD_SPREAD: f64 = 0.3;
/// Megatron pads each device's share of the vocabulary to a multiple of this, by default.
const VOCABULARY_MULTIPLE: f64 = 128.0;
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
    /// Moved to the host and back under `--swap-attention`.
    pub swapped: f64,
    pub parameters: f64,
    pub expert_parameters: f64,
    /// Kept for backward: as wide as the hidden state, split by `tp`, and attention scores.
    pub kept_hidden: f64,
    pub kept_split: f64,
    pub kept_scores: f64,
    /// Inputs gathered under sequence parallelism, which Megatron gathers again rather than keep.
    pub gathered: f64,
    /// Short-lived, above what is kept.
    pub working: f64,
}

impl BlockWork {
    pub fn all_parameters(&self) -> f64 {
        self.parameters + self.expert_parameters
    }

    pub fn kept(&self) -> f64 {
        self.kept_hidden + self.kept_split + self.kept_scores
    }
}

/// The time of so many calls of a kernel, where a database tells it.
pub(super) type LookUp<'a> = &'a dyn Fn(TimedKernel, f64) -> Option<f64>;

/// Counts the work of an architecture's blocks at one shape.
#[derive(Clone, Copy)]
pub(super) struct WorkCounter<'a> {
    model: &'a Architecture,
    shape: BlockShape,
    tp: f64,
    expert_tp: f64,
    /// On this device inside a tensor-parallel region, and outside one.
    tokens: f64,
    own_tokens: f64,
    look_up: LookUp<'a>,
}

impl<'a> WorkCounter<'a> {
    pub fn new(model: &'a Architecture, shape: BlockShape, expert_tp: u32, look_up: LookUp<'a>) -> Self {
        let tp = f64::from(shape.tp());
        let tokens = model.sequence * f64::from(shape.mbs()) / f64::from(shape.cp());
        let own_tokens = if shape.sp() { tokens / tp } else { tokens };
        Self { model, shape, tp, expert_tp: f64::from(expert_tp), tokens, own_tokens, look_up }
    }

    /// The hidden state between layers.
    pub fn hidden_bytes(&self) -> f64 {
        self.own_tokens * self.model.hidden * self.model.element
    }

    /// The hidden state inside a tensor-parallel region.
    pub fn whole_hidden_bytes(&self) -> f64 {
        self.tokens * self.model.hidden * self.model.element
    }

    /// A dropout mask for the hidden state.
    fn mask_bytes(&self) -> f64 {
        if self.model.dropout { self.own_tokens * self.model.hidden } else { 0.0 }
    }

    /// Adds a linear layer's work, and returns its parameters.
    fn linear(&self, work: &mut BlockWork, tokens: f64, inputs: f64, outputs: f64) -> f64 {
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
        inputs * outputs
    }

    pub fn head(&self) -> BlockWork {
        let parameters = self.vocabulary() * self.model.hidden;
        BlockWork {
            traffic: EMBEDDING_TOUCHES * self.whole_hidden_bytes(),
            launches: EMBEDDING_LAUNCHES,
            forward_exchanges: if self.shape.sp() { 1.0 } else { 2.0 },
            backward_exchanges: if self.shape.sp() { 1.0 } else { 0.0 },
            parameters,
            kept_hidden: self.hidden_bytes() + self.mask_bytes(),
            // The lookup's gradient is dense.
            working: parameters * self.model.element + self.whole_hidden_bytes(),
            ..BlockWork::default()
        }
    }

    /// The final norm, the output layer and the loss.
    pub fn tail(&self) -> BlockWork {
        let model = self.model;
        let logits = self.tokens * self.vocabulary();
        let mut work = BlockWork {
            // The norm reads and writes the hidden state, and the loss converts the logits to fp32.
            traffic: 2.0 * self.hidden_bytes() + logits * (model.element + FP32_BYTES * LOGIT_TOUCHES),
            launches: OUTPUT_LAUNCHES,
            forward_exchanges: if self.shape.sp() { 1.0 } else { 0.0 },
            backward_exchanges: 2.0,
            kept_hidden: 2.0 * self.hidden_bytes(),
            kept_split: FP32_BYTES * logits,
            working: model.element * logits,
            ..BlockWork::default()
        };
        work.parameters = self.linear(&mut work, self.tokens, model.hidden, self.vocabulary());
        work
    }

    /// This device's share, after Megatron's padding.
    fn vocabulary(&self) -> f64 {
        (self.model.vocabulary / (VOCABULARY_MULTIPLE * self.tp)).ceil() * VOCABULARY_MULTIPLE
    }

    pub fn layer(&self, has_experts: bool) -> BlockWork {
        let (model, hidden) = (self.model, self.hidden_bytes());
        let norm_outputs = if model.options.recompute_norm { 0.0 } else { 2.0 };
        let mut work = BlockWork {
            // Attention and the MLP each have a norm, a residual sum and a dropout mask.
            traffic: HIDDEN_STATE_TOUCHES * hidden + 2.0 * self.mask_bytes(),
            launches: 1.0,
            // Each has an all-reduce in each pass. Under sequence parallelism, backward gathers its input again.
            forward_exchanges: 4.0,
            backward_exchanges: if self.shape.sp() { 6.0 } else { 4.0 },
            parameters: 2.0 * model.hidden,
            kept_hidden: (2.0 + norm_outputs) * hidden + 2.0 * self.mask_bytes(),
            gathered: if self.shape.sp() { 2.0 * self.whole_hidden_bytes() } else { 0.0 },
            working: 2.0 * self.whole_hidden_bytes(),
            ..BlockWork::default()
        };
        self.attention(&mut work);
        if model.options.swap_attention {
            // Only the MLP's input stays.
            work.swapped = work.kept() - hidden;
            work.kept_hidden = hidden;
            work.kept_split = 0.0;
            work.kept_scores = 0.0;
            work.working += work.swapped;
        }
        match model.experts.filter(|_| has_experts) {
            Some(experts) => self.experts(&mut work, experts),
            None => work.parameters += self.mlp(&mut work, self.tokens, model.ffn / self.tp),
        }
        work
    }

    fn attention(&self, work: &mut BlockWork) {
        let (model, tokens, element) = (self.model, self.tokens, self.model.element);
        let (heads, kv_heads) = (model.heads / self.tp, (model.kv_heads / self.tp).max(1.0));
        let (queries, outputs) = (heads * model.key_width, heads * model.value_width);
        let key_values = kv_heads * (model.key_width + model.value_width);
        let inputs = match model.latent {
            None => self.linear(work, tokens, model.hidden, queries + key_values),
            Some(latent) => {
                self.latent_projections(work, latent, queries, key_values - heads * latent.rotary_width)
            }
        };
        let projection = self.linear(work, tokens, outputs, model.hidden);
        work.parameters += inputs + projection;
        work.key_values = tokens * key_values * element;
        work.attention_tensors = work.key_values + tokens * (queries + outputs) * element;
        work.traffic += 2.0 * work.attention_tensors;
        // Each further hop of a ring is a call and a send, and its output is merged into the sum in fp32.
        let hops = f64::from(self.shape.cp() / model.options.context.ulysses_size(self.shape.cp()) - 1);
        work.launches += RING_HOP_LAUNCHES * hops;
        work.traffic += hops * tokens * outputs * (element + 2.0 * FP32_BYTES);
        let scores = tokens * model.sequence * heads;
        let flops = FLOPS_A_WEIGHT * scores * (model.key_width + model.value_width);
        if model.flash {
            // A fused kernel skips the masked half.
            work.attention_flops = flops / 2.0;
            work.attention_ns = self.fused_attention_ns(heads, kv_heads);
            let softmax_statistics = FP32_BYTES * tokens * heads;
            work.kept_split += work.attention_tensors + softmax_statistics;
        } else {
            // Unfused attention repeats grouped keys and values for every head.
            work.kept_split += 2.0 * tokens * (queries + outputs) * element;
            work.attention_flops = flops;
            // With dropout, it keeps the scores before and after it, and a byte of mask.
            work.kept_scores = scores * if model.dropout { 2.0 * element + 1.0 } else { element };
            work.score_traffic = 2.0 * (scores * element + work.kept_scores);
            work.working += 2.0 * scores * element;
        }
    }

    /// Adds the work of projecting down to the latent widths and up to the heads. Returns their parameters.
    fn latent_projections(&self, work: &mut BlockWork, latent: Latent, queries: f64, key_values: f64) -> f64 {
        let model = self.model;
        let narrow = latent.query_rank.unwrap_or(0.0) + latent.key_value_rank + latent.rotary_width;
        // The narrow tensors are kept before and after their norms.
        work.kept_hidden += 2.0 * self.own_tokens * narrow * model.element;
        work.launches += LATENT_ATTENTION_LAUNCHES;
        let down = self.linear(work, self.own_tokens, model.hidden, narrow);
        let queries_up = self.linear(work, self.tokens, latent.query_rank.unwrap_or(model.hidden), queries);
        let key_values_up = self.linear(work, self.tokens, latent.key_value_rank, key_values);
        down + queries_up + key_values_up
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

    /// Adds an MLP's work, and returns its parameters.
    fn mlp(&self, work: &mut BlockWork, tokens: f64, width: f64) -> f64 {
        let model = self.model;
        let inner = tokens * width * model.element;
        // A gated MLP's first product makes two such tensors, of which the activation function makes one.
        let gates = if model.gated { 2.0 } else { 1.0 };
        work.traffic += (gates + 1.0) * inner;
        work.kept_split += gates * inner;
        if model.options.recompute_activation_function {
            work.traffic += inner;
        } else {
            work.kept_split += inner;
        }
        work.working += gates * inner;
        self.linear(work, tokens, model.hidden, gates * width)
            + self.linear(work, tokens, width, model.hidden)
    }

    fn experts(&self, work: &mut BlockWork, experts: Experts) {
        let (model, ep) = (self.model, f64::from(self.shape.ep()));
        let local = (experts.count / ep).max(1.0);
        // The busiest rank sets the pace. Its excess is that expected of the largest of `ep` sums of `local` loads.
        let excess = if experts.balanced { 0.0 } else { EXPERT_LOAD_SPREAD * (2.0 * ep.ln() / local).sqrt() };
        let routed = self.own_tokens * experts.chosen * (1.0 + excess);
        let arrived = routed * self.expert_tp;
        // The router decides these shapes anew in every step, so no database has them.
        let expert_weights =
            Self { look_up: &|_, _| None, ..*self }.mlp(work, arrived, experts.width / self.expert_tp);
        work.expert_parameters = expert_weights * local;
        work.dispatched = routed * model.hidden * model.element;
        // The MLP above read one expert's weights, and each of the others has its own.
        work.traffic += DISPATCH_TOUCHES * work.dispatched * self.expert_tp
            + (local - 1.0) * expert_weights * model.element;
        work.kept_hidden += (self.expert_tp + 1.0) * work.dispatched;
        work.working += work.dispatched * self.expert_tp;
        work.launches += EXPERT_LAUNCHES;
        let router = self.linear(work, self.own_tokens, model.hidden, experts.count);
        work.parameters += router;
        if experts.shared_width > 0.0 {
            let shared = self.mlp(work, self.tokens, experts.shared_width / self.tp);
            work.parameters += shared;
        }
    }
}

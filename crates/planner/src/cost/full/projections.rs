//! A block's share of the tokens and its linear layers on one device. Both what it holds and what it computes
//! are counted from these.

use super::architecture::{Architecture, Experts};
use super::layer_kind::{FeedForward, LayerKind, Mixer};
use super::role::Role;
use crate::cost::BlockShape;

/// How much the loads of single experts differ, relative to their mean. It is assumed.
const EXPERT_LOAD_SPREAD: f64 = 0.3;

/// One device's part of a linear layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Projection {
    pub role: Role,
    /// Over all its copies.
    pub tokens: f64,
    pub inputs: f64,
    pub outputs: f64,
    /// One for each of the device's experts, else 1.
    pub copies: f64,
}

impl Projection {
    pub fn parameters(&self) -> f64 {
        self.copies * self.inputs * self.outputs
    }
}

/// An architecture at one shape, as one device sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceShare<'a> {
    pub model: &'a Architecture,
    pub shape: BlockShape,
    pub tp: f64,
    /// The ranks that split each expert, and those that have different experts.
    pub expert_tp: f64,
    pub expert_ranks: f64,
    /// The sequences of a micro-batch.
    pub sequences: f64,
    /// Its tokens on this device inside a tensor-parallel region, and outside one.
    pub tokens: f64,
    pub own_tokens: f64,
}

impl<'a> DeviceShare<'a> {
    pub fn new(model: &'a Architecture, shape: BlockShape, expert_tp: u32) -> Self {
        let tp = f64::from(shape.tp());
        let sequences = f64::from(shape.mbs()) * model.options.sequences_a_sample();
        let tokens = model.sequence * sequences / f64::from(shape.cp());
        let own_tokens = if shape.sp() || model.splits_hidden_state { tokens / tp } else { tokens };
        let (mut expert_tp, mut expert_ranks) = (f64::from(expert_tp), f64::from(shape.ep()));
        if model.experts.is_some_and(|experts| experts.are_whole) {
            expert_ranks *= std::mem::replace(&mut expert_tp, 1.0);
        }
        Self { model, shape, tp, expert_tp, expert_ranks, sequences, tokens, own_tokens }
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
    pub fn mask_bytes(&self) -> f64 {
        self.own_tokens * self.model.hidden * self.mask_element()
    }

    /// The bytes of a dropout mask for one number. Ascend's kernels pack it into bits.
    pub fn mask_element(&self) -> f64 {
        match (self.model.dropout, self.model.saving.is_mindspeed) {
            (false, _) => 0.0,
            (true, false) => 1.0,
            (true, true) => 0.125,
        }
    }

    /// This device's share, after Megatron's padding.
    pub fn vocabulary(&self) -> f64 {
        let multiple = self.model.vocabulary_multiple;
        (self.model.vocabulary / (multiple * self.tp)).ceil() * multiple
    }

    pub fn heads(&self) -> f64 {
        self.model.heads / self.tp
    }

    pub fn kv_heads(&self) -> f64 {
        (self.model.kv_heads / self.tp).max(1.0)
    }

    /// The widths of a token's queries, of its keys and values together, and of the attention's output.
    pub fn attention_widths(&self) -> [f64; 3] {
        let model = self.model;
        let key_values = self.kv_heads() * (model.key_width + model.value_width);
        [self.heads() * model.key_width, key_values, self.heads() * model.value_width]
    }

    /// A gated MLP's first product makes two tensors, of which the activation function makes one.
    pub fn gates(&self) -> f64 {
        if self.model.gated { 2.0 } else { 1.0 }
    }

    pub fn local_experts(&self, experts: Experts) -> f64 {
        (experts.count / self.expert_ranks).max(1.0)
    }

    /// The tokens that the busiest rank's experts get, before expert tensor parallelism gathers them.
    pub fn routed_tokens(&self, experts: Experts) -> f64 {
        self.own_tokens * experts.chosen * (1.0 + self.excess_load(experts, experts.count))
    }

    /// How far the busiest rank's load is expected to lie above the mean, where the ranks share so many loads
    /// that vary apart from each other.
    pub fn excess_load(&self, experts: Experts, loads: f64) -> f64 {
        let spread = if experts.balanced { 0.0 } else { EXPERT_LOAD_SPREAD };
        spread * (2.0 * self.expert_ranks.ln() / (loads / self.expert_ranks).max(1.0)).sqrt()
    }

    /// A layer's linear layers, in the order in which they run.
    pub fn projections(&self, kind: LayerKind) -> Vec<Projection> {
        let mut all = self.mixer_projections(kind.mixer);
        let model = self.model;
        let mlp = |width: f64| {
            let first = self.split(Role::MlpIn, model.hidden, self.gates() * width / self.tp);
            [first, self.split(Role::MlpOut, width / self.tp, model.hidden)]
        };
        match (kind.feed_forward, model.experts) {
            (FeedForward::None, _) => {}
            (FeedForward::Experts, Some(experts)) => {
                let tokens = self.routed_tokens(experts) * self.expert_tp;
                let (width, copies) = (experts.width / self.expert_tp, self.local_experts(experts));
                let routed = |role, inputs, outputs| Projection { role, tokens, inputs, outputs, copies };
                all.push(self.whole(Role::Router, model.hidden, experts.count));
                all.push(routed(Role::ExpertIn, model.hidden, self.gates() * width));
                all.push(routed(Role::ExpertOut, width, model.hidden));
                if experts.shared_width > 0.0 {
                    all.extend(mlp(experts.shared_width));
                }
            }
            _ => all.extend(mlp(model.ffn)),
        }
        all
    }

    fn mixer_projections(&self, mixer: Mixer) -> Vec<Projection> {
        let (hidden, tp) = (self.model.hidden, self.tp);
        let around = |inputs: f64, outputs: f64| {
            vec![
                self.split(Role::MixerIn, hidden, inputs / tp),
                self.split(Role::MixerOut, outputs / tp, hidden),
            ]
        };
        match mixer {
            Mixer::None => Vec::new(),
            Mixer::Attention { .. } => self.attention_projections(),
            Mixer::Sparse(indexer) => {
                let queries_from = self.model.latent.and_then(|latent| latent.query_rank).unwrap_or(hidden);
                let mut all = self.attention_projections();
                all.push(self.whole(Role::Indexer, queries_from, indexer.heads * indexer.head_width));
                all.push(self.whole(Role::Indexer, hidden, indexer.head_width + indexer.heads));
                all
            }
            Mixer::DeltaNet(net) => {
                // Queries and keys, values and their gate, and two scalars a head.
                let values = net.value_heads * net.value_width;
                around(2.0 * (net.key_heads * net.key_width + values + net.value_heads), values)
            }
            Mixer::Mamba(mamba) => {
                // The input and its gate, the two state matrices, and a time step a head.
                let steps = mamba.inner / mamba.head_width;
                around(2.0 * (mamba.inner + mamba.groups * mamba.state) + steps, mamba.inner)
            }
        }
    }

    fn attention_projections(&self) -> Vec<Projection> {
        let hidden = self.model.hidden;
        let [queries, key_values, outputs] = self.attention_widths();
        let output = self.split(Role::AttentionOut, outputs, hidden);
        let Some(latent) = self.model.latent else {
            let gate = if self.model.gates_attention { outputs } else { 0.0 };
            return vec![self.split(Role::AttentionIn, hidden, queries + key_values + gate), output];
        };
        let narrow = latent.query_rank.unwrap_or(0.0) + latent.key_value_rank + latent.rotary_width;
        let queries_up = match latent.query_rank {
            Some(rank) => self.split(Role::LatentUp, rank, queries),
            None => self.split(Role::AttentionIn, hidden, queries),
        };
        let plain_key_values = key_values - self.heads() * latent.rotary_width;
        let key_values_up = self.split(Role::LatentUp, latent.key_value_rank, plain_key_values);
        vec![self.whole(Role::AttentionIn, hidden, narrow), queries_up, key_values_up, output]
    }

    /// A layer that tensor parallelism splits, and that sees every token.
    fn split(&self, role: Role, inputs: f64, outputs: f64) -> Projection {
        Projection { role, tokens: self.tokens, inputs, outputs, copies: 1.0 }
    }

    /// A layer that every rank has whole, and runs on its own tokens.
    fn whole(&self, role: Role, inputs: f64, outputs: f64) -> Projection {
        Projection { role, tokens: self.own_tokens, inputs, outputs, copies: 1.0 }
    }
}

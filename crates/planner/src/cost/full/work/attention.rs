//! Softmax attention, and how context parallelism spreads it.

use super::{
    BlockWork, Collective, Cover, Exchange, FLOPS_A_WEIGHT, FP32_BYTES, Kernels, Passes, WorkCounter,
};
use crate::cost::full::layer_kind::Indexer;
use crate::cost::full::network::RankGroup;
use crate::cost::{AttentionCall, TimedKernel};

/// Splitting the queries from the keys and values, rearranging each, and the kernel itself.
const ATTENTION_CALLS: f64 = 14.0;
const LATENT_ATTENTION_CALLS: f64 = 12.0;
/// A fused kernel computes whole tiles of scores, and so this many masked keys for each query.
const MASKED_KEYS: f64 = 128.0;
/// It computes the scores again in its backward pass: five products where forward has two.
const FUSED_BACKWARD_FACTOR: f64 = 2.5;
/// Without a fused softmax the scores are cast to fp32, masked, normalized and cast back, in bytes a score.
const UNFUSED_SOFTMAX_BYTES: f64 = 25.0;
const UNFUSED_SOFTMAX_CALLS: f64 = 4.0;
/// Unfused rotary positions swap and negate halves, multiply twice and add.
const UNFUSED_ROTARY_TOUCHES: f64 = 8.0;
const UNFUSED_ROTARY_CALLS: f64 = 12.0;
/// Each further hop of a ring slices its blocks, launches a kernel and merges the output into the sum.
const RING_HOP_CALLS: f64 = 7.0;
/// An unfused merge spreads two scales over the output in fp32, multiplies and adds, in bytes an element.
const UNFUSED_MERGE_BYTES: f64 = 50.0;
const UNFUSED_MERGE_CALLS: f64 = 18.0;
/// Ulysses exchanges queries, keys, values and the output, and copies each into the order of the ranks.
const ULYSSES_EXCHANGES: f64 = 4.0;
const ULYSSES_CALLS: f64 = 12.0;
/// An unfused indexer writes its scores in fp32, and rectifies, weighs and sums them over its heads.
const INDEXER_TOUCHES: f64 = 6.0;
const INDEXER_CALLS: f64 = 60.0;
/// Its unfused loss writes all of attention's scores, masks them, takes their softmax and sums it over the heads.
const INDEXER_LOSS_TOUCHES: f64 = 6.0;

/// The keys that a query attends to, on average, under a causal mask that reaches back so far.
fn visible_keys(sequence: f64, reach: f64) -> f64 {
    let reach = reach.min(sequence);
    reach - reach * reach / (2.0 * sequence)
}

impl WorkCounter<'_> {
    fn ulysses_group(&self) -> RankGroup {
        let shape = self.share.shape;
        RankGroup { size: self.model.options.context.ulysses_size(shape.cp()), stride: shape.tp() }
    }

    fn ring_group(&self) -> RankGroup {
        let inner = self.ulysses_group();
        RankGroup { size: self.share.shape.cp() / inner.size, stride: inner.stride * inner.size }
    }

    /// The keys that attention needs for each query, whatever its kernel computes.
    pub(in crate::cost::full) fn needed_keys(&self, reach: Option<f64>) -> f64 {
        visible_keys(self.model.document, reach.unwrap_or(f64::INFINITY))
    }

    /// The operations of attention's forward pass over so many keys for each query.
    pub(in crate::cost::full) fn attention_flops(&self, keys: f64) -> f64 {
        let scores = self.share.tokens * self.share.heads() * keys;
        FLOPS_A_WEIGHT * scores * (self.model.key_width + self.model.value_width)
    }

    pub(super) fn attention(&self, work: &mut BlockWork, window: Option<f64>) {
        let sequence = self.model.sequence;
        let computes_all = self.implementation.has_general_mask && self.ring_group().size > 1;
        let keys =
            if computes_all { sequence } else { (self.needed_keys(window) + MASKED_KEYS).min(sequence) };
        self.attention_over(work, keys);
    }

    /// `keys` is how many a fused kernel computes for each query.
    fn attention_over(&self, work: &mut BlockWork, keys: f64) {
        self.prepare_heads(&mut work.mixer);
        let (forward, backward) = if self.model.flash { self.fused(keys) } else { self.unfused() };
        work.core.forward.kernels += forward;
        work.core.backward.kernels += backward;
        if self.implementation.swaps_attention_output {
            work.offloaded_bytes += self.share.tokens * self.share.attention_widths()[2] * self.model.element;
        }
        self.ulysses(&mut work.core);
        self.ring(&mut work.core, forward, backward);
    }

    /// What lies between the projections and attention.
    fn prepare_heads(&self, passes: &mut Passes) {
        let (model, tokens) = (self.model, self.share.tokens);
        let widths: f64 = self.share.attention_widths().iter().sum();
        passes.add_elementwise(Kernels::moving(2.0 * tokens * widths * model.element, ATTENTION_CALLS));
        let heads = self.share.heads() + self.share.kv_heads();
        let mut rotated = tokens * heads * model.key_width;
        if let Some(latent) = model.latent {
            rotated = tokens * self.share.heads() * latent.rotary_width;
            // The plain and the rotated parts of queries and keys are cut apart and joined again.
            let joined = 2.0 * tokens * heads * model.key_width * model.element;
            passes.add_elementwise(Kernels::unfused(joined, LATENT_ATTENTION_CALLS));
        } else if model.saving.has_query_key_norms {
            passes.add_elementwise(self.norm(rotated / 2.0).times(2.0));
        }
        if let Some(is_fused) = self.implementation.fuses_rotary {
            let bytes = rotated * model.element;
            passes.add_elementwise(Kernels::moving(2.0 * bytes, 2.0));
            if !is_fused {
                passes
                    .add_elementwise(Kernels::unfused(UNFUSED_ROTARY_TOUCHES * bytes, UNFUSED_ROTARY_CALLS));
            }
        }
    }

    /// How much wider latent attention's heads are once they are padded for the kernel.
    fn padding(&self) -> f64 {
        let model = self.model;
        model.padded_head_width().map_or(1.0, |width| 2.0 * width / (model.key_width + model.value_width))
    }

    fn fused(&self, keys: f64) -> (Kernels, Kernels) {
        let scores = self.share.tokens * self.share.heads() * keys;
        let bias_bytes =
            if self.implementation.has_position_bias { scores * self.model.element } else { 0.0 };
        let forward = Kernels {
            attention_flops: self.padding() * self.attention_flops(keys),
            scores,
            bytes: bias_bytes,
            ..Kernels::default()
        };
        // A database's kernels are taken to be causal ones, and other masks to cost in proportion to their keys.
        let share_of_causal = keys / (self.model.sequence / 2.0 + MASKED_KEYS).min(self.model.sequence);
        let looked_up = |ns: f64| Kernels { looked_up_ns: share_of_causal * ns, ..Kernels::default() };
        match self.looked_up_ns() {
            Some([forward, backward]) => (looked_up(forward), looked_up(backward)),
            None => (forward, forward.times(FUSED_BACKWARD_FACTOR)),
        }
    }

    /// Under context parallelism, one call for each hop of the ring, on the heads that Ulysses leaves.
    fn looked_up_ns(&self) -> Option<[f64; 2]> {
        let (ulysses, ring) = (f64::from(self.ulysses_group().size), f64::from(self.ring_group().size));
        let call = AttentionCall {
            batch: self.share.sequences as u64,
            heads: (self.share.heads() / ulysses).ceil() as u64,
            key_value_heads: (self.share.kv_heads() / ulysses).ceil() as u64,
            length: (self.model.sequence / ring) as u64,
            head_width: self.model.key_width as u64,
        };
        let [forward, backward] = [TimedKernel::Attention(call), TimedKernel::AttentionBackward(call)]
            .map(|kernel| (self.look_up)(kernel, ring));
        Some([forward?, backward?])
    }

    /// It computes every score, whatever the mask, and writes them all to memory.
    fn unfused(&self) -> (Kernels, Kernels) {
        let model = self.model;
        let scores = self.share.tokens * self.share.heads() * model.sequence;
        // Dropout writes them once more, and a byte of mask.
        let written = if model.dropout { 3.0 * model.element + 1.0 } else { 2.0 * model.element };
        let mut forward = Kernels::moving(2.0 * written * scores, 0.0);
        forward.attention_flops = self.attention_flops(model.sequence);
        if !self.implementation.fuses_softmax {
            forward += Kernels::unfused(UNFUSED_SOFTMAX_BYTES * scores, UNFUSED_SOFTMAX_CALLS);
        }
        (forward, forward.times(2.0))
    }

    /// A token's keys and values, which are repeated where Ulysses has more ranks than they have heads.
    fn key_value_bytes(&self) -> f64 {
        let heads = self.share.kv_heads().max(f64::from(self.ulysses_group().size));
        self.share.tokens * heads * (self.model.key_width + self.model.value_width) * self.model.element
    }

    fn ulysses(&self, passes: &mut Passes) {
        let group = self.ulysses_group();
        if group.size == 1 {
            return;
        }
        let [queries, _, outputs] = self.share.attention_widths();
        let bytes = self.key_value_bytes() + self.share.tokens * (queries + outputs) * self.model.element;
        passes.add_elementwise(Kernels::moving(2.0 * bytes, ULYSSES_CALLS));
        let exchange = Exchange::new(Collective::AllToAll, group, bytes / ULYSSES_EXCHANGES);
        passes.exchange_both_ways(exchange.times(ULYSSES_EXCHANGES));
    }

    /// Keys and values travel round the ring, each hop beside one block of the attention.
    fn ring(&self, passes: &mut Passes, forward: Kernels, backward: Kernels) {
        let (group, bytes) = (self.ring_group(), self.key_value_bytes());
        let (blocks, hops) = (f64::from(group.size), f64::from(group.size - 1));
        if self.implementation.gathers_keys {
            let gather = Exchange::new(Collective::Gather, group, blocks * bytes);
            passes.forward.exchange(gather);
            // The backward pass gathers them again, and scatters their gradients.
            return passes.backward.exchange(gather.times(2.0));
        }
        let outputs = self.share.tokens * self.share.attention_widths()[2];
        let merge = Kernels::moving(outputs * (self.model.element + 2.0 * FP32_BYTES), RING_HOP_CALLS);
        passes.add_elementwise(merge.times(hops));
        if !self.implementation.fuses_ring_update {
            passes.forward.kernels +=
                Kernels::unfused(UNFUSED_MERGE_BYTES * outputs, UNFUSED_MERGE_CALLS).times(hops);
        }
        let turns = if self.implementation.ring_takes_turns { 2.0 } else { 1.0 };
        let hop = Exchange::new(Collective::PassOn, group, bytes).times(turns);
        let beside = |kernels: Kernels| Cover::Beside(kernels.times(hops / blocks));
        passes.forward.exchange(hop.times(hops).under(beside(forward)));
        // The gradients of the keys and values travel behind them, so their last hop has nothing beside it.
        passes.backward.exchange(hop.times(2.0 * hops).under(beside(backward)));
        passes.backward.exchange(hop);
    }

    /// An indexer scores every key for each query, and learns from the scores of attention itself.
    pub(super) fn sparse_attention(&self, work: &mut BlockWork, indexer: Indexer) {
        let (implementation, sequence) = (self.implementation, self.model.sequence);
        let picked = self.needed_keys(Some(indexer.keys));
        self.attention_over(work, if implementation.skips_unpicked_keys { picked } else { sequence });

        let scores = self.share.own_tokens * indexer.heads * sequence;
        let flops = FLOPS_A_WEIGHT * scores * indexer.head_width;
        let mut scoring =
            Kernels { attention_flops: flops / 2.0, calls: INDEXER_CALLS, ..Kernels::default() };
        if !self.model.saving.fuses_indexer {
            scoring.attention_flops = flops;
            scoring.unfused_bytes = INDEXER_TOUCHES * FP32_BYTES * scores;
        }
        work.core.add_elementwise(scoring);

        let mut loss = Kernels { attention_flops: self.attention_flops(picked) / 2.0, ..Kernels::default() };
        if !self.model.saving.fuses_indexer_loss {
            loss.attention_flops = self.attention_flops(sequence) / 2.0;
            loss.unfused_bytes =
                INDEXER_LOSS_TOUCHES * FP32_BYTES * self.share.tokens * self.share.heads() * sequence;
        }
        // It is computed only in a pass that has gradients, so a recomputed layer has it once.
        work.core.backward.kernels += loss;
    }
}

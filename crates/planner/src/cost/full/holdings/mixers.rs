//! What attention, linear attention and Mamba hold for one micro-batch.

use profile_agent_core::trainers::SampleLengths;

use super::{FP32_BYTES, HalfLayer};
use crate::cost::full::architecture::Latent;
use crate::cost::full::layer_kind::{DeltaNet, Indexer, Mamba, Mixer};
use crate::cost::full::projections::{DeviceShare, Projection};
use crate::cost::full::role::Role;

/// Ascend's fused attention keeps each row's maximum and sum, and each as eight numbers in fp32.
const ASCEND_STATISTICS: f64 = 16.0;
/// Its rotary kernel keeps the cosines and sines, once for the queries and once for the keys.
const ROTARY_TABLES: f64 = 4.0;
/// An unfused indexer has its scores in fp32 three times: as a product, after the ReLU, and weighted. Its loss has
/// as many of the main attention's.
const INDEXER_SCORE_COPIES: f64 = 3.0;

// MindSpeed-LLM's scan for Mamba is written in PyTorch. These count the 16-bit tensors that it keeps for a token.
/// As wide as the heads together: the projection, the convolution, the scaled input and the gated norm.
const SCAN_INNER_TENSORS: f64 = 11.0;
/// For each head and each token of the chunk: the decays in fp32 and in 16 bits, and two products.
const SCAN_CHUNK_TENSORS: f64 = 5.0;
/// For each head and entry of the state: the two state matrices, repeated for the heads and reshaped.
const SCAN_STATE_TENSORS: f64 = 4.0;
/// The state of each chunk, before and after the chunks are joined, and reshaped.
const SCAN_CARRIED_STATES: f64 = 3.0;
/// A fused scan keeps its projection, the convolution's output, its own, and the norm's.
const FUSED_SCAN_INNER_TENSORS: f64 = 5.0;
/// The delta net's gated norm works in fp32, and keeps its input, the gate and its output.
const GATED_NORM_TENSORS: f64 = 7.0;
/// Written in PyTorch, the delta rule keeps this many more tensors as wide as the values, in fp32. It also inverts
/// a triangle of this size row by row, and keeps a copy of each corner.
const UNFUSED_RULE_TENSORS: f64 = 6.0;
const DELTA_CHUNK: f64 = 64.0;

pub(super) fn holdings(share: &DeviceShare, mixer: Mixer, projections: &[Projection]) -> HalfLayer {
    match mixer {
        Mixer::None => HalfLayer::default(),
        // A fused kernel keeps as much with a window as without, and unfused attention masks all the scores.
        Mixer::Attention { .. } => attention(share),
        Mixer::Sparse(indexer) => sparse_attention(share, indexer),
        Mixer::DeltaNet(net) => delta_net(share, net, projections),
        Mixer::Mamba(mamba) => scan(share, mamba),
    }
}

/// What a mixer keeps as views of larger tensors.
pub(super) fn viewed_bytes(share: &DeviceShare, mixer: Mixer) -> f64 {
    if !matches!(mixer, Mixer::Attention { .. } | Mixer::Sparse(_)) {
        return 0.0;
    }
    let [queries, key_values, _] = share.attention_widths();
    let normed = if share.model.saving.has_query_key_norms { queries + key_values } else { 0.0 };
    share.tokens * normed * share.model.element + rotary_bytes(share)
}

fn rotary_bytes(share: &DeviceShare) -> f64 {
    let model = share.model;
    if !(model.saving.is_mindspeed && model.saving.has_rotary_positions) {
        return 0.0;
    }
    let width = model.latent.map_or(model.key_width, |latent| latent.rotary_width);
    ROTARY_TABLES * share.tokens / share.sequences * width * model.element
}

fn attention(share: &DeviceShare) -> HalfLayer {
    let model = share.model;
    let mut half = if model.flash { fused_core(share) } else { unfused_core(share) };
    let [queries, key_values, outputs] = share.attention_widths();
    let token_bytes = share.tokens * model.element;
    half.kept_split += rotary_bytes(share);
    if model.gates_attention {
        // The gate, its sigmoid, and the gated output.
        half.kept_split += 3.0 * outputs * token_bytes;
    }
    match model.latent {
        Some(latent) => add_latent(share, latent, &mut half),
        None => half.kept_split += query_key_copies(share) * (queries + key_values / 2.0) * token_bytes,
    }
    half
}

/// The copies of the queries and keys that stay beside those that the attention kernel gets.
fn query_key_copies(share: &DeviceShare) -> f64 {
    let (options, saving) = (&share.model.options, &share.model.saving);
    // MindSpeed lays packed samples out anew for its kernel.
    let is_packed = saving.is_mindspeed && options.sample_lengths == SampleLengths::Packed;
    let is_normed = saving.has_query_key_norms;
    // The norm keeps its input, in fp32 if it is unfused. A fused rotation or the new layout keeps its output.
    let norm_inputs = if is_normed { saving.norm_copies.min(2.0) } else { 0.0 };
    norm_inputs + f64::from(u8::from(is_packed || (is_normed && saving.fuses_rotation)))
}

/// The widths of the queries, keys and values together, and of the output, as the fused kernel gets them.
fn kernel_widths(share: &DeviceShare) -> (f64, f64) {
    let [queries, key_values, outputs] = share.attention_widths();
    match share.model.padded_head_width() {
        // The output is kept again without its padding.
        Some(width) => (3.0 * share.heads() * width, share.heads() * width + outputs),
        None => (queries + key_values, outputs),
    }
}

fn fused_core(share: &DeviceShare) -> HalfLayer {
    let (model, cp) = (share.model, share.shape.cp());
    let token_bytes = share.tokens * model.element;
    let (mut inputs, mut outputs) = kernel_widths(share);
    let statistics = if model.saving.is_mindspeed { ASCEND_STATISTICS } else { 1.0 };
    if model.saving.is_mindspeed && cp > 1 {
        // Ulysses keeps the output on both sides of its all-to-all, and a ring keeps it in both of its layouts.
        let ulysses = model.options.context.ulysses_size(cp);
        outputs *= 1.0 + f64::from(u8::from(ulysses > 1) + u8::from(ulysses < cp));
        // Each of its ranks needs a head of keys and values of its own.
        let repeats_all = ulysses > 1 && model.saving.repeats_key_values;
        let kv_heads = if repeats_all { share.heads() } else { f64::from(ulysses) };
        inputs += (kv_heads - share.kv_heads()).max(0.0) * (model.key_width + model.value_width);
    }
    HalfLayer {
        kept_split: (inputs + outputs) * token_bytes + statistics * FP32_BYTES * share.tokens * share.heads(),
        // Backward has the gradients of the inputs, and sums them in fp32.
        working: if model.saving.is_mindspeed {
            inputs * (token_bytes + FP32_BYTES * share.tokens)
        } else {
            0.0
        },
        ..HalfLayer::default()
    }
}

fn unfused_core(share: &DeviceShare) -> HalfLayer {
    let (model, element) = (share.model, share.model.element);
    let [queries, _, outputs] = share.attention_widths();
    let scores = share.tokens * model.sequence * share.heads();
    let is_wide = model.saving.has_wide_softmax && element < FP32_BYTES;
    let softmax = if is_wide { FP32_BYTES } else { element };
    // The second product keeps its own copy where a dropout or a cast lies between.
    let probabilities = if model.dropout || is_wide { element } else { 0.0 };
    HalfLayer {
        // Grouped keys and values are repeated for every head.
        kept_split: 2.0 * share.tokens * (queries + outputs) * element,
        kept_scores: scores * (softmax + probabilities + share.mask_element()),
        working: scores * (softmax + if model.saving.has_score_buffer { 0.0 } else { element }),
        ..HalfLayer::default()
    }
}

fn add_latent(share: &DeviceShare, latent: Latent, half: &mut HalfLayer) {
    let (model, recomputed) = (share.model, &share.model.saving.recomputed);
    let token_bytes = share.tokens * model.element;
    let narrow = latent.query_rank.unwrap_or(0.0) + latent.key_value_rank + latent.rotary_width;
    // The narrow tensors are kept before and after their norms.
    half.kept_hidden += (1.0 + model.saving.norm_copies) * share.own_tokens * narrow * model.element;
    if latent.query_rank.is_none() && model.saving.is_mindspeed {
        // The queries are one tensor with the latent keys, and so stay with them.
        half.kept_split += share.attention_widths()[0] * token_bytes;
    }
    let (inputs, outputs) = kernel_widths(share);
    for (is_dropped, width) in
        [(recomputed.latent_projections, inputs), (recomputed.attention_output, outputs)]
    {
        if is_dropped {
            half.kept_split -= width * token_bytes;
            half.working += width * token_bytes;
        }
    }
}

fn sparse_attention(share: &DeviceShare, indexer: Indexer) -> HalfLayer {
    let model = share.model;
    let mut half = attention(share);
    let picked = share.tokens * indexer.keys.min(model.sequence);
    // The indexer's queries, and the scores and places of the keys that it picked.
    half.kept_split +=
        share.tokens * indexer.heads * indexer.head_width * model.element + 2.0 * FP32_BYTES * picked;
    // Under context parallelism the indexer gathers the whole sequence.
    let pairs = share.sequences * model.sequence.powi(2);
    let in_indexer = if model.saving.fuses_indexer { 0.0 } else { indexer.heads };
    let in_loss = if model.saving.fuses_indexer_loss { 0.0 } else { share.heads() };
    half.working = half.working.max(pairs * in_indexer.max(in_loss) * INDEXER_SCORE_COPIES * FP32_BYTES);
    half
}

fn delta_net(share: &DeviceShare, net: DeltaNet, projections: &[Projection]) -> HalfLayer {
    let projected: f64 =
        projections.iter().filter(|each| each.role == Role::MixerIn).map(|each| each.outputs).sum();
    let values = net.value_heads * net.value_width;
    // The convolution's input and output; the queries and keys, repeated for the values' heads and normalized.
    let convolved = 2.0 * (2.0 * net.key_heads * net.key_width + values);
    let repeated = 4.0 * net.value_heads * net.key_width;
    let width = projected + (convolved + repeated + GATED_NORM_TENSORS * values) / share.tp;
    let token_bytes = share.tokens * share.model.element;
    let unfused = UNFUSED_RULE_TENSORS * values + net.value_heads * DELTA_CHUNK.powi(2) / 3.0;
    let wide = if share.model.saving.fuses_delta_rule {
        0.0
    } else {
        share.tokens * unfused * FP32_BYTES / share.tp
    };
    HalfLayer {
        kept_split: width * token_bytes + wide,
        working: projected * token_bytes,
        ..HalfLayer::default()
    }
}

fn scan(share: &DeviceShare, mamba: Mamba) -> HalfLayer {
    let token_bytes = share.tokens * share.model.element / share.tp;
    let carried = mamba.inner * mamba.state / mamba.chunk;
    let width = if share.model.saving.is_mindspeed {
        let a_head = SCAN_CHUNK_TENSORS * mamba.chunk + SCAN_STATE_TENSORS * mamba.state;
        SCAN_INNER_TENSORS * mamba.inner
            + mamba.inner / mamba.head_width * a_head
            + SCAN_CARRIED_STATES * carried
    } else {
        FUSED_SCAN_INNER_TENSORS * mamba.inner + 2.0 * mamba.groups * mamba.state
    };
    // Backward has a gradient for each of these.
    HalfLayer { kept_split: width * token_bytes, working: width * token_bytes, ..HalfLayer::default() }
}

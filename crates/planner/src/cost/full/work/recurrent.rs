//! The mixers that carry a state along the sequence, chunk by chunk: Mamba and the gated delta rule.

use super::{FLOPS_A_WEIGHT, FP32_BYTES, Kernels, Passes, WorkCounter};
use crate::cost::full::layer_kind::{DeltaNet, Mamba};

/// The short convolution, its activation, the gate and the norm read and write the mixer's features.
const FEATURE_TOUCHES: f64 = 10.0;
const FUSED_SCAN_CALLS: f64 = 20.0;

/// MindSpeed-LLM scans with plain torch calls. For each pair of tokens in a chunk it builds a decay in fp32, by a
/// masked cumulative sum and an exponential, and multiplies a product with it. This is in bytes a pair and head.
const SCAN_BYTES_A_PAIR: f64 = 60.0;
/// It also repeats the two state matrices for every head, and permutes them and the input several times.
const SCAN_STATE_TOUCHES: f64 = 8.0;
const SCAN_CALLS: f64 = 110.0;

/// The delta rule's chunks have this many tokens.
const DELTA_CHUNK: f64 = 64.0;
/// In plain torch calls it loops over a chunk's rows, each time with a copy of the rows before, and then over the chunks.
const DELTA_CALLS_A_ROW: f64 = 8.0;
const DELTA_TOUCHES_A_ROW: f64 = 2.0;
const DELTA_CALLS_A_CHUNK: f64 = 24.0;
const DELTA_FEATURE_TOUCHES: f64 = 30.0;

impl WorkCounter<'_> {
    /// The products of a scan, for one head: within a chunk, and into and out of the state.
    fn scan(&self, heads: f64, chunk: f64, key_width: f64, value_width: f64) -> Kernels {
        let weights = chunk * (key_width + value_width) + 2.0 * key_width * value_width;
        let features = self.share.tokens * heads * value_width * self.model.element;
        Kernels {
            attention_flops: FLOPS_A_WEIGHT * self.share.tokens * heads * weights,
            ..Kernels::moving(FEATURE_TOUCHES * features, FUSED_SCAN_CALLS)
        }
    }

    pub(super) fn mamba(&self, passes: &mut Passes, mamba: Mamba) {
        let heads = mamba.inner / mamba.head_width / self.share.tp;
        passes.add_elementwise(self.scan(heads, mamba.chunk, mamba.state, mamba.head_width));
        if !self.implementation.fuses_scan {
            let of_states = SCAN_STATE_TOUCHES * (2.0 * mamba.state + mamba.head_width) * self.model.element;
            let bytes = self.share.tokens * heads * (SCAN_BYTES_A_PAIR * mamba.chunk + of_states);
            passes.add_elementwise(Kernels::unfused(bytes, SCAN_CALLS));
        }
    }

    pub(super) fn delta_net(&self, passes: &mut Passes, net: DeltaNet) {
        let heads = net.value_heads / self.share.tp;
        passes.add_elementwise(self.scan(heads, DELTA_CHUNK, net.key_width, net.value_width));
        if !self.model.saving.fuses_delta_rule {
            let of_rows = DELTA_TOUCHES_A_ROW * DELTA_CHUNK * DELTA_CHUNK;
            let of_features = DELTA_FEATURE_TOUCHES * (net.key_width + net.value_width);
            let bytes = self.share.tokens * heads * FP32_BYTES * (of_rows + of_features);
            let chunks = self.share.tokens / self.share.sequences / DELTA_CHUNK;
            passes.add_elementwise(Kernels::unfused(
                bytes,
                DELTA_CALLS_A_ROW * DELTA_CHUNK + DELTA_CALLS_A_CHUNK * chunks,
            ));
        }
    }
}

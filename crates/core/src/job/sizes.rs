//! A model's sizes, as far as a job, a script or a file states them.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Names are Megatron's. Captures store this as JSON, so every field is optional.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSizes {
    pub name: Option<String>,
    /// Without no-op layers.
    pub num_layers: Option<u32>,
    pub hidden_size: Option<u32>,
    pub ffn_hidden_size: Option<u32>,
    pub num_attention_heads: Option<u32>,
    pub num_query_groups: Option<u32>,
    pub kv_channels: Option<u32>,
    pub vocab_size: Option<u32>,
    /// The multiple that the trainer has padded `vocab_size` to. None for a vocabulary as it was given.
    pub vocab_multiple: Option<u32>,
    pub seq_length: Option<u32>,
    /// The longest sample, for a job that packs its samples or does not pad them to `seq_length`.
    pub sample_length: Option<u32>,
    /// The MLP is gated, by SwiGLU or another activation.
    pub swiglu: Option<bool>,
    pub untied_embeddings: Option<bool>,
    pub flash_attention: Option<bool>,
    pub dropout: Option<bool>,
    /// The parameters' type: `bf16`, `fp16` or `fp32`.
    pub dtype: Option<String>,
    pub num_experts: Option<u32>,
    pub moe_router_topk: Option<u32>,
    pub moe_ffn_hidden_size: Option<u32>,
    pub moe_shared_ffn_hidden_size: Option<u32>,
    pub q_lora_rank: Option<u32>,
    pub kv_lora_rank: Option<u32>,
    /// The widths of a head in latent attention: of its query and key without and with rotation, and of its value.
    pub qk_head_dim: Option<u32>,
    pub qk_pos_emb_head_dim: Option<u32>,
    pub v_head_dim: Option<u32>,
    pub mtp_num_layers: Option<u32>,
}

impl ModelSizes {
    /// These sizes, with `other`'s where they are unknown.
    pub fn or(&self, other: &Self) -> Self {
        let mut sizes = other.stated();
        sizes.extend(self.stated());
        let merged = serde_json::from_value(Value::Object(sizes)).unwrap_or_else(|_| self.clone());
        let has_vocabulary = if self.vocab_size.is_some() { self } else { other };
        Self { vocab_multiple: has_vocabulary.vocab_multiple, ..merged }
    }

    /// Megatron's default of `--ffn-hidden-size` for these sizes.
    pub fn usual_mlp_width(&self) -> Option<u32> {
        usual_mlp_width(self.hidden_size?, self.swiglu == Some(true))
    }

    fn stated(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(sizes)) => sizes,
            _ => Map::new(),
        }
    }
}

/// Four times the hidden size. SwiGLU has three matrices for two, and so two thirds of that, rounded down to a
/// multiple of 64.
pub(crate) fn usual_mlp_width(hidden_size: u32, has_swiglu: bool) -> Option<u32> {
    let plain = hidden_size.checked_mul(4)?;
    let gated = plain.checked_mul(2)? / 3 / 64 * 64;
    Some(if has_swiglu { gated } else { plain }).filter(|&width| width > 0)
}

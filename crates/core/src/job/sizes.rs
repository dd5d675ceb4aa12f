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
    pub seq_length: Option<u32>,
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
        serde_json::from_value(Value::Object(sizes)).unwrap_or_else(|_| self.clone())
    }

    /// The sizes that both state and differ in: each one's name, this value and the other.
    pub fn differences(&self, other: &Self) -> Vec<(String, Value, Value)> {
        let theirs = other.stated();
        let differing = self.stated().into_iter().filter_map(|(name, own)| {
            let their = theirs.get(&name).filter(|their| **their != own && name != "name")?.clone();
            Some((name, own, their))
        });
        differing.collect()
    }

    fn stated(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(sizes)) => sizes,
            _ => Map::new(),
        }
    }
}

//! A model's sizes, as far as a job, a script or a file states them.

use serde::{Deserialize, Serialize};

/// Names are Megatron's. Captures store this as JSON, so every field is optional.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSizes {
    pub name: Option<String>,
    pub num_layers: Option<u32>,
    pub hidden_size: Option<u32>,
    pub ffn_hidden_size: Option<u32>,
    pub num_attention_heads: Option<u32>,
    pub num_query_groups: Option<u32>,
    pub kv_channels: Option<u32>,
    pub vocab_size: Option<u32>,
    pub seq_length: Option<u32>,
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
    pub mtp_num_layers: Option<u32>,
}

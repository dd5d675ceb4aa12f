//! What a set of flags says about the model, the layout and the trainer.

use profile_agent_core::job::{Layout, ModelSizes, Recompute};
use serde::Serialize;

use super::flags::Values;
use super::stages::Stages;

pub const TP: &str = "--tensor-model-parallel-size";
pub const PP: &str = "--pipeline-model-parallel-size";
pub const EP: &str = "--expert-model-parallel-size";
pub const ETP: &str = "--expert-tensor-parallel-size";
pub const CP: &str = "--context-parallel-size";
pub const SP: &str = "--sequence-parallel";
pub const MBS: &str = "--micro-batch-size";
pub const GBS: &str = "--global-batch-size";
pub const DIST_OPT: &str = "--use-distributed-optimizer";
pub const LAYERS: &str = "--num-layers";
pub const GRANULARITY: &str = "--recompute-granularity";
pub const METHOD: &str = "--recompute-method";
pub const RECOMPUTED: &str = "--recompute-num-layers";
pub const SELECTIVE: &str = "--recompute-activations";
pub const CHECKPOINTED: &str = "--checkpoint-activations";

/// Layout flags whose value is a count.
pub const COUNTS: [&str; 8] = [TP, PP, EP, ETP, CP, MBS, LAYERS, RECOMPUTED];
/// Layout flags that are switches or names.
pub const CHOICES: [&str; 6] = [SP, DIST_OPT, GRANULARITY, METHOD, SELECTIVE, CHECKPOINTED];
/// Model sizes on which a layout's legality hangs.
pub const DIVIDED_SIZES: [&str; 3] = ["--num-attention-heads", "--num-query-groups", "--num-experts"];

/// Whose flags a script uses for uneven stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// MindSpeed and MindSpeed-LLM.
    Mindspeed,
    /// Megatron-LM.
    Megatron,
}

impl Dialect {
    /// None for a script that would run under either.
    pub fn of(values: &Values, text: &str) -> Option<Self> {
        const MINDSPEED_FLAGS: [&str; 9] = [
            "--num-layer-list",
            "--noop-layers",
            "--context-parallel-algo",
            "--use-fused-",
            "--use-ascend-",
            "--reuse-fp32-param",
            "--ai-framework",
            "--tokenizer-name-or-path",
            "--schedules-method",
        ];
        const MEGATRON_FLAGS: [&str; 7] = [
            "--decoder-first-pipeline-",
            "--decoder-last-pipeline-",
            "--pipeline-model-parallel-layout",
            "--account-for-",
            "--cp-comm-type",
            "--tp-comm-overlap",
            "--deepspeed",
        ];
        let has_flag =
            |starts: &[&str]| values.keys().any(|name| starts.iter().any(|start| name.starts_with(start)));
        let words: Vec<&str> = text.split(|c: char| !c.is_ascii_alphanumeric()).collect();
        let mentions = |names: &[&str]| names.iter().any(|name| words.contains(name));
        if has_flag(&MINDSPEED_FLAGS)
            || mentions(&["NPU", "NPUS", "HCCL", "ASCEND", "Ascend", "msrun", "mindspeed"])
        {
            Some(Self::Mindspeed)
        } else {
            (has_flag(&MEGATRON_FLAGS) || mentions(&["NCCL", "NVTE", "GPUS", "gpu", "nsys"]))
                .then_some(Self::Megatron)
        }
    }
}

pub fn number(values: &Values, name: &str) -> Option<u32> {
    values.get(name)?.parse().ok()
}

pub fn is(values: &Values, name: &str, value: &str) -> bool {
    values.get(name).is_some_and(|found| found == value)
}

/// `dp` is 1 when the devices are unknown.
pub fn layout(values: &Values, stages: &Stages, devices: Option<u32>) -> Layout {
    let size = |name| number(values, name).unwrap_or(1);
    let selective = values.contains_key(SELECTIVE) || is(values, GRANULARITY, "selective");
    let recompute = !selective && (is(values, GRANULARITY, "full") || values.contains_key(CHECKPOINTED));
    let count = number(values, RECOMPUTED).filter(|_| is(values, METHOD, "block"));
    let replica = size(TP).saturating_mul(size(PP)).saturating_mul(size(CP));
    Layout {
        tp: size(TP),
        sp: values.contains_key(SP),
        ep: size(EP),
        cp: size(CP),
        pp: size(PP),
        vpp: stages.vpp,
        dp: devices.and_then(|devices| devices.checked_div(replica)).unwrap_or(1).max(1),
        mbs: size(MBS),
        dist_opt: values.contains_key(DIST_OPT),
        recompute: Recompute::from_parts(recompute, count, selective),
        num_layer_list: stages.list.clone(),
    }
}

/// `num_layers` is the real count, without no-op layers.
pub fn model(values: &Values) -> ModelSizes {
    let size = |name| number(values, name).filter(|size| *size > 0);
    let has = |name: &str| values.contains_key(name);
    let is_off = |name: &str| values.get(name).is_some_and(|rate| rate.parse() == Ok(0.0));
    let shared = size("--n-shared-experts").zip(size("--moe-ffn-hidden-size").or(size("--ffn-hidden-size")));
    ModelSizes {
        name: None,
        num_layers: Stages::read(values).ok().and_then(|stages| stages.layers),
        hidden_size: size("--hidden-size"),
        ffn_hidden_size: size("--ffn-hidden-size"),
        num_attention_heads: size("--num-attention-heads"),
        num_query_groups: size("--num-query-groups").filter(|_| has("--group-query-attention")),
        kv_channels: size("--kv-channels"),
        vocab_size: size("--padded-vocab-size").or(size("--vocab-size")),
        seq_length: size("--seq-length"),
        swiglu: Some(has("--swiglu")),
        untied_embeddings: Some(has("--untie-embeddings-and-output-weights")),
        // Transformer Engine picks a fused kernel without being told.
        flash_attention: (has("--use-flash-attn") || is(values, "--attention-backend", "flash"))
            .then_some(true),
        dropout: Some(!(is_off("--attention-dropout") && is_off("--hidden-dropout"))),
        dtype: Some(
            ["bf16", "fp16"].into_iter().find(|name| has(&format!("--{name}"))).unwrap_or("fp32").into(),
        ),
        num_experts: size("--num-experts"),
        moe_router_topk: size("--moe-router-topk"),
        moe_ffn_hidden_size: size("--moe-ffn-hidden-size").or(size("--moe-intermediate-size")),
        moe_shared_ffn_hidden_size: size("--moe-shared-expert-intermediate-size")
            .or(shared.map(|(count, width)| count.saturating_mul(width))),
        q_lora_rank: size("--q-lora-rank"),
        kv_lora_rank: size("--kv-lora-rank"),
        mtp_num_layers: size("--mtp-num-layers"),
    }
}

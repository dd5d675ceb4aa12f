//! What a set of flags says about the model, the layout and the trainer.

use profile_agent_core::trainers::{Trainer, Trainers};
use serde::Serialize;

use super::flags::Values;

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

/// The trainers that a script's text points to, where its flags would suit several.
pub fn hinted_trainers(text: &str) -> Trainers {
    let words: Vec<&str> = text.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let mentions = |names: &[&str]| names.iter().any(|name| words.contains(name));
    if ["mindspeed_llm", "MindSpeed-LLM", "posttrain_gpt.py"].iter().any(|name| text.contains(name)) {
        Trainer::MindSpeedLlm.into()
    } else if mentions(&["NPU", "NPUS", "HCCL", "ASCEND", "Ascend", "msrun", "mindspeed"]) {
        Trainers::MINDSPEED
    } else if text.contains("Megatron-DeepSpeed") {
        Trainers::DEEPSPEED
    } else if mentions(&["NCCL", "NVTE", "GPUS", "gpu", "nsys"]) {
        Trainers::MEGATRON
    } else {
        Trainers::ALL
    }
}

pub fn number(values: &Values, name: &str) -> Option<u32> {
    values.get(name)?.parse().ok()
}

pub fn is(values: &Values, name: &str, value: &str) -> bool {
    values.get(name).is_some_and(|found| found == value)
}

//! What a job's arguments say about the kind of training, beyond its sizes and its layout.

use super::table::{Flag, flag};
use crate::job::{Arguments, Trainers, Workload};

/// Typed facts for cost formulas and rules, so that neither reads a flag's text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traits {
    pub objective: Objective,
    /// Where there are adapters, all other weights are frozen.
    pub adapters: Option<Adapters>,
    pub recompute_method: RecomputeMethod,
    pub activation: Activation,
    pub attention_backend: AttentionBackend,
    /// What some or all layers have in place of full softmax attention.
    pub token_mixer: Option<TokenMixer>,
    /// The tokens that a query sees, in the layers that have a window.
    pub sliding_window: Option<u32>,
    pub sample_lengths: SampleLengths,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objective {
    Pretraining,
    FineTuning,
    /// Each sample is a chosen and a rejected sequence, and a frozen reference model runs on both.
    Dpo,
    /// Another stage of post-training, such as a reward model's.
    Other,
}

/// Low-rank adapters (LoRA).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adapters {
    pub rank: u32,
    /// The linear layers that get one, such as `linear_qkv`.
    pub targets: Vec<String>,
    /// The frozen weights are held in four bits (QLoRA).
    pub quantizes_base: bool,
}

/// What `--recompute-num-layers` counts, where whole layers are recomputed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecomputeMethod {
    /// Every layer is recomputed, and only the input of each group of this many is kept.
    Uniform { group: u32 },
    /// The first layers of each chunk.
    Block,
    /// The first layers of a pipeline stage, counted over all its chunks.
    BlockByStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Gelu,
    SquaredRelu,
    SwiGlu,
    GeGlu,
}

impl Activation {
    /// A gated MLP has three matrices, and a plain one two.
    pub fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::GeGlu)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionBackend {
    /// A kernel that never holds the whole matrix of scores.
    Fused,
    Unfused,
    /// Transformer Engine chooses, and takes a fused kernel wherever it has one.
    Automatic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenMixer {
    Mamba,
    /// Such as the gated delta net of Qwen3-Next.
    LinearAttention,
    /// An indexer picks the keys that each query sees, as in DeepSeek-V3.2.
    SparseAttention,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleLengths {
    /// Every sample has the sequence length.
    Fixed,
    /// As long, but packed from documents that do not attend to each other.
    Packed,
    /// A batch is as long as its longest sample, so the data decide the work.
    Varying,
}

/// Flags that add a kind of module, or change how a layer is built, in a way that no formula follows.
const UNFAMILIAR_PARTS: [(Flag, &str); 12] = [
    (flag::ENABLE_MHC, "hyper-connections"),
    (flag::ENABLE_MHC_CONNECTIONS, "hyper-connections"),
    (flag::KV_COMPRESS, "compressed attention"),
    (flag::O_LORA_RANK, "a low-rank output of attention"),
    (flag::NUM_ZERO_EXPERTS, "experts without weights"),
    (flag::MOE_LATENT_SIZE, "experts in a latent space"),
    (flag::SHARE_KVSTATES, "keys and values that layers share"),
    (flag::HETEROGENEOUS_LAYERS_CONFIG_PATH, "layers of different sizes"),
    (flag::HETEROGENEOUS_LAYERS_CONFIG_ENCODED_JSON, "layers of different sizes"),
    (flag::DECODER_NUM_LAYERS, "an encoder and a decoder"),
    (flag::VISION_PRETRAINING, "a vision model"),
    (flag::EXPORT_KD_TEACHER_LOAD, "a teacher model"),
];

/// The packages whose layer specifications are made of the modules that the trainers' flags describe.
const TRAINER_PACKAGES: [&str; 4] = ["megatron.", "mindspeed.", "mindspeed_llm.", "local"];

impl Workload {
    /// The tokens of a sequence. A batch of unpadded samples is as long as its longest, rounded up.
    pub fn sample_tokens(&self) -> Option<u32> {
        let whole = self.model.seq_length;
        let is_unpadded = |_: &u32| self.arguments.sample_lengths() == SampleLengths::Varying;
        let Some(longest) = self.model.sample_length.filter(is_unpadded) else { return whole };
        let multiple =
            self.arguments.value_or_default(flag::PAD_TO_MULTIPLE_OF).and_then(|text| text.parse().ok());
        let padded = longest.checked_next_multiple_of(multiple.unwrap_or(1)).unwrap_or(longest);
        Some(whole.map_or(padded, |whole| padded.min(whole)))
    }
}

impl Arguments {
    /// The parts of the model that no formula follows, in words.
    pub fn unfamiliar_parts(&self) -> Vec<&'static str> {
        let is_in_use = |flag| self.value(flag).is_some_and(|value| value != "0");
        let mut parts: Vec<_> =
            UNFAMILIAR_PARTS.iter().filter(|(flag, _)| is_in_use(*flag)).map(|(_, part)| *part).collect();
        let is_foreign = |spec: &str| !TRAINER_PACKAGES.iter().any(|package| spec.starts_with(package));
        if self.value(flag::SPEC).is_some_and(is_foreign) {
            parts.push("a layer specification of its own");
        }
        if self.objective() == Objective::Other {
            parts.push("a stage of post-training other than SFT and DPO");
        }
        parts.dedup();
        parts
    }

    pub fn traits(&self) -> Traits {
        Traits {
            objective: self.objective(),
            adapters: self.adapters(),
            recompute_method: self.recompute_method(),
            activation: self.activation(),
            attention_backend: self.attention_backend(),
            token_mixer: self.token_mixer(),
            sliding_window: self.sliding_window(),
            sample_lengths: self.sample_lengths(),
        }
    }

    fn has_any(&self, flags: &[Flag]) -> bool {
        flags.iter().any(|&flag| self.has(flag))
    }

    fn objective(&self) -> Objective {
        match self.value(flag::STAGE) {
            Some("sft") => Objective::FineTuning,
            Some("dpo") => Objective::Dpo,
            Some(_) => Objective::Other,
            None if self.has(flag::PERFORM_RL_STEP) => Objective::Other,
            None if self.has_any(&[flag::SFT, flag::IS_INSTRUCTION_DATASET]) => Objective::FineTuning,
            None => Objective::Pretraining,
        }
    }

    fn adapters(&self) -> Option<Adapters> {
        let targets = self.value(flag::LORA_TARGET_MODULES).filter(|targets| !targets.is_empty())?;
        Some(Adapters {
            rank: self.value_or_default(flag::LORA_R)?.parse().ok()?,
            targets: targets.split_whitespace().map(str::to_owned).collect(),
            quantizes_base: self.has(flag::QLORA),
        })
    }

    fn recompute_method(&self) -> RecomputeMethod {
        if self.is(flag::RECOMPUTE_METHOD, "block") {
            let counts_by_stage = self.has(flag::ENABLE_RECOMPUTE_LAYERS_PER_PP_RANK);
            return if counts_by_stage { RecomputeMethod::BlockByStage } else { RecomputeMethod::Block };
        }
        let group = self.count(flag::RECOMPUTE_NUM_LAYERS).or(self.count(flag::CHECKPOINT_NUM_LAYERS));
        RecomputeMethod::Uniform { group: group.unwrap_or(1).max(1) }
    }

    pub fn activation(&self) -> Activation {
        if self.has_any(&[flag::GEGLU, flag::GELU_TANH, flag::QUICK_GEGLU]) {
            Activation::GeGlu
        } else if self.has(flag::SWIGLU) {
            Activation::SwiGlu
        } else if self.has(flag::SQUARED_RELU) {
            Activation::SquaredRelu
        } else {
            Activation::Gelu
        }
    }

    pub(super) fn attention_backend(&self) -> AttentionBackend {
        let may_be_mindspeed = self.trainers().overlaps(Trainers::MINDSPEED);
        let is_mindspeed = self.trainers().is_within(Trainers::MINDSPEED);
        let is_legacy = self.has(flag::USE_LEGACY_MODELS) || self.trainers() == Trainers::DEEPSPEED;
        let is_local = is_legacy || self.is(flag::TRANSFORMER_IMPL, "local");
        // MindSpeed switches flash attention on by itself for context parallelism.
        let splits_context = self.count(flag::CONTEXT_PARALLEL_SIZE).is_some_and(|size| size > 1);
        let asks_for_flash = self.has_any(&[flag::USE_FLASH_ATTN, flag::USE_FUSION_ATTN_V2])
            || (may_be_mindspeed && splits_context);
        // Only MindSpeed and the legacy models follow that switch, and only Transformer Engine the back end.
        match self.value(flag::ATTENTION_BACKEND) {
            _ if asks_for_flash && (is_mindspeed || is_legacy) => AttentionBackend::Fused,
            Some("unfused" | "local") => AttentionBackend::Unfused,
            _ if asks_for_flash && may_be_mindspeed => AttentionBackend::Fused,
            _ if is_local || (is_mindspeed && self.is(flag::POSITION_EMBEDDING_TYPE, "alibi")) => {
                AttentionBackend::Unfused
            }
            Some("flash" | "fused") => AttentionBackend::Fused,
            _ if asks_for_flash => AttentionBackend::Fused,
            _ => AttentionBackend::Automatic,
        }
    }

    pub(super) fn token_mixer(&self) -> Option<TokenMixer> {
        let variant = self.value(flag::EXPERIMENTAL_ATTENTION_VARIANT);
        let pattern = self.value(flag::HYBRID_LAYER_PATTERN).or(self.value(flag::HYBRID_OVERRIDE_PATTERN));
        let pattern_has = |letter| pattern.is_some_and(|pattern| pattern.contains(letter));
        let has_mamba_layers =
            pattern.is_none() && self.value(flag::SPEC).is_some_and(|spec| spec.contains("mamba"));
        let has_linear_layers = self.count(flag::FULL_ATTENTION_INTERVAL).is_some_and(|period| period > 0);
        if pattern_has('M')
            || has_mamba_layers
            || self.has_any(&[flag::HYBRID_ATTENTION_RATIO, flag::MAMBA_D_SSM])
        {
            Some(TokenMixer::Mamba)
        } else if variant == Some("dsa") || pattern_has('D') || self.has(flag::ENABLE_DSA_INDEXER) {
            Some(TokenMixer::SparseAttention)
        } else if variant.is_some() || pattern_has('G') || has_linear_layers {
            Some(TokenMixer::LinearAttention)
        } else {
            None
        }
    }

    pub(super) fn sliding_window(&self) -> Option<u32> {
        // Megatron's `--window-size` is a pair, of the tokens before and after the query.
        let pair = self.value(flag::WINDOW_SIZE).map(|pair| pair.trim_start_matches(['(', '[']));
        let before = pair.and_then(|pair| pair.split(',').next()?.trim().parse().ok());
        let flags = [flag::SLIDING_WINDOW, flag::INTERLEAVE_SLIDING_WINDOW, flag::SLIDING_WINDOW_SIZE];
        flags.into_iter().find_map(|flag| self.count(flag)).or(before)
    }

    pub fn sample_lengths(&self) -> SampleLengths {
        if self.has_any(&[flag::NO_PAD_TO_SEQ_LENGTHS, flag::VARIABLE_SEQ_LENGTHS]) {
            SampleLengths::Varying
        } else if self.has_any(&[flag::RESET_ATTENTION_MASK, flag::DATALOADER_INTER_DOCUMENT_MASKING]) {
            SampleLengths::Packed
        } else {
            SampleLengths::Fixed
        }
    }
}

//! The flags that choose a layer's kernels and modules, as far as they change what it saves for backward.

use profile_agent_core::job::{Arguments, Trainers};
use profile_agent_core::trainers::{Activation, Objective, SampleLengths, flag};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Saving {
    /// MindSpeed has its own modules for experts, latent attention and Mamba, on Ascend's kernels.
    pub is_mindspeed: bool,
    /// Gradients are reduced in place, in one buffer, as in Megatron-Core.
    pub reduces_in_place: bool,
    /// What a norm keeps, as a multiple of its input. An unfused RMSNorm also keeps a copy in fp32.
    pub norm_copies: f64,
    pub has_post_norms: bool,
    pub has_query_key_norms: bool,
    pub has_rotary_positions: bool,
    /// Ascend's fused rotation keeps its inputs.
    pub fuses_rotation: bool,
    /// The rows of a table of learned positions.
    pub learned_positions: f64,
    /// The tensors that an unfused gate keeps beyond its input and its output.
    pub gate_tensors: f64,
    /// An unfused softmax in fp32 keeps its output in fp32.
    pub has_wide_softmax: bool,
    /// Megatron's own unfused attention has one buffer for the scores, which it never frees.
    pub has_score_buffer: bool,
    pub latent_padding: LatentPadding,
    /// Grouped keys and values are repeated for every head, so that Ulysses can split them.
    pub repeats_key_values: bool,
    pub fuses_delta_rule: bool,
    pub fuses_indexer: bool,
    pub fuses_indexer_loss: bool,
    pub fuses_permutation: bool,
    /// Every rank of the experts' group gathers all the group's tokens, and picks its own from them.
    pub gathers_tokens: bool,
    pub loss: LossKind,
    /// A batch has a mask of a byte for each pair of its tokens: one for each sequence, or one for all.
    pub has_mask_a_sequence: bool,
    pub has_shared_mask: bool,
    /// The inputs of recomputed layers are split among the tensor-parallel ranks.
    pub distributes_inputs: bool,
    pub recomputed: RecomputedModules,
    /// LoRA's `--lora-modules-to-save` trains copies of these whole.
    pub trains_embedding: bool,
    pub trains_output: bool,
}

/// How MindSpeed-LLM makes latent attention's heads equally wide for its fused kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LatentPadding {
    None,
    /// All heads are padded to the widest, and that to a multiple of this.
    ToMultiple(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LossKind {
    /// Megatron's, which keeps the softmax in fp32. `--mtp-mem-efficient-logits` keeps two 16-bit tensors instead.
    Plain,
    /// Its compiled twin, which has a second tensor in fp32 for a moment.
    Compiled,
    /// Transformer Engine's, which overwrites the logits.
    InPlace,
}

/// The modules that every layer runs again in its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RecomputedModules {
    pub norms: bool,
    pub latent_projections: bool,
    pub dense_mlp: bool,
    pub expert_activations: bool,
    pub expert_layer: bool,
    /// The attention core's output goes to the host, or is computed again.
    pub attention_output: bool,
}

impl Saving {
    pub fn of(arguments: &Arguments) -> Self {
        let has = |flag| arguments.has(flag);
        let is = |flag, value| arguments.value_or_default(flag) == Some(value);
        let lists =
            |flag, word| arguments.value(flag).is_some_and(|all| all.split(' ').any(|own| own == word));
        let traits = arguments.traits();
        let is_mindspeed = arguments.trainers().is_within(Trainers::MINDSPEED);
        let is_megatron = arguments.is_whole() && arguments.trainers() != Trainers::DEEPSPEED;
        let has_unfused_norms = is_mindspeed
            && is(flag::NORMALIZATION, "RMSNorm")
            && !has(flag::USE_FUSED_RMSNORM)
            && !arguments.is(flag::TRANSFORMER_IMPL, "transformer_engine");
        let has_learned_positions = is(flag::POSITION_EMBEDDING_TYPE, "learned_absolute")
            && !has(flag::USE_ROTARY_POSITION_EMBEDDINGS);
        let is_unpacked = traits.sample_lengths != SampleLengths::Packed && !has(flag::RESET_POSITION_IDS);
        let is_tuning = matches!(traits.objective, Objective::FineTuning | Objective::Dpo);
        Self {
            is_mindspeed,
            reduces_in_place: is_mindspeed || is_megatron,
            norm_copies: if has_unfused_norms { 3.0 } else { 1.0 },
            has_post_norms: has(flag::POST_NORM),
            fuses_rotation: is_mindspeed && has(flag::USE_FUSED_ROTARY_POS_EMB),
            has_score_buffer: is(flag::TRANSFORMER_IMPL, "local"),
            has_query_key_norms: has(flag::QK_LAYERNORM),
            has_rotary_positions: is(flag::POSITION_EMBEDDING_TYPE, "rope"),
            learned_positions: arguments
                .number(flag::MAX_POSITION_EMBEDDINGS)
                .or(arguments.number(flag::SEQ_LENGTH))
                .filter(|_| has_learned_positions)
                .unwrap_or(0.0),
            gate_tensors: gate_tensors(arguments, is_mindspeed),
            has_wide_softmax: has(flag::NO_MASKED_SOFTMAX_FUSION)
                && has(flag::ATTENTION_SOFTMAX_IN_FP32)
                && (is_mindspeed || is(flag::TRANSFORMER_IMPL, "local")),
            latent_padding: latent_padding(arguments, is_mindspeed),
            repeats_key_values: has(flag::KV_HEAD_REPEAT_BEFORE_ULY_ALLTOALL),
            fuses_delta_rule: !is_mindspeed || has(flag::USE_TRITON_GDN),
            fuses_indexer: has(flag::USE_FUSED_LIGHTNING_INDEXER),
            fuses_indexer_loss: has(flag::USE_FUSED_LIGHTNING_INDEXER_LOSS)
                || has(flag::USE_FUSED_LIGHTNING_INDEXER_KL_LOSS),
            fuses_permutation: has(flag::MOE_PERMUTE_FUSION)
                || has(flag::USE_FUSED_MOE_TOKEN_PERMUTE_AND_UNPERMUTE),
            gathers_tokens: is_mindspeed && is(flag::MOE_TOKEN_DISPATCHER_TYPE, "allgather"),
            loss: loss_kind(arguments),
            has_mask_a_sequence: is_mindspeed && is_tuning && is_unpacked,
            has_shared_mask: is_mindspeed && is_unpacked && is(flag::ATTENTION_MASK_TYPE, "general"),
            distributes_inputs: has(flag::DISTRIBUTE_SAVED_ACTIVATIONS),
            recomputed: RecomputedModules::of(arguments),
            trains_embedding: lists(flag::LORA_MODULES_TO_SAVE, "word_embeddings"),
            trains_output: lists(flag::LORA_MODULES_TO_SAVE, "output_layer"),
        }
    }
}

impl RecomputedModules {
    fn of(arguments: &Arguments) -> Self {
        let is_selective = arguments.is(flag::RECOMPUTE_GRANULARITY, "selective");
        let listed = arguments.value(flag::RECOMPUTE_MODULES).filter(|_| is_selective).unwrap_or_default();
        let lists = |module| listed.split(' ').any(|own| own == module);
        Self {
            norms: lists("layernorm"),
            latent_projections: lists("mla_up_proj")
                || arguments.has(flag::RECOMPUTE_MLA_UP_PROJ)
                || arguments.has(flag::MLA_ZERO_MEMORY),
            dense_mlp: lists("mlp"),
            expert_activations: lists("moe_act"),
            expert_layer: lists("moe") || arguments.has(flag::MOE_LAYER_RECOMPUTE),
            attention_output: arguments.has(flag::MLA_SWAP_CORE_ATTN_OUT)
                || arguments.has(flag::MLA_ZERO_MEMORY),
        }
    }
}

fn gate_tensors(arguments: &Arguments, is_mindspeed: bool) -> f64 {
    let is_unfused_swiglu =
        arguments.has(flag::NO_BIAS_SWIGLU_FUSION) && !arguments.has(flag::USE_FUSED_SWIGLU);
    match arguments.activation() {
        // MindSpeed-LLM writes this one out, and keeps the tanh and a factor too.
        Activation::GeGlu if arguments.has(flag::GELU_TANH) => 3.0,
        Activation::GeGlu if is_mindspeed => 1.0,
        Activation::SwiGlu if is_unfused_swiglu => 1.0,
        _ => 0.0,
    }
}

fn latent_padding(arguments: &Arguments, is_mindspeed: bool) -> LatentPadding {
    if !is_mindspeed || arguments.has(flag::MLA_FA_WITHOUT_PAD) || arguments.has(flag::MLA_FA_DIVIDE_QK) {
        return LatentPadding::None;
    }
    let multiple = arguments.value_or_default(flag::PADDED_BASE_LENGTH).and_then(|text| text.parse().ok());
    let is_rounded = |multiple: &f64| *multiple >= 1.0 && !arguments.is(flag::SHAPE_ORDER, "BNSD");
    LatentPadding::ToMultiple(multiple.filter(is_rounded).unwrap_or(1.0))
}

fn loss_kind(arguments: &Arguments) -> LossKind {
    if !arguments.has(flag::CROSS_ENTROPY_LOSS_FUSION) {
        LossKind::Plain
    } else if arguments.is(flag::CROSS_ENTROPY_FUSION_IMPL, "te") {
        LossKind::InPlace
    } else {
        LossKind::Compiled
    }
}

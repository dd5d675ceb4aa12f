//! Layouts that a trainer refuses, or dies under, and that no change of a tuning flag would mend.
//!
//! A size that is unknown breaks no rule.

use super::context::{self, ContextAlgorithm, KV_ALL_GATHER, RING};
use super::draft::Draft;
use super::original::{LLM, MINDSPEED_ALONE, NEWEST_MEGATRON, ON_MEGATRON_012};
use super::{experts, needs};
use crate::job::{Illegal, Layout, Trainer, Trainers, require};
use crate::trainers::table::{Flag, flag};

type Check = fn(&Draft) -> Result<(), Illegal>;

/// What every trainer asks.
const COMMON: &[Check] =
    &[sharded_sizes, sequence, expert_grid, micro_batches, batch_schedule, sharded_data_parallel];

/// What only some ask. These look at neither the cluster nor the global batch, so a job's own layout can
/// be put to them to tell its trainer, even when it is planned for other devices.
const PARTICULAR: &[(Trainers, Check)] = &[
    (ON_MEGATRON_012, whole_query_groups),
    (Trainers::DEEPSPEED, whole_query_groups),
    (ON_MEGATRON_012, megatron_012),
    (Trainers::of(&[Trainer::Megatron012, Trainer::MindSpeed]), megatron_012_without_llm),
    (NEWEST_MEGATRON, newest_megatron),
    (Trainers::MEGATRON, transformer_engine),
    (Trainers::MINDSPEED, mindspeed),
    (MINDSPEED_ALONE, mindspeed_without_llm),
    (LLM, mindspeed_llm),
    (Trainers::DEEPSPEED, deepspeed),
];

/// The rules that hold in every release, and so even for a job's own layout.
pub(super) fn check_sizes(draft: &Draft) -> Result<(), Illegal> {
    let (model, Layout { tp, ep, .. }) = (&draft.job().model, &draft.layout);
    let shards_unevenly = draft.has(flag::UNALIGNED_LINEAR) || draft.has(flag::TP_2D);
    if let Some(heads) = model.num_attention_heads.filter(|_| !shards_unevenly) {
        require!(heads.is_multiple_of(*tp), "tp {tp} does not divide {heads} attention heads");
    }
    match model.num_experts.filter(|&experts| experts > 0) {
        Some(experts) => require!(experts.is_multiple_of(*ep), "ep {ep} does not divide {experts} experts"),
        None => require!(*ep == 1, "ep {ep} needs a model with experts"),
    }
    Ok(())
}

pub(super) fn check(draft: &Draft, trainers: Trainers) -> Result<(), Illegal> {
    COMMON.iter().try_for_each(|check| check(draft))?;
    check_particular(draft, trainers)
}

pub(super) fn check_particular(draft: &Draft, trainers: Trainers) -> Result<(), Illegal> {
    let mut applying = PARTICULAR.iter().filter(|(asking, _)| asking.overlaps(trainers));
    applying.try_for_each(|(_, check)| check(draft))
}

fn excludes(draft: &Draft, flag: Flag, is_used: bool, technique: &str) -> Result<(), Illegal> {
    require!(!(is_used && draft.has(flag)), "{flag} excludes {technique}");
    Ok(())
}

fn sharded_sizes(draft: &Draft) -> Result<(), Illegal> {
    let (model, tp) = (&draft.job().model, draft.layout.tp);
    if tp == 1 || draft.has(flag::TP_2D) {
        return Ok(());
    }
    if draft.has(flag::UNALIGNED_LINEAR) {
        let groups = model.num_query_groups.or(model.num_attention_heads).unwrap_or(tp);
        require!(tp <= groups, "tp {tp} is more than the {groups} query groups");
        return Ok(());
    }
    for (size, name) in [
        (model.num_attention_heads, "attention heads"),
        (model.ffn_hidden_size, "feed-forward units"),
        (model.moe_shared_ffn_hidden_size, "units of the shared experts"),
        (draft.count(flag::PADDED_VOCAB_SIZE), "words of the padded vocabulary"),
        (draft.count(flag::O_GROUPS), "groups of the output projection"),
        (draft.count(flag::MAMBA_NUM_GROUPS), "groups of Mamba's state"),
    ] {
        let size = size.unwrap_or(tp);
        require!(size.is_multiple_of(tp), "tp {tp} does not divide {size} {name}");
    }
    Ok(())
}

fn sequence(draft: &Draft) -> Result<(), Illegal> {
    let (model, &Layout { tp, cp, sp, .. }) = (&draft.job().model, &draft.layout);
    if let Some(length) = model.seq_length {
        require!(
            !sp || length.is_multiple_of(tp * cp),
            "with sp, tp {tp} × cp {cp} must divide the sequence of {length}"
        );
        require!(
            cp == 1 || length.is_multiple_of(2 * cp),
            "2 × cp {cp} does not divide the sequence of {length}"
        );
    }
    if cp == 1 {
        return Ok(());
    }
    // MindSpeed switches its fused attention on for context parallelism.
    let is_fused = model.flash_attention != Some(false)
        || draft.trainers().is_within(Trainers::MINDSPEED | Trainers::DEEPSPEED);
    require!(is_fused, "cp {cp} needs flash attention");
    excludes(draft, flag::USE_LEGACY_MODELS, true, "context parallelism")?;
    let algorithm = ContextAlgorithm::of_draft(draft);
    if let ContextAlgorithm::Hybrid(size) = algorithm {
        require!(
            size < cp && cp.is_multiple_of(size),
            "the Ulysses degree {size} must divide cp {cp} and be smaller"
        );
    }
    let (size, heads) = (algorithm.ulysses_size(cp), model.num_attention_heads.unwrap_or(0));
    require!(
        size == 1 || draft.has(flag::TP_2D) || context::shares_heads(draft, size),
        "tp {tp} × Ulysses size {size} does not divide {heads} attention heads"
    );
    Ok(())
}

fn expert_grid(draft: &Draft) -> Result<(), Illegal> {
    let &Layout { tp, sp, .. } = &draft.layout;
    experts::check_size(draft, draft.expert_tp)?;
    let has_experts = draft.job().model.num_experts.is_some_and(|experts| experts > 0);
    require!(
        !has_experts || tp == 1 || sp || draft.trainers() == Trainers::DEEPSPEED,
        "experts with tp {tp} need sp"
    );
    Ok(())
}

fn micro_batches(draft: &Draft) -> Result<(), Illegal> {
    let (pp, micro_batches) = (draft.layout.pp, draft.micro_batches());
    require!(
        draft.layout.vpp == 1 || needs::groups_fit(draft),
        "with vpp, pp {pp} must divide the {micro_batches} micro-batches"
    );
    Ok(())
}

/// Every batch size that the training passes through must be whole micro-batches on each replica.
fn batch_schedule(draft: &Draft) -> Result<(), Illegal> {
    let &Layout { dp, mbs, .. } = &draft.layout;
    let ramp =
        draft.value(flag::RAMPUP_BATCH_SIZE).into_iter().flat_map(|ramp| ramp.split_whitespace().take(2));
    let steps =
        draft.value(flag::STEP_BATCH_SIZE_SCHEDULE).into_iter().flat_map(|steps| steps.split([' ', ',']));
    let steps = steps.filter_map(|step| Some(step.split_once(':')?.1));
    if draft.has(flag::DECREASE_BATCH_SIZE_IF_NEEDED) {
        return Ok(());
    }
    for size in ramp.chain(steps).filter_map(|size| size.parse::<u32>().ok()) {
        require!(
            size.is_multiple_of(dp * mbs),
            "dp {dp} × mbs {mbs} does not divide {size}, a step of the batch size's schedule"
        );
    }
    Ok(())
}

fn sharded_data_parallel(draft: &Draft) -> Result<(), Illegal> {
    let &Layout { tp, pp, ep, dist_opt, .. } = &draft.layout;
    excludes(
        draft,
        flag::USE_TORCH_FSDP2,
        pp > 1 || ep > 1 || dist_opt,
        "pp, ep and the distributed optimizer",
    )?;
    require!(
        !draft.is(flag::CKPT_FORMAT, "torch_dcp") || (tp, pp) == (1, 1),
        "the checkpoint format torch_dcp excludes tp and pp"
    );
    let had_dist_opt = draft.original.has(flag::USE_DISTRIBUTED_OPTIMIZER);
    require!(
        dist_opt == had_dist_opt || !draft.has(flag::USE_MEGATRON_FSDP),
        "under Megatron's own FSDP, the distributed optimizer must stay as it is"
    );
    Ok(())
}

fn whole_query_groups(draft: &Draft) -> Result<(), Illegal> {
    let tp = draft.layout.tp;
    let groups = draft.job().model.num_query_groups.unwrap_or(tp);
    let shards_unevenly = draft.has(flag::UNALIGNED_LINEAR) || draft.has(flag::TP_2D);
    require!(shards_unevenly || groups.is_multiple_of(tp), "tp {tp} does not divide {groups} query groups");
    Ok(())
}

fn megatron_012(draft: &Draft) -> Result<(), Illegal> {
    let &Layout { ep, pp, .. } = &draft.layout;
    excludes(draft, flag::FP16, ep > 1, "expert parallelism in Megatron-LM 0.12")?;
    let states_both_ends = draft.has(flag::DECODER_FIRST_PIPELINE_NUM_LAYERS)
        && draft.has(flag::DECODER_LAST_PIPELINE_NUM_LAYERS);
    require!(pp > 2 || !states_both_ends, "Megatron-LM 0.12 takes the layers of only one of two stages");
    Ok(())
}

/// MindSpeed-LLM hides these settings from Megatron's checks.
fn megatron_012_without_llm(draft: &Draft) -> Result<(), Illegal> {
    let predicts = draft.count(flag::MTP_NUM_LAYERS).is_some_and(|layers| layers > 0);
    require!(!predicts || draft.layout.cp == 1, "multi-token prediction excludes cp in Megatron-LM 0.12");
    interleaves_two_stages(draft)
}

fn interleaves_two_stages(draft: &Draft) -> Result<(), Illegal> {
    let is_interleaved_pair = draft.layout.vpp > 1 && draft.layout.pp == 2;
    require!(
        !(is_interleaved_pair && draft.has(flag::NO_OVERLAP_P2P_COMMUNICATION)),
        "vpp with {} needs pp above 2",
        flag::NO_OVERLAP_P2P_COMMUNICATION
    );
    Ok(())
}

fn newest_megatron(draft: &Draft) -> Result<(), Illegal> {
    let (model, &Layout { tp, cp, pp, recompute, .. }) = (&draft.job().model, &draft.layout);
    // Since 0.16, several devices can share one query group.
    let groups = model.num_query_groups.unwrap_or(tp);
    require!(
        groups.is_multiple_of(tp) || tp.is_multiple_of(groups) || draft.has(flag::UNALIGNED_LINEAR),
        "tp {tp} does not divide {groups} query groups, and is no multiple of them"
    );
    for flag in [flag::LINEAR_NUM_KEY_HEADS, flag::LINEAR_NUM_VALUE_HEADS] {
        let heads = draft.count(flag).unwrap_or(tp * cp);
        require!(heads.is_multiple_of(tp * cp), "tp {tp} × cp {cp} does not divide {flag} {heads}");
    }
    let shards = draft.count(flag::TENSOR_PARALLEL_NUM_WEIGHT_SHARDS).unwrap_or(tp);
    require!(shards.is_multiple_of(tp), "tp {tp} does not divide the {shards} shards of each weight");
    let has_biased_experts = model.num_experts.is_some()
        && draft.original.layout.is_some()
        && !draft.has(flag::DISABLE_BIAS_LINEAR);
    require!(
        !(has_biased_experts && draft.trainers() == NEWEST_MEGATRON) || draft.expert_tp == 1,
        "experts with a bias cannot be sharded by tp"
    );
    let gathers = matches!(draft.value(flag::CP_COMM_TYPE), Some("allgather" | "all_gather"));
    require!(
        cp == 1 || gathers || !draft.is(flag::EXPERIMENTAL_ATTENTION_VARIANT, "dsa"),
        "sparse attention with cp needs {} allgather",
        flag::CP_COMM_TYPE
    );
    excludes(draft, flag::ENABLE_MHC_CONNECTIONS, pp > 1 || recompute.is_whole(), "pp and full recompute")?;
    excludes(draft, flag::HYBRID_CONTEXT_PARALLEL, pp > 1, "a pipeline")?;
    excludes(draft, flag::BATCH_INVARIANT_MODE, cp > 1, "context parallelism")?;
    interleaves_two_stages(draft)
}

/// Under Megatron-LM, context parallelism is Transformer Engine's.
fn transformer_engine(draft: &Draft) -> Result<(), Illegal> {
    let cp = draft.layout.cp;
    if cp == 1 {
        return Ok(());
    }
    require!(!draft.is(flag::TRANSFORMER_IMPL, "local"), "cp {cp} needs Transformer Engine's attention");
    let sees_whole_sequence =
        matches!(draft.value(flag::CP_COMM_TYPE), Some("a2a" | "allgather" | "all_gather"));
    excludes(draft, flag::WINDOW_SIZE, !sees_whole_sequence, "context parallelism in a ring")
}

fn mindspeed(draft: &Draft) -> Result<(), Illegal> {
    let &Layout { cp, ep, .. } = &draft.layout;
    require!(ep > 1 || !draft.has(flag::FIX_ROUTER), "{} needs ep above 1", flag::FIX_ROUTER);
    if cp == 1 || !draft.trainers().is_within(Trainers::MINDSPEED) {
        return Ok(());
    }
    let algorithm = draft.value(flag::CONTEXT_PARALLEL_ALGO).unwrap_or(RING);
    let possible = context::algorithms_for_model(draft);
    require!(
        possible.is_empty() || possible.contains(&algorithm),
        "this model cannot run cp under {algorithm}"
    );
    require!(algorithm != KV_ALL_GATHER || has_causal_mask(draft), "{algorithm} needs a causal mask");
    Ok(())
}

fn has_causal_mask(draft: &Draft) -> bool {
    !draft.is(flag::ATTENTION_MASK_TYPE, "general")
}

/// With context parallelism, packed samples under a causal mask are padded, and so vary in length.
fn packs_with_context(draft: &Draft) -> bool {
    draft.layout.cp > 1 && draft.has(flag::RESET_ATTENTION_MASK) && has_causal_mask(draft)
}

fn mindspeed_without_llm(draft: &Draft) -> Result<(), Illegal> {
    if draft.layout.cp == 1 || draft.original.is_of_unknown_trainer() {
        return Ok(());
    }
    let is_ring = draft.value(flag::CONTEXT_PARALLEL_ALGO).is_none_or(|algorithm| algorithm == RING);
    let fuses_alibi = is_ring && draft.is(flag::ALIBI_FUSION_ATTN_TYPE, "2") && has_causal_mask(draft);
    require!(
        fuses_alibi || !draft.is(flag::POSITION_EMBEDDING_TYPE, "alibi"),
        "ALiBi with cp needs {RING}, a causal mask and {} 2",
        flag::ALIBI_FUSION_ATTN_TYPE
    );
    require!(
        !packs_with_context(draft) || draft.has(flag::VARIABLE_SEQ_LENGTHS),
        "{} with cp needs {}",
        flag::RESET_ATTENTION_MASK,
        flag::VARIABLE_SEQ_LENGTHS
    );
    Ok(())
}

fn mindspeed_llm(draft: &Draft) -> Result<(), Illegal> {
    let (original, &Layout { tp, cp, ep, pp, dist_opt, .. }) = (draft.original, &draft.layout);
    let has_linear_attention =
        original.has_spec("qwen3_next_spec") || draft.count(flag::FULL_ATTENTION_INTERVAL) > Some(1);
    require!(
        !has_linear_attention || (tp, cp) == (1, 1),
        "MindSpeed-LLM's gated delta net needs tp 1 and cp 1"
    );
    require!(!original.has_spec("minimax_spec") || tp == 1, "MindSpeed-LLM's MiniMax needs tp 1");
    if draft.is(flag::MOE_ROUTER_LOAD_BALANCING_TYPE, "group_limited_greedy") {
        let groups = draft.count(flag::MOE_ROUTER_GROUP_TOPK).unwrap_or(0);
        require!(
            ep > groups,
            "group_limited_greedy needs ep above the {groups} groups that a token may reach"
        );
    }
    excludes(draft, flag::USE_GLOBAL_AUX_LOSS, pp > 1, "a pipeline")?;
    excludes(
        draft,
        flag::ENABLE_ELASTIC_TRAINING,
        ep > 1 || cp > 1 || !dist_opt,
        "ep, cp and an unsharded optimizer",
    )?;
    // It hides virtual stages at pp 2 from Megatron's check only where the length of a chunk states them.
    if !draft.has(flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE) {
        interleaves_two_stages(draft)?;
    }
    if cp == 1 {
        return Ok(());
    }
    require!(!draft.is(flag::POSITION_EMBEDDING_TYPE, "alibi"), "ALiBi excludes cp in MindSpeed-LLM");
    let length = draft.job().model.seq_length.unwrap_or(u32::MAX);
    // The interleaved window passes the trainer's checks, but it lives in a mask that cp does not use.
    for flag in [flag::SLIDING_WINDOW, flag::INTERLEAVE_SLIDING_WINDOW] {
        excludes(
            draft,
            flag,
            draft.count(flag).is_some_and(|window| window < length),
            "context parallelism",
        )?;
    }
    let is_ring = draft.value(flag::CONTEXT_PARALLEL_ALGO).is_none_or(|algorithm| algorithm == RING);
    require!(
        !packs_with_context(draft) || is_ring || draft.has(flag::NO_PAD_TO_SEQ_LENGTHS),
        "{} with cp needs {RING}, {} general or {}",
        flag::RESET_ATTENTION_MASK,
        flag::ATTENTION_MASK_TYPE,
        flag::NO_PAD_TO_SEQ_LENGTHS
    );
    Ok(())
}

fn deepspeed(draft: &Draft) -> Result<(), Illegal> {
    let (own, layout) = (draft.original.layout.clone().unwrap_or_default(), &draft.layout);
    let &Layout { tp, cp, pp, vpp, ep, dp, .. } = layout;
    // Its own kind of sequence parallelism needs a model that is built without the pipeline engine.
    require!(
        cp == 1 || (own.cp > 1 && (tp, pp) == (1, 1)),
        "Megatron-DeepSpeed has no context parallelism, but for {} in a job that already uses it, without tp or pp",
        flag::DS_SEQUENCE_PARALLEL_SIZE
    );
    require!(vpp == 1 || pp > 2, "in Megatron-DeepSpeed, vpp needs pp above 2");
    if !draft.has(flag::DEEPSPEED) {
        return Ok(());
    }
    require!(vpp == 1, "DeepSpeed's pipeline engine has no virtual stages");
    require!(pp == 1 || draft.count(flag::ZERO_STAGE) < Some(2), "ZeRO stages 2 and 3 exclude a pipeline");
    let has_experts = draft.job().model.num_experts.is_some_and(|experts| experts > 1);
    require!(pp == 1 || !has_experts, "DeepSpeed's experts exclude a pipeline");
    require!(
        ep == own.ep || (dp * tp / draft.expert_tp).is_multiple_of(ep),
        "ep {ep} does not divide dp {dp}"
    );
    require!(
        layout.recompute.count().is_none() || draft.has(flag::NO_PIPELINE_PARALLEL),
        "DeepSpeed's pipeline engine recomputes every layer or none"
    );
    Ok(())
}

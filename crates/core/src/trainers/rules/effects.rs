//! What a new layout does to the routing, the loss and a checkpoint.

use super::change::Change;
use super::draft::Draft;
use super::original::NEWEST_MEGATRON;
use crate::job::{Layout, Trainers};
use crate::trainers::table::flag;

/// Pins what the trainer would take from the layout, and records what cannot be pinned.
pub(super) fn keep_routing(draft: &mut Draft) {
    let Some(own) = draft.original.layout.as_ref() else { return };
    if draft.job().model.num_experts.is_none_or(|experts| experts < 2) {
        return;
    }
    let limits_groups = draft.has(flag::MOE_ROUTER_GROUP_TOPK) && !draft.has(flag::MOE_ROUTER_NUM_GROUPS);
    if limits_groups && own.ep != draft.layout.ep {
        let reason = "left out it is ep, and another number of groups would route differently";
        draft.set(flag::MOE_ROUTER_NUM_GROUPS, own.ep, reason);
    }
    // The router sees one micro-batch of one device's part of the sequence.
    let routed_together = |layout: &Layout| (layout.mbs, layout.cp, if layout.sp { layout.tp } else { 1 });
    if let Some(cause) = competition(draft).filter(|_| routed_together(own) != routed_together(&draft.layout))
    {
        draft.changes.push(Change::Routing(format!(
            "{cause} the tokens that a device routes together, and the micro-batch, cp or sp now gives it others"
        )));
    }
}

/// DeepSpeed takes the flag and ignores it, so the memory that it seems to save would not be saved.
pub(super) fn doubt_distributed_optimizer(draft: &mut Draft) {
    let was_on = draft.original.has(flag::USE_DISTRIBUTED_OPTIMIZER);
    if draft.has(flag::DEEPSPEED) && draft.layout.dist_opt != was_on {
        draft.changes.push(Change::Assumption(format!(
            "under DeepSpeed, {} does nothing: the ZeRO stage decides how the optimizer is sharded",
            flag::USE_DISTRIBUTED_OPTIMIZER
        )));
    }
}

/// Why a token's experts depend on the other tokens beside it, if they do.
fn competition(draft: &Draft) -> Option<&'static str> {
    let has_capacity = match draft.trainers() == Trainers::DEEPSPEED {
        true => !draft.has(flag::DISABLE_MOE_TOKEN_DROPPING),
        false => draft.value(flag::MOE_EXPERT_CAPACITY_FACTOR).is_some_and(|factor| !factor.starts_with('-')),
    };
    if has_capacity {
        return Some("an expert's capacity, and so which tokens it drops, follows");
    }
    draft.is(flag::MOE_ROUTER_LOAD_BALANCING_TYPE, "sinkhorn").then_some("Sinkhorn routing balances")
}

pub(super) fn on_loss(draft: &Draft) -> Vec<Change> {
    let Some(own) = draft.original.layout.as_ref().filter(|own| own.mbs != draft.layout.mbs) else {
        return Vec::new();
    };
    let (old, new) = (own.mbs, draft.layout.mbs);
    let mut changes = Vec::new();
    let masks = [flag::IS_INSTRUCTION_DATASET, flag::SFT, flag::EOD_MASK_LOSS];
    let masks_tokens = draft.is(flag::STAGE, "sft") || masks.into_iter().any(|flag| draft.has(flag));
    if masks_tokens && !draft.is(flag::STAGE, "dpo") && !draft.has(flag::CALCULATE_PER_TOKEN_LOSS) {
        changes.push(Change::Loss(format!(
            "without {}, each micro-batch counts alike however many of its tokens are trained on, so a \
             micro-batch size of {new} weights the samples differently from {old}",
            flag::CALCULATE_PER_TOKEN_LOSS
        )));
    }
    let balancing = draft.value(flag::MOE_ROUTER_LOAD_BALANCING_TYPE).unwrap_or("aux_loss");
    let is_by_micro_batch = balancing.split_whitespace().any(|kind| {
        kind == "aux_loss"
            || (!draft.has(flag::SEQ_AUX)
                && ["softmax_topk", "group_limited_greedy", "pai_megatron_aux_loss"].contains(&kind))
    });
    let coefficients = draft.value(flag::MOE_AUX_LOSS_COEFF).into_iter().flat_map(str::split_whitespace);
    let is_weighted =
        coefficients.filter_map(|text| text.parse::<f64>().ok()).any(|coefficient| coefficient > 0.0);
    if is_by_micro_batch && is_weighted && draft.job().model.num_experts.is_some() {
        changes.push(Change::Loss(format!(
            "the experts' balancing loss is taken over a micro-batch, whose size goes from {old} to {new}"
        )));
    }
    changes
}

pub(super) fn on_checkpoint(draft: &Draft) -> Option<Change> {
    let path = draft.value(flag::LOAD).or(draft.value(flag::PRETRAINED_CHECKPOINT))?;
    let checkpoint = format!("the checkpoint {path}").trim_end().to_owned();
    let (own, new) = (draft.original.layout.as_ref()?, &draft.layout);
    let has_same_stages = draft.original.stages.as_ref().is_some_and(|old| {
        let new = draft.stages();
        (&old.chunks, &old.noop, old.pp, old.is_folded)
            == (&new.chunks, &new.noop, new.pp, draft.has(flag::SCHEDULES_METHOD))
    });
    let sharding = [flag::TP_2D, flag::MOE_TP_EXTEND_EP];
    let has_same_weights = has_same_stages
        && (own.tp, own.ep, draft.job().expert_tp(own)) == (new.tp, new.ep, draft.expert_tp)
        && sharding.into_iter().all(|flag| draft.has(flag) == draft.original.has(flag));
    let loads_optimizer = !draft.has(flag::NO_LOAD_OPTIM) && !draft.has(flag::FINETUNE);
    let is_distributed = match draft.value(flag::CKPT_FORMAT) {
        Some(format) => format != "torch",
        None => draft.trainers().is_within(Trainers::MEGATRON),
    };
    // Today's Megatron-LM saves the sharded optimizer in a form that only dp may change under.
    let optimizer_is_tied = own.dist_opt
        && loads_optimizer
        && draft.trainers().overlaps(NEWEST_MEGATRON)
        && !draft.has(flag::DIST_CKPT_OPTIM_FULLY_RESHARDABLE);

    Some(Change::Checkpoint(if has_same_weights {
        if !loads_optimizer || (own.dist_opt, own.cp) == (new.dist_opt, new.cp) {
            return None;
        }
        format!("the optimizer state in {checkpoint} may not load under the new layout")
    } else if draft.has(flag::ENABLE_HF2MG_CONVERT) {
        format!(
            "the trainer converts {checkpoint} for the new layout as it starts, if that is a Hugging Face one; \
             what it saved under the old layout cannot be resumed"
        )
    } else if !is_distributed {
        format!("{checkpoint} is split for the old layout, and must be converted for the new one")
    } else if optimizer_is_tied {
        format!(
            "the weights in {checkpoint} are resharded as they load, but today's Megatron-LM reshards the \
             optimizer state only if it was saved with {}; else give {}",
            flag::DIST_CKPT_OPTIM_FULLY_RESHARDABLE,
            flag::NO_LOAD_OPTIM
        )
    } else {
        format!(
            "{checkpoint} was saved under the old layout: a distributed format is resharded as it loads, and one \
             in the `torch` format must be converted first"
        )
    }))
}

//! What a new layout does to the routing and the loss.

use super::change::Change;
use super::draft::Draft;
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

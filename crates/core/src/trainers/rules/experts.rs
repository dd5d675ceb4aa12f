//! The tensor-parallel size of the experts.

use super::change::Change;
use super::draft::Draft;
use crate::job::{Illegal, Layout, Workload, require};
use crate::trainers::table::flag;

impl Workload {
    /// The tensor-parallel size of the experts. The rules, the search and the cost model all ask here.
    pub fn expert_tp(&self, layout: &Layout) -> u32 {
        layout.etp.or(self.arguments.expert_tp()).unwrap_or(layout.tp)
    }
}

/// A size that the job states stays for as long as it can. One that was asked for is never replaced.
pub(super) fn adjust(draft: &mut Draft) {
    let Layout { tp, ep, .. } = draft.layout;
    let experts = draft.job().model.num_experts.unwrap_or(0);
    if !experts.is_multiple_of(tp.saturating_mul(ep)) {
        draft.drop(flag::MOE_TP_EXTEND_EP, "it needs tp × ep to divide the experts");
    }
    if !draft.has(flag::EXPERT_TENSOR_PARALLEL_SIZE) {
        return;
    }
    let Err(rule) = check_size(draft, draft.own_expert_tp()) else { return };
    if draft.is_expert_tp_asked_for {
        // A search passes on the size that it settled on, and the user is still told why the old one went.
        let (flag, value) = (flag::EXPERT_TENSOR_PARALLEL_SIZE, draft.expert_tp.to_string());
        draft.changes.push(Change::Set { flag, value, reason: rule.0.into() });
    } else if let Some(size) = [1, tp].into_iter().find(|size| check_size(draft, *size).is_ok()) {
        draft.expert_tp = size;
        draft.layout.etp = draft.layout.etp.and(Some(size));
        draft.set(flag::EXPERT_TENSOR_PARALLEL_SIZE, size, rule.0);
    }
}

/// Whether the experts can be sharded over `size` devices.
pub(super) fn check_size(draft: &Draft, size: u32) -> Result<(), Illegal> {
    let Layout { tp, ep, pp, .. } = draft.layout;
    let (model, devices) = (&draft.job().model, draft.job().cluster.devices);
    require!(
        devices.is_multiple_of(size.saturating_mul(ep).saturating_mul(pp)),
        "the experts' tp {size} × ep {ep} × pp {pp} does not divide {devices} devices"
    );
    if model.num_experts.is_none() {
        return Ok(());
    }
    require!(
        size == draft.own_expert_tp()
            || flag::EXPERT_TENSOR_PARALLEL_SIZE.spelling(draft.trainers()).is_some(),
        "this trainer has no {}, so the experts' tp stays {}",
        flag::EXPERT_TENSOR_PARALLEL_SIZE,
        draft.own_expert_tp()
    );
    if let Some(width) = model.moe_ffn_hidden_size.filter(|_| !draft.has(flag::MOE_TP_EXTEND_EP)) {
        require!(width.is_multiple_of(size), "tp {size} does not divide an expert's {width} units");
    }
    require!(
        size == tp || !draft.is(flag::MOE_TOKEN_DISPATCHER_TYPE, "alltoall_seq"),
        "the dispatcher alltoall_seq needs the experts' tp {size} to be tp {tp}"
    );
    if draft.has(flag::ENABLE_HF2MG_CONVERT) || draft.has(flag::ENABLE_MG2HF_CONVERT) {
        require!(
            size == 1 || size == tp,
            "the checkpoint converter needs the experts' tp {size} to be 1 or tp {tp}"
        );
        require!(
            size > 1 || tp.is_multiple_of(ep) || ep.is_multiple_of(tp),
            "with whole experts, the checkpoint converter needs one of tp {tp} and ep {ep} to divide the other"
        );
        require!(
            size > 1 || !draft.has(flag::MOE_TP_EXTEND_EP) || tp == 1,
            "the checkpoint converter refuses {} with whole experts",
            flag::MOE_TP_EXTEND_EP
        );
    }
    Ok(())
}

//! What a device holds beside its allocator. On an NPU most of that is HCCL's, and depends on the layout.

use profile_agent_core::capture::Need;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::profile::median;
use profile_agent_core::trainers::ContextAlgorithm;
use profile_agent_core::units::{GIB, MIB};

use super::placement::StagePlacement;
use super::prepared_run::PreparedRun;
use crate::cost::{Evidence, Ground};

/// The size of a communicator's buffers where `HCCL_BUFFSIZE` is not set.
const USUAL_BUFFER_BYTES: f64 = 200.0 * MIB;
/// torch_npu makes a communicator with buffers of this size for each pair of ranks that send to each other.
const PAIR_BUFFER_BYTES: f64 = 20.0 * MIB;
/// A communicator has one buffer to send and one to receive.
const BUFFERS: f64 = 2.0;

/// The runtime's context and the buffers of its communicators, where nothing tells them.
pub fn typical_outside_bytes(kind: DeviceKind) -> f64 {
    if kind == DeviceKind::Cpu { 0.0 } else { 3.0 * GIB }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OutsideMemory {
    /// What every layout has.
    fixed_bytes: f64,
    /// `None` where the communicators are not HCCL's. They are then part of what is fixed.
    buffer_bytes: Option<f64>,
}

impl OutsideMemory {
    /// Goes by what trials held; without any, by what solo runs or rehearsals set aside.
    pub fn fit(evidence: &Evidence, runs: &[PreparedRun]) -> Self {
        let assumed = match evidence.hardware.kind() {
            DeviceKind::Npu => Self {
                fixed_bytes: (Need::RUNTIME_BYTES + Need::LEAST_MARGIN_BYTES) as f64,
                buffer_bytes: Some(evidence.hccl_buffer_bytes.unwrap_or(USUAL_BUFFER_BYTES)),
            },
            kind => Self { fixed_bytes: typical_outside_bytes(kind), buffer_bytes: None },
        };
        let beside_hccl = |prepared: &PreparedRun| {
            Some(prepared.run.outside_bytes? - assumed.hccl_bytes(&prepared.placement()))
        };
        let median_on = |ground: Ground| {
            median(runs.iter().filter(|prepared| prepared.run.ground == ground).filter_map(beside_hccl))
        };
        let shown = [Ground::Trial, Ground::Solo, Ground::Rehearsal].into_iter().find_map(median_on);
        Self { fixed_bytes: shown.unwrap_or(assumed.fixed_bytes), ..assumed }
    }

    pub fn bytes(&self, placement: &StagePlacement) -> f64 {
        // The fixed part is negative where runs held less than the formula gives their communicators.
        (self.fixed_bytes + self.hccl_bytes(placement)).max(0.0)
    }

    fn hccl_bytes(&self, placement: &StagePlacement) -> f64 {
        let Some(buffer_bytes) = self.buffer_bytes else { return 0.0 };
        BUFFERS
            * (f64::from(groups(placement)) * buffer_bytes + f64::from(pairs(placement)) * PAIR_BUFFER_BYTES)
    }
}

/// The process groups that the busiest stage of a Megatron job uses. HCCL gives no buffers to a group of one.
fn groups(placement: &StagePlacement) -> u32 {
    let (layout, model) = (placement.layout, &placement.costs.model);
    let with_peers = |sizes: &[u32]| sizes.iter().map(|size| u32::from(*size > 1)).sum::<u32>();
    let everyone = placement.workload.cluster.devices;
    let one_replica = layout.tp * layout.pp;
    let mut count =
        with_peers(&[everyone, layout.tp, layout.cp, layout.dp, placement.dense_replicas(), one_replica]);
    let shares_embedding = model.tied || model.prediction_layers > 0.0;
    count += u32::from(shares_embedding && layout.pp > 1);
    count += u32::from(layout.cp > 1 && matches!(model.options.context, ContextAlgorithm::Hybrid(_)));
    let Some(experts) = &model.experts else { return count };
    // The router's losses are summed over the parts of a sequence, and logged across the stages.
    count += with_peers(&[layout.tp * layout.cp, layout.pp]);
    count += with_peers(&[placement.expert_shards(), placement.expert_replicas()]);
    // These two dispatchers exchange tokens among all the shards at once.
    if !experts.are_whole && !model.saving.gathers_tokens {
        count += with_peers(&[layout.ep, placement.costs.expert_tp]);
    }
    count
}

/// The neighbours of a rank in the pipeline, and in a ring of context parallelism.
fn pairs(placement: &StagePlacement) -> u32 {
    let neighbours = |size: u32| if size > 1 { 2 } else { 0 };
    neighbours(placement.layout.pp) + neighbours(placement.layout.cp)
}

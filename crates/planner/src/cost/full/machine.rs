//! What is known of the devices before whole runs are looked at.

use profile_agent_core::job::{Layout, Workload};

use super::architecture::Architecture;
use super::block_costs::{BlockCosts, MeasuredShape};
use super::network::Network;
use super::parameters::Speeds;
use crate::cost::{BlockProfile, BlockShape, Evidence, OperatorTimes, Refusal};
use crate::device::Hardware;

#[derive(Clone, Debug)]
pub(super) struct MeasuredMachine {
    pub hardware: Hardware,
    pub profile: BlockProfile,
    /// Empty until the blocks of the profile have been fitted.
    pub measured_shapes: Vec<MeasuredShape>,
    pub operators: OperatorTimes,
    /// The gradients and optimizer state that captures show, over the formulas'.
    pub trained_scale: f64,
}

impl MeasuredMachine {
    pub fn new(evidence: &Evidence) -> Self {
        Self {
            hardware: evidence.hardware.clone(),
            profile: evidence.profile.clone(),
            measured_shapes: Vec::new(),
            trained_scale: 1.0,
            operators: evidence.operators.clone(),
        }
    }

    /// The blocks of every layout that has this one's shape.
    pub fn block_costs(&self, workload: &Workload, layout: &Layout) -> Result<BlockCosts, Refusal> {
        let model = Architecture::of(workload, &self.profile)?;
        let costs =
            BlockCosts::new(model, BlockShape::of(layout), workload.expert_tp(layout), &self.operators);
        Ok(BlockCosts { trained_scale: self.trained_scale, ..costs.scaled_to(&self.measured_shapes) })
    }

    pub fn network<'a>(&'a self, speeds: &'a Speeds, workload: &Workload) -> Network<'a> {
        Network::new(speeds, &self.profile.links, &self.hardware, workload.cluster.devices_per_node)
    }
}

//! All that has been measured, for a cost model to learn from.

use profile_agent_core::job::{Cluster, Layout, Workload};

use super::{BlockProfile, OperatorTimes};
use super::{Ground, Refusals, SoloStep};
use crate::device::{AssumedLinks, DeviceSpec, Hardware};

/// One whole run.
#[derive(Clone, Debug, PartialEq)]
pub struct MeasuredRun {
    pub workload: Workload,
    pub layout: Layout,
    pub step_ns: Option<f64>,
    /// On the first stage.
    pub optimizer_ns: Option<f64>,
    /// The allocator's peak, for the stages where it is known.
    pub stage_memory_bytes: Vec<(u32, f64)>,
    /// What was allocated between steps, for the stages where it is known.
    pub stage_state_bytes: Vec<(u32, f64)>,
    /// What the device held beside its allocator.
    pub outside_bytes: Option<f64>,
    pub out_of_memory: bool,
    /// The memory that the run had.
    pub limit_bytes: Option<f64>,
    /// A rehearsal has peaks and never a time.
    pub ground: Ground,
    /// What a solo run's ranks did, from which [`Self::step_ns`] is worked out once the links are known.
    pub solo: Option<SoloStep>,
}

impl MeasuredRun {
    /// A run of which nothing is known but that it ran.
    pub fn new(workload: Workload, layout: Layout) -> Self {
        Self {
            workload,
            layout,
            step_ns: None,
            optimizer_ns: None,
            stage_memory_bytes: Vec::new(),
            stage_state_bytes: Vec::new(),
            outside_bytes: None,
            out_of_memory: false,
            limit_bytes: None,
            ground: Ground::Trial,
            solo: None,
        }
    }

    /// Whether a device gave a time or a peak.
    pub fn has_measurements(&self) -> bool {
        self.ground >= Ground::Solo && (self.step_ns.is_some() || !self.stage_memory_bytes.is_empty())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evidence {
    pub profile: BlockProfile,
    /// The job whose blocks were profiled, where it differs from the one being planned.
    pub profiled: Option<Workload>,
    pub runs: Vec<MeasuredRun>,
    /// What all this was measured on.
    pub hardware: Hardware,
    /// The device that the plan is for, where that is another. The times are then scaled to its rates.
    pub planned_device: Option<DeviceSpec>,
    pub operators: OperatorTimes,
    /// The job's `HCCL_BUFFSIZE`, where it sets one.
    pub hccl_buffer_bytes: Option<f64>,
    /// The layouts that rehearsals have ruled out.
    pub refusals: Refusals,
}

impl Evidence {
    /// Whether an operator, a block or a step was timed.
    pub fn has_times(&self) -> bool {
        self.profile.has_times()
            || !self.operators.is_empty()
            || self.runs.iter().any(|run| run.step_ns.is_some())
    }

    /// Whether anything was measured in a real job.
    pub fn has_measurements(&self) -> bool {
        self.has_times() || self.runs.iter().any(MeasuredRun::has_measurements)
    }

    /// The device that the plan is for, where it is known.
    pub fn device(&self) -> Option<&DeviceSpec> {
        self.planned_device.as_ref().or(self.hardware.device())
    }

    /// The links of `cluster` that a plan has to assume, since they were not measured.
    pub fn assumed_links(&self, cluster: Cluster) -> Vec<AssumedLinks> {
        let hardware = self.planned_device.clone().map_or_else(|| self.hardware.clone(), Hardware::Known);
        // Links that were measured on another device do not count.
        let links = Some(&self.profile.links).filter(|_| self.planned_device.is_none());
        let within = links.is_none_or(|links| links.within_node.is_none());
        let between = links.is_none_or(|links| links.between_nodes.is_none());
        let within = AssumedLinks::within_node(&hardware, cluster).filter(|_| within);
        within
            .into_iter()
            .chain(AssumedLinks::between_nodes(&hardware, cluster).filter(|_| between))
            .collect()
    }

    /// The peak rate that MFU is a share of. Times from an unknown device have none, since a typical
    /// device's would make any share of them.
    pub fn peak_tflops(&self) -> Option<f64> {
        match self.device() {
            Some(device) => Some(device.tflops),
            None if self.has_times() => None,
            None => Hardware::typical_device(self.hardware.kind()).map(|device| device.tflops),
        }
    }
}

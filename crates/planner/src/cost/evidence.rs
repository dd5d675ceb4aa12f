//! All that has been measured, for a cost model to learn from.

use profile_agent_core::job::{Layout, Workload};

use super::{BlockProfile, OperatorTimes};
use crate::device::Hardware;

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
    /// What the device held beside its allocator.
    pub outside_bytes: Option<f64>,
    pub out_of_memory: bool,
    /// The memory that the run had.
    pub limit_bytes: Option<f64>,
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
            outside_bytes: None,
            out_of_memory: false,
            limit_bytes: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evidence {
    pub profile: BlockProfile,
    /// The job whose blocks were profiled, where it differs from the one being planned.
    pub profiled: Option<Workload>,
    pub runs: Vec<MeasuredRun>,
    pub hardware: Hardware,
    pub operators: OperatorTimes,
}

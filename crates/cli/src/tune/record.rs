//! One trial as its folder keeps it: what was run, and what came of it.

use profile_agent_core::job::{Cluster, Layout, ModelSizes, Workload};
use profile_agent_core::units::MIB;
use profile_agent_planner::search::cut_down::SmallRun;
use serde::{Deserialize, Serialize};

/// A workload without its flags, which may hold secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSizes {
    pub model: ModelSizes,
    pub devices: u32,
    pub devices_per_node: u32,
    pub global_batch_size: u32,
}

impl JobSizes {
    pub fn of(job: &Workload) -> Self {
        let Cluster { devices, devices_per_node } = job.cluster;
        Self { model: job.model.clone(), devices, devices_per_node, global_batch_size: job.global_batch_size }
    }

    pub fn nodes(&self) -> u32 {
        self.devices.div_ceil(self.devices_per_node.max(1))
    }

    pub fn with_flags_of(&self, job: &Workload) -> Workload {
        Workload {
            model: self.model.or(&job.model),
            cluster: Cluster { devices: self.devices, devices_per_node: self.devices_per_node },
            global_batch_size: self.global_batch_size,
            arguments: job.arguments.clone(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrialRecord {
    pub number: u32,
    /// Its folder under `trials`.
    pub name: String,
    pub layout: Layout,
    pub job: JobSizes,
    /// For a cut-down run, the whole job's layout.
    pub stands_for: Option<Layout>,
    pub reason: String,
    /// Before it ran.
    pub predicted_time_ms: Option<f64>,
    pub predicted_memory_mib: Option<f64>,
    /// `None` until it has been judged.
    pub outcome: Option<Outcome>,
    pub seconds: f64,
}

impl TrialRecord {
    /// The trial of `run` that follows `earlier` ones.
    pub fn new(earlier: &[Self], run: &SmallRun, reason: &str) -> Self {
        let number = earlier.iter().map(|record| record.number).max().unwrap_or(0) + 1;
        let Layout { tp, pp, dp, mbs, .. } = run.layout;
        Self {
            number,
            name: format!("{number:02}-tp{tp}-pp{pp}-dp{dp}-mbs{mbs}"),
            layout: run.job.usual_form(&run.layout),
            job: JobSizes::of(&run.job),
            stands_for: None,
            reason: reason.to_owned(),
            predicted_time_ms: None,
            predicted_memory_mib: None,
            outcome: None,
            seconds: 0.0,
        }
    }

    /// The layout of the whole job, also where a cut-down run stood for it.
    pub fn whole_layout(&self) -> &Layout {
        self.stands_for.as_ref().unwrap_or(&self.layout)
    }

    /// Whether `run` would repeat this trial.
    pub fn is_of(&self, run: &SmallRun) -> bool {
        run.is_like(&self.job.with_flags_of(&run.job), &self.layout)
    }

    /// A CPU never runs out at the limit, and a device may have more than the limit.
    pub fn fits(&self, limit_bytes: f64) -> bool {
        let Some(Outcome::Measured { needed_mib, .. }) = self.outcome else { return false };
        needed_mib.unwrap_or(0.0) * MIB <= limit_bytes
    }

    /// Whether the cost model has something to learn from it.
    pub fn is_evidence(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Measured { .. } | Outcome::OutOfMemory { .. }))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Failed { .. }))
    }

    pub fn time_ms(&self) -> Option<f64> {
        match self.outcome {
            Some(Outcome::Measured { time_ms, .. }) => Some(time_ms),
            _ => None,
        }
    }

    /// Whether it ran the whole job in this layout, and not a cut-down one.
    pub fn ran_whole(&self, layout: &Layout) -> bool {
        self.stands_for.is_none() && self.layout == *layout
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Measured {
        time_ms: f64,
        /// The allocator's peak on the fullest rank.
        memory_mib: Option<f64>,
        /// With what the device held beside its allocator.
        needed_mib: Option<f64>,
    },
    OutOfMemory {
        /// The device's memory, where the error names it.
        device_mib: Option<f64>,
    },
    Failed {
        cause: String,
    },
}

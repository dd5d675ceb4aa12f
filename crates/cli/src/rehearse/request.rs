//! What to rehearse.

use std::path::PathBuf;
use std::time::Duration;

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::Cluster;
use profile_agent_planner::cost::Links;
use profile_agent_planner::device::{DeviceSpec, Hardware};
use profile_agent_script::Script;

pub struct Request {
    pub subject: Subject,
    pub cluster: Cluster,
    /// Gets the captures, and a folder with the ranks' logs.
    pub output: PathBuf,
    /// With no device at hand it must be an NPU, and `None` is the usual one. A solo run takes the one that it runs on.
    pub device: Option<DeviceSpec>,
    /// `None` is the device's memory.
    pub memory_limit_bytes: Option<u64>,
    /// Real kernels run on a device, and only the peers are absent.
    pub solo: Option<Solo>,
    /// What `bandwidth` measured, for the predicted time.
    pub links: Links,
    pub vocab_size: Option<u32>,
    pub sample_length: Option<u32>,
    pub depth: Depth,
    /// Whether each stage of the verdict lists the layers that it built.
    pub describes_layers: bool,
    /// Once a stage cannot fit, the further ones are left out.
    pub stops_when_over: bool,
    /// The most ranks to play at once. `None` is as many as cores and memory allow, or one in a solo run.
    pub side_by_side: Option<usize>,
    pub time_limit: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Solo {
    pub module_steps: u64,
    pub timed_steps: u64,
    /// One more step runs under the framework's profiler, whose files go to the output folder.
    pub records_operators: bool,
}

impl Request {
    /// The device that the null driver plays, or the one that was named for a solo run.
    pub(super) fn device(&self) -> Option<&DeviceSpec> {
        self.device.as_ref().or(Hardware::typical_device(DeviceKind::Npu).filter(|_| self.solo.is_none()))
    }

    /// `None` for a solo run, until its device has told.
    pub(super) fn limit_bytes(&self) -> Option<u64> {
        self.memory_limit_bytes.or(self.device().map(DeviceSpec::memory_bytes))
    }

    /// The agent's module steps, its timed steps, and all the steps that a rank takes.
    pub(super) fn steps(&self) -> [u64; 3] {
        let Some(solo) = self.solo else { return [2, 0, 2] };
        let all = solo.module_steps + solo.timed_steps + u64::from(solo.records_operators);
        [solo.module_steps, solo.timed_steps, all]
    }
}

pub enum Subject {
    /// A script that has the layout to rehearse, and the stages to play: none means all.
    Script { script: Box<Script>, stages: Vec<u32> },
    /// The command of one rank, and the variables that it gets beside this process's.
    Command { words: Vec<String>, variables: Vec<(String, String)>, rank: u32 },
}

/// How much a rehearsal finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Whether the trainer takes the flags, and builds the model, the optimizer and the data loaders.
    Build,
    /// Whether the job also trains, and fits.
    Fit,
    /// Also what only people read: the worst routing, and the longest samples that fit.
    Everything,
}

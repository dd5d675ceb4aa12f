//! What to rehearse.

use std::path::PathBuf;
use std::time::Duration;

use profile_agent_core::job::Cluster;
use profile_agent_planner::device::DeviceSpec;
use profile_agent_script::Script;

pub struct Request {
    pub subject: Subject,
    pub cluster: Cluster,
    /// Gets the captures, and a folder with the ranks' logs.
    pub output: PathBuf,
    /// It must be an NPU.
    pub device: DeviceSpec,
    pub memory_limit_bytes: u64,
    pub vocab_size: Option<u32>,
    pub sample_length: Option<u32>,
    pub depth: Depth,
    /// Whether each stage of the verdict lists the layers that it built.
    pub describes_layers: bool,
    /// The most ranks to play at once. `None` is as many as cores and memory allow.
    pub side_by_side: Option<usize>,
    pub time_limit: Duration,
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

//! Everything that a plan is made from, as plain data that the caller has read.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Arguments, Layout, ModelSizes};
use profile_agent_core::profile::Run;
use serde::Serialize;

use crate::cost::{BlockProfile, Links, MeasuredRun, OperatorTimes, TimedKernel};
use crate::device::DeviceSpec;
use crate::note::Note;

#[derive(Default)]
pub struct Sources<'a> {
    /// Oldest first.
    pub captures: &'a [Run],
    /// It takes the place of captures.
    pub tinker_profile: Option<BlockProfile>,
    /// Bandwidths that were measured on their own. They go before those of a Tinker profile.
    pub links: Links,
    /// Whole runs that were measured some other way.
    pub table: Vec<MeasuredRun>,
    pub script: Option<ScriptJob>,
    pub operators: Option<Box<dyn OperatorSource>>,
    pub stated: Stated,
    /// What came up while these were read.
    pub notes: Vec<Note>,
}

/// What the user says outright. It goes before the script, as the script goes before the captures.
#[derive(Clone, Debug, Default)]
pub struct Stated {
    pub device: Option<DeviceSpec>,
    pub memory_limit_bytes: Option<u64>,
    pub nodes: Option<u32>,
    pub devices_per_node: Option<u32>,
    pub global_batch_size: Option<u32>,
    pub num_layers: Option<u32>,
    pub seq_length: Option<u32>,
    pub sample_length: Option<u32>,
    /// The size of a tokenizer that the script only names.
    pub vocab_size: Option<u32>,
    /// The length of the whole training.
    pub train_tokens: Option<f64>,
    /// The layers that a layer list adds up to. It counts only when nothing else tells them.
    pub listed_layers: Option<u32>,
    pub cost_model: CostModelKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CostModelKind {
    #[default]
    Full,
    Tinker,
}

impl Display for CostModelKind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobOrigin {
    Script,
    /// A model's configuration. It has no layout and no flags of the user's to compare with.
    Configuration,
}

/// What a launch script says of its job.
#[derive(Clone, Debug)]
pub struct ScriptJob {
    pub origin: JobOrigin,
    /// The file's name without its ending.
    pub name: Option<String>,
    pub model: ModelSizes,
    pub arguments: Arguments,
    /// The training program's environment, as far as the script sets it.
    pub exported: Vec<(String, String)>,
    pub nodes: Option<u32>,
    pub devices_per_node: Option<u32>,
    pub global_batch_size: Option<u32>,
    /// Its own layout, or the line that keeps it from being known.
    pub layout: Result<Layout, String>,
    /// The kind of device that its trainer runs on, where that can be told.
    pub device_kind: Option<DeviceKind>,
    /// The smallest `tp` under which a cut-down run may have a smaller vocabulary, if there is one.
    pub least_tp_to_cut_vocabulary: Option<u32>,
}

impl ScriptJob {
    pub fn devices(&self) -> Option<u32> {
        Some(self.nodes?.saturating_mul(self.devices_per_node?))
    }
}

/// An operator database. Which operators are needed is known only once the job is, so the planner asks.
pub trait OperatorSource {
    /// Names it in notes.
    fn name(&self) -> String;

    /// The times of those `kernels` that it can tell, in the parameters' type `dtype`.
    fn look_up(
        &self,
        kernels: BTreeSet<TimedKernel>,
        dtype: Option<&str>,
        kind: Option<DeviceKind>,
    ) -> Result<FoundOperators, String>;
}

pub struct FoundOperators {
    pub times: OperatorTimes,
    /// The device that they were measured on.
    pub device: Option<String>,
}

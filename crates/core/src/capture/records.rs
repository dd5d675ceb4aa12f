//! What a capture holds.
//!
//! [`Call`] is stored field by field for speed, so it can never change: a new fact about calls
//! takes a new record kind. The rest is JSON, where a new field needs only a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::device::DeviceKind;
/// The first record: who measured, where, and how.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// Shared by the ranks of one launch, and maybe by its repeats.
    pub launch_id: String,
    /// The request that opened this window; empty for a launch's first.
    pub trigger_id: String,
    pub started_unix_ns: u64,
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: Option<u32>,
    pub local_world_size: Option<u32>,
    pub node_rank: Option<u32>,
    pub host: String,
    pub pid: u32,
    pub agent_version: String,
    pub device: DeviceInfo,
    pub timing: Timing,
    pub module_steps: u64,
    pub timed_steps: u64,
    pub memory_limit_bytes: Option<u64>,
    pub evidence: EvidenceKind,
}

impl Header {
    /// Whether the capture's times were measured. A rehearsal's only put its events in order.
    pub fn is_timed(&self) -> bool {
        self.evidence != EvidenceKind::Rehearsal
    }
}

/// How much of the job was real.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EvidenceKind {
    /// Every rank ran on its device.
    #[default]
    Trial,
    /// One rank ran on a device, without its peers.
    Solo,
    /// One rank ran with no device. Only its memory and shapes are real.
    Rehearsal,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceInfo {
    /// `cpu`, `torch-npu`, `torch` or `acl`.
    pub backend: String,
    /// Stated by the `torch` back end, which serves several kinds. Read it through [`Self::kind`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<DeviceKind>,
    /// Why that back end was chosen.
    pub reason: String,
    pub name: Option<String>,
    pub index: Option<u32>,
    pub total_bytes: Option<u64>,
    /// Runtime settings that change the figures, such as `TASK_QUEUE_ENABLE`.
    pub settings: BTreeMap<String, String>,
}

impl DeviceInfo {
    /// `None` where the job ended before it had a device.
    pub fn kind(&self) -> Option<DeviceKind> {
        if self.kind.is_some() {
            return self.kind;
        }
        // Captures of release 0.1.0 state no kind under `torch`, but torch_npu names every chip so.
        let is_ascend = self.name.as_deref().is_some_and(|name| name.starts_with("Ascend"));
        match self.backend.as_str() {
            "cpu" => Some(DeviceKind::Cpu),
            "torch-npu" | "acl" => Some(DeviceKind::Npu),
            "torch" if is_ascend => Some(DeviceKind::Npu),
            "torch" => Some(DeviceKind::Gpu),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceUsage {
    pub used_bytes: u64,
    pub total_bytes: u64,
}

/// How module calls were timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Timing {
    #[default]
    Sync,
    Events,
}

/// A measured module. A later record with the same `id` replaces an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Module {
    pub id: u32,
    pub path: String,
    pub class: String,
    pub kind: Option<ModuleKind>,
    /// The model chunk that holds it, from 0.
    pub chunk: u32,
    pub parameter_bytes: Option<u64>,
    pub input_shapes: Option<Vec<TensorShape>>,
    pub output_shapes: Option<Vec<TensorShape>>,
    /// It recomputes inside its own forward, so its recompute calls may each be of only a part of it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub recomputes_inside: bool,
}

impl Module {
    pub fn output_bytes(&self) -> f64 {
        self.output_shapes.iter().flatten().map(TensorShape::bytes).sum()
    }
}

/// A module's place in the model.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ModuleKind {
    /// A whole model chunk: one call is one micro-batch.
    Root,
    Head,
    Layer,
    MoeLayer,
    NoopLayer,
    MtpLayer,
    Norm,
    Tail,
    Loss,
    /// Anything else, such as a part of a layer.
    #[serde(other)]
    Other,
}

impl ModuleKind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_layer(self) -> bool {
        matches!(self, Self::Layer | Self::MoeLayer | Self::NoopLayer | Self::MtpLayer)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorShape {
    pub shape: Vec<u64>,
    pub dtype: String,
}

impl TensorShape {
    /// Such as `float32[2,64] int64[2]`.
    pub fn list(tensors: &[Self]) -> String {
        let one = |tensor: &Self| format!("{}{:?}", tensor.dtype, tensor.shape).replace(' ', "");
        tensors.iter().map(one).collect::<Vec<_>>().join(" ")
    }

    pub fn bytes(&self) -> f64 {
        // torch's names give the width in bits: `bfloat16`, `float8_e4m3fn`. Only `bool` has none.
        let digits = self.dtype.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        let bits = digits.and_then(|digits| digits.parse::<f64>().ok()).unwrap_or(8.0);
        self.shape.iter().map(|size| *size as f64).product::<f64>() * bits / 8.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Pass {
    #[default]
    Forward,
    Backward,
    /// A forward repeated during the backward pass.
    Recompute,
}

impl Pass {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One pass through one module. It belongs to the next [`Step`] in the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub module: u32,
    pub pass: Pass,
    /// The micro-batch within its step, where the trainer says.
    pub micro_batch: Option<u32>,
    /// Since the window opened.
    pub start_ns: u64,
    pub duration_ns: u64,
    /// The part of a backward pass spent recomputing this module or its neighbours.
    pub recompute_ns: u64,
    /// A forward that contains another module's backward.
    pub overlapped: bool,
    pub entry_bytes: Option<u64>,
    /// Allocated at the end, less that at entry.
    pub change_bytes: Option<i64>,
    /// The highest allocation, less that at entry.
    pub peak_bytes: Option<u64>,
    /// The highest reserve, less that at entry.
    pub reserved_growth_bytes: Option<u64>,
    /// The highest allocation since the previous call began, less that at entry. It shows what
    /// happens between modules, such as a loss computed by a function.
    pub prior_peak_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepKind {
    /// Measured module by module.
    #[default]
    Module,
    /// Timed whole, with no module hooks.
    Timed,
}

/// A finished step. A record with the same `index` as the one before it extends that step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    /// The job's step, from 0.
    pub index: u64,
    pub kind: StepKind,
    pub start_ns: u64,
    pub duration_ns: u64,
    pub optimizer_ns: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    /// The peak up to the start of the optimizer.
    pub passes_peak_bytes: Option<u64>,
    pub optimizer_peak_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub device: Option<DeviceUsage>,
    /// The optimizer made no update, as after an overflow.
    pub skipped: bool,
    /// The time that the training thread spent in a `DataLoader`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_wait_ns: Option<u64>,
    /// An estimate of the time in which the device had work. Only a synchronized module step has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_busy_ns: Option<u64>,
    /// Only a module step of a model that takes token ids has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
}

impl Step {
    /// What the device held beside the allocator.
    pub fn outside_bytes(&self) -> Option<u64> {
        self.device?.used_bytes.checked_sub(self.reserved_bytes?)
    }
}

/// The token ids that a rank's model got in one step, padding included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub count: u64,
    /// The least and the greatest length of a micro-batch's sequences.
    pub shortest: u64,
    pub longest: u64,
}

impl Tokens {
    pub fn and(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            shortest: self.shortest.min(other.shortest),
            longest: self.longest.max(other.longest),
        }
    }
}

/// A collective or a pipeline transfer. It belongs to the next [`Step`] in the file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Collective {
    /// `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast`, `send`, `recv`, ...
    pub kind: String,
    /// The innermost open module, and its pass.
    pub module: Option<u32>,
    pub pass: Option<Pass>,
    /// The part of a layer that called it: `attention` or `mlp`.
    pub part: Option<String>,
    pub group_size: u32,
    /// The distance between the global ranks of neighbours in the group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_stride: Option<u32>,
    /// Names the group alike on all its members, so that their records can be matched.
    pub group: String,
    /// The other end of a transfer, as a global rank.
    pub peer: Option<u32>,
    pub input_shapes: Vec<TensorShape>,
    pub output_shapes: Vec<TensorShape>,
    pub bytes: u64,
    pub asynchronous: bool,
    pub start_ns: u64,
    /// From the call to its completion, waiting for peers included.
    pub duration_ns: Option<u64>,
}

/// The calls of one operator or collective on one set of shapes, in a rehearsal's second step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OperatorCalls {
    /// As CANN names it: `aclnnMatmul`, `HcclAllReduce`.
    pub name: String,
    /// Its inputs, then its outputs.
    pub tensors: Vec<TensorShape>,
    /// The ranks that take part in a collective.
    pub group_size: Option<u32>,
    pub calls: u32,
}

/// The job ran out of memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutOfMemory {
    pub step: u64,
    pub module: Option<String>,
    pub pass: Option<Pass>,
    pub allocated_bytes: Option<u64>,
    pub message: String,
    /// The most that the job's tensors could have had, with the room that was left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<u64>,
}

impl OutOfMemory {
    /// The allocation that failed, as in `Tried to allocate 1.50 GiB` or `tried to allocate 4096 bytes`.
    pub fn requested_bytes(&self) -> Option<u64> {
        let (_, rest) = self.message.split_once("ried to allocate ")?;
        let mut words = rest.split_whitespace();
        stated_bytes(words.next()?, words.next()?)
    }

    /// The cap of `set_per_process_memory_fraction`, which the allocator states as `6.00 GiB allowed;`.
    pub fn allowed_bytes(message: &str) -> Option<u64> {
        let (before, _) = message.split_once(" allowed;")?;
        let mut words = before.split_whitespace().rev();
        let unit = words.next()?;
        stated_bytes(words.next()?, unit)
    }
}

/// A size as PyTorch's allocators word it.
fn stated_bytes(number: &str, unit: &str) -> Option<u64> {
    let unit = unit.trim_end_matches(|letter: char| !letter.is_alphabetic());
    let unit = if unit == "bytes" { "B" } else { unit };
    // A bare number would be read as MiB.
    crate::units::parse_size(&format!("{number}{unit}")).ok().filter(|_| !unit.is_empty())
}

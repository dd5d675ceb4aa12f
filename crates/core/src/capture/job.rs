//! The record of a capture that describes the job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::{Arguments, Layout, ModelSizes, Trainers};
use crate::trainers::{Flag, RunningJob, flag};

/// The flags that move communication into compute kernels, by their names in a capture.
const FUSED_COMMUNICATION: [(&str, Flag); 3] =
    [("mc2", flag::USE_ASCEND_MC2), ("coc", flag::USE_ASCEND_COC), ("userbuffers", flag::TP_COMM_OVERLAP)];

/// What the job says about itself. A later record replaces an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub model: ModelSizes,
    /// An `mbs` of 0 is unknown.
    pub layout: Option<Layout>,
    pub global_batch_size: Option<u32>,
    /// This rank's pipeline stage, from 0.
    pub stage: u32,
    /// `optimizer`, `train_step` or `explicit`.
    pub step_source: Option<String>,
    /// All parameters on this rank, shared ones counted once.
    pub parameter_bytes: Option<u64>,
    /// Those of them that are trained.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trained_bytes: Option<u64>,
    /// The gradients that stay allocated between steps, as Megatron's do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gradient_buffer_bytes: Option<u64>,
    /// What the optimizers keep on the device, their copies of the weights included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optimizer_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharding: Option<Sharding>,
    /// Communication that runs inside compute kernels (`mc2`, `coc`), and so has no time of its own.
    pub fused_communication: Vec<String>,
    /// The flags passed that bear on cost, as `--swap-optimizer` or `--stage=dpo`. A path or a secret is
    /// left out, and so is the value of a flag that the table of flags lacks.
    pub switches: Vec<String>,
    /// Whether `switches` is from the whole command line.
    pub has_command_line: bool,
    /// In the same form, the flags that nobody passed and whose value the program has set in its own code.
    pub implied_switches: Vec<String>,
    /// The trainers that the job's packages may be of. None for a job that is not Megatron's.
    pub trainers: Option<Trainers>,
    pub versions: BTreeMap<String, String>,
}

/// How a job under FSDP shares out its weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sharding {
    /// `fsdp` or `fsdp2`.
    pub kind: String,
    /// The ranks over which one copy is spread.
    pub shard_size: u32,
    /// A layer's gathered weights are freed after its forward pass, and gathered again for backward.
    pub reshards: bool,
    /// Only the whole model is sharded, and not each layer by itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_one_unit: bool,
    /// Some parts, such as experts, are sharded over a smaller group than the layers are.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_several_groups: bool,
    /// The embedding and the output layer are sharded by themselves, as the layers are.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ends_are_units: bool,
    /// The trainer allows no other group than all its ranks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_all_ranks: bool,
    /// Under mixed precision, the width of a gathered weight over that of a stored one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gathered_width: Option<f64>,
}

impl Sharding {
    /// The whole weights of which a rank stores `shard_bytes`.
    pub fn gathered_bytes(&self, shard_bytes: u64) -> f64 {
        shard_bytes as f64 * f64::from(self.shard_size) * self.gathered_width.unwrap_or(1.0)
    }
}

impl Job {
    /// Whether gradients have lasting buffers, so that the backward pass makes none.
    pub fn has_gradient_buffers(&self) -> bool {
        self.gradient_buffer_bytes.is_some_and(|bytes| bytes > 0)
    }

    /// The job's flags, passed or implied.
    pub fn arguments(&self) -> Arguments {
        let mut arguments: Arguments = self.implied_switches.iter().chain(&self.switches).collect();
        for (name, flag) in FUSED_COMMUNICATION {
            if self.fused_communication.iter().any(|fused| fused == name) {
                arguments.set(flag, "");
            }
        }
        if let Some(trainers) = self.trainers {
            arguments.set_trainers(trainers);
        }
        arguments.is_whole = self.has_command_line;
        arguments
    }

    /// The model's sizes. Where the job does not say how it pads its vocabulary, it is taken to do as
    /// Megatron does.
    pub fn sizes(&self) -> ModelSizes {
        let mut sizes = self.model.clone();
        let tp = self.layout.as_ref().map_or(1, |layout| layout.tp);
        let may_be_padded = tp > 1 || self.versions.contains_key("megatron.core");
        if self.trainers.is_none() && may_be_padded && sizes.vocab_multiple.is_none() {
            sizes.vocab_multiple = self.arguments().vocabulary_multiple(tp);
        }
        sizes
    }
}

impl From<RunningJob> for Job {
    fn from(running: RunningJob) -> Self {
        let passed = running.passed.as_ref();
        let is_on = |flag: Flag| running.implied.has(flag) || passed.is_some_and(|passed| passed.has(flag));
        let fused = FUSED_COMMUNICATION.into_iter().filter(|(_, flag)| is_on(*flag));
        Self {
            fused_communication: fused.map(|(name, _)| name.to_owned()).collect(),
            switches: passed.map(Arguments::words).unwrap_or_default(),
            has_command_line: passed.is_some(),
            implied_switches: running.implied.words(),
            trainers: Some(running.trainers),
            model: running.model,
            layout: Some(running.layout),
            global_batch_size: running.global_batch_size,
            ..Self::default()
        }
    }
}

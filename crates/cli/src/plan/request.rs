//! The options that the planning commands share.

use std::path::PathBuf;

use anyhow::Result;
use profile_agent_core::units::parse_size;
use profile_agent_planner::{CostModelKind, Stated};

use super::values::{Values, token_count};
use crate::device_option::DeviceOption;
use crate::script_options::InputOptions;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum CostModelOption {
    /// Formulas for every dimension, calibrated by whatever was measured.
    #[default]
    Full,
    /// Tinker's numbers, for profiled shapes only.
    Tinker,
}

/// What the user says. Each flag left out comes from the script, or else from the captures.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Request {
    /// Capture folders or a Tinker profile folder, and a folder that `bandwidth` wrote.
    #[arg(value_name = "PROFILE", required_unless_present_any = ["script", "model", "runs"])]
    pub profiles: Vec<PathBuf>,
    /// The job's launch script: its sizes and flags, and what `search -o` rewrites.
    #[arg(long, value_name = "FILE")]
    pub script: Option<PathBuf>,
    /// A Hugging Face config.json or its folder, to plan for that model with no script.
    #[arg(long, value_name = "FILE")]
    pub model: Option<PathBuf>,
    /// A table of measured runs to learn from.
    #[arg(long, value_name = "CSV")]
    pub runs: Option<PathBuf>,
    /// An operator database, whose times price the shapes that were not profiled.
    #[arg(long, value_name = "FILE")]
    pub db: Option<PathBuf>,
    /// The device to take from that database [default: its newest].
    #[arg(long, value_name = "NAME", requires = "db")]
    pub db_device: Option<String>,
    /// Nodes of the cluster to plan for. `search` and `simulate` sweep over a list or a range, as in 1-16.
    #[arg(long, value_name = "N", value_parser = Values::of_nodes)]
    pub nodes: Option<Values>,
    /// Tokens in a sequence. `search` and `simulate` sweep over a list, or a range that doubles, as in 4k-128k.
    #[arg(long, value_name = "TOKENS", value_parser = Values::of_lengths)]
    pub seq_length: Option<Values>,
    /// Tokens in the longest sample, where samples are not padded; in a document, where they are packed.
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    pub sample_length: Option<u32>,
    /// The tokenizer's size, where the script leaves the vocabulary to it.
    #[arg(long, value_name = "V", value_parser = clap::value_parser!(u32).range(4..=1 << 24))]
    pub vocab_size: Option<u32>,
    /// The length of the whole training, as in 300B or 1.5T [default: the script's steps or samples].
    #[arg(long, value_name = "TOKENS", value_parser = token_count)]
    pub train_tokens: Option<f64>,
    /// Devices that the job uses on each node.
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..))]
    pub devices_per_node: Option<u32>,
    /// Sequences in a step.
    #[arg(long, visible_alias = "gbs", value_name = "G", value_parser = clap::value_parser!(u32).range(1..))]
    pub global_batch_size: Option<u32>,
    /// The model's layers, where a cut-down model was profiled.
    #[arg(long, value_name = "L", value_parser = clap::value_parser!(u32).range(1..))]
    pub num_layers: Option<u32>,
    #[command(flatten)]
    pub device: DeviceOption,
    /// A device's memory, in MiB or with a unit [default: the named or captured device's, else 57000].
    #[arg(long, value_name = "MIB", value_parser = parse_size)]
    pub memory_limit: Option<u64>,
    #[arg(long, value_enum, default_value_t)]
    pub cost_model: CostModelOption,
    /// The layers that a layer list adds up to, for when nothing else tells.
    #[arg(skip)]
    pub listed_layers: Option<u32>,
    #[command(flatten)]
    pub inputs: InputOptions,
}

impl Request {
    /// The numbers of nodes and the sequence lengths. Each list is empty where its option is not given.
    pub(super) fn sizes(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let listed = |values: &Option<Values>, option| {
            values.as_ref().map_or(Ok(Vec::new()), |given| given.listed(option))
        };
        Ok((listed(&self.nodes, "--nodes")?, listed(&self.seq_length, "--seq-length")?))
    }

    /// The job comes from a configuration, and no script or capture has flags for it.
    pub fn has_only_a_model(&self) -> bool {
        self.model.is_some() && self.script.is_none() && self.profiles.is_empty()
    }

    pub(super) fn is_sweep(&self) -> Result<bool> {
        let (nodes, seq_lengths) = self.sizes()?;
        Ok(nodes.len() > 1 || seq_lengths.len() > 1)
    }

    /// Of a sweep, its first point.
    pub(super) fn stated(&self) -> Result<Stated> {
        let (nodes, seq_lengths) = self.sizes()?;
        Ok(Stated {
            device: self.device.read()?,
            memory_limit_bytes: self.memory_limit,
            nodes: nodes.first().copied(),
            seq_length: seq_lengths.first().copied(),
            sample_length: self.sample_length,
            vocab_size: self.vocab_size,
            train_tokens: self.train_tokens,
            devices_per_node: self.devices_per_node,
            global_batch_size: self.global_batch_size,
            num_layers: self.num_layers,
            listed_layers: self.listed_layers,
            cost_model: match self.cost_model {
                CostModelOption::Full => CostModelKind::Full,
                CostModelOption::Tinker => CostModelKind::Tinker,
            },
        })
    }
}

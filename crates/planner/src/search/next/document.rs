//! The document that `next --json` prints and the library writes as `next.json`.

use profile_agent_core::job::Layout;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes};
use serde::Serialize;

use crate::cost::blocks::{Basis, BlockCost, StepCost};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Proposal {
    /// `None` when no further run is worth its cost.
    pub next: Option<Candidate>,
    /// `None` when nothing fits.
    pub best: Option<Candidate>,
    /// The proposal in one line.
    pub summary: String,
    pub memory_limit_mib: f64,
    /// Some pipeline stages had no capture.
    pub partial: bool,
    /// The runs that it learnt from.
    pub runs: Vec<String>,
    /// Runs whose operators an operator database lacks, where that matters to the choice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub re_profile: Vec<Candidate>,
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub layout: Layout,
    /// As `simulate` and `script apply` take them, where the whole layout may change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flags: Option<String>,
    /// The same for the trainer, in the dialect of the script that was given.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trainer_flags: Vec<String>,
    pub global_batch_size: Option<u64>,
    pub time_ms: Option<f64>,
    pub memory_mib: Option<f64>,
    pub samples_per_s: Option<f64>,
    pub tokens_per_device_per_s: Option<f64>,
    pub fits: bool,
    pub basis: Option<Basis>,
    pub stage_memory_mib: Vec<Option<f64>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stage_time_ms: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_interval_ms: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_interval_mib: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chance_to_fit: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Block {
    pub path: String,
    pub forward_ms: f64,
    pub backward_ms: f64,
    pub activation_bytes: Option<u64>,
}

impl From<BlockCost> for Block {
    fn from(cost: BlockCost) -> Self {
        Self {
            path: cost.path,
            forward_ms: cost.forward_ns / NS_PER_MS,
            backward_ms: cost.backward_ns / NS_PER_MS,
            activation_bytes: cost.activation_bytes.map(|bytes| bytes.round() as u64),
        }
    }
}

impl Candidate {
    pub(super) fn new(
        layout: Layout,
        micro_batches: u32,
        tokens: Option<u32>,
        cost: StepCost,
        fits: bool,
    ) -> Self {
        let product = |sizes: &[u32]| sizes.iter().map(|size| f64::from(*size)).product::<f64>();
        let samples = product(&[layout.mbs, layout.dp, micro_batches]);
        let devices = product(&[layout.tp, layout.pp, layout.cp, layout.dp]);
        let samples_per_s = (cost.step_ns > 0.0).then(|| samples * 1e9 / cost.step_ns);
        Self {
            layout,
            global_batch_size: Some(samples as u64),
            time_ms: Some(cost.step_ns / NS_PER_MS),
            memory_mib: cost.peak_bytes().map(|bytes| bytes / MIB),
            samples_per_s,
            tokens_per_device_per_s: samples_per_s.zip(tokens).map(|(rate, n)| rate * f64::from(n) / devices),
            fits,
            basis: Some(cost.basis),
            stage_memory_mib: cost.stages.iter().map(|stage| Some(stage.peak_bytes? / MIB)).collect(),
            blocks: cost.stages.into_iter().flat_map(|stage| stage.blocks).map(Block::from).collect(),
            ..Self::default()
        }
    }

    pub(super) fn unpredicted(layout: Layout, reason: String) -> Self {
        Self { layout, fits: true, reason: Some(reason), ..Self::default() }
    }

    pub(super) fn speed(&self) -> f64 {
        self.samples_per_s.unwrap_or(0.0)
    }

    /// Such as `mbs 8 without recompute (41.2 ms a step, 1.20 GiB)`.
    pub fn describe(&self) -> String {
        let recompute = if self.layout.recompute.is_whole() { "with" } else { "without" };
        let time = self.time_ms.map(|ms| format!("{ms:.1} ms a step"));
        let figures: Vec<_> =
            time.into_iter().chain(self.memory_mib.map(|mib| format_bytes(mib * MIB))).collect();
        let figures = if figures.is_empty() { String::new() } else { format!(" ({})", figures.join(", ")) };
        match &self.flags {
            Some(flags) => format!("{flags}{figures}"),
            None => format!("mbs {} {recompute} recompute{figures}", self.layout.mbs),
        }
    }
}

impl Proposal {
    pub(super) fn summarize(&self) -> String {
        match (&self.next, &self.best) {
            (Some(next), _) => {
                format!("profile {} next: {}", next.describe(), next.reason.as_deref().unwrap_or_default())
            }
            (None, Some(best)) => format!("train with {}; no further run is worth its cost", best.describe()),
            (None, None) if self.candidates.is_empty() => {
                "no layout is legal for these devices, this global batch size and these bounds".to_owned()
            }
            (None, None) => {
                let memory = |candidate: &Candidate| candidate.memory_mib.unwrap_or(f64::INFINITY);
                let closest = self.candidates.iter().min_by(|a, b| memory(a).total_cmp(&memory(b)));
                format!(
                    "nothing fits in {}; the closest is {}",
                    format_bytes(self.memory_limit_mib * MIB),
                    closest.map(Candidate::describe).unwrap_or_default()
                )
            }
        }
    }
}

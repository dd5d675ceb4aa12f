//! What a rehearsal found. `docs/rehearsal.md` explains the keys.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use profile_agent_core::capture::DeviceInfo;
use profile_agent_core::units::MIB;
use profile_agent_planner::cost::{Ground, RestsOn};
use profile_agent_planner::device::DeviceSpec;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Verdict {
    /// `None` where the rehearsal could not go on, which says nothing about the job.
    pub starts: Option<bool>,
    pub fits: Option<bool>,
    /// The trainer's own words, or why the rehearsal could not go on.
    pub error: Option<String>,
    /// The whole job's step, which is always predicted.
    pub time_ms: Option<f64>,
    pub rests_on: RestsOn,
    pub stages: Vec<Stage>,
    /// The stages that were not played. `starts` and `fits` say nothing of them.
    pub stages_left_out: Vec<u32>,
    pub device: String,
    pub memory_limit_mib: f64,
    /// The stage that is furthest over the limit.
    pub shortfall: Option<Shortfall>,
    /// For a job that does not pad its samples: the length that the verdict holds for.
    pub sample_length: Option<u32>,
    pub sample_length_source: Option<LengthSource>,
    /// Where that length does not fit: the longest that was rehearsed and does.
    pub fits_up_to_sample_length: Option<u32>,
    /// What the job does and the rehearsal did not.
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
    /// The folder with each rank's output. Its name differs from run to run, and the verdict must not.
    #[serde(skip)]
    pub logs: Option<PathBuf>,
    #[serde(skip)]
    pub captures: Vec<PathBuf>,
    /// The files of the modules that the ranks imported.
    #[serde(skip)]
    pub sources: BTreeSet<PathBuf>,
}

/// A figure is `None` where the rank was not played as far, or ran out of memory with any limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub stage: u32,
    pub rank: u32,
    /// Held between steps.
    pub allocated_mib: Option<f64>,
    /// The steady peak, the evaluation's included.
    pub peak_mib: Option<f64>,
    pub needed_mib: Option<f64>,
    /// `needed_mib` with every token routed to this rank's experts.
    pub worst_case_mib: Option<f64>,
    pub first_step: Option<FirstStep>,
    pub need: Option<NeedParts>,
    pub peak_place: Option<Place>,
    /// Where the request asked for them, and the job is Megatron's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Vec<Layer>>,
}

/// A layer as the trainer built it. The keys of its maps are paths within it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub chunk: u32,
    /// Within its chunk, such as `decoder.layers.0`.
    pub path: String,
    pub classes: BTreeMap<String, String>,
    /// The modules' attributes that are numbers, words or lists of those.
    pub settings: BTreeMap<String, serde_json::Value>,
    /// The parameters' shapes before tensor parallelism split them.
    pub sizes: BTreeMap<String, Vec<u64>>,
}

/// Where the length of unpadded samples came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LengthSource {
    Given,
    Dataset,
    SeqLength,
}

/// What Megatron logs after its first iteration.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FirstStep {
    pub allocated_mib: f64,
    pub peak_mib: f64,
}

/// The parts that add up to `needed_mib`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NeedParts {
    pub highest_mib: f64,
    pub reserve_mib: f64,
    pub hccl_mib: f64,
    pub runtime_mib: f64,
    pub margin_mib: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub module: Option<String>,
    pub pass: Option<String>,
    /// Such as `in layers.3 backward`.
    pub words: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shortfall {
    pub stage: u32,
    pub over_mib: Option<f64>,
    #[serde(flatten)]
    pub place: Option<Place>,
}

impl Stage {
    pub fn fits(&self, limit_mib: f64) -> bool {
        self.needed_mib.is_some_and(|needed| needed <= limit_mib)
    }
}

impl Verdict {
    /// A verdict that says nothing yet.
    pub fn about(device: Option<&DeviceSpec>, limit_bytes: Option<u64>, is_solo: bool) -> Self {
        let ground = if is_solo { Ground::Solo } else { Ground::Rehearsal };
        Self {
            device: device.map(|device| device.name.clone()).unwrap_or_default(),
            memory_limit_mib: limit_bytes.unwrap_or(0) as f64 / MIB,
            rests_on: RestsOn { starts: ground, memory: ground, time: Ground::Formulas },
            ..Self::default()
        }
    }

    /// What was not stated for a solo run is that of the device which it ran on.
    pub(super) fn adopt_device(&mut self, device: &DeviceInfo) {
        if self.device.is_empty() {
            self.device = device.name.clone().unwrap_or_else(|| device.backend.clone());
        }
        if self.memory_limit_mib == 0.0 {
            self.memory_limit_mib = device.total_bytes.unwrap_or(0) as f64 / MIB;
        }
    }

    /// The rehearsal could not go on.
    pub fn cut_short(self, cause: &anyhow::Error) -> Self {
        Self { starts: None, fits: None, error: Some(format!("{cause:#}")), stages: Vec::new(), ..self }
    }

    /// Sets `fits` and `shortfall` from the stages.
    pub(super) fn judge(&mut self) {
        let needed = |stage: &&Stage| stage.needed_mib.unwrap_or(f64::INFINITY);
        let over = self.stages.iter().rev().filter(|stage| !stage.fits(self.memory_limit_mib));
        self.shortfall = over.max_by(|a, b| needed(a).total_cmp(&needed(b))).map(|stage| Shortfall {
            stage: stage.stage,
            over_mib: stage.needed_mib.map(|needed| needed - self.memory_limit_mib),
            place: stage.peak_place.clone(),
        });
        self.fits = Some(self.shortfall.is_none());
    }
}

//! The document that `next --json` prints and the library writes as `next.json`.

use profile_agent_core::capture::Sharding;
use profile_agent_core::job::{Layout, ModelSizes, Workload};
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use serde::Serialize;

use crate::cost::{Basis, BlockEstimate};
use crate::note::Note;
use crate::priced::PricedLayout;
use crate::search::cut_down::SmallRun;

/// So many of the fastest layouts are on the shortlist.
const FASTEST_SHORTLISTED: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Proposal {
    /// `None` when no further run is worth its cost.
    pub next: Option<Candidate>,
    /// `None` when nothing fits.
    pub best: Option<Candidate>,
    /// Only with a script whose own layout has a price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original: Option<PricedLayout>,
    /// Only where the candidates were a table: the row of `next`, or null without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub candidate: Option<Option<usize>>,
    /// The proposal in one line.
    pub summary: String,
    pub memory_limit_mib: f64,
    /// Some pipeline stages had no capture.
    pub partial: bool,
    /// The runs that it learnt from.
    pub runs: Vec<String>,
    /// The flags that the table of flags lacks.
    pub unrecognised_flags: Vec<String>,
    pub notes: Vec<Note>,
    /// Runs whose operators an operator database lacks, where that matters to the choice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub re_profile: Vec<Candidate>,
    /// With an operator database, what it lacks of the operators that rehearsals list. Only the command knows them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing_operators: Vec<MissingOperator>,
    pub candidates: Vec<Candidate>,
    /// Under FSDP, the same settings with every other sharding.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_shardings: Vec<PricedSetting>,
    /// Nothing was measured.
    pub first_answer: bool,
    /// The job whose layouts were weighed; `None` for a plain loop.
    #[serde(skip)]
    pub job: Option<Workload>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MissingOperator {
    pub name: String,
    pub shapes: String,
    /// Its estimated share of the operators' time on that stage.
    pub share: f64,
    /// The first stage that calls it, and the flags of the rehearsed layout.
    pub stage: u32,
    pub layout: String,
}

/// A price, with what a proposal adds to it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub price: Price,
    /// Its row in a table of candidates, from 0.
    #[serde(rename = "candidate", skip_serializing_if = "Option::is_none")]
    pub row: Option<usize>,
    /// The layout in the dialect of the script that was given. Only the command knows that.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trainer_flags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chance_to_fit: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<PricedBlock>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut_down: Option<CutDown>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Price {
    Layout(Box<PricedLayout>),
    Setting(Box<PricedSetting>),
}

/// A plain loop at one micro-batch size, with or without recompute. Its captures may not tell every figure.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct PricedSetting {
    #[serde(flatten)]
    pub layout: Layout,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharding: Option<Sharding>,
    pub global_batch_size: Option<u64>,
    pub time_ms: Option<f64>,
    pub memory_mib: Option<f64>,
    pub samples_per_s: Option<f64>,
    pub tokens_per_device_per_s: Option<f64>,
    pub fits: bool,
    pub basis: Option<Basis>,
    pub stage_memory_mib: Vec<Option<f64>>,
}

impl PricedSetting {
    /// Of equally fast ones, the first. Without times, a larger micro-batch counts as faster, and recompute as slower.
    pub fn fastest_fitting<'a>(settings: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        let is_faster = |one: &Self, other: &Self| match one.time_ms {
            Some(_) => one.samples_per_s > other.samples_per_s,
            None => one.layout.recompute == other.layout.recompute && one.layout.mbs > other.layout.mbs,
        };
        let fitting = settings.filter(|setting| setting.fits);
        fitting.reduce(|best, other| if is_faster(other, best) { other } else { best })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PricedBlock {
    pub path: String,
    pub forward_ms: f64,
    pub backward_ms: f64,
    pub activation_bytes: Option<u64>,
}

impl From<BlockEstimate> for PricedBlock {
    fn from(block: BlockEstimate) -> Self {
        Self {
            path: block.path,
            forward_ms: block.forward_ns / NS_PER_MS,
            backward_ms: block.backward_ns / NS_PER_MS,
            activation_bytes: block.activation_bytes.map(|bytes| bytes.round() as u64),
        }
    }
}

/// The run on fewer devices that stands for a layout.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CutDown {
    #[serde(flatten)]
    pub layout: Layout,
    pub devices: u32,
    global_batch_size: u32,
    model: ModelSizes,
    /// In place of the job's own. Only the command knows them.
    pub trainer_flags: Vec<String>,
    #[serde(skip)]
    pub job: Workload,
}

impl From<SmallRun> for CutDown {
    fn from(SmallRun { job, layout }: SmallRun) -> Self {
        Self {
            layout,
            devices: job.cluster.devices,
            global_batch_size: job.global_batch_size,
            model: job.model.clone(),
            trainer_flags: Vec::new(),
            job,
        }
    }
}

impl From<Price> for Candidate {
    fn from(price: Price) -> Self {
        Self {
            price,
            row: None,
            trainer_flags: Vec::new(),
            chance_to_fit: None,
            reason: None,
            blocks: Vec::new(),
            cut_down: None,
        }
    }
}

impl From<PricedSetting> for Candidate {
    fn from(priced: PricedSetting) -> Self {
        Price::Setting(Box::new(priced)).into()
    }
}

impl Candidate {
    /// `None` for a plain loop.
    pub fn priced(&self) -> Option<&PricedLayout> {
        match &self.price {
            Price::Layout(priced) => Some(priced),
            Price::Setting(_) => None,
        }
    }

    pub fn layout(&self) -> &Layout {
        match &self.price {
            Price::Layout(priced) => &priced.layout,
            Price::Setting(priced) => &priced.layout,
        }
    }

    pub fn fits(&self) -> bool {
        match &self.price {
            Price::Layout(priced) => priced.fits,
            Price::Setting(priced) => priced.fits,
        }
    }

    fn time_ms(&self) -> Option<f64> {
        match &self.price {
            Price::Layout(priced) => Some(priced.time_ms),
            Price::Setting(priced) => priced.time_ms,
        }
    }

    fn memory_mib(&self) -> Option<f64> {
        match &self.price {
            Price::Layout(priced) => Some(priced.memory_mib),
            Price::Setting(priced) => priced.memory_mib,
        }
    }

    /// Such as `mbs 8 without recompute (41.20 ms a step, 1.20 GiB)`.
    pub fn describe(&self) -> String {
        let mut text = self.row.map(|row| format!("candidate {row}, ")).unwrap_or_default();
        match &self.price {
            Price::Layout(priced) => text += &priced.flags,
            Price::Setting(priced) => {
                let recompute = if priced.layout.recompute.is_whole() { "with" } else { "without" };
                text += &format!("mbs {} {recompute} recompute", priced.layout.mbs);
                if let Some(Sharding { shard_size, reshards, .. }) = &priced.sharding {
                    let resharding = if *reshards { "on" } else { "off" };
                    text +=
                        &format!(", sharded over {shard_size} ranks with reshard_after_forward {resharding}");
                }
            }
        }
        let mut figures = Vec::new();
        figures.extend(self.time_ms().map(|ms| format!("{} a step", format_ns(ms * NS_PER_MS))));
        figures.extend(self.memory_mib().map(|mib| format_bytes(mib * MIB)));
        if !figures.is_empty() {
            text += &format!(" ({})", figures.join(", "));
        }
        text
    }
}

impl Proposal {
    /// The places among the candidates of the fastest layouts that fit, the fastest that was timed, and the next run.
    pub fn shortlist(&self) -> Vec<usize> {
        let priced =
            self.candidates.iter().enumerate().filter_map(|(place, one)| Some((place, one.priced()?)));
        let fitting: Vec<_> = priced.filter(|(_, priced)| priced.fits).collect();
        let fastest_timed = fitting.iter().position(|(_, priced)| priced.is_measured());
        let next = self.next.as_ref().map(Candidate::layout);
        let mut places = Vec::new();
        for (rank, (place, priced)) in fitting.into_iter().enumerate() {
            if rank < FASTEST_SHORTLISTED || Some(rank) == fastest_timed || Some(&priced.layout) == next {
                places.push(place);
            }
        }
        places
    }

    /// The proposal with its summary filled in.
    pub(super) fn summarized(self) -> Self {
        Self { summary: self.summarize(), ..self }
    }

    fn summarize(&self) -> String {
        if let Some(next) = &self.next {
            return format!(
                "profile {} next: {}",
                next.describe(),
                next.reason.as_deref().unwrap_or_default()
            );
        }
        if let Some(best) = &self.best {
            return format!("train with {}; no further run is worth its cost", best.describe());
        }
        let memory = |candidate: &Candidate| candidate.memory_mib().unwrap_or(f64::INFINITY);
        match self.candidates.iter().min_by(|a, b| memory(a).total_cmp(&memory(b))) {
            Some(closest) => format!(
                "nothing fits in {}; the closest is {}",
                format_bytes(self.memory_limit_mib * MIB),
                closest.describe()
            ),
            None => {
                "no layout is legal for these devices, this global batch size and these bounds".to_owned()
            }
        }
    }
}

//! Who holds a rank's memory at its peak, or where it ran out.

use serde::Serialize;

use super::levels::{self, Level, Live, PeakPlace};
use super::timeline::{StepView, module_name};
use crate::capture::{Capture, ModuleKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HolderKind {
    /// All weights, where the capture does not tell which are trained.
    Parameters,
    TrainedWeights,
    FrozenWeights,
    Gradients,
    OptimizerState,
    /// All else that the step began with.
    LastingState,
    Activations,
    LogitsAndLoss,
    GatheredShardsAndBuffers,
    OtherTensors,
    WorkingMemory,
}

impl HolderKind {
    /// Such as `frozen weights`.
    pub fn name(self) -> String {
        <&str>::from(self).replace('_', " ")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Holder {
    pub kind: HolderKind,
    pub bytes: u64,
    /// For activations, each block's, the largest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<HeldByBlock>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HeldByBlock {
    pub path: String,
    pub bytes: u64,
    /// Its forward calls that wait for their backward.
    pub calls: usize,
    #[serde(skip)]
    pub is_layer: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Holdings {
    /// Such as `in layers.3 backward`.
    pub place: String,
    /// The sum of the holders.
    pub allocated_bytes: u64,
    /// What the allocator reserved beyond that in the same step.
    pub reserved_free_bytes: Option<u64>,
    pub holders: Vec<Holder>,
}

impl Holdings {
    /// `None` where the capture shows no memory within a step.
    pub fn of(capture: &Capture) -> Option<Self> {
        let view = StepView::fullest(capture)?;
        Self::at_peak(capture, &view, &levels::curve(&view))
    }

    /// For a caller that already has a step's `curve`.
    pub fn at_peak(capture: &Capture, view: &StepView, curve: &[Level]) -> Option<Self> {
        let peak = levels::peak(curve).filter(|_| curve.len() > 2)?;
        let live = levels::live_at(view, curve, peak);
        let mut holders = lasting_holders(capture, &live);
        holders.extend(passing_holders(capture, &live, peak));
        holders.sort_by_key(|holder| holder.kind as u8);
        holders.dedup_by(|later, first| {
            let is_same = later.kind == first.kind;
            first.bytes += if is_same { later.bytes } else { 0 };
            is_same
        });
        holders.retain(|holder| holder.bytes > 0);
        let reserved = view.step.and_then(|step| step.peak_reserved_bytes);
        Some(Self {
            place: peak.place.describe(capture),
            allocated_bytes: peak.bytes,
            reserved_free_bytes: reserved.map(|bytes| bytes.saturating_sub(peak.bytes)),
            holders,
        })
    }

    pub fn largest(&self) -> Option<&Holder> {
        self.holders.iter().max_by_key(|holder| holder.bytes)
    }
}

fn holder(kind: HolderKind, bytes: u64) -> Holder {
    Holder { kind, bytes, blocks: Vec::new() }
}

/// What the step began with.
fn lasting_holders(capture: &Capture, live: &Live) -> Vec<Holder> {
    let job = &capture.job;
    let mut holders = match job.trained_bytes.map(|bytes| bytes.min(live.parameters)) {
        Some(trained) => vec![
            holder(HolderKind::TrainedWeights, trained),
            holder(HolderKind::FrozenWeights, live.parameters - trained),
        ],
        None => vec![holder(HolderKind::Parameters, live.parameters)],
    };
    let gradients = job.gradient_buffer_bytes.unwrap_or(0).min(live.state);
    let optimizer = job.optimizer_bytes.unwrap_or(0).min(live.state - gradients);
    holders.push(holder(HolderKind::Gradients, gradients));
    holders.push(holder(HolderKind::OptimizerState, optimizer));
    holders.push(holder(HolderKind::LastingState, live.state - gradients - optimizer));
    holders
}

/// What the step has made.
fn passing_holders(capture: &Capture, live: &Live, peak: &Level) -> Vec<Holder> {
    let job = &capture.job;
    let kind_of = |id: u32| capture.modules.get(&id).and_then(|module| module.kind);
    let makes_logits = |id: u32| matches!(kind_of(id), Some(ModuleKind::Tail | ModuleKind::Loss));
    let mut logits = 0;
    let mut blocks = Vec::new();
    for &(id, bytes, calls) in &live.activations {
        if makes_logits(id) {
            logits += bytes;
        } else {
            let is_layer = kind_of(id).is_some_and(ModuleKind::is_layer);
            blocks.push(HeldByBlock { path: module_name(capture, id).to_owned(), bytes, calls, is_layer });
        }
    }
    blocks.sort_by_key(|block| std::cmp::Reverse(block.bytes));
    let activations =
        Holder { kind: HolderKind::Activations, bytes: blocks.iter().map(|block| block.bytes).sum(), blocks };

    let works_on_logits = match peak.place {
        PeakPlace::In(call) | PeakPlace::Before(call) if makes_logits(call.module) => true,
        // Logits are held from the output layer's forward to its backward, and only the loss runs between.
        _ => logits > 0 && job.layout.as_ref().is_none_or(|layout| layout.vpp == 1),
    };
    let working = if works_on_logits { HolderKind::LogitsAndLoss } else { HolderKind::WorkingMemory };
    let has_buffers = job.has_gradient_buffers();
    let made =
        if has_buffers { 0.0 } else { live.share_with_gradients * job.trained_bytes.unwrap_or(0) as f64 };
    let gradients = (made as u64).min(live.other);
    let other =
        if job.sharding.is_some() { HolderKind::GatheredShardsAndBuffers } else { HolderKind::OtherTensors };
    vec![
        activations,
        holder(HolderKind::LogitsAndLoss, logits),
        holder(working, live.working),
        holder(HolderKind::Gradients, gradients),
        holder(other, live.other - gradients),
    ]
}

//! The chart of memory over a step, and the list beside it.

use std::collections::HashSet;

use profile_agent_core::capture::Capture;
use serde::Serialize;

use super::count;
use profile_agent_core::profile::levels::{self, Level, PeakPlace};
use profile_agent_core::profile::timeline::{StepView, end_ns, outermost};
use profile_agent_core::profile::{HolderKind, Holdings};

/// A chart has no more columns of pixels than this.
const COLUMNS: usize = 600;
const MODULES_LISTED: usize = 200;

#[derive(Serialize)]
pub struct StepMemory {
    /// `None` for the step in which the job ended.
    step: Option<u64>,
    length_ns: u64,
    /// Time, bytes and place.
    points: Vec<(u64, u64, String)>,
    pub peak: (u64, u64, String),
    /// The peak is where the job ran out of memory.
    is_failure: bool,
    /// Start, end and pass.
    passes: Vec<(u64, u64, &'static str)>,
    live: Vec<Holder>,
    #[serde(skip)]
    pub holdings: Holdings,
}

#[derive(Serialize)]
struct Holder {
    name: String,
    bytes: u64,
    remark: String,
    modules: Vec<(String, u64)>,
}

impl StepMemory {
    pub fn of(capture: &Capture) -> Option<Self> {
        let view = StepView::fullest(capture)?;
        let curve = levels::curve(&view);
        let (peak, holdings) = (levels::peak(&curve)?, Holdings::at_peak(capture, &view, &curve)?);
        let (start, end) = view.span_ns();
        let point =
            |level: &Level| (level.at_ns.saturating_sub(start), level.bytes, level.place.describe(capture));
        // Each group keeps its highest and its lowest, so that no peak is lost.
        let points = curve.chunks(curve.len().div_ceil(COLUMNS)).flat_map(|group| {
            let by_bytes = || (0..group.len()).map(|index| (group[index].bytes, index));
            let mut kept: Vec<_> =
                by_bytes().min().into_iter().chain(by_bytes().max()).map(|pair| pair.1).collect();
            kept.sort_unstable();
            kept.dedup();
            kept.into_iter().map(|index| point(&group[index]))
        });
        Some(Self {
            step: view.step.map(|step| step.index),
            length_ns: end - start,
            points: points.collect(),
            peak: point(peak),
            is_failure: matches!(peak.place, PeakPlace::Failure),
            passes: passes(&view, &outermost(capture)),
            live: holdings.holders.iter().map(|holder| Holder::of(holder, &holdings)).collect(),
            holdings,
        })
    }
}

/// Calls of one pass that follow each other closely are one band.
fn passes(view: &StepView, blocks: &HashSet<u32>) -> Vec<(u64, u64, &'static str)> {
    let (start, end) = view.span_ns();
    let pixel_ns = (end - start) / COLUMNS as u64;
    let mut bands: Vec<(u64, u64, &str)> = Vec::new();
    let mut calls: Vec<_> = view.calls().filter(|call| blocks.contains(&call.module)).collect();
    calls.sort_by_key(|call| call.start_ns);
    for call in calls {
        let (from, to) = (call.start_ns.saturating_sub(start), end_ns(call).saturating_sub(start));
        match bands.last_mut() {
            Some(last) if last.2 == call.pass.name() && from <= last.1.saturating_add(pixel_ns) => {
                last.1 = last.1.max(to)
            }
            _ => bands.push((from, to, call.pass.name())),
        }
    }
    let step = (bands.len() / (4 * COLUMNS)).max(1);
    let optimizer = view.step.and_then(|step| step.optimizer_ns);
    let optimizer = optimizer.map(|ns| ((end - start).saturating_sub(ns), end - start, "optimizer"));
    bands.into_iter().step_by(step).chain(optimizer).collect()
}

impl Holder {
    fn of(holder: &profile_agent_core::profile::Holder, holdings: &Holdings) -> Self {
        let remark = match holder.kind {
            HolderKind::Parameters | HolderKind::TrainedWeights | HolderKind::FrozenWeights => {
                "this rank's share".into()
            }
            HolderKind::Gradients => "their buffers, and those that this step has made".into(),
            HolderKind::OptimizerState => "moments, and copies of the weights".into(),
            HolderKind::LastingState => "all else that the step began with".into(),
            HolderKind::Activations => format!("kept for backward by {}", keepers(holder)),
            HolderKind::LogitsAndLoss => "these grow with the vocabulary and the tokens".into(),
            HolderKind::GatheredShardsAndBuffers => {
                "whole weights and gradients, while FSDP works on them".into()
            }
            HolderKind::OtherTensors => "what was made between modules".into(),
            HolderKind::WorkingMemory => holdings.place.clone(),
        };
        let listed = holder.blocks.iter().take(MODULES_LISTED);
        let modules = listed.map(|block| (block.path.clone(), block.bytes)).collect();
        Self { name: holder.kind.name(), bytes: holder.bytes, remark, modules }
    }
}

/// Such as `4 layers and 1 other module, up to 2 calls each`.
fn keepers(activations: &profile_agent_core::profile::Holder) -> String {
    let layers = activations.blocks.iter().filter(|block| block.is_layer).count();
    let others = activations.blocks.len() - layers;
    let mut words = match (layers, others) {
        (0, _) => count(others, "module"),
        (_, 0) => count(layers, "layer"),
        _ => format!("{} and {}", count(layers, "layer"), count(others, "other module")),
    };
    if let Some(calls) = activations.blocks.iter().map(|block| block.calls).max().filter(|&calls| calls > 1) {
        words += &format!(", up to {calls} calls each");
    }
    words
}

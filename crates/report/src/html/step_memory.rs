//! The chart of memory over a step, and the list beside it.

use std::collections::HashSet;

use profile_agent_core::capture::{Capture, ModuleKind};
use serde::Serialize;

use super::count;
use crate::memory::{self, Level};
use crate::timeline::{StepView, end_ns, module_name, outermost};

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
    /// Start, end and pass.
    passes: Vec<(u64, u64, &'static str)>,
    pub live: Vec<Holder>,
}

#[derive(Serialize)]
pub struct Holder {
    pub name: &'static str,
    pub bytes: u64,
    remark: String,
    modules: Vec<(String, u64)>,
}

impl StepMemory {
    pub fn of(capture: &Capture) -> Option<Self> {
        let view = StepView::fullest(capture)?;
        let curve = memory::curve(&view);
        let peak = curve.iter().rev().max_by_key(|level| level.bytes).filter(|_| curve.len() > 2)?;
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
            passes: passes(&view, &outermost(capture)),
            live: holders(&view, memory::live_at(&view, &curve, peak), &peak.place.describe(capture)),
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

fn holders(view: &StepView, mut live: memory::Live, place: &str) -> Vec<Holder> {
    let holder =
        |name, bytes, remark: &str| Holder { name, bytes, remark: remark.into(), modules: Vec::new() };
    let is_layer = |id: u32| view.capture.modules[&id].kind.is_some_and(ModuleKind::is_layer);
    let layers = live.activations.iter().filter(|held| is_layer(held.0)).count();
    let others = live.activations.len() - layers;
    let mut remark = match (layers, others) {
        (0, _) => count(others, "module"),
        (_, 0) => count(layers, "layer"),
        _ => format!("{} and {}", count(layers, "layer"), count(others, "other module")),
    };
    if let Some(calls) = live.activations.iter().map(|held| held.2).max().filter(|&calls| calls > 1) {
        remark += &format!(", up to {calls} calls each");
    }
    live.activations.sort_by_key(|held| u64::MAX - held.1);
    let listed = live.activations.iter().take(MODULES_LISTED);
    let activations = Holder {
        modules: listed.map(|&(id, bytes, _)| (module_name(view.capture, id).to_owned(), bytes)).collect(),
        ..holder(
            "activations",
            live.activations.iter().map(|held| held.1).sum(),
            &format!("kept for backward by {remark}"),
        )
    };
    let mut holders = vec![
        holder("parameters", live.parameters, "this rank's share"),
        holder(
            "lasting state",
            live.state,
            "optimizer state, gradient buffers and all else that the step began with",
        ),
        activations,
        holder("other tensors", live.other, "gradients, and what was made between modules"),
        holder("working memory", live.working, place),
    ];
    holders.retain(|holder| holder.bytes > 0);
    holders
}

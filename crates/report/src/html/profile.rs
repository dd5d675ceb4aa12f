//! The report of one run.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use profile_agent_core::capture::{ModuleKind, Step, StepKind, TensorShape, Timing};
use profile_agent_core::profile::{RankProfile, Run, Summary, merge};
use profile_agent_core::units::{format_bytes, format_ns};
use serde_json::json;

use super::collectives;
use super::profile_data::{Data, Detail, ModuleRow, RankRow};
use super::step_memory::StepMemory;
use super::{KeyFigure, Page, count, percent, profile_findings, share_of_limit};
use crate::step_summary::{samples_a_step, tokens_per_device_per_s};
use crate::{findings, run as words};
use profile_agent_core::profile::timeline::{Breakdown, StepView};

/// So many ranks have their own module tree and memory chart; every rank has its totals.
const DETAILED_RANKS: usize = 16;
const COLLECTIVES_LISTED: usize = 500;

/// `also_detailed` names ranks to show in detail beside those that stand out.
pub fn profile_report(run: &Run, also_detailed: &dyn Fn(u32) -> bool) -> Result<String> {
    let slow: Vec<u32> = run.slow_peers().iter().filter_map(|peer| peer.rank).collect();
    let held_most = run.ranks.iter().rev().max_by_key(|rank| rank.peak_bytes()).unwrap_or(&run.ranks[0]);
    let fullest = run.out_of_memory().map_or(held_most.header.rank, |(rank, _)| rank);
    let detailed = detailed_ranks(run, fullest, &slow);
    let header = &held_most.header;
    let mut data = Data {
        ranks: Vec::new(),
        modules: modules(&run.ranks.iter().collect::<Vec<_>>()),
        details: BTreeMap::new(),
        fullest,
        slow: run.slow_peers(),
        limit_bytes: header.memory_limit_bytes.or(header.device.total_bytes),
        collectives: collectives::rows(run),
        is_timed: run.is_timed(),
    };
    for profile in &run.ranks {
        let (capture, rank) = (profile.calls()?, profile.header.rank);
        data.ranks.push(RankRow {
            rank,
            stage: profile.job.stage,
            host: profile.header.host.clone(),
            step_ns: profile.best_step_ns(),
            parts: StepView::typical(&capture).map(|view| view.breakdown()),
            peak_bytes: profile.peak_bytes(),
            is_slow: slow.contains(&rank),
        });
        if detailed.contains(&rank) || also_detailed(rank) {
            data.details
                .insert(rank, Detail { modules: modules(&[profile]), memory: StepMemory::of(&capture) });
        }
    }
    data.slow =
        data.slow.iter().filter(|peer| peer.rank.is_some() || data.is_busiest(peer.stage)).cloned().collect();
    let (findings, figures) = (profile_findings::of(run, &data), figures(run, &data));
    let mut notes = findings::doubts(run);
    if header.timing == Timing::Events {
        notes.push("modules were timed by device events, so the charts place calls at their launch".into());
    }
    if data.collectives.len() > COLLECTIVES_LISTED {
        notes.push(format!(
            "the {COLLECTIVES_LISTED} longest of {} kinds of collective are listed",
            data.collectives.len()
        ));
        data.collectives.truncate(COLLECTIVES_LISTED);
    }
    let device = header.device.name.as_ref().unwrap_or(&header.device.backend);
    Page {
        kind: "profile",
        title: format!("{} of run {}", if run.is_timed() { "Profile" } else { "Rehearsed memory" }, run.id),
        subtitle: format!(
            "{} on {device} · {}{} · {}",
            count(run.world_size() as usize, "rank"),
            words::layout(&run.layout()),
            words::sharding(held_most),
            words::started(run)
        ),
        findings,
        figures,
        notes,
        script: include_str!("../../templates/profile.js"),
        data: json!(data),
    }
    .render()
}

/// The fullest and the slowest ranks, then one of each stage, then the first.
fn detailed_ranks(run: &Run, fullest: u32, slow: &[u32]) -> BTreeSet<u32> {
    let stages: Vec<u32> = run.stages().values().map(|ranks| ranks[0].header.rank).collect();
    let spread = stages.iter().step_by(stages.len().div_ceil(DETAILED_RANKS / 2)).chain(stages.last());
    let all = run.ranks.iter().map(|rank| &rank.header.rank);
    let mut chosen = BTreeSet::new();
    for &rank in [&fullest].into_iter().chain(slow.iter().take(4)).chain(spread).chain(all) {
        if chosen.len() < DETAILED_RANKS {
            chosen.insert(rank);
        }
    }
    chosen
}

fn modules(ranks: &[&RankProfile]) -> Vec<ModuleRow> {
    let mut firsts = HashMap::new();
    for rank in ranks {
        for module in &rank.modules {
            let calls = [&module.forward, &module.backward, &module.recompute].map(|pass| pass.calls_a_step);
            firsts.entry(module.info.path.as_str()).or_insert((rank.job.stage, calls));
        }
    }
    let mut merged = merge(ranks);
    merged.retain(|module| module.was_called);
    // A whole model says nothing that its parts do not, unless it is all that was measured.
    if merged.iter().any(|module| module.kind != ModuleKind::Root) {
        merged.retain(|module| module.kind != ModuleKind::Root);
    }
    let rows = merged.iter().map(|module| {
        let (stage, calls) = firsts[module.paths[0]];
        let each = [module.forward_ns, module.backward_ns, module.recompute_ns];
        ModuleRow {
            path: module.paths[0].into(),
            class: module.info.class.clone(),
            stage,
            calls: calls[0],
            forward_ns: module.forward_ns,
            backward_ns: module.backward_ns,
            step_ns: [0, 1, 2].map(|pass| (calls[pass] * each[pass].map_or(0.0, |ns| ns.median)).round()),
            activation_bytes: module.activation_bytes.map(|bytes| bytes.median),
            peak_bytes: module.peak_bytes.map(|bytes| bytes.median),
            parameter_bytes: module.parameter_bytes,
            inputs: module.info.input_shapes.as_deref().map(TensorShape::list),
            outputs: module.info.output_shapes.as_deref().map(TensorShape::list),
        }
    });
    rows.collect()
}

fn figures(run: &Run, data: &Data) -> Vec<KeyFigure> {
    let mut figures = Vec::new();
    let across = |kind| Summary::merge(run.ranks.iter().map(|rank| rank.step_ns(kind)));
    let timed = across(StepKind::Timed);
    if let Some(ns) = timed.or_else(|| across(StepKind::Module)) {
        let hooks = if timed.is_some() { "" } else { ", with module hooks on" };
        let remark = format!("{} to {}{hooks}", format_ns(ns.min), format_ns(ns.max));
        figures.push(KeyFigure { name: "Step", value: format_ns(ns.median), remark });
        let of_tokens =
            tokens_per_device_per_s(run, ns.median).map(|rate| (rate, "tokens a second on each device"));
        let of_samples = samples_a_step(run).map(|samples| (samples * 1e9 / ns.median, "samples a second"));
        if let Some((rate, remark)) = of_tokens.or(of_samples).filter(|_| ns.median > 0.0) {
            let value = format!("{rate:.*}", usize::from(rate < 100.0));
            figures.push(KeyFigure { name: "Throughput", value, remark: remark.into() });
        }
    }
    if let Some(peak) = data.ranks.iter().filter_map(|rank| rank.peak_bytes).max() {
        let share = |limit: u64| share_of_limit(peak as f64, limit as f64);
        let remark = data.limit_bytes.map_or("on the fullest rank".into(), share);
        figures.push(KeyFigure { name: "Peak memory", value: format_bytes(peak as f64), remark });
    }
    let resting = |step: &Step| step.allocated_bytes;
    if let Some(bytes) = run.ranks.iter().filter_map(|rank| rank.highest(resting)).max() {
        let value = format_bytes(bytes as f64);
        figures.push(KeyFigure {
            name: "Between steps",
            value,
            remark: "allocated on the fullest rank".into(),
        });
    }
    if let Some(share) = data.share(Breakdown::computing).filter(|&share| share > 0.0) {
        figures.push(KeyFigure {
            name: "Computing",
            value: percent(share),
            remark: "of a step, in modules".into(),
        });
    }
    figures
}

//! A run as tables for people.

use std::collections::HashMap;

use anyhow::{Context, Result};
use profile_agent_core::capture::{ModuleKind, Pass, StepKind, TensorShape};
use profile_agent_core::job::{Dimension, Layout};
use profile_agent_core::profile::{Communication, Merged, RankProfile, Run, Summary, merge};
use profile_agent_core::units::{format_bytes, format_ns};

use super::findings;
use super::step_summary::{self, StepSummary};
use crate::terminal::{printable, table};

const UNKNOWN: &str = "-";
const COLLECTIVES_SHOWN: usize = 8;

pub fn list(runs: &[Run]) -> String {
    let mut rows = table(&["run", "started", "layout", "state", "ranks", "step"], 4);
    for run in runs {
        let state = match (run.out_of_memory(), run.ranks.iter().all(|rank| rank.complete)) {
            (Some(_), _) => "out of memory",
            (None, true) if !run.is_timed() => "rehearsed",
            (None, true) => "complete",
            (None, false) => "incomplete",
        };
        rows.add_row([
            printable(&run.id),
            started(run),
            layout(&run.layout()),
            state.into(),
            format!("{} of {}", run.ranks.len(), run.world_size()),
            run.representative_rank().best_step_ns().map_or(UNKNOWN.into(), format_ns),
        ]);
    }
    rows.to_string()
}

pub fn show(run: &Run, only_rank: Option<u32>, with_shapes: bool) -> Result<String> {
    let mut stages = run.stages();
    if let Some(wanted) = only_rank {
        let rank = run.ranks.iter().find(|rank| rank.header.rank == wanted).with_context(|| {
            let captured = findings::rank_list(&run.ranks.iter().collect::<Vec<_>>());
            format!("run {} has no capture of rank {wanted}, only of {captured}", printable(&run.id))
        })?;
        stages = [(rank.job.stage, vec![rank])].into();
    }
    let representative = run.representative_rank();
    let mut parts = vec![format!(
        "Run {}, started {}: {} steps on {}, {}",
        printable(&run.id),
        started(run),
        representative.steps.len(),
        if run.is_timed() { printable(&representative.header.device.backend) } else { "no device".into() },
        layout(&run.layout()) + &sharding(representative),
    )];
    let failed = run.ranks.iter().find(|rank| rank.out_of_memory.is_some());
    let leading = failed.or(stages.values().next().map(|ranks| ranks[0])).unwrap_or(representative);
    // A summary reads its rank's capture again, so each is made once.
    let leading_summary = StepSummary::of(leading);
    parts.extend(leading_summary.lead(run, leading));
    for (stage, ranks) in &stages {
        if run.world_size() > 1 {
            parts.push(format!("Stage {stage}, rank {}", findings::rank_list(ranks)));
        }
        let shown = ranks.iter().copied().find(|rank| rank.out_of_memory.is_some()).unwrap_or(ranks[0]);
        let summary = if std::ptr::eq(shown, leading) { &leading_summary } else { &StepSummary::of(shown) };
        let sections = [
            modules(ranks, with_shapes),
            collectives(ranks[0]),
            summary.time_table(),
            summary.memory_table(),
            steps(ranks),
            step_summary::host(shown),
        ];
        parts.extend(sections.into_iter().flatten());
    }
    parts.extend(step_summary::batch(run));
    let findings: Vec<_> = findings::of(run).iter().map(|finding| format!("Note: {finding}.")).collect();
    parts.extend((!findings.is_empty()).then(|| findings.join("\n")));
    Ok(parts.join("\n\n"))
}

pub fn started(run: &Run) -> String {
    let time = jiff::Timestamp::from_nanosecond(run.started_unix_ns().into()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn layout(layout: &Layout) -> String {
    let mut words = Vec::new();
    for size in Dimension::sizes() {
        if layout.uses(size) || (size == Dimension::Mbs && layout.known_mbs().is_some()) {
            words.push(format!("{} {}", size.about().key, layout.get(size)));
        }
    }
    for switch in Dimension::toggles().filter(|switch| layout.uses(*switch)) {
        words.push(match switch {
            Dimension::DistOpt => "distributed optimizer".to_owned(),
            _ => switch.about().key.replace('_', " "),
        });
    }
    if words.is_empty() { "one device".into() } else { words.join(", ") }
}

pub(crate) fn sharding(rank: &RankProfile) -> String {
    let Some(sharding) = &rank.job.sharding else { return String::new() };
    format!(", {} over {} ranks", printable(&sharding.kind.to_uppercase()), sharding.shard_size)
}

fn time(ns: Option<Summary>) -> String {
    ns.map_or(UNKNOWN.into(), |ns| format_ns(ns.median))
}

fn size(bytes: Option<f64>) -> String {
    bytes.map_or(UNKNOWN.into(), format_bytes)
}

/// A header, whether the column is wanted, and its cell.
type ModuleColumn = (&'static str, bool, fn(&Merged<'_>) -> String);

fn modules(ranks: &[&RankProfile], with_shapes: bool) -> Option<String> {
    let mut modules = merge(ranks);
    modules.retain(|module| module.was_called);
    modules.sort_by_key(|module| module.kind == ModuleKind::Root);
    let recomputes = modules.iter().any(|module| module.recompute_ns.is_some());
    // An expert layer's cost follows the data, so its worst call matters as much as its usual one.
    let has_experts = modules.iter().any(|module| module.kind == ModuleKind::MoeLayer);
    let is_timed = ranks[0].header.is_timed();
    let columns: [ModuleColumn; 11] = [
        ("module", true, |m| printable(&m.paths[0].replace("<model>", "<whole model>"))),
        ("input", with_shapes, |m| {
            printable(&TensorShape::list(m.info.input_shapes.as_deref().unwrap_or(&[])))
        }),
        ("output", with_shapes, |m| {
            printable(&TensorShape::list(m.info.output_shapes.as_deref().unwrap_or(&[])))
        }),
        ("forward", is_timed, |m| time(m.forward_ns)),
        ("worst forward", has_experts && is_timed, |m| {
            m.forward_ns.map_or(UNKNOWN.into(), |ns| format_ns(ns.max))
        }),
        ("backward", is_timed, |m| time(m.backward_ns)),
        ("recompute", recomputes, |m| time(m.recompute_ns)),
        ("activations", true, |m| size(m.activation_bytes.map(|bytes| bytes.median))),
        ("peak", true, |m| size(m.peak_bytes.map(|bytes| bytes.median))),
        ("worst peak", has_experts, |m| size(m.peak_bytes.map(|bytes| bytes.max))),
        ("parameters", true, |m| size(m.parameter_bytes.map(|bytes| bytes as f64))),
    ];
    let columns: Vec<_> = columns.iter().filter(|(_, wanted, _)| *wanted).collect();
    let headers: Vec<_> = columns.iter().map(|(header, ..)| *header).collect();
    let mut rows = table(&headers, if with_shapes { 3 } else { 1 });
    rows.add_rows(
        modules.iter().map(|module| columns.iter().map(|(.., cell)| cell(module)).collect::<Vec<_>>()),
    );
    (!modules.is_empty()).then(|| rows.to_string())
}

fn collectives(rank: &RankProfile) -> Option<String> {
    let mut kinds: Vec<_> = rank.communication.iter().collect();
    let total_ns = |calls: usize, ns: Option<Summary>| calls as f64 * ns.map_or(0.0, |ns| ns.median);
    if rank.header.is_timed() {
        kinds.sort_by(|a, b| total_ns(b.calls, b.ns).total_cmp(&total_ns(a.calls, a.ns)));
    } else {
        kinds.sort_by_key(|kind| std::cmp::Reverse(kind.example.bytes.saturating_mul(kind.calls as u64)));
    }
    let mut rows = table(&["collective", "in", "ranks", "size", "calls", "time", "without waiting"], 2);
    let label = |kind: &Communication| {
        let pass = kind.example.pass.map_or("", Pass::name);
        let mut place = kind.module.as_ref().map_or("the step".into(), |module| format!("{module} {pass}"));
        place.extend(kind.example.part.as_ref().map(|part| format!(" ({part})")));
        let mut name = kind.example.kind.clone();
        name.extend(kind.example.peer.map(|peer| format!(" with rank {peer}")));
        name.extend(kind.example.asynchronous.then_some(", async"));
        [
            printable(&name),
            printable(&place),
            kind.example.group_size.to_string(),
            format_bytes(kind.example.bytes as f64),
        ]
    };
    // Those that differ only in what no column shows are one row, with the times of the first.
    let mut places = HashMap::new();
    let mut alike: Vec<(&Communication, usize)> = Vec::new();
    for kind in kinds {
        let place = *places.entry(label(kind)).or_insert(alike.len());
        match alike.get_mut(place) {
            Some((_, calls)) => *calls += kind.calls,
            None => alike.push((kind, kind.calls)),
        }
    }
    let kinds = alike;
    for (kind, calls) in kinds.iter().take(COLLECTIVES_SHOWN) {
        rows.add_row(label(kind).into_iter().chain([
            calls.to_string(),
            time(kind.ns),
            time(kind.transfer_ns),
        ]));
    }
    let more = kinds.len().saturating_sub(COLLECTIVES_SHOWN);
    let more = if more > 0 {
        let less = if rank.header.is_timed() { "take less time" } else { "move less" };
        format!("\n and {more} that {less}; `export` has them all")
    } else {
        String::new()
    };
    (!kinds.is_empty()).then(|| rows.to_string() + &more)
}

fn steps(ranks: &[&RankProfile]) -> Option<String> {
    let lines: Vec<String> = [step_time(ranks), step_memory(ranks)].into_iter().flatten().collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

fn step_time(ranks: &[&RankProfile]) -> Option<String> {
    let across =
        |figure: &dyn Fn(&RankProfile) -> Option<Summary>| Summary::merge(ranks.iter().map(|r| figure(r)));
    let (ns, kind) = match across(&|rank| rank.step_ns(StepKind::Timed)) {
        Some(ns) => (ns, "Step"),
        None => (across(&|rank| rank.step_ns(StepKind::Module))?, "Step, with module hooks on"),
    };
    Some(format!(
        "{kind}: {} ({} to {}), of which the optimizer takes {}.",
        format_ns(ns.median),
        format_ns(ns.min),
        format_ns(ns.max),
        time(across(&RankProfile::optimizer_ns)),
    ))
}

fn step_memory(ranks: &[&RankProfile]) -> Option<String> {
    let highest = |figure: &dyn Fn(&RankProfile) -> Option<u64>| {
        ranks.iter().filter_map(|rank| figure(rank)).max().map(|bytes| bytes as f64)
    };
    let reserved = highest(&|rank| rank.highest(|step| step.peak_reserved_bytes));
    ranks.iter().any(|rank| !rank.steps.is_empty()).then(|| {
        format!(
            "Memory: {} between steps, {} at the peak{}.",
            size(highest(&|rank| rank.highest(|step| step.allocated_bytes))),
            size(highest(&RankProfile::peak_bytes)),
            reserved.map(|bytes| format!(", {} reserved", format_bytes(bytes))).unwrap_or_default(),
        )
    })
}

//! Priced layouts for people.

use profile_agent_core::job::{Dimension, Layout, Recompute};
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::{Estimate, StageEstimate};

use super::Entry;
use crate::output;

/// The first row is the header.
fn columns(mut rows: Vec<Vec<String>>) -> String {
    let mut table = output::table(&rows.remove(0), 1);
    table.add_rows(rows);
    table.to_string()
}

/// As `7,9×2,7`.
fn split(layout: &Layout) -> String {
    let runs = layout.num_layer_list.chunk_by(|a, b| a == b).map(|run| match run {
        [count] => count.to_string(),
        [count, _] => format!("{count},{count}"),
        _ => format!("{}×{}", run[0], run.len()),
    });
    runs.collect::<Vec<_>>().join(",")
}

fn recompute(layout: &Layout) -> String {
    match layout.recompute {
        Recompute::Layers(1) => "1 layer".to_owned(),
        Recompute::Layers(count) => format!("{count} layers"),
        Recompute::Full => "all".to_owned(),
        Recompute::Selective => "selective".to_owned(),
        Recompute::Off => "no".to_owned(),
    }
}

/// A layout as the flags of `simulate` and `script apply`.
pub fn describe(layout: &Layout) -> String {
    layout.flags()
}

/// One row for each entry. A dimension that none of them uses is left out.
pub fn summary(entries: &[Entry]) -> String {
    type Cell<'a> = &'a dyn Fn(&Entry) -> String;
    let any = |holds: fn(&Entry) -> bool| entries.iter().any(holds);
    let yes_no = |on: bool| if on { "yes" } else { "no" }.to_owned();
    let around = |middle: f64, high: f64| format!("±{:.0}%", 100.0 * (high / middle - 1.0));
    let has_intervals = any(|entry| entry.intervals.is_some());
    let cell = |entry: &Entry, dimension: Dimension| match dimension.about().is_switch {
        true => yes_no(entry.layout.uses(dimension)),
        false => entry.layout.get(dimension).to_string(),
    };
    let is_shown = |dimension: &Dimension| match dimension {
        // One column below tells every kind of recompute.
        Dimension::Recompute | Dimension::SelectiveRecompute => false,
        Dimension::Tp
        | Dimension::Sp
        | Dimension::Pp
        | Dimension::Dp
        | Dimension::Mbs
        | Dimension::DistOpt => true,
        _ => entries.iter().any(|entry| entry.layout.uses(*dimension)),
    };
    let dimensions: Vec<Dimension> = Dimension::ALL.iter().copied().filter(is_shown).collect();
    let all: [(&str, bool, Cell); 9] = [
        ("recompute", true, &|e| recompute(&e.layout)),
        ("layers", true, &|e| split(&e.layout)),
        ("tokens/device/s", true, &|e| {
            e.tokens_per_device_per_s.map_or("-".to_owned(), |rate| format!("{rate:.1}"))
        }),
        ("step", true, &|e| format_ns(e.time_ms * NS_PER_MS)),
        ("90%", has_intervals, &|e| {
            e.intervals.as_ref().map_or(String::new(), |i| around(e.time_ms, i.time_interval_ms[1]))
        }),
        ("memory", true, &|e| format_bytes(e.memory_mib * MIB)),
        ("90%", has_intervals, &|e| {
            e.intervals.as_ref().map_or(String::new(), |i| around(e.memory_mib, i.memory_interval_mib[1]))
        }),
        ("fits", entries.len() == 1 || any(|e| !e.fits), &|e| yes_no(e.fits)),
        ("basis", has_intervals, &|e| {
            e.intervals.as_ref().map_or(String::new(), |i| format!("{:?}", i.basis).to_lowercase())
        }),
    ];
    let shown = || all.iter().filter(|(_, shown, _)| *shown);
    let mut header = vec!["#".to_owned()];
    header.extend(dimensions.iter().map(|dimension| dimension.about().key.replace('_', "-")));
    header.extend(shown().map(|column| column.0.to_owned()));
    let mut rows = vec![header];
    for (number, entry) in (1..).zip(entries) {
        let mut row = vec![format!("{number}")];
        row.extend(dimensions.iter().map(|dimension| cell(entry, *dimension)));
        row.extend(shown().map(|column| column.2(entry)));
        rows.push(row);
    }
    columns(rows)
}

/// Each stage's time and memory, term by term.
pub fn details(estimate: &Estimate) -> String {
    let table = |title: &str, unit: f64, terms: fn(&StageEstimate) -> Vec<(&'static str, f64)>| {
        let stages: Vec<_> = estimate.stages.iter().map(terms).collect();
        let used: Vec<_> = (0..stages[0].len())
            .filter(|&term| stages.iter().any(|stage| stage[term].1.abs() >= 0.05 * unit))
            .collect();
        let names = used.iter().map(|&term| stages[0][term].0.replace('_', " "));
        let mut rows = vec![
            [title.to_owned(), "layers".to_owned()]
                .into_iter()
                .chain(names)
                .chain(["total".to_owned()])
                .collect(),
        ];
        for (index, (stage, layers)) in stages.iter().zip(&estimate.layout.num_layer_list).enumerate() {
            let figures =
                used.iter().map(|&term| stage[term].1).chain([stage.iter().map(|term| term.1).sum()]);
            let figures = figures.map(|figure| format!("{:.1}", figure / unit));
            rows.push([format!("stage {index}"), layers.to_string()].into_iter().chain(figures).collect());
        }
        columns(rows)
    };
    let mut text = format!(
        "{}\n\n{}\n\n{}",
        describe(&estimate.layout),
        table("time, ms", NS_PER_MS, |stage| stage.time.named()),
        table("memory, MiB", MIB, |stage| stage.memory.named()),
    );
    if estimate.outside_bytes + estimate.margin_bytes > 0.0 {
        let (outside, margin) = (estimate.outside_bytes / MIB, estimate.margin_bytes / MIB);
        text += &format!(
            "\nA device also needs {outside:.0} MiB outside the allocator, and a margin of {margin:.0} MiB."
        );
    }
    text
}

/// By how much, and on what, a layout goes over the limit.
pub(super) fn excess(estimate: &Estimate, limit_bytes: f64) -> String {
    let needed = estimate.needed_bytes();
    let stages = estimate.stages.iter().enumerate();
    let fullest = stages.max_by(|a, b| a.1.memory.total().total_cmp(&b.1.memory.total()));
    let Some((index, stage)) = fullest.filter(|_| needed >= limit_bytes) else {
        return "ran out of memory when it was tried".to_owned();
    };
    let mut terms = stage.memory.named();
    terms.sort_by(|a, b| b.1.total_cmp(&a.1));
    let largest: Vec<_> =
        terms.iter().take(3).map(|(name, bytes)| format!("{name} {:.0}", bytes / MIB)).collect();
    format!(
        "needs {:.0} MiB, {:.0} MiB over the limit; stage {index} holds most in {}",
        needed / MIB,
        (needed - limit_bytes) / MIB,
        largest.join(", ")
    )
}

pub fn nothing_fits(closest: Option<&Estimate>, limit_bytes: f64) -> String {
    match closest {
        Some(estimate) => format!(
            "Nothing fits in {:.0} MiB. The closest, {}, {}.",
            limit_bytes / MIB,
            describe(&estimate.layout),
            excess(estimate, limit_bytes)
        ),
        None => "No layout is legal for these devices, this global batch size and these bounds; \
                 `simulate` names the rule that one breaks."
            .to_owned(),
    }
}

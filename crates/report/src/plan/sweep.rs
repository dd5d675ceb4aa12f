//! A sweep over cluster sizes and sequence lengths: its table, and what it answers.

use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::{PricedLayout, Sweep, SweepPoint};
use serde::Serialize;

use super::subject::layout_name;
use super::tables::yes_or_no;
use super::wording::rounded;
use crate::html::{count, percent};
use crate::terminal::table;

type Column = (&'static str, fn(&SweepPoint) -> Option<String>);

/// The figures of a layout that does not fit are no one's to plan with.
fn fitting(point: &SweepPoint) -> Option<&PricedLayout> {
    point.result.as_ref().filter(|result| result.fits)
}

const COLUMNS: [Column; 10] = [
    ("nodes", |point| Some(point.nodes.to_string())),
    ("sequence", |point| Some(point.seq_length?.to_string())),
    ("layout", |point| Some(layout_name(&point.result.as_ref()?.layout))),
    ("fits", |point| Some(yes_or_no(point.fits))),
    ("needs", |point| Some(format_bytes(point.result.as_ref()?.needed_mib * MIB))),
    ("step", |point| Some(format_ns(fitting(point)?.time_ms * NS_PER_MS))),
    ("tokens/device/s", |point| fitting(point)?.tokens_per_device_per_s.map(rounded)),
    ("MFU", |point| fitting(point)?.mfu.map(percent)),
    ("days", |point| fitting(point)?.days.map(rounded)),
    ("device-hours", |point| fitting(point)?.device_hours.map(rounded)),
];
const TEXT_COLUMNS: usize = 3;
/// A smaller share of the device-hours is no reason for more nodes.
const WORTHWHILE_SAVING: f64 = 0.05;

/// A sweep in words, for the terminal and the page.
#[derive(Serialize)]
pub(super) struct SweepText {
    header: Vec<&'static str>,
    /// One for each point that has a layout.
    rows: Vec<Vec<String>>,
    /// Its answer first.
    sentences: Vec<String>,
}

impl SweepText {
    pub fn of(sweep: &Sweep) -> Self {
        let points = || sweep.points.iter().filter(|point| point.result.is_some());
        let mut columns = COLUMNS.to_vec();
        columns.retain(|(_, cell)| points().any(|point| cell(point).is_some()));
        let row = |point| columns.iter().map(|(_, cell)| cell(point).unwrap_or_else(|| "-".into())).collect();
        let mut sentences = vec![headline(sweep) + "."];
        sentences.extend(untried(sweep).map(str::to_owned));
        sentences.extend(cheapest(sweep));
        sentences.extend(without_layout(sweep));
        Self {
            header: columns.iter().map(|(title, _)| *title).collect(),
            rows: points().map(row).collect(),
            sentences,
        }
    }
}

pub fn sweep(sweep: &Sweep) -> String {
    let SweepText { header, rows, sentences } = SweepText::of(sweep);
    if rows.is_empty() {
        return sentences.join("\n");
    }
    let mut text = table(&header, TEXT_COLUMNS);
    text.add_rows(rows);
    format!("{text}\n\n{}", sentences.join("\n"))
}

fn nodes(point: &SweepPoint) -> String {
    format!("{} ({})", count(point.nodes as usize, "node"), count(point.devices as usize, "device"))
}

fn varies_length(sweep: &Sweep) -> bool {
    sweep.points.iter().any(|point| point.seq_length != sweep.points[0].seq_length)
}

pub(super) fn headline(sweep: &Sweep) -> String {
    let found = sweep.answer();
    let varies_nodes = sweep.points.iter().any(|point| point.nodes != found.nodes);
    let cluster = if varies_nodes { format!("as few as {}", nodes(found)) } else { nodes(found) };
    match found.seq_length.filter(|_| varies_length(sweep)) {
        _ if !found.fits => "Nothing fits at any of these sizes".to_owned(),
        Some(length) => format!("The longest sequence that fits is {length} tokens, on {cluster}"),
        None => format!("It fits on {cluster}"),
    }
}

/// Where the answer lies at the end of the sweep, the true one may lie beyond.
pub(super) fn untried(sweep: &Sweep) -> Option<&'static str> {
    let found = Some(sweep.answer()).filter(|point| point.fits)?;
    if varies_length(sweep) {
        let is_longest = sweep.points.iter().all(|point| point.seq_length <= found.seq_length);
        return is_longest.then_some("Longer ones were not tried.");
    }
    let is_least = sweep.points.iter().all(|point| point.nodes >= found.nodes);
    (is_least && found.nodes > 1).then_some("Fewer were not tried.")
}

/// The smallest cluster often recomputes, so a larger one may cost less in all.
fn cheapest(sweep: &Sweep) -> Option<String> {
    let found = sweep.answer();
    let device_ms = |point: &SweepPoint| Some(fitting(point)?.time_ms * f64::from(point.devices));
    let alike = sweep.points.iter().filter(|point| point.seq_length == found.seq_length);
    let priced = alike.filter_map(|point| Some((point, device_ms(point)?)));
    let (cheapest, least_ms) = priced.min_by(|a, b| a.1.total_cmp(&b.1))?;
    let saved = 1.0 - least_ms / device_ms(found)?;
    let sentence =
        format!("By prediction it takes {} fewer device-hours on {}.", percent(saved), nodes(cheapest));
    (saved >= WORTHWHILE_SAVING).then_some(sentence)
}

/// The points that have no row, with the cause of the first.
fn without_layout(sweep: &Sweep) -> Option<String> {
    const LISTED: usize = 12;
    let name = |point: &SweepPoint| match point.seq_length.filter(|_| varies_length(sweep)) {
        Some(length) => format!("{} at {length} tokens", point.nodes),
        None => point.nodes.to_string(),
    };
    let lacking: Vec<_> = sweep.points.iter().filter(|point| point.result.is_none()).collect();
    let first = lacking.first()?;
    let mut names = lacking.iter().take(LISTED).map(|point| name(point)).collect::<Vec<_>>().join(", ");
    if lacking.len() > LISTED {
        names += &format!(" and {} more", lacking.len() - LISTED);
    }
    Some(format!(
        "These numbers of nodes have no layout: {names}. On {}: {}.",
        name(first),
        first.cause.as_deref()?
    ))
}

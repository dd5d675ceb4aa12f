//! One priced layout in the units that a lead asks for. The terminal and the page say the same sentences.

use profile_agent_core::io::printable;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::{Ground, RestsOn};
use profile_agent_planner::{FlagChange, Gain, GainBasis, PricedLayout};

use super::wording::{range, rounded, time_difference, time_range};
use crate::html::{count, percent};
use crate::terminal::{Style, hanging};

/// A label, and the lines that stand beside it.
type Fact = (&'static str, Vec<String>);

/// A layout, with what it is set against.
#[derive(Clone, Copy)]
pub struct Answer<'a> {
    pub priced: &'a PricedLayout,
    /// The script's own layout.
    pub original: Option<&'a PricedLayout>,
    pub limit_mib: f64,
    /// Nothing was measured.
    pub is_first_answer: bool,
}

impl Answer<'_> {
    /// Indented lines, to stand under the layout's name.
    pub fn text(&self) -> String {
        let mut facts =
            vec![("Job", vec![self.job()]), ("Step", vec![self.step()]), ("Memory", vec![self.memory()])];
        facts.push(grounds(self.priced));
        facts.extend(rates(self.priced));
        facts.extend(self.against_script().map(|sentence| ("Script", vec![sentence])));
        if !self.is_as_written() {
            facts.extend(changes(self.priced));
        }
        aligned(&facts)
    }

    /// The script would not change at all.
    fn is_as_written(&self) -> bool {
        self.priced.comparison.as_ref().is_some_and(|comparison| comparison.flag_changes.is_empty())
    }

    fn job(&self) -> String {
        let PricedLayout { nodes, devices, seq_length, global_batch_size, .. } = *self.priced;
        let length = seq_length.map(|tokens| format!(" of {tokens} tokens")).unwrap_or_default();
        let [devices, nodes, batch] = [(devices, "device"), (nodes, "node"), (global_batch_size, "sequence")]
            .map(|(number, noun)| count(number as usize, noun));
        format!("{devices} on {nodes}, {batch}{length} a step")
    }

    fn step(&self) -> String {
        let time = format_ns(self.priced.time_ms * NS_PER_MS);
        let basis = match self.priced.rests_on.time {
            Ground::Solo => "predicted from a solo run",
            _ if self.is_first_answer => "predicted with nothing measured",
            _ => "predicted",
        };
        match &self.priced.intervals {
            _ if self.priced.is_measured() => format!("{time}, measured"),
            Some(intervals) => {
                format!("{time}, {basis} (90% interval {})", time_range(intervals.time_interval_ms, " to "))
            }
            None => format!("{time}, {basis}"),
        }
    }

    fn memory(&self) -> String {
        let size = |mib: f64| format_bytes(mib * MIB);
        let PricedLayout { needed_mib, memory_mib, fits, intervals, rests_on, .. } = self.priced;
        let relation = if *fits { "of" } else { "and does not fit in" };
        let mut text = format!("needs {} {relation} {}", size(*needed_mib), size(self.limit_mib));
        text += &format!("; the allocator's peak is {}", size(*memory_mib));
        if rests_on.memory == Ground::Rehearsal {
            text += ", as rehearsed";
        } else if rests_on.memory != Ground::Formulas {
            text += ", as measured";
        } else if let Some(intervals) = intervals {
            let [low, high] = intervals.memory_interval_mib.map(size);
            text += &format!(" (90% interval {})", range(&low, &high, " to "));
        }
        text
    }

    /// How it stands to the script's own layout, where that has a price.
    pub(super) fn against_script(&self) -> Option<String> {
        let (own, comparison) = (self.original?, self.priced.comparison.as_ref()?);
        if own.layout == self.priced.layout {
            return Some("this is the script's own layout".to_owned());
        }
        if !own.fits {
            let needed = format_bytes(own.needed_mib * MIB);
            return Some(format!("the script's own layout does not fit: it needs {needed}"));
        }
        comparison.gain.map(|gain| gain_sentence(gain, self.is_first_answer))
    }
}

/// Where the first of the results needs the checkpoint converted, the fastest that does not.
pub fn without_converting(results: &[PricedLayout]) -> Option<String> {
    let best = results.first().filter(|best| best.must_convert_checkpoint())?;
    let (rank, other) = (1..)
        .zip(results)
        .find(|(_, other)| other.comparison.is_some() && !other.must_convert_checkpoint())?;
    let slower = time_difference(other.time_ms, best.time_ms);
    Some(format!(
        "Without converting the checkpoint: #{rank}, whose step takes {slower} that of the best: {}",
        other.flags
    ))
}

/// What a `tune` adds to its own account of the time, the memory and the gain.
pub fn rates_and_changes(priced: &PricedLayout) -> String {
    let has_changes =
        priced.comparison.as_ref().is_some_and(|comparison| !comparison.flag_changes.is_empty());
    let mut facts = vec![grounds(priced)];
    facts.extend(rates(priced));
    facts.extend(changes(priced).into_iter().filter(|_| has_changes));
    aligned(&facts)
}

fn grounds(priced: &PricedLayout) -> Fact {
    ("Rests on", vec![grounds_sentence(priced.rests_on)])
}

pub(super) fn grounds_sentence(RestsOn { starts, memory, time }: RestsOn) -> String {
    let starts = if starts == Ground::Formulas { "the trainer's known rules" } else { starts.name() };
    format!("that it starts: {starts}; memory: {}; step time: {}", memory.name(), time.name())
}

fn rates(priced: &PricedLayout) -> Vec<Fact> {
    let mut rates = vec![match priced.tokens_per_device_per_s {
        Some(tokens) => format!("{} tokens/s a device", rounded(tokens)),
        None => format!("{} samples/s", rounded(priced.samples_per_s)),
    }];
    rates.extend(priced.tflops_per_device.map(|tflops| format!("{} TFLOP/s", rounded(tflops))));
    rates.extend(priced.mfu.map(|mfu| format!("MFU {}", percent(mfu))));
    let mut facts = vec![("Throughput", vec![rates.join(", ")])];
    if let (Some(days), Some(hours), Some(steps)) = (priced.days, priced.device_hours, priced.training_steps)
    {
        let text = format!("{} days and {} device-hours for {steps} steps", rounded(days), rounded(hours));
        facts.push(("Training", vec![text]));
    }
    facts
}

fn changes(priced: &PricedLayout) -> Vec<Fact> {
    let Some(comparison) = &priced.comparison else { return Vec::new() };
    let styled = |line: DiffLine| match line {
        DiffLine::Removed(text) => Style::Bad.apply(&format!("- {}", printable(&text))),
        DiffLine::Added(text) => Style::Good.apply(&format!("+ {}", printable(&text))),
    };
    vec![
        ("Flags", diff(&comparison.flag_changes).into_iter().map(styled).collect()),
        ("Checkpoint", vec![printable(&comparison.checkpoint.note)]),
        ("Caution", comparison.effects.iter().map(|effect| printable(&effect.to_string())).collect()),
    ]
}

fn aligned(facts: &[Fact]) -> String {
    let mut lines = Vec::new();
    for (label, texts) in facts {
        for (index, text) in texts.iter().enumerate() {
            lines.push(hanging(&format!("  {:<12}", if index == 0 { label } else { "" }), text));
        }
    }
    lines.join("\n")
}

/// Where nothing is measured, or the gain may be none, the doubt comes first.
fn gain_sentence(gain: Gain, is_first_answer: bool) -> String {
    let basis = match gain.basis {
        GainBasis::Measured => "measured",
        GainBasis::Predicted => "predicted",
    };
    let mut figure =
        format!("it is {basis} to be {:.2} times as fast as the script's own layout", gain.ratio);
    let Some([low, high]) = gain.interval else { return figure };
    figure += &format!(" (90% interval {low:.2} to {high:.2})");
    if gain.ratio >= 1.0 && low <= 1.0 {
        format!("there may be no gain: {figure}")
    } else if gain.ratio >= 1.0 && is_first_answer {
        format!("no run confirms a gain yet: {figure}")
    } else {
        figure
    }
}

#[derive(serde::Serialize)]
#[serde(tag = "kind", content = "text", rename_all = "snake_case")]
pub(super) enum DiffLine {
    Removed(String),
    Added(String),
}

pub(super) fn diff(changes: &[FlagChange]) -> Vec<DiffLine> {
    let mut lines = Vec::new();
    for FlagChange { name, from, to } in changes {
        let joint = if name.starts_with('-') { ' ' } else { '=' };
        let spelled = |value: &String| format!("{name}{joint}{value}").trim_end().to_owned();
        lines.extend(from.as_ref().map(spelled).map(DiffLine::Removed));
        lines.extend(to.as_ref().map(spelled).map(DiffLine::Added));
    }
    lines
}

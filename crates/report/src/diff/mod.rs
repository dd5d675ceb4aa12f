//! What got slower or larger between two runs, beyond their own noise.

mod samples;

use anyhow::{Result, ensure};
use profile_agent_core::capture::StepKind;
use profile_agent_core::profile::{Run, same_model};
use profile_agent_core::trainers::FlagDifference;
use profile_agent_core::units::{format_bytes, format_ns};
use serde::Serialize;

use self::samples::{Key, Series, StepSamples};
use super::{findings, run as words};
use crate::terminal::{self, Style, printable};

/// A difference must be this many times the steps' own standard deviation.
const DEVIATIONS: f64 = 4.0;
/// With fewer steps on a side nothing is known of the noise, and a time must change by [`BLIND_MARGIN`].
const FEW_STEPS: usize = 3;
const BLIND_MARGIN: f64 = 0.5;
/// Smaller differences are the clock's, the scheduler's and the allocator's rounding.
const SMALLEST_NS: f64 = 200e3;
const SMALLEST_BYTES: f64 = 1024.0;
const MODULES_LISTED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Metric {
    Step,
    Optimizer,
    Forward,
    Backward,
    Recompute,
    Activations,
    Peak,
    Parameters,
    BetweenSteps,
}

impl Metric {
    fn is_time(self) -> bool {
        matches!(self, Self::Step | Self::Optimizer | Self::Forward | Self::Backward | Self::Recompute)
    }

    fn name(self) -> String {
        <&str>::from(self).replace('_', " ")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Slower,
    Larger,
    Faster,
    Smaller,
    /// Over the threshold, but the steps differ as much among themselves.
    Noise,
    Same,
}

impl Verdict {
    fn is_worse(self) -> bool {
        matches!(self, Self::Slower | Self::Larger)
    }
}

/// As shares, such as 0.1.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Thresholds {
    pub time: f64,
    pub memory: f64,
}

#[derive(Debug, Serialize)]
pub struct Change {
    /// `None` for the whole step.
    module: Option<String>,
    metric: Metric,
    /// `ns` or `bytes`.
    unit: &'static str,
    before: f64,
    after: f64,
    /// `None` where there was nothing before.
    change: Option<f64>,
    verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub regressed: bool,
    thresholds: Thresholds,
    /// The second run ran out of memory, and the first did not.
    newly_out_of_memory: bool,
    results: Vec<Change>,
    added: Vec<String>,
    removed: Vec<String>,
    pub notes: Vec<String>,
}

fn judge(metric: Metric, before: &Series, after: &Series, thresholds: Thresholds, unrest: f64) -> Verdict {
    let is_worse = after.middle > before.middle;
    let (low, high) = if is_worse { (before, after) } else { (after, before) };
    let difference = high.middle - low.middle;
    let (threshold, smallest) =
        if metric.is_time() { (thresholds.time, SMALLEST_NS) } else { (thresholds.memory, SMALLEST_BYTES) };
    if difference <= threshold * before.middle.abs() || difference < smallest {
        return Verdict::Same;
    }
    let mut noise = DEVIATIONS * low.deviation;
    if metric.is_time() {
        let is_blind = low.sorted.len().min(high.sorted.len()) < FEW_STEPS;
        noise = noise.max(low.middle * if is_blind { BLIND_MARGIN } else { DEVIATIONS * unrest });
    }
    // Disturbances only ever add time, so the higher side's best steps must show it too.
    let is_apart = high.quantile(0.1) > low.quantile(0.75) && high.quantile(0.1) - low.quantile(0.1) > noise;
    match (is_apart && difference > noise, metric.is_time(), is_worse) {
        (false, ..) => Verdict::Noise,
        (true, true, true) => Verdict::Slower,
        (true, true, false) => Verdict::Faster,
        (true, false, true) => Verdict::Larger,
        (true, false, false) => Verdict::Smaller,
    }
}

/// Each side is one run or its repeats, the newest last, and is not empty.
pub fn compare(before: &[Run], after: &[Run], thresholds: Thresholds) -> Result<Comparison> {
    let is_timed = |run: &Run| run.ranks.iter().any(|rank| rank.step_ns(StepKind::Timed).is_some());
    let kind = if before.iter().chain(after).all(is_timed) { StepKind::Timed } else { StepKind::Module };
    let (old, new) = (StepSamples::of(before, kind)?, StepSamples::of(after, kind)?);
    let unrest = old.unrest().max(new.unrest());
    let change = |key: &Key| {
        let (before, after, metric) = (old.series(key)?, new.series(key)?, key.1);
        (before.middle != 0.0 || after.middle != 0.0).then(|| Change {
            module: key.0.clone(),
            metric,
            unit: if metric.is_time() { "ns" } else { "bytes" },
            before: before.middle,
            after: after.middle,
            change: (before.middle != 0.0).then(|| (after.middle - before.middle) / before.middle.abs()),
            verdict: judge(metric, &before, &after, thresholds, unrest),
        })
    };
    let results: Vec<_> = old.order.iter().filter_map(change).collect();
    let (a, b) = (&before[before.len() - 1], &after[after.len() - 1]);
    let newly_out_of_memory = b.out_of_memory().is_some() && a.out_of_memory().is_none();
    ensure!(
        !results.is_empty() || a.out_of_memory().or(b.out_of_memory()).is_some(),
        "the runs have no figure in common: each needs a finished step of one kind; `profile-agent show` tells what they have"
    );
    let mut notes = differences(a, b);
    if !before.iter().chain(after).all(Run::is_timed) {
        notes.push("a rehearsal has no times, so only memory is compared".into());
    }
    if DEVIATIONS * unrest > thresholds.time {
        notes.push(format!(
            "the steps are noisy, so times that changed by less than {:.0}% do not count",
            100.0 * DEVIATIONS * unrest
        ));
    }
    Ok(Comparison {
        regressed: newly_out_of_memory || results.iter().any(|change| change.verdict.is_worse()),
        thresholds,
        newly_out_of_memory,
        results,
        added: new.modules_beyond(&old),
        removed: old.modules_beyond(&new),
        notes,
    })
}

/// What else than the code may explain a change.
fn differences(a: &Run, b: &Run) -> Vec<String> {
    let mut notes = Vec::from_iter(same_model(a, b).err());
    type Fact = fn(&Run) -> String;
    let facts: [(&str, Fact); 3] = [
        ("layout", |run| words::layout(&run.layout())),
        ("device", |run| {
            let device = &run.representative_rank().header.device;
            device.name.clone().unwrap_or_else(|| device.backend.clone())
        }),
        ("timing", |run| format!("{:?}", run.representative_rank().header.timing).to_lowercase()),
    ];
    let differing = facts.iter().filter(|(_, fact)| fact(a) != fact(b));
    notes.extend(differing.map(|(name, fact)| format!("the {name} was {} and is now {}", fact(a), fact(b))));
    let [before, after] = [a, b].map(|run| run.representative_rank().job.arguments());
    for FlagDifference { flag, own, other } in before.differences(&after) {
        let state = |value: Option<&str>| match value {
            None => "not passed".to_owned(),
            Some("") => "passed".to_owned(),
            Some(value) => value.to_owned(),
        };
        notes.push(format!("{flag} was {} and is now {}", state(own), state(other)));
    }
    for (side, run) in [("A", a), ("B", b)] {
        notes.extend(findings::doubts(run).iter().map(|doubt| format!("in {side}, {doubt}")));
    }
    notes
}

impl Comparison {
    /// The changes, worst first, or with `everything` each figure.
    pub fn show(&self, everything: bool) -> String {
        let mut shown: Vec<_> = (self.results.iter())
            .filter(|c| {
                everything
                    || c.verdict < Verdict::Noise
                    || c.module.is_none() && matches!(c.metric, Metric::Step | Metric::Peak)
            })
            .collect();
        if !everything {
            let size = |change: &Change| (change.after - change.before).abs();
            shown.sort_by(|a, b| a.verdict.cmp(&b.verdict).then(size(b).total_cmp(&size(a))));
        }
        let mut table = terminal::table(&["module", "figure", "A", "B", "change", "verdict"], 2);
        for change in &shown {
            let format = if change.metric.is_time() { format_ns } else { format_bytes };
            let cells = [
                change.module.as_deref().map_or("<whole step>".into(), printable),
                change.metric.name(),
                format(change.before),
                format(change.after),
                change.change.map_or("new".into(), |share| format!("{:+.1}%", 100.0 * share)),
                format!("{:?}", change.verdict).to_lowercase(),
            ];
            let style = if change.verdict.is_worse() { Style::Bad } else { Style::Good };
            table.add_styled_row(cells, (change.verdict < Verdict::Noise).then_some(style));
        }
        let mut lines = Vec::from_iter((!shown.is_empty()).then(|| format!("{table}\n")));
        for (side, modules) in [("A", &self.removed), ("B", &self.added)] {
            let (listed, rest) = modules.split_at(modules.len().min(MODULES_LISTED));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            if !listed.is_empty() {
                lines.push(format!("Only in {side}: {}{more}", printable(&listed.join(", "))));
            }
        }
        let count = |verdict| self.results.iter().filter(|change| change.verdict == verdict).count();
        let limits = format!(
            "{}% in time, {}% in memory",
            percent(self.thresholds.time),
            percent(self.thresholds.memory)
        );
        if let unsure @ 1.. = count(Verdict::Noise) {
            lines.push(format!("Over the threshold but within the noise: {unsure}. More steps would tell."));
        }
        lines.push(match (self.newly_out_of_memory, self.regressed) {
            (true, _) => Style::Bad.apply("B ran out of memory, and A did not."),
            (_, true) => Style::Bad.apply(&format!(
                "Of {} figures, {} got slower and {} larger (over {limits}).",
                self.results.len(),
                count(Verdict::Slower),
                count(Verdict::Larger)
            )),
            _ => Style::Good.apply(&format!("Nothing got slower or larger beyond noise ({limits}).")),
        });
        lines.join("\n")
    }
}

fn percent(share: f64) -> f64 {
    (share * 1e6).round() / 1e4
}

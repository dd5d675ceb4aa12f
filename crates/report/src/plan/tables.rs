//! Priced layouts as tables.

use profile_agent_core::job::{Dimension, Layout, Recompute, Switches};
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Ground;
use profile_agent_planner::cost::{Basis, Estimate, StageEstimate};
use profile_agent_planner::{Gain, PricedLayout};

use super::wording::{rounded, time_range};
use crate::html::percent;
use crate::terminal::table;

/// A term that stays under this many of its table's units on every stage would show as 0.0.
const SMALLEST_SHOWN: f64 = 0.05;

/// A title, and each layout's cell. It is left out where no layout has one.
type FigureColumn = (&'static str, fn(&PricedLayout) -> Option<String>);

const LAYOUT: [FigureColumn; 3] = [
    ("recompute", |priced| Some(recompute(&priced.layout))),
    ("layers", |priced| Some(split(&priced.layout))),
    ("step", |priced| Some(format_ns(priced.time_ms * NS_PER_MS))),
];
const STEP_INTERVAL: FigureColumn =
    ("90%", |priced| Some(time_range(priced.intervals.as_ref()?.time_interval_ms, "-")));
const GAIN: [FigureColumn; 2] = [
    ("vs script", |priced| Some(format!("{:.2}×", gain(priced)?.ratio))),
    ("90%", |priced| {
        let [low, high] = gain(priced)?.interval.filter(|[low, high]| low < high)?;
        Some(format!("{low:.2}-{high:.2}"))
    }),
];
const RATES: [FigureColumn; 5] = [
    ("tokens/device/s", |priced| priced.tokens_per_device_per_s.map(rounded)),
    ("MFU", |priced| priced.mfu.map(percent)),
    ("days", |priced| priced.days.map(rounded)),
    ("peak", |priced| Some(format_bytes(priced.memory_mib * MIB))),
    ("needs", |priced| Some(format_bytes(priced.needed_mib * MIB))),
];
const FITS: FigureColumn = ("fits", |priced| Some(yes_or_no(priced.fits)));
const BASIS: FigureColumn = ("basis", |priced| Some(priced.intervals.as_ref()?.basis.to_string()));
const GROUNDS: [FigureColumn; 2] = [
    ("memory from", |priced| Some(priced.rests_on.memory.name().to_owned())),
    ("time from", |priced| Some(priced.rests_on.time.name().to_owned())),
];
const CONVERT: FigureColumn = ("convert", |priced| Some(yes_or_no(priced.must_convert_checkpoint())));

fn gain(priced: &PricedLayout) -> Option<Gain> {
    priced.comparison.as_ref()?.gain
}

/// The columns that tell these layouts apart, or that a reader would miss.
fn figure_columns(all: &[&PricedLayout], results: usize) -> Vec<FigureColumn> {
    let any = |holds: fn(&PricedLayout) -> bool| all.iter().any(|priced| holds(priced));
    let mut columns = LAYOUT.to_vec();
    // One of them is the script's own, against itself.
    if all.iter().filter(|priced| gain(priced).is_some()).count() > 1 {
        columns.extend(GAIN);
    } else {
        columns.push(STEP_INTERVAL);
    }
    columns.extend(RATES);
    columns.extend((results == 1 || any(|priced| !priced.fits)).then_some(FITS));
    let rests_on_runs =
        any(|priced| priced.intervals.as_ref().is_some_and(|own| own.basis != Basis::Extrapolated));
    columns.extend(rests_on_runs.then_some(BASIS));
    // Without a rehearsal or a solo run, the basis says it all.
    let [memory_from, time_from] = GROUNDS;
    columns.extend(any(|priced| priced.rehearsed).then_some(memory_from));
    columns.extend(any(|priced| priced.rests_on.time == Ground::Solo).then_some(time_from));
    columns.extend(any(PricedLayout::must_convert_checkpoint).then_some(CONVERT));
    columns.retain(|(_, cell)| all.iter().any(|priced| cell(priced).is_some()));
    columns
}

/// One row for each result, and a last one for the script's own layout. A dimension that none of them uses
/// is left out.
pub fn summary(results: &[PricedLayout], original: Option<&PricedLayout>) -> String {
    let mut rows: Vec<(String, &PricedLayout)> =
        (1..).map(|number: u64| number.to_string()).zip(results).collect();
    rows.extend(original.map(|original| ("script".to_owned(), original)));
    let all = || rows.iter().map(|(_, priced)| *priced);
    let dimensions: Vec<_> =
        Dimension::ALL.iter().copied().filter(|&dimension| is_shown(dimension, all())).collect();
    let figures = figure_columns(&all().collect::<Vec<_>>(), results.len());

    let mut header = vec!["#".to_owned()];
    header.extend(dimensions.iter().map(|dimension| dimension.about().key.replace('_', "-")));
    header.extend(figures.iter().map(|(title, _)| (*title).to_owned()));
    let legend = SwitchLegend::of(all());
    header.extend((!legend.0.is_empty()).then(|| "switches".to_owned()));
    let mut text = table(&header, 1);
    for (label, priced) in &rows {
        let mut row = vec![label.clone()];
        row.extend(dimensions.iter().map(|dimension| value(&priced.layout, *dimension)));
        row.extend(figures.iter().map(|(_, cell)| cell(priced).unwrap_or_else(|| "-".to_owned())));
        row.extend((!legend.0.is_empty()).then(|| legend.label(&priced.switches)));
        text.add_row(row);
    }
    text.to_string() + &legend.lines()
}

/// The sets of switches in a table. They are too long for a cell, so a row has only the label of its set.
struct SwitchLegend<'a>(Vec<&'a Switches>);

impl<'a> SwitchLegend<'a> {
    fn of(all: impl Iterator<Item = &'a PricedLayout>) -> Self {
        let mut sets = Vec::new();
        for switches in all.map(|priced| &priced.switches) {
            if !switches.is_empty() && !sets.contains(&switches) {
                sets.push(switches);
            }
        }
        Self(sets)
    }

    fn label(&self, switches: &Switches) -> String {
        self.0
            .iter()
            .position(|set| *set == switches)
            .map_or("-".to_owned(), |place| format!("s{}", place + 1))
    }

    fn lines(&self) -> String {
        self.0.iter().map(|set| format!("\n{}: {set}", self.label(set))).collect()
    }
}

fn is_shown<'a>(dimension: Dimension, mut all: impl Iterator<Item = &'a PricedLayout>) -> bool {
    use Dimension::{DistOpt, Dp, Mbs, Pp, Sp, Tp};
    match dimension {
        // One column tells every kind of recompute.
        Dimension::Recompute | Dimension::SelectiveRecompute => false,
        Tp | Sp | Pp | Dp | Mbs | DistOpt => true,
        _ => all.any(|priced| priced.layout.uses(dimension)),
    }
}

fn value(layout: &Layout, dimension: Dimension) -> String {
    if dimension.about().is_toggle {
        yes_or_no(layout.uses(dimension))
    } else {
        layout.get(dimension).to_string()
    }
}

pub(crate) fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.to_owned()
}

/// As `7,9×3,7`.
pub(super) fn split(layout: &Layout) -> String {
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

/// Each stage's time and memory, term by term.
pub fn details(estimate: &Estimate) -> String {
    let times = terms_table(estimate, "time, ms", NS_PER_MS, |stage| stage.time.named());
    let memory = terms_table(estimate, "memory, MiB", MIB, |stage| stage.memory.named());
    let mut text = format!("{}\n\n{times}\n\n{memory}", estimate.layout.flags());
    if estimate.outside_bytes + estimate.margin_bytes > 0.0 {
        text += &format!(
            "\nA device also needs {:.0} MiB outside the allocator, and a margin of {:.0} MiB.",
            estimate.outside_bytes / MIB,
            estimate.margin_bytes / MIB
        );
    }
    text
}

fn terms_table(
    estimate: &Estimate,
    title: &str,
    unit: f64,
    terms_of: fn(&StageEstimate) -> Vec<(&'static str, f64)>,
) -> String {
    let stages: Vec<_> = estimate.stages.iter().map(terms_of).collect();
    let is_used = |term: &usize| stages.iter().any(|terms| terms[*term].1.abs() >= SMALLEST_SHOWN * unit);
    let used: Vec<usize> = (0..stages[0].len()).filter(is_used).collect();
    let mut header = vec![title.to_owned(), "layers".to_owned()];
    header.extend(used.iter().map(|&term| stages[0][term].0.replace('_', " ")));
    header.push("total".to_owned());
    let mut text = table(&header, 1);
    for (index, (terms, layers)) in stages.iter().zip(&estimate.layout.num_layer_list).enumerate() {
        let total: f64 = terms.iter().map(|(_, figure)| figure).sum();
        let figures = used.iter().map(|&term| terms[term].1).chain([total]);
        let mut row = vec![format!("stage {index}"), layers.to_string()];
        row.extend(figures.map(|figure| format!("{:.1}", figure / unit)));
        text.add_row(row);
    }
    text.to_string()
}

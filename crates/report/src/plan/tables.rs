//! Priced layouts as tables.

use profile_agent_core::job::{Dimension, Layout, Recompute};
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::PricedLayout;
use profile_agent_planner::cost::{Estimate, StageEstimate};

use crate::terminal::table;

/// A term that stays under this many of its table's units on every stage would show as 0.0.
const SMALLEST_SHOWN: f64 = 0.05;

/// A title, and each layout's cell. It is left out where no layout has one.
type FigureColumn = (&'static str, fn(&PricedLayout) -> Option<String>);

const FIGURES: [FigureColumn; 10] = [
    ("recompute", |priced| Some(recompute(&priced.layout))),
    ("layers", |priced| Some(split(&priced.layout))),
    ("tokens/device/s", |priced| Some(format!("{:.1}", priced.tokens_per_device_per_s?))),
    ("MFU", |priced| Some(format!("{:.0}%", 100.0 * priced.mfu?))),
    ("days", |priced| Some(format!("{:.2}", priced.days?))),
    ("step", |priced| Some(format_ns(priced.time_ms * NS_PER_MS))),
    ("90%", |priced| Some(spread(priced.time_ms, priced.intervals.as_ref()?.time_interval_ms))),
    ("memory", |priced| Some(format_bytes(priced.memory_mib * MIB))),
    ("90%", |priced| Some(spread(priced.memory_mib, priced.intervals.as_ref()?.memory_interval_mib))),
    ("basis", |priced| Some(priced.intervals.as_ref()?.basis.to_string())),
];
const FITS: FigureColumn = ("fits", |priced| Some(yes_or_no(priced.fits)));

/// One row for each result, and a last one for the script's own layout. A dimension that none of them uses
/// is left out.
pub fn summary(results: &[PricedLayout], original: Option<&PricedLayout>) -> String {
    let mut rows: Vec<(String, &PricedLayout)> =
        (1..).map(|number: u64| number.to_string()).zip(results).collect();
    rows.extend(original.map(|original| ("script".to_owned(), original)));
    let all = || rows.iter().map(|(_, priced)| *priced);
    let dimensions: Vec<_> =
        Dimension::ALL.iter().copied().filter(|&dimension| is_shown(dimension, all())).collect();
    let mut figures = FIGURES.to_vec();
    if results.len() == 1 || all().any(|priced| !priced.fits) {
        // It goes before the basis, beside the memory that it is about.
        figures.insert(figures.len() - 1, FITS);
    }
    figures.retain(|(_, cell)| all().any(|priced| cell(priced).is_some()));

    let mut header = vec!["#".to_owned()];
    header.extend(dimensions.iter().map(|dimension| dimension.about().key.replace('_', "-")));
    header.extend(figures.iter().map(|(title, _)| (*title).to_owned()));
    let mut text = table(&header, 1);
    for (label, priced) in &rows {
        let mut row = vec![label.clone()];
        row.extend(dimensions.iter().map(|dimension| value(&priced.layout, *dimension)));
        row.extend(figures.iter().map(|(_, cell)| cell(priced).unwrap_or_else(|| "-".to_owned())));
        text.add_row(row);
    }
    text.to_string()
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
    if dimension.about().is_switch {
        yes_or_no(layout.uses(dimension))
    } else {
        layout.get(dimension).to_string()
    }
}

pub(crate) fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.to_owned()
}

fn spread(middle: f64, [_, high]: [f64; 2]) -> String {
    format!("±{:.0}%", 100.0 * (high / middle - 1.0))
}

/// As `7,9×3,7`.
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

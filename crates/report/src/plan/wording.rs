//! Figures as a plan's tables and sentences write them.

use profile_agent_core::units::{NS_PER_MS, format_ns};

use crate::html::percent;

/// With three digits, or whole where it has more.
pub(super) fn rounded(number: f64) -> String {
    match number {
        100.0.. => format!("{number:.0}"),
        10.0.. => format!("{number:.1}"),
        0.005.. => format!("{number:.2}"),
        _ => "<0.01".to_owned(),
    }
}

pub(super) fn time_range(interval_ms: [f64; 2], joint: &str) -> String {
    let [low, high] = interval_ms.map(|ms| format_ns(ms * NS_PER_MS));
    range(&low, &high, joint)
}

/// Two figures, with their unit once where it is the same.
pub(super) fn range(low: &str, high: &str, joint: &str) -> String {
    let unit = high.rfind(' ').map_or("", |space| &high[space..]);
    format!("{}{joint}{high}", low.strip_suffix(unit).unwrap_or(low))
}

/// How one time stands to another, to go before the other's name. From twice as long, a share would pass 100%.
pub(super) fn time_difference(own_ns: f64, other_ns: f64) -> String {
    match own_ns / other_ns {
        ratio @ 2.0.. => format!("{ratio:.1} times as long as"),
        ratio @ 1.0.. => format!("{} more than", percent(ratio - 1.0)),
        ratio => format!("{} less than", percent(1.0 - ratio)),
    }
}

pub(super) fn capitalized(sentence: &str) -> String {
    let mut letters = sentence.chars();
    letters.next().map(|first| first.to_uppercase().chain(letters).collect()).unwrap_or_default()
}

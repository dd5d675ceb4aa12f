//! Which of some priced layouts to run next.

use profile_agent_core::job::Layout;
use profile_agent_core::units::format_ns;

use crate::cost::{Basis, Estimate};

/// A run must promise this share of the step time, for the time that the best known layout would take.
const WORTHWHILE_GAIN: f64 = 0.003;
/// A run that fails wastes a launch and times nothing, so its chance to fit counts this many times over.
const CAUTION: i32 = 8;
/// Before anything is timed, a run is set against a layout this many times slower than the fastest seems.
const UNTUNED: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// Among the estimates.
    pub index: usize,
    pub chance_to_fit: f64,
    /// That it is faster than the best known layout; `None` while none is timed.
    pub chance_to_win: Option<f64>,
}

impl Choice {
    /// Why `layout` was chosen, after runs in the `finished` layouts.
    pub fn reason(self, layout: &Layout, finished: &[Layout], best_known_ns: Option<f64>) -> String {
        // Nothing that has not run is certain.
        let percent = |chance: f64| format!("{:.0}%", (100.0 * chance).clamp(1.0, 99.0));
        let fit = percent(self.chance_to_fit);
        let Some((chance, best)) = self.chance_to_win.zip(best_known_ns) else {
            return format!(
                "no layout is timed yet within the limit, and this one best joins speed with its chance to fit, {fit}"
            );
        };
        let lesson = match layout.techniques_beyond(finished)[..] {
            [] => String::new(),
            [one] => format!(", and is the first run with {one}"),
            [ref most @ .., last] => format!(", and is the first run with {} and {last}", most.join(", ")),
        };
        format!(
            "it promises the largest gain, with a chance of {} to beat the best known {} and of {fit} to fit{lesson}",
            percent(chance),
            format_ns(best)
        )
    }
}

/// The chance that a layout fits. A model without intervals is sure.
pub fn chance_to_fit(estimate: &Estimate, limit_bytes: f64) -> f64 {
    let settled = estimate.ran_within_bytes.is_some_and(|bytes| bytes <= limit_bytes)
        || estimate.failed_within_bytes.is_some_and(|bytes| bytes >= limit_bytes);
    match estimate.confidence.filter(|_| !settled) {
        Some(confidence) => {
            confidence.memory.chance_below(estimate.memory_bytes(), limit_bytes - estimate.outside_bytes)
        }
        None => f64::from(u8::from(estimate.fits(limit_bytes))),
    }
}

/// The layout with the largest expected gain over the best known step time, weighed against its risk
/// of running out of memory and the time that it takes. `None` when no run is worth its cost.
pub fn choose_run(
    estimates: &[Estimate],
    best_known_ns: Option<f64>,
    limit_bytes: f64,
    chance_to_start: impl Fn(&Estimate) -> f64,
) -> Option<Choice> {
    let untried = || {
        let all = estimates
            .iter()
            .enumerate()
            .filter_map(|(index, estimate)| Some((index, estimate, estimate.confidence?)));
        all.filter(|(_, estimate, confidence)| {
            confidence.basis != Basis::Measured && chance_to_start(estimate) > 0.0
        })
    };
    let safest = untried().map(|(_, estimate, _)| chance_to_fit(estimate, limit_bytes)).fold(0.0, f64::max);
    let likely = untried().filter(|(_, estimate, _)| chance_to_fit(estimate, limit_bytes) >= 0.9 * safest);
    let fastest = likely.map(|(_, estimate, _)| estimate.step_ns()).fold(f64::INFINITY, f64::min);
    let valued = untried().map(|(index, estimate, confidence)| {
        let (ns, chance_to_fit) = (estimate.step_ns(), chance_to_fit(estimate, limit_bytes));
        // Until a run is timed, the uncertainty is mostly the device's speed, which all layouts share.
        let gain = match best_known_ns {
            Some(best) => confidence.learnable_time.expected_shortfall(ns, best) * (best / ns).min(1.0),
            None => (UNTUNED * fastest / ns).ln(),
        };
        let chance_to_win = best_known_ns.map(|best| confidence.time.chance_below(ns, best));
        (
            gain * chance_to_start(estimate) * chance_to_fit.powi(CAUTION),
            Choice { index, chance_to_fit, chance_to_win },
        )
    });
    let (value, choice) = valued.reduce(|best, other| if other.0 > best.0 { other } else { best })?;
    (value > if best_known_ns.is_some() { WORTHWHILE_GAIN } else { 0.0 }).then_some(choice)
}

//! Which of some priced layouts to run next.

use profile_agent_core::job::Layout;
use profile_agent_core::units::format_ns;

use crate::cost::Ground;
use crate::cost::{Confidence, Estimate};

// These were chosen by judgement, with the games of `scripts/score` in view.
/// A run must promise this share of the step time, for the time that the best known layout would take.
const WORTHWHILE_GAIN: f64 = 0.003;
/// A run that fails wastes a launch and times nothing, so its chance to fit counts this many times over.
const CAUTION: i32 = 8;
/// Before anything is timed, a run is set against a layout this many times slower than the fastest seems.
const UNTUNED_SLOWDOWN: f64 = 3.0;
/// That fastest one is sought among those with at least this share of the best chance to fit.
const LIKELY_TO_FIT: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RunChoice {
    /// Among the estimates.
    pub index: usize,
    pub chance_to_fit: f64,
    /// That it is faster than the best known layout; `None` while none is timed.
    pub chance_to_win: Option<f64>,
}

impl RunChoice {
    /// Why `layout` was chosen, after runs in the `finished` layouts.
    pub fn reason(self, layout: &Layout, finished: &[Layout], best_known_ns: Option<f64>) -> String {
        // Nothing that has not run is certain.
        let percent = |chance: f64| format!("{:.0}%", (100.0 * chance).clamp(1.0, 99.0));
        let fit = percent(self.chance_to_fit);
        let Some((chance, best)) = self.chance_to_win.zip(best_known_ns) else {
            return format!(
                "no layout is timed yet within the limit; this is the fastest predicted that is likely to fit ({fit})"
            );
        };
        let lesson = match &layout.techniques_beyond(finished)[..] {
            [] => String::new(),
            [one] => format!(", and is the first run with {one}"),
            [most @ .., last] => format!(", and is the first run with {} and {last}", most.join(", ")),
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
    let settled = estimate.is_rehearsed && estimate.rests_on.memory != Ground::Formulas
        || estimate.ran_within_bytes.is_some_and(|bytes| bytes <= limit_bytes)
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
) -> Option<RunChoice> {
    let mut untried = Vec::new();
    for (index, estimate) in estimates.iter().enumerate() {
        let chance_to_start = chance_to_start(estimate);
        if let Some(confidence) =
            estimate.confidence.filter(|_| !estimate.is_timed() && chance_to_start > 0.0)
        {
            let chance_to_fit = chance_to_fit(estimate, limit_bytes);
            untried.push(Untried {
                index,
                step_ns: estimate.step_ns(),
                confidence,
                chance_to_start,
                chance_to_fit,
            });
        }
    }
    let safest = untried.iter().map(|run| run.chance_to_fit).fold(0.0, f64::max);
    let likely = untried.iter().filter(|run| run.chance_to_fit >= LIKELY_TO_FIT * safest);
    let fastest_likely_ns = likely.map(|run| run.step_ns).fold(f64::INFINITY, f64::min);

    let mut chosen = None;
    let mut value_to_beat = if best_known_ns.is_some() { WORTHWHILE_GAIN } else { 0.0 };
    for run in &untried {
        let gain = match best_known_ns {
            Some(best_ns) => {
                let expected_improvement =
                    run.confidence.learnable_time.expected_shortfall(run.step_ns, best_ns);
                // A slower layout's run takes longer, and so costs more.
                expected_improvement * (best_ns / run.step_ns).min(1.0)
            }
            // Until a run is timed, the uncertainty is mostly the device's speed, which all layouts share.
            None => (UNTUNED_SLOWDOWN * fastest_likely_ns / run.step_ns).ln(),
        };
        let value = gain * run.chance_to_start * run.chance_to_fit.powi(CAUTION);
        if value > value_to_beat {
            value_to_beat = value;
            chosen = Some(run);
        }
    }
    chosen.map(|run| RunChoice {
        index: run.index,
        chance_to_fit: run.chance_to_fit,
        chance_to_win: best_known_ns.map(|best_ns| run.confidence.time.chance_below(run.step_ns, best_ns)),
    })
}

/// A layout that has not been timed, and may start.
struct Untried {
    index: usize,
    step_ns: f64,
    confidence: Confidence,
    chance_to_start: f64,
    chance_to_fit: f64,
}

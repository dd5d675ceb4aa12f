//! Sentences on why a layout lost, does not fit, or cannot run.

use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::Explanation;
use profile_agent_planner::cost::Estimate;

use super::wording::time_difference;

const TERMS_NAMED: usize = 3;
/// A loss under this share of the largest one is not named.
const MINOR_LOSS: f64 = 0.05;

/// The answer to a `--why`. `winner` is the best layout of the whole search.
pub fn explanation(explanation: &Explanation, winner: Option<&Estimate>, limit_bytes: f64) -> String {
    match explanation {
        Explanation::Fits(best) => format!("at best {}, which {}", best.layout.flags(), loss(best, winner)),
        Explanation::TooLarge(closest) => {
            format!("does not fit: even {} {}", closest.layout.flags(), excess(closest, limit_bytes))
        }
        Explanation::RuledOut(refusal) => format!("ruled out: {refusal}"),
        Explanation::NotOffered => "the search offers no such layout; `simulate` can price it".to_owned(),
    }
}

pub fn nothing_fits(closest: Option<&Estimate>, limit_bytes: f64) -> String {
    match closest {
        Some(estimate) => format!(
            "Nothing fits in {:.0} MiB. The closest, {}, {}.",
            limit_bytes / MIB,
            estimate.layout.flags(),
            excess(estimate, limit_bytes)
        ),
        None => "No layout is legal for these devices, this global batch size and these bounds; \
                 `simulate` names the rule that one breaks."
            .to_owned(),
    }
}

/// By how much, and on what, a layout goes over the limit.
fn excess(estimate: &Estimate, limit_bytes: f64) -> String {
    let needed = estimate.needed_bytes();
    let is_predicted_over = needed > limit_bytes && estimate.predicted_need_bytes() > limit_bytes;
    let Some((index, fullest)) = estimate.fullest_stage().filter(|_| is_predicted_over) else {
        return "ran out of memory when it was tried".to_owned();
    };
    let mut terms = fullest.named();
    terms.sort_by(|a, b| b.1.total_cmp(&a.1));
    let largest: Vec<_> = terms
        .iter()
        .take(TERMS_NAMED)
        .map(|(name, bytes)| format!("{name} ({:.0} MiB)", bytes / MIB))
        .collect();
    format!(
        "needs {:.0} MiB, {:.0} MiB over the limit; stage {index} holds most in {}",
        needed / MIB,
        (needed - limit_bytes) / MIB,
        largest.join(", ")
    )
}

/// How much slower a layout is than the winner, and in which terms.
fn loss(estimate: &Estimate, winner: Option<&Estimate>) -> String {
    let step_ms = estimate.step_ns() / NS_PER_MS;
    let Some(winner) = winner.filter(|winner| winner.step_ns() < estimate.step_ns()) else {
        return format!("takes {step_ms:.1} ms and loses to nothing found");
    };
    let pairs = slowest_stage_terms(estimate).into_iter().zip(slowest_stage_terms(winner));
    let mut losses: Vec<_> = pairs.map(|((name, own_ns), (_, best_ns))| (name, own_ns - best_ns)).collect();
    losses.sort_by(|a, b| b.1.total_cmp(&a.1));
    let largest = losses.iter().take(TERMS_NAMED).filter(|(_, ns)| *ns >= MINOR_LOSS * losses[0].1);
    let largest: Vec<_> =
        largest.map(|(name, ns)| format!("{} +{:.1} ms", name.replace('_', " "), ns / NS_PER_MS)).collect();
    let slower = time_difference(estimate.step_ns(), winner.step_ns());
    format!("takes {step_ms:.1} ms, {slower} the best: {}", largest.join(", "))
}

/// The terms of the stage that ends the step; of several, the first.
fn slowest_stage_terms(estimate: &Estimate) -> Vec<(&'static str, f64)> {
    let times = estimate.stages.iter().rev().map(|stage| stage.time);
    times.max_by(|a, b| a.total().total_cmp(&b.total())).map(|time| time.named()).unwrap_or_default()
}

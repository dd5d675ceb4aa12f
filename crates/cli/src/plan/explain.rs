//! Why a layout lost, does not fit, or cannot run.

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_core::units::NS_PER_MS;
use profile_agent_planner::cost::{Estimate, TimeTerms};
use profile_agent_planner::search::Space;

use super::report::excess;
use super::{Planner, describe};

/// A sentence on the best layout in `space`. `plainest` is the one to name a broken rule by.
pub fn explain(
    planner: &Planner,
    space: &Space,
    plainest: &Layout,
    winner: Option<&Estimate>,
) -> Result<String> {
    let outcome = planner.search(space, 1)?;
    if let Some(found) = outcome.results.first() {
        let estimate = planner.estimate(&found.layout)?;
        return Ok(format!("at best {}, which {}", describe(&found.layout), compare(&estimate, winner)));
    }
    if let Some(found) = outcome.closest {
        let excess = excess(&planner.estimate(&found.layout)?, planner.problem.limit_bytes);
        return Ok(format!("does not fit: even {} {excess}", describe(&found.layout)));
    }
    let layout = planner.complete(plainest.clone());
    Ok(match planner.check(&layout).map_err(Into::into).and_then(|()| planner.estimate(&layout)) {
        Err(refusal) => format!("ruled out: {refusal}"),
        Ok(_) => "the search offers no such layout; `simulate` can price it".to_owned(),
    })
}

/// The terms of the stage that ends the step.
fn slowest(estimate: &Estimate) -> Vec<(&'static str, f64)> {
    let times = estimate.stages.iter().map(|stage| stage.time);
    times
        .rev()
        .max_by(|a, b| a.total().total_cmp(&b.total()))
        .as_ref()
        .map(TimeTerms::named)
        .unwrap_or_default()
}

fn compare(estimate: &Estimate, winner: Option<&Estimate>) -> String {
    let step_ms = estimate.step_ns() / NS_PER_MS;
    let Some(winner) = winner.filter(|winner| winner.step_ns() < estimate.step_ns()) else {
        return format!("takes {step_ms:.1} ms and loses to nothing found");
    };
    let mut losses: Vec<_> = slowest(estimate)
        .into_iter()
        .zip(slowest(winner))
        .map(|(own, best)| (own.0, own.1 - best.1))
        .collect();
    losses.sort_by(|a, b| b.1.total_cmp(&a.1));
    let largest = losses.iter().take(3).filter(|(_, ns)| *ns >= 0.05 * losses[0].1);
    let largest: Vec<_> =
        largest.map(|(name, ns)| format!("{} +{:.1} ms", name.replace('_', " "), ns / NS_PER_MS)).collect();
    let slower = 100.0 * (estimate.step_ns() / winner.step_ns() - 1.0);
    format!("takes {step_ms:.1} ms, {slower:.1}% more than the best: {}", largest.join(", "))
}

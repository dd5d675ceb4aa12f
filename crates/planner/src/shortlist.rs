//! Which layout to rehearse next, so that the best results are known to start and fit and none is passed over.

use profile_agent_core::job::Layout;

use crate::cost::{Estimate, Ground, Refusal};
use crate::planner::Planner;
use crate::search::{Space, chance_to_fit};

/// A search fills the memory that it is given, so each of these shares of the limit yields other layouts.
const LARGER_LIMITS: [f64; 4] = [1.03, 1.08, 1.16, 1.35];
/// So many of the fastest are looked at under each.
const EXAMINED: usize = 24;
/// A layout that is predicted not to fit is worth a rehearsal from this chance on.
const LEAST_CHANCE_TO_FIT: f64 = 0.05;

impl Planner {
    /// The fastest of the best `count` layouts that is not known to fit. Once all are, a faster one just past the
    /// formulas' limit. `tried` are those whose rehearsals were started, whatever came of them.
    pub fn next_to_rehearse(
        &self,
        space: &Space,
        count: usize,
        tried: &[Layout],
    ) -> Result<Option<Layout>, Refusal> {
        let (workload, limit_bytes) = (&self.problem.workload, self.problem.limit_bytes);
        let is_open = |estimate: &Estimate| {
            estimate.rests_on.memory == Ground::Formulas
                && !tried.contains(&workload.usual_form(&estimate.layout))
        };
        let outcome = self.search(space, count)?;
        let mut leaders = Vec::new();
        for found in outcome.results.iter().take(count) {
            leaders.push(self.estimate(&found.layout)?);
        }
        if let Some(open) = leaders.iter().find(|estimate| is_open(estimate)) {
            return Ok(Some(open.layout.clone()));
        }

        let to_beat_ns = leaders.get(count - 1).map_or(f64::INFINITY, Estimate::step_ns);
        let mut best: Option<(f64, Layout)> = None;
        for share in LARGER_LIMITS {
            let mut is_any_likely = false;
            let mut is_any_unlikely = false;
            let results = self.search_within(space, share * limit_bytes, EXAMINED)?.results;
            for found in results.iter().take(EXAMINED).filter(|found| found.step_ns < to_beat_ns) {
                let estimate = self.estimate(&found.layout)?;
                let chance = chance_to_fit(&estimate, limit_bytes);
                is_any_likely |= chance >= LEAST_CHANCE_TO_FIT;
                is_any_unlikely |= chance < LEAST_CHANCE_TO_FIT;
                let expected_gain = chance * (1.0 - found.step_ns / to_beat_ns);
                let is_best = best.as_ref().is_none_or(|(most, _)| expected_gain > *most);
                if chance >= LEAST_CHANCE_TO_FIT && is_best && is_open(&estimate) {
                    best = Some((expected_gain, estimate.layout));
                }
            }
            // Under a still larger limit, the further layouts would be less likely yet.
            if is_any_unlikely && !is_any_likely {
                break;
            }
        }
        Ok(best.map(|(_, layout)| layout))
    }
}

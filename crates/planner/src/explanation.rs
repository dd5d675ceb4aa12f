//! Why the layouts of a part of the space lost, do not fit, or cannot run.

use profile_agent_core::job::Layout;

use crate::cost::{Estimate, Refusal};
use crate::planner::Planner;
use crate::search::Space;

#[derive(Clone, Debug, PartialEq)]
pub enum Explanation {
    /// The fastest of those that fit.
    Fits(Estimate),
    /// None fits, and this one needs least memory.
    TooLarge(Estimate),
    RuledOut(Refusal),
    /// It is legal, but outside what a search tries.
    NotOffered,
}

impl Planner {
    /// What became of the layouts in `space`. `plainest` is the one to name a broken rule by.
    pub fn explain(&self, space: &Space, plainest: &Layout) -> Result<Explanation, Refusal> {
        let outcome = self.search(space, 1)?;
        if let Some(found) = outcome.results.first() {
            return self.estimate(&found.layout).map(Explanation::Fits);
        }
        if let Some(found) = outcome.closest {
            return self.estimate(&found.layout).map(Explanation::TooLarge);
        }
        Ok(self.simulate(plainest.clone()).map_or_else(Explanation::RuledOut, |_| Explanation::NotOffered))
    }
}

//! How `simulate`, `search` and `predict` show their results.

use profile_agent_planner::cost::Estimate;
use profile_agent_planner::{Baseline, PricedLayout};

#[derive(clap::Args, Clone, Copy, Default)]
pub struct ResultView {
    /// Show each stage's time and memory, term by term.
    #[arg(long)]
    pub detail: bool,
    /// Print one JSON document.
    #[arg(long)]
    pub json: bool,
}

impl ResultView {
    pub fn priced(self, baseline: &Baseline, estimate: &Estimate) -> PricedLayout {
        let priced = baseline.priced(estimate);
        if self.detail { priced.with_terms(estimate) } else { priced }
    }
}

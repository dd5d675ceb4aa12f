//! Prices layouts beside the script's own, which is priced once for all of them.

use profile_agent_core::job::Layout;
use profile_agent_core::trainers::settle;

use crate::comparison::{Comparison, Gain};
use crate::cost::{Estimate, Spread};
use crate::planner::Planner;
use crate::priced::PricedLayout;
use crate::problem::CostModelKind;

pub struct Baseline<'a> {
    planner: &'a Planner,
    /// The script's own layout, on the planned cluster.
    own: Option<Estimate>,
}

impl Planner {
    pub fn baseline(&self) -> Baseline<'_> {
        Baseline { planner: self, own: self.own_layout().ok() }
    }

    /// The doubt about the ratio of two layouts' times, in which the errors that they share have cancelled.
    /// Tinker's model knows none.
    pub fn ratio_spread(&self, layout: &Layout, other: &Layout) -> Option<Spread> {
        if self.problem.cost_model == CostModelKind::Tinker {
            return None;
        }
        if layout == other {
            return Some(Spread(0.0));
        }
        // A layout that the rules refuse may have run all the same.
        let job = |layout| {
            self.settle(layout).map_or_else(|_| self.problem.workload.clone(), |settled| settled.job)
        };
        self.full_model().ratio_spread((&job(layout), layout), (&job(other), other)).ok()
    }
}

impl Baseline<'_> {
    /// The script's own layout, where it has a price.
    pub fn own(&self) -> Option<&Estimate> {
        self.own.as_ref()
    }

    /// [`Planner::priced`], with its comparison where there is a script.
    pub fn priced(&self, estimate: &Estimate) -> PricedLayout {
        PricedLayout { comparison: self.compare(estimate), ..self.planner.priced(estimate) }
    }

    fn compare(&self, estimate: &Estimate) -> Option<Comparison> {
        let problem = &self.planner.problem;
        // Without the script's own layout, neither the change nor its effects are known.
        let script = problem.script.as_ref().filter(|script| script.layout.is_ok())?;
        // Tinker's model knows no rules, but the script that is written for its layout follows them.
        let settled = settle(&problem.workload, &estimate.layout).ok()?;
        Some(Comparison::new(script, settled, self.gain(estimate)))
    }

    fn gain(&self, estimate: &Estimate) -> Option<Gain> {
        let limit_bytes = self.planner.problem.limit_bytes;
        let own = self.own.as_ref().filter(|own| own.fits(limit_bytes) && estimate.fits(limit_bytes))?;
        Some(Gain::new(estimate, own, self.planner.ratio_spread(&estimate.layout, &own.layout)))
    }
}

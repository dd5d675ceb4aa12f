//! The runs that would fill the gaps in an operator database, where the gaps could change the choice.

use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, Workload};

use crate::cost::{Estimate, FullModel, TimedKernel};

/// MindSpeed's limit.
pub const MAX_RE_PROFILES: usize = 9;
/// Twice the usual error of an operator's time when it is estimated from other shapes.
const DOUBT: f64 = 0.3;
/// A smaller doubt about a step is lost in its noise.
const NOTICEABLE: f64 = 0.01;

#[derive(Clone, Debug, PartialEq)]
pub struct ReProfile {
    pub layout: Layout,
    /// Operators that neither the database nor an earlier entry has.
    pub missing: usize,
    /// Their share of the time in the model's blocks.
    pub share: f64,
}

/// `contenders` are the layouts that fit, fastest first. One matters when its doubt, with that of the
/// fastest, spans the gap between them.
pub(super) fn re_profiles(
    model: &FullModel,
    workload: &Workload,
    contenders: &[&Estimate],
) -> Vec<ReProfile> {
    let missing = |estimate: &Estimate| {
        model
            .pricing(workload, &estimate.layout)
            .map(|pricing| pricing.missing_operators())
            .unwrap_or_default()
    };
    let gaps: Vec<Vec<(TimedKernel, f64)>> = contenders.iter().map(|estimate| missing(estimate)).collect();
    let doubt = |place: usize| DOUBT * gaps[place].iter().map(|(_, share)| share).sum::<f64>();
    let may_win = |place: usize| {
        (contenders[place].step_ns() / contenders[0].step_ns()).ln() < doubt(place).hypot(doubt(0))
    };
    let mut rivals: Vec<_> = (1..contenders.len()).filter(|&place| may_win(place)).collect();
    // A doubt about the fastest matters only against a layout that does not share it.
    if rivals.iter().all(|&place| gaps[place] == gaps[0]) {
        return Vec::new();
    }
    rivals.insert(0, 0);
    let (mut planned, mut runs) = (BTreeSet::new(), Vec::new());
    for place in rivals {
        let new: Vec<_> = gaps[place].iter().filter(|(kernel, _)| !planned.contains(kernel)).collect();
        let share: f64 = new.iter().map(|(_, share)| share).sum();
        if DOUBT * share >= NOTICEABLE && runs.len() < MAX_RE_PROFILES {
            runs.push(ReProfile { layout: contenders[place].layout.clone(), missing: new.len(), share });
            planned.extend(new.into_iter().map(|(kernel, _)| *kernel));
        }
    }
    runs
}

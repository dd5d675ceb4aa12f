//! The run to make next, among all the layouts of a space.

use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, Workload};

use super::re_profile::re_profiles;
use super::{ReProfile, Space, choose_run, search_full};
use crate::cost::{Basis, CostModel, Estimate, FullModel, Refusal};

/// The fastest layouts that are weighed, under each share of the memory limit. The search fills the
/// memory that it is given, so only a tighter limit yields the layouts that are sure to fit.
const WEIGHED: usize = 48;
const SHARES_OF_LIMIT: [f64; 3] = [1.0, 0.85, 0.65];
/// The chance that a layout starts, when it has everything that set a failed one apart.
const CHANCE_LIKE_FAILED: f64 = 0.05;

/// Layouts that must not be proposed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Excluded<'a> {
    /// They failed, and not for want of memory. Layouts like them become less attractive.
    pub failed: &'a [Layout],
    /// Nothing is wrong with them, but they have had their run, perhaps cut down.
    pub covered: &'a [Layout],
}

#[derive(Clone, Debug, PartialEq)]
pub struct NextRun {
    pub estimate: Estimate,
    pub reason: String,
    pub chance_to_fit: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Advice {
    /// `None` when no run is worth its cost.
    pub next: Option<NextRun>,
    /// What to train with: the fastest that should fit, or once no run is left to make, the fastest
    /// that was timed. `None` when nothing fits.
    pub best: Option<Estimate>,
    /// The fastest that was timed and fits.
    pub best_measured: Option<Estimate>,
    /// With an operator database: the runs that would supply the operators that it lacks.
    pub re_profile: Vec<ReProfile>,
    /// What was weighed, fastest first.
    pub candidates: Vec<Estimate>,
    /// When nothing fits, the layout that needs least memory.
    pub closest: Option<Estimate>,
}

pub fn advise(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    excluded: Excluded,
) -> Result<Advice, Refusal> {
    let usual = |layouts: &[Layout]| layouts.iter().map(|l| workload.usual_form(l)).collect::<BTreeSet<_>>();
    let (failed, covered) = (usual(excluded.failed), usual(excluded.covered));
    let suspects = Suspects::new(&failed, &model.layouts_finished());
    // Layouts like a failed one may fill the first places.
    let top = if failed.is_empty() { WEIGHED + covered.len() } else { 20 * WEIGHED };
    let (mut layouts, mut closest) = (BTreeSet::new(), None);
    for share in SHARES_OF_LIMIT {
        let outcome = search_full(model, workload, space, share * limit_bytes, top)?;
        if outcome.results.is_empty() {
            closest = outcome.closest.filter(|_| layouts.is_empty());
            break;
        }
        layouts.extend(outcome.results.iter().take(top).map(|found| workload.usual_form(&found.layout)));
    }
    let may_run = |layout: &Layout| space.contains(layout) && workload.check_startup(layout).is_ok();
    layouts.extend(model.layouts_run(workload).into_iter().filter(may_run));

    let mut candidates = Vec::new();
    for layout in layouts.difference(&failed) {
        candidates.push(model.estimate(workload, layout)?);
    }
    candidates.sort_by(|a, b| a.step_ns().total_cmp(&b.step_ns()));
    let fitting = || candidates.iter().filter(|estimate| estimate.fits(limit_bytes));
    let is_measured = |estimate: &&Estimate| estimate.confidence.is_some_and(|c| c.basis == Basis::Measured);
    let best_measured = fitting().find(is_measured);
    let best_known_ns = best_measured.map(Estimate::step_ns);
    let chance_to_start = |estimate: &Estimate| match covered.contains(&estimate.layout) {
        true => 0.0,
        false => suspects.chance_to_start(&estimate.layout),
    };
    let next = choose_run(&candidates, best_known_ns, limit_bytes, chance_to_start).map(|choice| {
        let estimate = candidates[choice.index].clone();
        let reason = choice.reason(&estimate.layout, &model.layouts_finished(), best_known_ns);
        NextRun { estimate, reason, chance_to_fit: choice.chance_to_fit }
    });
    let predicted = fitting()
        .find(|estimate| suspects.chance_to_start(&estimate.layout) > CHANCE_LIKE_FAILED)
        .or(fitting().next());
    // A gain too small to be worth a run is too small to prefer a guess to a measurement.
    let best = if next.is_some() { predicted } else { best_measured.or(predicted) };
    Ok(Advice {
        next,
        re_profile: match model.has_operator_times() {
            true => re_profiles(model, workload, &fitting().collect::<Vec<_>>()),
            false => Vec::new(),
        },
        best: best.cloned(),
        best_measured: best_measured.cloned(),
        closest: closest.map(|found| model.estimate(workload, &found.layout)).transpose()?,
        candidates,
    })
}

/// For each failed layout, the techniques that it used and no finished run did.
struct Suspects(Vec<Vec<&'static str>>);

impl Suspects {
    fn new(failed: &BTreeSet<Layout>, finished: &[Layout]) -> Self {
        let suspects = failed.iter().map(|layout| layout.techniques_beyond(finished));
        Self(suspects.filter(|techniques| !techniques.is_empty()).collect())
    }

    /// Any one of a failure's suspects is as likely to be its cause.
    fn chance_to_start(&self, layout: &Layout) -> f64 {
        let own = layout.techniques_beyond(&[]);
        let spared = |suspects: &Vec<&str>| {
            let unused = suspects.iter().filter(|technique| !own.contains(technique)).count();
            (unused as f64 / suspects.len() as f64).max(CHANCE_LIKE_FAILED)
        };
        self.0.iter().map(spared).product()
    }
}

//! The run to make next, among all the layouts of a space.

use std::borrow::Cow;
use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::trainers::Rulebook;

use super::full::search_under_each;
use super::re_profile::re_profiles;
use super::{ReProfile, Space, choose_run};
use crate::cost::{CostModel, Estimate, FullModel, Refusal};

/// The fastest layouts that are weighed, under each share of the memory limit. The search fills the
/// memory that it is given, so only a tighter limit yields the layouts that are sure to fit.
const WEIGHED: usize = 48;
const SHARES_OF_LIMIT: [f64; 3] = [1.0, 0.85, 0.65];
/// After a failure, layouts like the failed one may fill the first places, so this many are weighed.
const WEIGHED_AFTER_FAILURE: usize = 20 * WEIGHED;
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
    /// Among the candidates, in the order in which they were given.
    pub place: usize,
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

/// The advice among the layouts of a space.
pub fn advise(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    excluded: Excluded,
) -> Result<Advice, Refusal> {
    let top =
        if excluded.failed.is_empty() { WEIGHED + excluded.covered.len() } else { WEIGHED_AFTER_FAILURE };
    let mut layouts = BTreeSet::new();
    let mut closest = None;
    let limits_bytes = SHARES_OF_LIMIT.map(|share| share * limit_bytes);
    for outcome in search_under_each(model, workload, space, &limits_bytes, top)? {
        closest = closest.or(outcome.closest);
        layouts.extend(outcome.results.iter().take(top).map(|found| workload.usual_form(&found.layout)));
    }
    let rules = Rulebook::of(workload);
    let may_run = |layout: &Layout| {
        space.contains(layout)
            && rules.draft(layout).is_ok_and(|draft| draft.keeps_the_training())
            && !model.is_ruled_out(workload, layout)
    };
    let estimate = |layout: &Layout| {
        let settled = rules.draft(layout)?.finish();
        model.estimate(&settled.job, &settled.layout)
    };
    layouts.extend(model.layouts_run(workload).into_iter().filter(may_run));

    let mut candidates = Vec::new();
    for layout in layouts.difference(&usual_forms(workload, excluded.failed)) {
        candidates.push(estimate(layout)?);
    }
    let closest = closest.map(|found| estimate(&found.layout)).transpose()?;
    Ok(Advice { closest, ..advise_among(model, workload, candidates, limit_bytes, excluded) })
}

/// The advice among priced candidates, which hold the layouts that were timed too. A search's and a table's
/// are weighed alike, so that what is scored on tables is what users get.
pub fn advise_among(
    model: &FullModel,
    workload: &Workload,
    candidates: Vec<Estimate>,
    limit_bytes: f64,
    excluded: Excluded,
) -> Advice {
    let mut by_speed: Vec<(usize, Estimate)> = candidates.into_iter().enumerate().collect();
    by_speed.sort_by(|a, b| a.1.step_ns().total_cmp(&b.1.step_ns()));
    let (places, candidates): (Vec<_>, Vec<_>) = by_speed.into_iter().unzip();
    let fitting: Vec<&Estimate> = candidates.iter().filter(|estimate| estimate.fits(limit_bytes)).collect();
    let best_measured = fitting.iter().copied().find(|estimate| estimate.is_timed());
    let best_known_ns = best_measured.map(Estimate::step_ns);

    let finished = model.layouts_finished();
    let suspects = Suspects::new(&usual_forms(workload, excluded.failed), &finished);
    let covered = usual_forms(workload, excluded.covered);
    let chance_to_start = |estimate: &Estimate| {
        if covered.contains(&estimate.layout) { 0.0 } else { suspects.chance_to_start(&estimate.layout) }
    };
    let next = choose_run(&candidates, best_known_ns, limit_bytes, chance_to_start).map(|choice| {
        let estimate = candidates[choice.index].clone();
        let reason = choice.reason(&estimate.layout, &finished, best_known_ns);
        NextRun { place: places[choice.index], estimate, reason, chance_to_fit: choice.chance_to_fit }
    });

    let should_start = |estimate: &&Estimate| suspects.chance_to_start(&estimate.layout) > CHANCE_LIKE_FAILED;
    let predicted = fitting.iter().copied().find(should_start).or(fitting.first().copied());
    // A gain too small to be worth a run is too small to prefer a guess to a measurement.
    let best = if next.is_some() { predicted } else { best_measured.or(predicted) };
    Advice {
        next,
        best: best.cloned(),
        best_measured: best_measured.cloned(),
        re_profile: if model.has_operator_times() {
            re_profiles(model, workload, &fitting)
        } else {
            Vec::new()
        },
        closest: None,
        candidates,
    }
}

fn usual_forms(workload: &Workload, layouts: &[Layout]) -> BTreeSet<Layout> {
    layouts.iter().map(|layout| workload.usual_form(layout)).collect()
}

/// For each failed layout, the techniques that it used and no finished run did.
struct Suspects(Vec<Vec<Cow<'static, str>>>);

impl Suspects {
    fn new(failed: &BTreeSet<Layout>, finished: &[Layout]) -> Self {
        let suspects = failed.iter().map(|layout| layout.techniques_beyond(finished));
        Self(suspects.filter(|techniques| !techniques.is_empty()).collect())
    }

    /// Any one of a failure's suspects is as likely to be its cause.
    fn chance_to_start(&self, layout: &Layout) -> f64 {
        let own = layout.techniques_beyond(&[]);
        let spared = |suspects: &Vec<Cow<'static, str>>| {
            let unused = suspects.iter().filter(|technique| !own.contains(technique)).count();
            (unused as f64 / suspects.len() as f64).max(CHANCE_LIKE_FAILED)
        };
        self.0.iter().map(spared).product()
    }
}

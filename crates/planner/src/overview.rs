//! All the layouts that a report of a plan shows, priced, so that the report itself runs no search.

use std::collections::HashSet;

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::trainers::Rulebook;

use crate::cost::{Estimate, Refusal};
use crate::note::Note;
use crate::planner::Planner;
use crate::priced::PricedLayout;
use crate::problem::CostModelKind;
use crate::search::{Found, Space};
use crate::sweep::Sweep;

/// So many of the fastest are shown, and as many again of the rest.
const FASTEST_SHOWN: usize = 500;
/// So many of the fastest have their stages and schedule.
const FASTEST_DETAILED: usize = 30;
/// Layouts over the limit are looked for up to this many times it.
const LARGER_LIMIT: f64 = 1.5;
const OVER_LIMIT_SHOWN: usize = 200;
/// That search may stop at so many results. It finds further ones on its way, and those are shown too.
const OVER_LIMIT_SOUGHT: usize = 40;
const OVER_LIMIT_DETAILED: usize = 5;
/// A search under the larger limit also finds those that fit, so this many of its results are looked through.
const OVER_LIMIT_EXAMINED: usize = 10 * OVER_LIMIT_SHOWN;

pub struct Overview {
    pub label: String,
    pub workload: Workload,
    pub cost_model: CostModelKind,
    pub limit_bytes: f64,
    pub is_first_answer: bool,
    pub notes: Vec<Note>,
    /// How many layouts fit, shown or not.
    pub fitting: usize,
    /// The layout to train with.
    pub best: Option<Estimate>,
    /// The fastest other one that fits.
    pub runner_up: Option<Found>,
    /// The script's own.
    pub original: Option<Estimate>,
    /// Of those that do not fit, the fastest and the one that needs least memory.
    pub fastest_over_limit: Option<Estimate>,
    pub smallest_over_limit: Option<Estimate>,
    /// Each layout once, those that matter most first.
    pub shown: Vec<ShownLayout>,
    /// The device whose rates were taken, unless that is a typical one.
    pub device: Option<String>,
    /// The sweep whose answer this plan is. The caller adds it.
    pub sweep: Option<Sweep>,
    /// All the flags of the best layout, for a job that has no script. The caller adds them.
    pub trainer_flags: Vec<String>,
}

pub struct ShownLayout {
    pub estimate: Estimate,
    pub priced: PricedLayout,
    /// Its stages, its schedule and its comparison with the script are to be shown too.
    pub is_detailed: bool,
    /// It runs under DualPipeV. Only a detailed layout tells.
    pub is_folded: bool,
}

impl Planner {
    /// `results` are those of a search of `space`. `chosen` is the layout to train with, where that may be
    /// another than the first result, and `tried` are those that had trials.
    pub fn overview(
        &self,
        space: &Space,
        results: &[Found],
        chosen: Option<&Layout>,
        tried: &[Layout],
    ) -> Result<Overview, Refusal> {
        let (problem, workload) = (&self.problem, &self.problem.workload);
        let best_layout = chosen.or(results.first().map(|found| &found.layout));
        let best = best_layout.map(|layout| self.estimate(layout)).transpose()?;
        let baseline = self.baseline();
        let original = baseline.own().cloned();
        let over_limit = self.over_limit(space)?;
        let smallest_over_limit =
            over_limit.iter().min_by(|a, b| a.needed_bytes().total_cmp(&b.needed_bytes())).cloned();

        let rules = Rulebook::of(workload);
        let mut shown = Vec::new();
        let mut seen = HashSet::new();
        let mut show = |estimate: Estimate, is_detailed: bool| {
            if seen.insert(workload.usual_form(&estimate.layout)) {
                let priced = if is_detailed {
                    baseline.priced(&estimate).with_terms(&estimate)
                } else {
                    self.priced(&estimate)
                };
                let is_folded =
                    is_detailed && rules.draft(&estimate.layout).is_ok_and(|draft| draft.is_folded());
                shown.push(ShownLayout { estimate, priced, is_detailed, is_folded });
            }
        };
        let tried = tried.iter().filter_map(|layout| self.estimate(layout).ok());
        for estimate in best.iter().chain(&original).cloned().chain(tried).chain(smallest_over_limit.clone())
        {
            show(estimate, true);
        }
        for (place, found) in sample(results) {
            show(self.estimate(&found.layout)?, place < FASTEST_DETAILED);
        }
        for (place, estimate) in over_limit.iter().enumerate() {
            show(estimate.clone(), place < OVER_LIMIT_DETAILED);
        }

        let effects = best_layout.map(|layout| self.effects_on_training(layout)).unwrap_or_default();
        let best_form = best_layout.map(|layout| workload.usual_form(layout));
        Ok(Overview {
            label: problem.label.clone(),
            workload: workload.clone(),
            cost_model: problem.cost_model,
            limit_bytes: problem.limit_bytes,
            is_first_answer: self.is_first_answer(),
            notes: problem.notes.iter().cloned().chain(effects).collect(),
            fitting: results.len(),
            best,
            runner_up: results
                .iter()
                .find(|found| Some(workload.usual_form(&found.layout)) != best_form)
                .cloned(),
            original,
            fastest_over_limit: over_limit.into_iter().next(),
            smallest_over_limit,
            shown,
            device: problem.evidence.device().map(|device| device.name.clone()),
            sweep: None,
            trainer_flags: Vec::new(),
        })
    }

    /// The fastest layouts that more memory would allow, and then the smallest that does not fit.
    fn over_limit(&self, space: &Space) -> Result<Vec<Estimate>, Refusal> {
        let limit_bytes = self.problem.limit_bytes;
        let mut outcome = self.search_within(space, LARGER_LIMIT * limit_bytes, OVER_LIMIT_SOUGHT)?;
        if let Some(closest) = &outcome.closest {
            let needed_bytes = self.estimate(&closest.layout)?.needed_bytes();
            outcome = self.search_within(space, LARGER_LIMIT * needed_bytes, OVER_LIMIT_SOUGHT)?;
        }
        let if_over =
            |found: &Found| self.estimate(&found.layout).ok().filter(|over| !over.fits(limit_bytes));
        let examined = outcome.results.iter().take(OVER_LIMIT_EXAMINED);
        let mut estimates: Vec<_> = examined.filter_map(if_over).take(OVER_LIMIT_SHOWN).collect();
        let smallest = outcome.results.iter().min_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes));
        estimates.extend(smallest.and_then(if_over));
        Ok(estimates)
    }
}

/// The fastest results with their places; and of the slower ones, a sample and each that needs less memory
/// than all that are faster.
fn sample(results: &[Found]) -> Vec<(usize, &Found)> {
    let stride = results.len().div_ceil(FASTEST_SHOWN).max(1);
    let mut least_bytes = f64::MAX;
    let mut sampled = Vec::new();
    for (place, found) in results.iter().enumerate() {
        if place < FASTEST_SHOWN || place % stride == 0 || found.memory_bytes < least_bytes {
            sampled.push((place, found));
        }
        least_bytes = least_bytes.min(found.memory_bytes);
    }
    sampled
}

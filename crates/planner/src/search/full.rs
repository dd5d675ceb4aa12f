//! The search over every dimension, under the `full` cost model.

use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::trainers::{Draft, Menu, Platform, Rulebook, Thrift};
use typed_arena::Arena;

use super::candidates::Candidates;
use super::fitting::Fitter;
use super::neighbourhoods::Neighbourhoods;
use super::scope::Scope;
use super::switching::Switcher;
use super::walk::{Bounds, Leaders, Visit, Walk};
use super::{Found, SearchOutcome, Space};
use crate::cost::{CostModel, FullModel, Refusal};

/// A search of more grids climbs from the leanest ones, where a smaller one tries them all.
const MOST_GRIDS_TRIED: usize = 12_000;
/// A climb that is asked for every result seeks this many.
const CLIMBED_FOR_ALL: usize = 40;
/// So many of the fastest layouts have their switches improved one by one.
const FINALISTS: usize = 12;

/// The `top` fastest layouts that fit; there may be more. Each is settled by the book of rules, trains the
/// job's model with the job's routing, and is priced with the flags that it would be written with.
pub fn search_full(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    top: usize,
) -> Result<SearchOutcome, Refusal> {
    Ok(search_under_each(model, workload, space, &[limit_bytes], top)?.remove(0))
}

/// [`search_full`] under falling limits, until nothing fits. The searches share their prices.
pub(super) fn search_under_each(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limits_bytes: &[f64],
    top: usize,
) -> Result<Vec<SearchOutcome>, Refusal> {
    let (rules, jobs) = (Rulebook::of(workload), Arena::new());
    let menu = space.searches_switches.then(|| Menu::new(&rules, platform(model), &space.switches));
    let candidates = Candidates::new(model, Scope::new(workload, &rules, space)?, &jobs);
    let mut outcomes = Vec::new();
    for &limit_bytes in limits_bytes {
        let search = Search::new(&candidates, menu.as_ref(), limit_bytes);
        let results = search.fastest(Wanted { top, finalists: FINALISTS, slowest_ns: f64::INFINITY })?;
        if results.is_empty() {
            // The closest layout matters only where nothing fits under any of the limits.
            let closest = if outcomes.is_empty() { search.closest()? } else { None };
            outcomes.push(SearchOutcome::new(results, || closest));
            break;
        }
        outcomes.push(SearchOutcome::new(results, || None));
    }
    Ok(outcomes)
}

pub(super) fn platform(model: &FullModel) -> Platform {
    let hardware = model.hardware();
    let chip = hardware.device().and_then(|device| device.chip());
    Platform {
        kind: hardware.kind(),
        is_known: hardware.device().is_some(),
        is_atlas_a3: chip.is_some_and(|chip| chip.starts_with("Ascend910_93")),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub top: usize,
    /// See [`FINALISTS`].
    pub finalists: usize,
    /// Layouts that must be slower than this are passed over.
    pub slowest_ns: f64,
}

pub(super) struct Search<'s, 'a> {
    candidates: &'s Candidates<'a>,
    fitter: Fitter<'s, 'a>,
    /// None keeps the switches that the space gives.
    menu: Option<&'s Menu>,
}

impl<'s, 'a> Search<'s, 'a> {
    pub fn new(candidates: &'s Candidates<'a>, menu: Option<&'s Menu>, limit_bytes: f64) -> Self {
        Self { candidates, fitter: Fitter::new(candidates, limit_bytes), menu }
    }

    fn scope(&self) -> &'s Scope<'a> {
        &self.candidates.scope
    }

    fn may_offer(&self, layout: &Layout) -> bool {
        !self.candidates.model.is_ruled_out(self.scope().workload, layout)
    }

    fn switcher(&self) -> Option<Switcher<'_, 'a>> {
        Some(Switcher { fitter: &self.fitter, menu: self.menu? })
    }

    /// In no order.
    pub fn fastest(&self, wanted: Wanted) -> Result<Vec<Found>, Refusal> {
        let (scope, cluster) = (self.scope(), self.scope().workload.cluster);
        let widest = self.candidates.widest_usual_tp();
        let mut results = self.among(self.candidates.usual_grids()?, wanted)?;
        results.extend(self.already_run(&results));
        results.retain(|found| self.may_offer(&found.layout));
        // Tensor parallelism across nodes is slow, and so the last resort.
        if results.is_empty() && wanted.slowest_ns.is_infinite() && widest < cluster.devices {
            let mut wider = scope.grids(cluster.devices)?;
            wider.retain(|grid| grid.tp > widest);
            return self.among(&wider, wanted);
        }
        Ok(results)
    }

    fn climbs(&self, grids: &[Layout]) -> bool {
        grids.len() > MOST_GRIDS_TRIED && !self.scope().space.is_exhaustive
    }

    fn among(&self, grids: &[Layout], wanted: Wanted) -> Result<Vec<Found>, Refusal> {
        let (mut results, mut switched) = (Vec::new(), Vec::new());
        let mut offered = BTreeSet::new();
        let mut offer = |layout: &Layout| self.may_offer(layout) && offered.insert(layout.clone());
        let mut visit = |grid: &Layout, to_beat_ns: f64| {
            let mut times = Vec::new();
            let Some((grid, draft)) = self.base(grid) else { return Ok(times) };
            if let Some(switcher) = self.switcher() {
                let best = switcher.with_usual_switches(&grid, &draft, to_beat_ns);
                if let Some(best) = best.filter(|best| offer(&best.found.layout)) {
                    times.push(best.found.step_ns);
                    switched.push(best);
                }
                return Ok(times);
            }
            for variant in self.fitter.variants(&self.candidates.price(&draft)?, to_beat_ns).all {
                if variant.may_reach(to_beat_ns) && offer(&variant.estimate.layout) {
                    let result = variant.timed();
                    times.push(result.step_ns);
                    results.push(result);
                }
            }
            Ok(times)
        };
        self.walk(grids, wanted, &mut visit)?;
        switched.sort_by(|a, b| a.found.step_ns.total_cmp(&b.found.step_ns));
        for (place, best) in switched.into_iter().enumerate() {
            results.push(match self.switcher().filter(|_| place < wanted.finalists) {
                Some(switcher) => switcher.improve(best),
                None => best.found,
            });
        }
        Ok(results)
    }

    fn walk<'v>(&self, grids: &[Layout], wanted: Wanted, visit: &'v mut Visit<'v>) -> Result<(), Refusal> {
        let mut fastest_job = self.scope().workload.clone();
        fastest_job.arguments.apply(&match self.menu {
            Some(menu) => menu.usual(&menu.all_offers(), Thrift::Fastest),
            None => self.scope().space.switches.clone(),
        });
        let top = match wanted.top {
            usize::MAX if self.climbs(grids) => CLIMBED_FOR_ALL,
            top if self.menu.is_some() => top.max(wanted.finalists),
            top => top,
        };
        let bounds = Bounds::new(self.candidates.model, &fastest_job);
        let walk = Walk { bounds, leaders: Leaders::new(top, wanted.slowest_ns), visit };
        match self.climbs(grids) {
            true => walk.climb(grids, |grid| self.base(grid).is_some()),
            false => walk.through(grids),
        }
    }

    /// A grid that the rules allow, with their draft of it.
    fn base(&self, grid: &Layout) -> Option<(Layout, Draft<'a>)> {
        let scope = self.scope();
        if let Some(draft) = scope.base(grid) {
            return Some((grid.clone(), draft));
        }
        let other = self.fitter.other_split(grid)?;
        let draft = scope.base(&other)?;
        Some((other, draft))
    }

    /// A layout that ran is offered as it ran, whatever split the formulas would choose.
    fn already_run(&self, known: &[Found]) -> Vec<Found> {
        let (scope, model) = (self.scope(), self.candidates.model);
        let mut found = Vec::new();
        for layout in model.layouts_run(scope.workload).iter().filter(|run| scope.space.contains(run)) {
            let Ok(draft) = scope.rules.draft(layout) else { continue };
            let is_new = !known.iter().chain(&found).any(|result| result.layout == *draft.layout());
            if is_new && draft.keeps_the_training() && scope.keeps_switches(&draft) {
                let settled = draft.finish();
                let estimate = model.estimate(&settled.job, &settled.layout).ok();
                found
                    .extend(estimate.filter(|own| own.fits(self.fitter.limit_bytes)).as_ref().map(Found::of));
            }
        }
        found
    }

    /// The layout that needs least memory.
    fn closest(&self) -> Result<Option<Found>, Refusal> {
        let mut seen = BTreeSet::new();
        let mut closest = None;
        let mut least_bytes = f64::INFINITY;
        let grids = self.scope().grids(self.scope().workload.cluster.devices)?;
        let grids = match self.climbs(&grids) {
            true => Neighbourhoods::new(&grids).leanest(|grid| self.base(grid).is_some()),
            false => grids.iter().collect(),
        };
        for grid in grids {
            // Memory only grows with the micro-batch, so of a layout's sizes the first will do.
            let family = Layout { mbs: 0, ..grid.clone() };
            if seen.contains(&family) {
                continue;
            }
            let Some((_, draft)) = self.base(grid) else { continue };
            seen.insert(family);
            let base = match self.switcher().and_then(|switcher| switcher.leanest(&draft)) {
                Some(lean) => lean,
                None => self.candidates.price(&draft)?,
            };
            let smallest = self.fitter.smallest(&base, least_bytes);
            if let Some(smallest) = smallest.filter(|own| own.estimate.needed_bytes() < least_bytes) {
                least_bytes = smallest.estimate.needed_bytes();
                closest = Some(smallest);
            }
        }
        Ok(closest.map(|closest| closest.timed()))
    }
}

//! The search over every dimension, under the `full` cost model.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::trainers::{Draft, Menu, Platform, Rulebook, Thrift};
use typed_arena::Arena;

use super::candidates::Candidates;
use super::fitting::Fitter;
use super::scope::Scope;
use super::switching::Switcher;
use super::{Found, SearchOutcome, Space};
use crate::cost::{BlockShape, CostModel, FullModel, Pricing, Refusal};

/// A level pipeline is not quite the fastest one: with few micro-batches, a stage's load is partly
/// hidden, and measured runs correct recomputing layouts differently.
const BOUND_SLACK: f64 = 0.85;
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
    let (rules, jobs) = (Rulebook::of(workload), Arena::new());
    let menu = space.searches_switches.then(|| Menu::new(&rules, platform(model), &space.switches));
    let candidates = Candidates::new(model, Scope::new(workload, &rules, space)?, &jobs);
    let search = Search::new(&candidates, menu.as_ref(), limit_bytes);
    let results = search.fastest(Wanted { top, finalists: FINALISTS, slowest_ns: f64::INFINITY })?;
    let closest = if results.is_empty() { search.closest()? } else { None };
    Ok(SearchOutcome::new(results, || closest))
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

/// The times of the fastest results so far.
struct Leaders {
    /// Their bits, which sort as the times do.
    times: BinaryHeap<u64>,
    wanted: Wanted,
}

impl Leaders {
    fn add(&mut self, step_ns: f64) {
        self.times.push(step_ns.to_bits());
        if self.times.len() > self.wanted.top {
            self.times.pop();
        }
    }

    fn to_beat_ns(&self) -> f64 {
        let last = self.times.peek().filter(|_| self.times.len() >= self.wanted.top);
        last.map_or(f64::INFINITY, |bits| f64::from_bits(*bits)).min(self.wanted.slowest_ns)
    }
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
        let measured = self.candidates.model.measured_shapes().map(|shape| shape.tp());
        let widest = measured.fold(cluster.devices_per_node, u32::max);
        let mut results = self.among(scope.grids(widest)?, wanted)?;
        results.extend(self.already_run(&results));
        results.retain(|found| self.may_offer(&found.layout));
        // Tensor parallelism across nodes is slow, and so the last resort.
        if results.is_empty() && wanted.slowest_ns.is_infinite() && widest < cluster.devices {
            let mut wider = scope.grids(cluster.devices)?;
            wider.retain(|grid| grid.tp > widest);
            return self.among(wider, wanted);
        }
        Ok(results)
    }

    fn among(&self, grids: Vec<Layout>, wanted: Wanted) -> Result<Vec<Found>, Refusal> {
        let top = if self.menu.is_some() { wanted.top.max(wanted.finalists) } else { wanted.top };
        let mut leaders = Leaders { times: BinaryHeap::new(), wanted: Wanted { top, ..wanted } };
        let (mut results, mut switched) = (Vec::new(), Vec::new());
        let mut offered = BTreeSet::new();
        let mut offer = |layout: &Layout| self.may_offer(layout) && offered.insert(layout.clone());
        for (bound_ns, grid) in self.by_bound(&grids)? {
            let to_beat_ns = leaders.to_beat_ns();
            if to_beat_ns < bound_ns {
                break;
            }
            let Some((grid, draft)) = self.base(grid) else { continue };
            if let Some(switcher) = self.switcher() {
                let best = switcher.with_usual_switches(&grid, &draft, to_beat_ns);
                if let Some(best) = best.filter(|best| offer(&best.found.layout)) {
                    leaders.add(best.found.step_ns);
                    switched.push(best);
                }
                continue;
            }
            for variant in self.fitter.variants(&self.candidates.price(&draft)?).all {
                if variant.may_reach(to_beat_ns) && offer(&variant.estimate.layout) {
                    let result = variant.timed();
                    leaders.add(result.step_ns);
                    results.push(result);
                }
            }
        }
        switched.sort_by(|a, b| a.found.step_ns.total_cmp(&b.found.step_ns));
        for (place, best) in switched.into_iter().enumerate() {
            results.push(match self.switcher().filter(|_| place < wanted.finalists) {
                Some(switcher) => switcher.improve(best),
                None => best.found,
            });
        }
        Ok(results)
    }

    /// The grids, each with a time that its step cannot beat, shortest first. The rules are not yet asked,
    /// since most grids are never reached.
    fn by_bound<'g>(&self, grids: &'g [Layout]) -> Result<Vec<(f64, &'g Layout)>, Refusal> {
        let mut job = self.scope().workload.clone();
        job.arguments.apply(&match self.menu {
            Some(menu) => menu.usual(&menu.all_offers(), Thrift::Fastest),
            None => self.scope().space.switches.clone(),
        });
        let mut pricings: HashMap<BlockShape, Pricing> = HashMap::new();
        let mut queue = Vec::with_capacity(grids.len());
        for grid in grids {
            let pricing = match pricings.entry(BlockShape::of(grid)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    // Whole experts need no collectives of their own, and so are the fastest.
                    let ideal = Layout { etp: Some(1), ..grid.clone() };
                    new.insert(self.candidates.model.pricing(&job, &ideal)?)
                }
            };
            queue.push((BOUND_SLACK * pricing.least_step_ns(grid) * pricing.time_correction(grid), grid));
        }
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(queue)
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
        for grid in self.scope().grids(self.scope().workload.cluster.devices)? {
            // Memory only grows with the micro-batch, so of a layout's sizes the first will do.
            let family = Layout { mbs: 0, ..grid.clone() };
            if seen.contains(&family) {
                continue;
            }
            let Some((_, draft)) = self.base(&grid) else { continue };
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

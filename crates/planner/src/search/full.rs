//! The search over every dimension, under the `full` cost model.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::rc::Rc;

use profile_agent_core::job::{Dimension, Layout, Recompute, Workload};
use profile_agent_core::trainers::{Draft, Flag, Rulebook};
use typed_arena::Arena;

use super::grids::Grids;
use super::split::{Goal, best_of, splits_with_equal_middle};
use super::{Found, SearchOutcome, Space};
use crate::cost::{BlockShape, CostModel, Estimate, FullModel, Pricing, Refusal};

/// Before splits and recompute.
const MAX_LAYOUTS: usize = 200_000;
/// Illegal layouts count against that limit too, this many as one.
const TRIES_A_LAYOUT: usize = 5;
/// A level pipeline is not quite the fastest one: with few micro-batches, a stage's load is partly
/// hidden, and measured runs correct recomputing layouts differently.
const BOUND_SLACK: f64 = 0.85;
/// How often the room for a split is narrowed before the layout is given up.
const NARROWINGS: usize = 4;

/// The `top` fastest layouts that fit; there may be more. Each is settled by the book of rules, trains the
/// job's model with the job's routing, and is priced with the flags that it would be written with.
///
/// A layout recomputes only where that makes it fit or frees its split, and then as few layers as will do.
pub fn search_full(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    top: usize,
) -> Result<SearchOutcome, Refusal> {
    let (rules, jobs) = (Rulebook::of(workload), Arena::new());
    let search = Search {
        model,
        workload,
        rules: &rules,
        space,
        limit_bytes,
        jobs: &jobs,
        pricings: RefCell::default(),
        possible_splits: RefCell::default(),
    };
    let node = workload.cluster.devices_per_node;
    let widest = model.measured_shapes().map(|shape| shape.tp()).fold(node, u32::max);
    let outcome = search.run(widest, top)?;
    // Tensor parallelism across nodes is slow, and so the last resort.
    match outcome.results.is_empty() && widest < workload.cluster.devices {
        true => search.run(workload.cluster.devices, top),
        false => Ok(outcome),
    }
}

fn too_many_layouts() -> Refusal {
    Refusal::Unknown(format!(
        "this search has over {MAX_LAYOUTS} layouts, which is the limit: bound some dimensions, \
         as with --vpp 1-4 or --micro-batch-size 1-4"
    ))
}

/// Layouts with the same shape of blocks, whose jobs get the same edits, share their prices.
type PricingKey = (BlockShape, Vec<(Flag, Option<String>)>);

struct Search<'a> {
    model: &'a FullModel,
    workload: &'a Workload,
    rules: &'a Rulebook<'a>,
    space: &'a Space,
    limit_bytes: f64,
    /// The settled jobs that the pricings borrow.
    jobs: &'a Arena<Workload>,
    pricings: RefCell<BTreeMap<PricingKey, Rc<Pricing<'a>>>>,
    /// By `pp`: what to choose from where the trainer cannot run the best split.
    possible_splits: RefCell<BTreeMap<u32, Rc<[Vec<u32>]>>>,
}

/// A settled layout, with the prices of its job.
#[derive(Clone)]
struct Candidate<'a> {
    layout: Layout,
    pricing: Rc<Pricing<'a>>,
    /// How many of the job's flags it must do without.
    lost_flags: usize,
}

/// A candidate whose memory is estimated, and whose time is not yet.
struct Weighed<'a> {
    estimate: Estimate,
    pricing: Rc<Pricing<'a>>,
}

impl<'a> Candidate<'a> {
    fn peak_bytes(&self) -> f64 {
        self.pricing.stages(&self.layout).peak_bytes()
    }

    fn weighed(self) -> Weighed<'a> {
        Weighed { estimate: self.pricing.estimate_memory(&self.layout), pricing: self.pricing }
    }
}

impl Weighed<'_> {
    fn timed(mut self) -> Found {
        self.pricing.add_time(&mut self.estimate);
        found(&self.estimate)
    }
}

fn found(estimate: &Estimate) -> Found {
    Found {
        layout: estimate.layout.clone(),
        step_ns: estimate.step_ns(),
        memory_bytes: estimate.memory_bytes(),
    }
}

impl<'a> Search<'a> {
    fn run(&self, widest: u32, top: usize) -> Result<SearchOutcome, Refusal> {
        let bases = self.bases(widest)?;
        let least_ns = |base: &Candidate| {
            BOUND_SLACK
                * base.pricing.least_step_ns(&base.layout)
                * base.pricing.time_correction(&base.layout)
        };
        let mut queue: Vec<_> = bases.iter().map(|base| (least_ns(base), base)).collect();
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));

        let mut results = self.already_run();
        let mut offered: BTreeSet<_> = results.iter().map(|result| result.layout.clone()).collect();
        // The bits of the `top` best times, which sort as the times do.
        let mut best = BinaryHeap::new();
        for (bound_ns, base) in queue {
            let to_beat_ns =
                best.peek().filter(|_| best.len() >= top).map_or(f64::INFINITY, |&bits| f64::from_bits(bits));
            if to_beat_ns < bound_ns {
                break;
            }
            for variant in self.variants(base) {
                let layout = &variant.estimate.layout;
                let may_place = to_beat_ns.is_infinite() || variant.pricing.bound_ns(layout) <= to_beat_ns;
                if may_place && offered.insert(layout.clone()) {
                    let result = variant.timed();
                    best.push(result.step_ns.to_bits());
                    results.push(result);
                }
            }
            while best.len() > top {
                best.pop();
            }
        }
        Ok(SearchOutcome::new(results, || self.closest(&bases)))
    }

    /// A layout that ran is offered as it ran, whatever split the formulas would choose.
    fn already_run(&self) -> Vec<Found> {
        let layouts =
            self.model.layouts_run(self.workload).into_iter().filter(|run| self.space.contains(run));
        let drafts =
            layouts.filter_map(|layout| self.rules.draft(&layout).ok()).filter(Draft::keeps_the_training);
        let settled = drafts.map(|draft| draft.finish());
        let estimates = settled.filter_map(|settled| self.model.estimate(&settled.job, &settled.layout).ok());
        estimates
            .filter(|estimate| estimate.fits(self.limit_bytes))
            .map(|estimate| found(&estimate))
            .collect()
    }

    /// Every legal layout in the space, without recompute and with the split that the rules give it.
    fn bases(&self, widest: u32) -> Result<Vec<Candidate<'a>>, Refusal> {
        let grids = Grids { workload: self.workload, rules: self.rules, space: self.space, widest };
        let mut bases = Vec::new();
        for grid in grids.all(MAX_LAYOUTS * TRIES_A_LAYOUT).ok_or_else(too_many_layouts)? {
            // The most even split may be one that the trainer cannot run, where others would do.
            let with_other_split = || {
                let splits = self.chooses_split(&grid).then(|| self.possible_splits(grid.pp))?;
                self.draft(&Layout { num_layer_list: splits.first()?.clone(), ..grid.clone() })
            };
            if let Some(draft) = self.draft(&grid).or_else(with_other_split) {
                bases.push(self.price(&draft)?);
            }
            if bases.len() > MAX_LAYOUTS {
                return Err(too_many_layouts());
            }
        }
        Ok(bases)
    }

    fn draft(&self, layout: &Layout) -> Option<Draft<'a>> {
        let draft = self.rules.draft(layout).ok().filter(Draft::may_be_offered)?;
        (!self.space.even_stages || !draft.layout().has_uneven_stages()).then_some(draft)
    }

    fn price(&self, draft: &Draft) -> Result<Candidate<'a>, Refusal> {
        let layout = draft.layout();
        let key = (BlockShape::of(layout), draft.edits_beside_layout());
        let known = self.pricings.borrow().get(&key).cloned();
        let pricing = match known {
            Some(pricing) => pricing,
            None => {
                let pricing = Rc::new(self.model.pricing(self.jobs.alloc(draft.finish().job), layout)?);
                self.pricings.borrow_mut().insert(key, Rc::clone(&pricing));
                pricing
            }
        };
        Ok(Candidate { layout: layout.clone(), pricing, lost_flags: draft.lost_flags() })
    }

    fn settle(&self, layout: &Layout) -> Option<Candidate<'a>> {
        self.price(&self.draft(layout)?).ok()
    }

    fn recomputing(&self, layout: &Layout, recompute: Recompute) -> Option<Candidate<'a>> {
        let layout = Layout { recompute, ..layout.clone() };
        self.space.contains(&layout).then(|| self.settle(&layout))?
    }

    /// The splits and recompute settings of a layout that fit.
    fn variants(&self, base: &Candidate<'a>) -> Vec<Weighed<'a>> {
        let mut variants = Vec::new();
        let Some(level) = self.split(base, Goal::Fastest { room_bytes: f64::INFINITY }) else {
            return variants;
        };
        let is_level =
            |variant: &Weighed| variant.estimate.layout.num_layer_list == level.layout.num_layer_list;
        // Fused attention keeps no scores for selective recompute to save.
        let keeps_scores = self.workload.model.flash_attention == Some(false)
            || !self.space[Dimension::SelectiveRecompute].contains(false);
        for recompute in
            [Some(Recompute::Off), keeps_scores.then_some(Recompute::Selective)].into_iter().flatten()
        {
            variants.extend(self.recomputing(&base.layout, recompute).and_then(|light| self.fitting(&light)));
            if variants.iter().any(is_level) {
                return variants;
            }
        }
        let on_other_split = || {
            let whole = self.fitting(&self.recomputing(&base.layout, Recompute::Full)?)?;
            self.fewest_recomputed(&whole.estimate.layout)
        };
        variants.extend(self.fewest_recomputed(&level.layout).or_else(on_other_split));
        variants
    }

    /// With virtual stages, or more stages than layers, the split is the one that the rules give.
    fn chooses_split(&self, layout: &Layout) -> bool {
        let layers = self.workload.model.num_layers.unwrap_or(0);
        layout.vpp == 1 && (2..=layers).contains(&layout.pp) && !self.space.even_stages
    }

    fn possible_splits(&self, pp: u32) -> Rc<[Vec<u32>]> {
        let list = || {
            let mut splits = splits_with_equal_middle(self.workload.model.num_layers.unwrap_or(0), pp);
            let own = self.rules.own_layout().map(|own| own.num_layer_list.clone());
            splits.extend(own.filter(|own| own.len() == pp as usize));
            splits.retain(|split| self.rules.can_split(split));
            splits.into()
        };
        Rc::clone(self.possible_splits.borrow_mut().entry(pp).or_insert_with(list))
    }

    /// The layout with the split that best meets the goal, among those that the trainer can run.
    fn split(&self, given: &Candidate<'a>, goal: Goal) -> Option<Candidate<'a>> {
        let as_given = || {
            (goal.room_bytes().is_infinite() || given.peak_bytes() < goal.room_bytes()).then(|| given.clone())
        };
        if !self.chooses_split(&given.layout) {
            return as_given();
        }
        let costs = given.pricing.stages(&given.layout);
        let mut split = goal.best_split(&costs)?;
        if !self.rules.can_split(&split) {
            let others = self.possible_splits(given.layout.pp);
            split = best_of(&costs, goal, others.iter().chain([&given.layout.num_layer_list]))?.clone();
        }
        match self.settle(&Layout { num_layer_list: split, ..given.layout.clone() }) {
            // A schedule such as DualPipeV needs equal chunks, and is worth more than a level split.
            Some(other) if other.lost_flags > given.lost_flags => as_given().or(Some(other)),
            Some(other) => Some(other),
            None => as_given(),
        }
    }

    /// The fastest split that fits. The margin depends on the split, so the room is narrowed until one does.
    fn fitting(&self, candidate: &Candidate<'a>) -> Option<Weighed<'a>> {
        let mut room_bytes = self.limit_bytes - self.model.outside_bytes();
        for _ in 0..NARROWINGS {
            let weighed = self.split(candidate, Goal::Fastest { room_bytes })?.weighed();
            let estimate = &weighed.estimate;
            if estimate.fits(self.limit_bytes) {
                return Some(weighed);
            }
            let peak = estimate.memory_bytes();
            let share_without_margin = peak / (peak + estimate.margin_bytes);
            room_bytes = peak.min((self.limit_bytes - estimate.outside_bytes) * share_without_margin);
        }
        None
    }

    /// The layout, split as it is, with as few whole layers recomputed as make it fit.
    fn fewest_recomputed(&self, layout: &Layout) -> Option<Weighed<'a>> {
        let all = layout.num_layer_list.iter().max()?.div_ceil(layout.vpp);
        let room_bytes = self.limit_bytes - self.model.outside_bytes();
        let fitting = |count: u32| {
            let candidate = self.recomputing(layout, Recompute::of_layers((count < all).then_some(count)))?;
            let weighed = (candidate.peak_bytes() < room_bytes).then(|| candidate.weighed())?;
            weighed.estimate.fits(self.limit_bytes).then_some(weighed)
        };
        let mut best = fitting(all)?;
        let (mut too_few, mut enough) = (0, all);
        while enough - too_few > 1 {
            let count = too_few.midpoint(enough);
            match fitting(count) {
                Some(weighed) => (enough, best) = (count, weighed),
                None => too_few = count,
            }
        }
        Some(best)
    }

    /// The layout that needs least memory.
    fn closest(&self, bases: &[Candidate<'a>]) -> Option<Found> {
        // Memory only grows with the micro-batch, so of a layout's sizes the first will do.
        let mut seen = BTreeSet::new();
        let smallest = bases.iter().filter(|base| seen.insert(Layout { mbs: 0, ..base.layout.clone() }));
        let weighed = smallest.filter_map(|base| {
            let mut modes = [Recompute::Full, Recompute::Selective, Recompute::Off].into_iter();
            let lightest = modes.find_map(|recompute| self.recomputing(&base.layout, recompute))?;
            Some(self.split(&lightest, Goal::Smallest)?.weighed())
        });
        Some(weighed.min_by(|a, b| a.estimate.needed_bytes().total_cmp(&b.estimate.needed_bytes()))?.timed())
    }
}

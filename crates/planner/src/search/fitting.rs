//! Makes a layout fit, by the split of its layers and by recompute.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use profile_agent_core::job::{Dimension, Layout, Recompute};

use super::candidates::{Candidate, Candidates, Weighed};
use super::split::{Goal, best_of, splits_with_equal_middle};
use super::walk::BOUND_SLACK;
use crate::cost::{StageCosts, stage_ranges};

/// How often the room for a split is narrowed before the layout is given up.
const NARROWINGS: usize = 4;
/// A layout is given up unweighed only this far over the limit, since that test uses its prices without recompute.
const HOPELESS_EXCESS: f64 = 1.05;

pub(super) struct Fitter<'s, 'a> {
    pub candidates: &'s Candidates<'a>,
    pub limit_bytes: f64,
    /// By `pp`: what to choose from where the trainer cannot run the best split.
    possible_splits: RefCell<BTreeMap<u32, Rc<[Vec<u32>]>>>,
}

/// The ways in which a layout fits.
#[derive(Default)]
pub(super) struct Variants<'a> {
    pub all: Vec<Weighed<'a>>,
    /// One has the fastest split and recomputes no layer, so more memory would gain nothing.
    pub has_room: bool,
    /// None was sought, since it would be too slow even with all the memory that it could use.
    pub is_too_slow: bool,
}

impl<'s, 'a> Fitter<'s, 'a> {
    pub fn new(candidates: &'s Candidates<'a>, limit_bytes: f64) -> Self {
        Self { candidates, limit_bytes, possible_splits: RefCell::default() }
    }

    fn layers(&self) -> u32 {
        self.candidates.scope.workload.model.num_layers.unwrap_or(0)
    }

    fn room_bytes(&self, candidate: &Candidate) -> f64 {
        self.limit_bytes - candidate.pricing.outside_bytes(&candidate.layout)
    }

    /// A split to try where the most even one is none that the trainer can run.
    pub fn other_split(&self, grid: &Layout) -> Option<Layout> {
        let splits = self.has_free_split(grid).then(|| self.possible_splits(grid.pp))?;
        Some(Layout { num_layer_list: splits.first()?.clone(), ..grid.clone() })
    }

    /// Whether no split would fit, even with every layer recomputed.
    pub fn is_hopeless(&self, base: &Candidate<'a>) -> bool {
        self.must_exceed(base, self.room_bytes(base))
    }

    fn must_exceed(&self, base: &Candidate<'a>, bytes: f64) -> bool {
        let lightest = Layout { recompute: Recompute::Full, ..base.layout.clone() };
        let costs = base.pricing.stages(&lightest);
        let most_bytes = HOPELESS_EXCESS * bytes;
        if !self.chooses_split(base) {
            return costs.peak_bytes() > most_bytes;
        }
        // Under any other split, some stage has all the layers that it has under this one.
        let mut stages = stage_ranges(&lightest.num_layer_list);
        stages.all(|(stage, layers)| costs.memory_bytes(stage, layers) > most_bytes)
    }

    /// A layout recomputes only where that makes it fit or frees its split, and then as few layers as will do.
    /// Those that must be slower than `to_beat_ns` may be left out.
    pub fn variants(&self, base: &Candidate<'a>, to_beat_ns: f64) -> Variants<'a> {
        let mut variants = Variants::default();
        if self.is_hopeless(base) {
            return variants;
        }
        let Some(level) = self.split(base, Goal::Fastest { room_bytes: f64::INFINITY }) else {
            return variants;
        };
        if to_beat_ns.is_finite() && level.layout.recompute == Recompute::Off {
            variants.is_too_slow = BOUND_SLACK * level.pricing.bound_ns(&level.layout) > to_beat_ns;
            if variants.is_too_slow {
                return variants;
            }
        }
        for &recompute in self.light_recomputes() {
            let light = self.recomputing(&base.layout, recompute);
            let Some(fitting) = light.and_then(|light| self.fitting(&light)) else { continue };
            let is_level = fitting.estimate.layout.num_layer_list == level.layout.num_layer_list;
            variants.all.push(fitting);
            if is_level {
                variants.has_room = recompute == Recompute::Off;
                return variants;
            }
        }
        let on_other_split = || {
            let whole = self.fitting(&self.recomputing(&base.layout, Recompute::Full)?)?;
            self.fewest_recomputed(&whole.estimate.layout)
        };
        variants.all.extend(self.fewest_recomputed(&level.layout).or_else(on_other_split));
        if variants.all.is_empty() && base.layout.recompute != Recompute::Off {
            // One of the job's switches may allow no other recompute than this.
            variants.all.extend(self.fitting(base));
        }
        variants
    }

    /// The layout as it needs least memory, unless that is clearly more than `to_beat_bytes`.
    pub fn smallest(&self, base: &Candidate<'a>, to_beat_bytes: f64) -> Option<Weighed<'a>> {
        if self.must_exceed(base, to_beat_bytes) {
            return None;
        }
        let mut modes = [Recompute::Full, Recompute::Selective, Recompute::Off].into_iter();
        let lightest = modes.find_map(|recompute| self.recomputing(&base.layout, recompute));
        Some(self.split(lightest.as_ref().unwrap_or(base), Goal::Smallest)?.weighed())
    }

    /// The settings under which no whole layer is recomputed.
    fn light_recomputes(&self) -> &'static [Recompute] {
        let scope = &self.candidates.scope;
        // Fused attention keeps no scores for selective recompute to save.
        let keeps_scores = scope.workload.model.flash_attention == Some(false);
        match keeps_scores || !scope.space[Dimension::SelectiveRecompute].contains(false) {
            true => &[Recompute::Off, Recompute::Selective],
            false => &[Recompute::Off],
        }
    }

    fn recomputing(&self, layout: &Layout, recompute: Recompute) -> Option<Candidate<'a>> {
        let layout = Layout { recompute, ..layout.clone() };
        self.candidates.scope.space.bounds_hold(&layout).then(|| self.candidates.settle(&layout))?
    }

    /// With virtual stages, or more stages than layers, the split is the one that the rules give.
    fn has_free_split(&self, layout: &Layout) -> bool {
        layout.vpp == 1
            && (2..=self.layers()).contains(&layout.pp)
            && !self.candidates.scope.space.even_stages
    }

    /// DualPipeV needs equal chunks, and is worth more than a level split.
    fn chooses_split(&self, candidate: &Candidate) -> bool {
        self.has_free_split(&candidate.layout) && !candidate.is_folded
    }

    fn possible_splits(&self, pp: u32) -> Rc<[Vec<u32>]> {
        let rules = self.candidates.scope.rules;
        let list = || {
            let mut splits = splits_with_equal_middle(self.layers(), pp);
            let own = rules.own_layout().map(|own| own.num_layer_list.clone());
            splits.extend(own.filter(|own| own.len() == pp as usize));
            splits.retain(|split| rules.can_split(split));
            splits.into()
        };
        Rc::clone(self.possible_splits.borrow_mut().entry(pp).or_insert_with(list))
    }

    /// The layout with the split that best meets the goal, among those that the trainer can run.
    fn split(&self, given: &Candidate<'a>, goal: Goal) -> Option<Candidate<'a>> {
        let as_given = || {
            (goal.room_bytes().is_infinite() || given.peak_bytes() < goal.room_bytes()).then(|| given.clone())
        };
        if !self.chooses_split(given) {
            return as_given();
        }
        let costs = given.pricing.stages(&given.layout);
        let mut split = goal.best_split(&costs)?;
        if !self.candidates.scope.rules.can_split(&split) {
            let others = self.possible_splits(given.layout.pp);
            split = best_of(&costs, goal, others.iter().chain([&given.layout.num_layer_list]))?.clone();
        }
        match self.candidates.settle(&Layout { num_layer_list: split, ..given.layout.clone() }) {
            Some(other) if other.lost_switches > given.lost_switches => as_given().or(Some(other)),
            Some(other) => Some(other),
            None => as_given(),
        }
    }

    /// The fastest split that fits. The margin depends on the split, so the room is narrowed until one does.
    fn fitting(&self, candidate: &Candidate<'a>) -> Option<Weighed<'a>> {
        let mut room_bytes = self.room_bytes(candidate);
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
        let recomputing =
            |count: u32| self.recomputing(layout, Recompute::of_layers((count < all).then_some(count)));
        let if_fits = |candidate: Candidate<'a>| {
            let weighed =
                (candidate.peak_bytes() < self.room_bytes(&candidate)).then(|| candidate.weighed())?;
            weighed.estimate.fits(self.limit_bytes).then_some(weighed)
        };
        // All but one may do where all will not. Some switches go only with a block of recomputed layers, and
        // recomputing the last layer can cost the memory of its input and save none.
        let (mut enough, mut best) =
            (1..=all).rev().take(2).find_map(|count| Some((count, if_fits(recomputing(count)?)?)))?;
        let mut too_few = 0;
        while enough - too_few > 1 {
            let count = too_few.midpoint(enough);
            match recomputing(count).and_then(if_fits) {
                Some(weighed) => (enough, best) = (count, weighed),
                None => too_few = count,
            }
        }
        Some(best)
    }
}

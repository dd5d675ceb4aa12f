//! Chooses a layout's switches without trying every combination of them.
//!
//! Each layout is priced with the job's own switches, and with the usual ones at rising levels of thrift until it
//! has room. Only the fastest layouts are then improved one change at a time.

use std::collections::HashMap;

use profile_agent_core::job::{Layout, Switches};
use profile_agent_core::trainers::{Draft, Menu, Thrift};

use super::Found;
use super::candidates::Candidate;
use super::fitting::{Fitter, Variants};

/// A switch is worth its risk if it saves this share of a step. It is set by judgement.
const LEAST_GAIN_A_SWITCH: f64 = 0.002;
/// Switches under which a step takes this many times as long as under the best are no start for improvement.
const FAR_BEHIND: f64 = 1.15;

pub(super) struct Switcher<'s, 'a> {
    pub fitter: &'s Fitter<'s, 'a>,
    pub menu: &'s Menu,
}

/// A result, and the layout that its split and recompute were chosen from.
#[derive(Clone)]
struct Outcome {
    base: Layout,
    found: Found,
}

impl Outcome {
    fn score(&self) -> f64 {
        self.found.step_ns * (1.0 + LEAST_GAIN_A_SWITCH * self.found.layout.switches.len() as f64)
    }
}

/// A grid's best result under the usual switches.
pub(super) struct Switched {
    pub found: Found,
    /// The grid with each set of switches under which it fits.
    starts: Vec<Layout>,
}

/// What each layout came to, or None where it may not be offered or does not fit.
type Tried = HashMap<Layout, Option<Outcome>>;

impl<'a> Switcher<'_, 'a> {
    /// The best of the usual settings for a grid that the rules have settled as `draft`, unless that is
    /// slower than `to_beat_ns`.
    pub fn with_usual_switches(&self, grid: &Layout, draft: &Draft, to_beat_ns: f64) -> Option<Switched> {
        let offers = self.menu.offers(draft);
        let with =
            |switches: Switches| Layout { switches, recompute: draft.layout().recompute, ..grid.clone() };
        let mut levels = Thrift::ALL.map(|thrift| with(self.menu.usual(&offers, thrift))).to_vec();
        // With every layer recomputed, the further levels have little left to save.
        let lean = self.settle(&levels[Thrift::SwapsOptimizer as usize]);
        if lean.is_some_and(|lean| self.fitter.is_hopeless(&lean)) {
            return None;
        }
        levels.dedup();
        let own = with(grid.switches.clone());
        let own = (!levels.contains(&own)).then_some(own);

        let mut best = None;
        let mut starts = Vec::new();
        for base in levels {
            let variants = self.variants(&base, to_beat_ns);
            // Each further level saves memory at a cost in time.
            let is_last = variants.has_room || variants.is_too_slow;
            starts.extend((!variants.all.is_empty()).then(|| base.clone()));
            keep_best(&mut best, &base, variants, to_beat_ns);
            if is_last {
                break;
            }
        }
        // This makes sure that the search does no worse than one that keeps the job's switches.
        if let Some(own) = own.filter(|_| starts.is_empty() || draft.lost_switches().next().is_none()) {
            let variants = self.variants(&own, to_beat_ns);
            starts.extend((!variants.all.is_empty()).then(|| own.clone()));
            keep_best(&mut best, &own, variants, to_beat_ns);
        }
        Some(Switched { found: best?.found, starts })
    }

    /// The grid with the switches under which it needs least memory.
    pub fn leanest(&self, draft: &Draft) -> Option<Candidate<'a>> {
        let switches = self.menu.usual(&self.menu.offers(draft), Thrift::SwapsOptimizer);
        self.settle(&Layout { switches, ..draft.layout().clone() })
    }

    /// From each start that is not far behind, changes one thing at a time for as long as that gains.
    pub fn improve(&self, usual: Switched) -> Found {
        let mut tried = Tried::new();
        let mut ends = Vec::new();
        for base in &usual.starts {
            let start = self.outcome(base, &mut tried);
            if let Some(start) = start.filter(|start| start.found.step_ns < FAR_BEHIND * usual.found.step_ns)
            {
                ends.push(self.descend(start, &mut tried));
            }
        }
        let best = ends.into_iter().min_by(|a, b| a.score().total_cmp(&b.score()));
        best.map_or(usual.found, |best| best.found)
    }

    fn descend(&self, mut best: Outcome, tried: &mut Tried) -> Outcome {
        loop {
            let neighbours = self.neighbours(&best.base);
            let outcomes = neighbours.iter().filter_map(|neighbour| self.outcome(neighbour, tried));
            match outcomes.min_by(|a, b| a.score().total_cmp(&b.score())) {
                Some(better) if better.score() < best.score() => best = better,
                _ => return best,
            }
        }
    }

    fn outcome(&self, base: &Layout, tried: &mut Tried) -> Option<Outcome> {
        let try_out = || {
            let mut best = None;
            keep_best(&mut best, base, self.variants(base, f64::INFINITY), f64::INFINITY);
            best
        };
        tried.entry(base.clone()).or_insert_with(try_out).clone()
    }

    /// The layout with one group of switches at another setting, or with its no-op layers elsewhere.
    fn neighbours(&self, base: &Layout) -> Vec<Layout> {
        let scope = &self.fitter.candidates.scope;
        let plain = Layout { switches: scope.space.switches.clone(), ..base.clone() };
        let Some(draft) = scope.draft(&plain) else { return Vec::new() };
        let offers = self.menu.offers(&draft);
        // Each of these saves too little alone to spare a layer its recompute, or the optimizer its swap.
        let with_level = |switches: &Switches, thrift| self.menu.with_level(switches, &offers, thrift);
        let unswapped = with_level(&self.menu.usual(&offers, Thrift::Fastest), Thrift::RecomputesCheapParts);
        let together = [
            with_level(&base.switches, Thrift::RecomputesCheapParts),
            with_level(&unswapped, Thrift::SwapsAttention),
            unswapped,
        ];
        let mut neighbours = together.map(|switches| Layout { switches, ..base.clone() }).to_vec();
        for offer in offers {
            for switches in [self.menu.with(&base.switches, offer), self.menu.without(&base.switches, offer)]
            {
                neighbours.push(Layout { switches, ..base.clone() });
            }
        }
        if base.vpp > 1 || draft.is_folded() {
            let layers = scope.workload.model.num_layers.unwrap_or(0);
            for num_layer_list in places_for_noop_layers(layers, draft.noop_layers(), base.pp) {
                neighbours.push(Layout { num_layer_list, ..base.clone() });
            }
        }
        neighbours
    }

    fn settle(&self, layout: &Layout) -> Option<Candidate<'a>> {
        self.fitter.candidates.settle(layout)
    }

    fn variants(&self, base: &Layout, to_beat_ns: f64) -> Variants<'a> {
        self.settle(base).map(|candidate| self.fitter.variants(&candidate, to_beat_ns)).unwrap_or_default()
    }
}

/// Replaces `best` where one of a layout's variants does better.
fn keep_best(best: &mut Option<Outcome>, base: &Layout, variants: Variants, to_beat_ns: f64) {
    for variant in variants.all {
        let best_score = best.as_ref().map_or(f64::INFINITY, Outcome::score);
        if variant.may_reach(to_beat_ns.min(best_score)) {
            let outcome = Outcome { base: base.clone(), found: variant.timed() };
            if outcome.score() < best_score {
                *best = Some(outcome);
            }
        }
    }
}

/// The real layers of each stage, for the sensible ways to place `noop` layers on equal stages. The first stage
/// holds the embedding and most activations, and the last the loss, so the ends get them.
fn places_for_noop_layers(layers: u32, noop: u32, stages: u32) -> Vec<Vec<u32>> {
    let (slots, last) = ((layers + noop) / stages, stages as usize - 1);
    let mut lists = Vec::new();
    if noop == 0 || stages < 2 {
        return lists;
    }
    for at_start in 0..=noop {
        let at_end = noop - at_start;
        if at_start.max(at_end) <= slots {
            let mut on_the_ends = vec![slots; stages as usize];
            on_the_ends[0] -= at_start;
            on_the_ends[last] -= at_end;
            lists.push(on_the_ends);
        }
        if noop <= stages {
            let has_one = |stage: u32| stage < at_start || stage >= stages - at_end;
            lists.push((0..stages).map(|stage| slots - u32::from(has_one(stage))).collect());
        }
    }
    lists
}

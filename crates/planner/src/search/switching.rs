//! Chooses a layout's switches without trying every combination of them.
//!
//! Each layout is priced with the job's own switches, and with the usual ones at rising levels of thrift until it
//! has room. Only the fastest layouts are then improved one change at a time.

use profile_agent_core::job::{Layout, Switches};
use profile_agent_core::trainers::{Draft, Menu, Thrift};

use super::Found;
use super::candidates::Candidate;
use super::fitting::{Fitter, Variants};

/// A switch is worth its risk if it saves this share of a step. It is set by judgement.
const LEAST_GAIN_A_SWITCH: f64 = 0.002;
/// Improvement nearly always ends in the second round.
const MAX_ROUNDS: usize = 4;

pub(super) struct Switcher<'s, 'a> {
    pub fitter: &'s Fitter<'s, 'a>,
    pub menu: &'s Menu,
}

/// A layout's best result so far, and the layout that its split and recompute were chosen from.
pub(super) struct Switched {
    pub base: Layout,
    pub found: Found,
}

impl Switched {
    fn score(&self) -> f64 {
        self.found.step_ns * (1.0 + LEAST_GAIN_A_SWITCH * self.found.layout.switches.len() as f64)
    }
}

impl<'a> Switcher<'_, 'a> {
    /// The best of the usual settings for a grid that the rules have settled as `draft`, unless that is
    /// slower than `to_beat_ns`.
    pub fn with_usual_switches(&self, grid: &Layout, draft: &Draft, to_beat_ns: f64) -> Option<Switched> {
        let offers = self.menu.offers(draft);
        let with = |switches: &Switches| Layout {
            switches: switches.clone(),
            recompute: draft.layout().recompute,
            ..grid.clone()
        };
        // With every layer recomputed, the further levels have little left to save.
        let lean = self.settle(&with(&self.menu.usual(&offers, Thrift::SwapsOptimizer)));
        if lean.is_some_and(|lean| self.fitter.is_hopeless(&lean)) {
            return None;
        }
        let mut best = None;
        let mut tried = Vec::new();
        for thrift in Thrift::ALL {
            let switches = self.menu.usual(&offers, thrift);
            if tried.contains(&switches) {
                continue;
            }
            let has_room = self.try_out(with(&switches), to_beat_ns, &mut best);
            tried.push(switches);
            if has_room {
                break;
            }
        }
        let is_new = !tried.contains(&grid.switches);
        if is_new && (best.is_none() || draft.lost_switches().next().is_none()) {
            self.try_out(with(&grid.switches), to_beat_ns, &mut best);
        }
        best
    }

    /// The grid with the switches under which it needs least memory.
    pub fn leanest(&self, draft: &Draft) -> Option<Candidate<'a>> {
        let switches = self.menu.usual(&self.menu.offers(draft), Thrift::SwapsOptimizer);
        self.settle(&Layout { switches, ..draft.layout().clone() })
    }

    /// Changes one group of switches, or the places of the no-op layers, for as long as that gains.
    pub fn improve(&self, start: Switched) -> Found {
        let mut tried = vec![start.base.clone()];
        let mut best = Some(start);
        for _ in 0..MAX_ROUNDS {
            let known = tried.len();
            let from = best.as_ref().map(|best| best.base.clone()).unwrap_or_default();
            for neighbour in self.neighbours(&from) {
                if !tried.contains(&neighbour) {
                    self.try_out(neighbour.clone(), f64::INFINITY, &mut best);
                    tried.push(neighbour);
                }
            }
            if tried.len() == known {
                break;
            }
        }
        best.expect("a result is only ever replaced by a better one").found
    }

    fn neighbours(&self, base: &Layout) -> Vec<Layout> {
        let scope = &self.fitter.candidates.scope;
        let plain = Layout { switches: scope.space.switches.clone(), ..base.clone() };
        let Some(draft) = scope.draft(&plain) else { return Vec::new() };
        let mut neighbours = Vec::new();
        for offer in self.menu.offers(&draft) {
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

    /// Replaces `best` where the layout does better. Returns whether the layout has memory to spare.
    fn try_out(&self, base: Layout, to_beat_ns: f64, best: &mut Option<Switched>) -> bool {
        let Some(candidate) = self.settle(&base) else { return false };
        let Variants { all, has_room } = self.fitter.variants(&candidate);
        for variant in all {
            let best_score = best.as_ref().map_or(f64::INFINITY, Switched::score);
            if variant.may_reach(to_beat_ns.min(best_score)) {
                let result = Switched { base: base.clone(), found: variant.timed() };
                if result.score() < best_score {
                    *best = Some(result);
                }
            }
        }
        has_room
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

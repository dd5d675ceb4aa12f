//! The search over every dimension, under the `full` cost model.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use profile_agent_core::job::{Dimension, Layout, Recompute, Workload, divisors, even_split};

use super::{Allowed, Found, Outcome, Space, fastest_split, smallest_split};
use crate::cost::{BlockShape, CostModel, Estimate, FullModel, Pricing, Refusal};

/// Unless the user asks for more: the largest micro-batch, and the fewest tokens of a sequence on a device.
const MAX_MICRO_BATCH: u32 = 64;
const MIN_CONTEXT_TOKENS: u32 = 1024;
/// Before splits and recompute.
const MAX_LAYOUTS: usize = 200_000;
/// Illegal layouts count against that limit too, this many as one.
const TRIES_A_LAYOUT: usize = 5;
/// A level pipeline is not quite the fastest one: with few micro-batches, a stage's load is partly
/// hidden, and measured runs correct recomputing layouts differently.
const BOUND_SLACK: f64 = 0.85;

/// The `top` fastest layouts that fit and pass the trainers' start-up checks; there may be more.
///
/// A layout recomputes only where that makes it fit or frees its split, and then as few layers as will do.
pub fn search_full(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    top: usize,
) -> Result<Outcome, Refusal> {
    let search = Search { model, workload, space, limit_bytes };
    let node = workload.cluster.devices_per_node;
    let widest = model.measured_shapes().map(|shape| shape.tp()).fold(node, u32::max);
    let outcome = search.run(widest, top)?;
    // Tensor parallelism across nodes is slow, and so the last resort.
    match outcome.results.is_empty() && widest < workload.cluster.devices {
        true => search.run(workload.cluster.devices, top),
        false => Ok(outcome),
    }
}

fn within_limit(layouts: usize) -> Result<(), Refusal> {
    match layouts <= MAX_LAYOUTS {
        true => Ok(()),
        false => Err(Refusal::Unknown(format!(
            "this search has over {MAX_LAYOUTS} layouts, which is the limit: bound some dimensions, \
             as with --vpp 1-4 or --micro-batch-size 1-4"
        ))),
    }
}

struct Search<'a> {
    model: &'a FullModel,
    workload: &'a Workload,
    space: &'a Space,
    limit_bytes: f64,
}

fn found(estimate: &Estimate) -> Found {
    Found {
        layout: estimate.layout.clone(),
        step_ns: estimate.step_ns(),
        memory_bytes: estimate.memory_bytes(),
    }
}

impl Search<'_> {
    fn run(&self, widest: u32, top: usize) -> Result<Outcome, Refusal> {
        let layouts = self.layouts(widest)?;
        let mut pricings = BTreeMap::new();
        let mut queue = Vec::with_capacity(layouts.len());
        for layout in &layouts {
            let shape = BlockShape::of(layout);
            let pricing = match pricings.entry(shape) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.model.pricing(self.workload, layout)?),
            };
            queue.push((
                BOUND_SLACK * pricing.least_step_ns(layout) * pricing.time_correction(layout),
                layout,
            ));
        }
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));

        let mut results = self.already_run();
        let mut offered: BTreeSet<_> = results.iter().map(|result| result.layout.clone()).collect();
        // The bits of the `top` best times, which sort as the times do.
        let mut best = BinaryHeap::new();
        for (bound_ns, layout) in queue {
            let to_beat_ns =
                best.peek().filter(|_| best.len() >= top).map_or(f64::INFINITY, |&bits| f64::from_bits(bits));
            if to_beat_ns < bound_ns {
                break;
            }
            let pricing = &pricings[&BlockShape::of(layout)];
            for mut estimate in self.variants(pricing, layout) {
                let may_place = to_beat_ns.is_infinite() || pricing.bound_ns(&estimate.layout) <= to_beat_ns;
                if may_place && offered.insert(estimate.layout.clone()) {
                    pricing.add_time(&mut estimate);
                    best.push(estimate.step_ns().to_bits());
                    results.push(found(&estimate));
                }
            }
            while best.len() > top {
                best.pop();
            }
        }
        Ok(Outcome::new(results, || self.closest(&layouts, &pricings)))
    }

    /// A layout that ran is offered as it ran, whatever split the formulas would choose.
    fn already_run(&self) -> Vec<Found> {
        let layouts = self.model.layouts_run(self.workload).into_iter();
        let legal = layouts
            .filter(|layout| self.space.contains(layout) && self.workload.check_startup(layout).is_ok());
        let estimates = legal.filter_map(|layout| self.model.estimate(self.workload, &layout).ok());
        estimates
            .filter(|estimate| estimate.fits(self.limit_bytes))
            .map(|estimate| found(&estimate))
            .collect()
    }

    /// Every legal layout in the space, without recompute or a split.
    fn layouts(&self, widest: u32) -> Result<Vec<Layout>, Refusal> {
        let (workload, space, model) = (self.workload, self.space, &self.workload.model);
        let (devices, layers) = (workload.cluster.devices, model.num_layers.unwrap_or(0));
        // Our own bounds give way to the user's.
        let sizes = |allowed: &Allowed, whole: u32, usual: u32| -> Vec<u32> {
            divisors(whole, if allowed.is_any() { usual } else { whole })
                .filter(|&size| allowed.contains(size))
                .collect()
        };
        let longest = (model.seq_length.unwrap_or(0) / MIN_CONTEXT_TOKENS).max(1);
        let batches = sizes(&space[Dimension::Mbs], workload.global_batch_size, MAX_MICRO_BATCH);
        let experts = sizes(&space[Dimension::Ep], model.num_experts.unwrap_or(1).max(1), devices);
        let mut grids = Vec::new();
        for tp in sizes(&space[Dimension::Tp], devices, widest) {
            for cp in sizes(&space[Dimension::Cp], devices / tp, longest) {
                for pp in sizes(&space[Dimension::Pp], devices / (tp * cp), layers) {
                    let depths = if pp > 1 && layers % pp == 0 { layers / pp } else { 1 };
                    for vpp in sizes(&space[Dimension::Vpp], depths, depths) {
                        grids.push(workload.fill(Layout { tp, cp, pp, vpp, ..Layout::default() }));
                    }
                }
                within_limit(grids.len())?;
            }
        }
        let (mut layouts, mut tried) = (Vec::new(), 0);
        for grid in grids.into_iter().filter(|grid| space[Dimension::Dp].contains(grid.dp)) {
            let divides = |mbs: &u32| workload.global_batch_size.is_multiple_of(mbs.saturating_mul(grid.dp));
            let batches: Vec<_> = batches.iter().copied().filter(divides).collect();
            let sharding_helps = grid.dp * grid.cp > 1
                || !space[Dimension::DistOpt].contains(false)
                || workload.switches.has("--swap-optimizer");
            for (sp, dist_opt) in [(false, false), (false, true), (true, false), (true, true)] {
                let wanted =
                    space[Dimension::Sp].contains(sp) && space[Dimension::DistOpt].contains(dist_opt);
                if !wanted || (sp && grid.tp == 1) || (dist_opt && !sharding_helps) {
                    continue;
                }
                tried += batches.len() * experts.len();
                within_limit(layouts.len().max(tried / TRIES_A_LAYOUT))?;
                for &mbs in &batches {
                    let all = experts.iter().map(|&ep| Layout { sp, dist_opt, mbs, ep, ..grid.clone() });
                    layouts.extend(all.filter(|layout| workload.check_startup(layout).is_ok()));
                }
            }
        }
        Ok(layouts)
    }

    /// The splits and recompute settings of a layout that fit, with their memory estimated.
    fn variants(&self, pricing: &Pricing, base: &Layout) -> Vec<Estimate> {
        let (space, mut variants) = (self.space, Vec::new());
        let whole = Layout { recompute: Recompute::Full, ..base.clone() };
        let Some(level) = self.split(pricing, base, f64::INFINITY) else { return variants };
        let is_level = |estimate: &Estimate| estimate.layout.num_layer_list == level.num_layer_list;
        let selective = Layout { recompute: Recompute::Selective, ..base.clone() };
        // Fused attention keeps no scores for selective recompute to save.
        let keeps_scores = self.workload.model.flash_attention == Some(false)
            || !space[Dimension::SelectiveRecompute].contains(false);
        for layout in [Some(base), keeps_scores.then_some(&selective)].into_iter().flatten() {
            if space.contains(layout) {
                variants.extend(self.fitting(pricing, layout));
                if variants.iter().any(is_level) {
                    return variants;
                }
            }
        }
        if space.contains(&whole) {
            let on_level = self.fewest_recomputed(pricing, Layout { recompute: Recompute::Full, ..level });
            variants.extend(
                on_level.or_else(|| self.fewest_recomputed(pricing, self.fitting(pricing, &whole)?.layout)),
            );
        }
        variants
    }

    /// The layout with its fastest split under a limit on the allocator's peak.
    fn split(&self, pricing: &Pricing, layout: &Layout, room_bytes: f64) -> Option<Layout> {
        let (costs, layers) = (pricing.stages(layout), self.workload.model.num_layers?);
        let num_layer_list = match layout.vpp > 1 || self.space.even_stages {
            true if layers % layout.pp != 0 => return None,
            true => (room_bytes.is_infinite() || costs.peak_bytes() < room_bytes)
                .then(|| even_split(layers, layout.pp))?,
            false => fastest_split(&costs, room_bytes)?,
        };
        Some(Layout { num_layer_list, ..layout.clone() })
    }

    /// The fastest split that fits. The margin depends on the split, so the room is narrowed until one does.
    fn fitting(&self, pricing: &Pricing, layout: &Layout) -> Option<Estimate> {
        let mut room_bytes = self.limit_bytes - self.model.outside_bytes();
        for _ in 0..4 {
            let estimate = pricing.estimate_memory(&self.split(pricing, layout, room_bytes)?);
            if estimate.fits(self.limit_bytes) {
                return Some(estimate);
            }
            let peak = estimate.memory_bytes();
            room_bytes =
                peak.min((self.limit_bytes - estimate.outside_bytes) * peak / (peak + estimate.margin_bytes));
        }
        None
    }

    /// `layout` has a split, and recomputes every layer.
    fn fewest_recomputed(&self, pricing: &Pricing, layout: Layout) -> Option<Estimate> {
        let all = layout.num_layer_list.iter().max()? / layout.vpp;
        let room_bytes = self.limit_bytes - self.model.outside_bytes();
        let fitting = |count: u32| {
            let layout =
                Layout { recompute: Recompute::of_layers((count < all).then_some(count)), ..layout.clone() };
            let may_fit = pricing.stages(&layout).peak_bytes() < room_bytes;
            may_fit
                .then(|| pricing.estimate_memory(&layout))
                .filter(|estimate| estimate.fits(self.limit_bytes))
        };
        let (mut too_few, mut enough, mut best) = (0, all, fitting(all)?);
        while enough - too_few > 1 {
            let count = too_few.midpoint(enough);
            match fitting(count) {
                Some(estimate) => (enough, best) = (count, estimate),
                None => too_few = count,
            }
        }
        Some(best)
    }

    fn closest(&self, layouts: &[Layout], pricings: &BTreeMap<BlockShape, Pricing>) -> Option<Found> {
        // Memory only grows with the micro-batch, so of a layout's sizes the first will do.
        let mut seen = BTreeSet::new();
        let smallest = layouts.iter().filter(|layout| seen.insert(Layout { mbs: 0, ..(*layout).clone() }));
        let estimates = smallest.filter_map(|base| {
            let pricing = &pricings[&BlockShape::of(base)];
            let modes = [Recompute::Full, Recompute::Selective, Recompute::Off];
            let mut modes = modes.into_iter().map(|recompute| Layout { recompute, ..base.clone() });
            let layout = modes.find(|layout| self.space.contains(layout))?;
            let layout = match layout.vpp > 1 || self.space.even_stages {
                true => self.split(pricing, &layout, f64::INFINITY)?,
                false => {
                    Layout { num_layer_list: smallest_split(&pricing.stages(&layout))?, ..layout.clone() }
                }
            };
            Some((pricing, pricing.estimate_memory(&layout)))
        });
        let (pricing, mut estimate) =
            estimates.min_by(|a, b| a.1.needed_bytes().total_cmp(&b.1.needed_bytes()))?;
        pricing.add_time(&mut estimate);
        Some(found(&estimate))
    }
}

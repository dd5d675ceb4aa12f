//! The order in which a search prices its grids, and when it stops.

use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, HashMap, HashSet};

use profile_agent_core::job::{Layout, Workload};

use super::neighbourhoods::Neighbourhoods;
use crate::cost::{BlockShape, FullModel, Pricing, Refusal};

/// A level pipeline is not quite the fastest one: with few micro-batches, a stage's load is partly
/// hidden, and measured runs correct recomputing layouts differently.
pub(super) const BOUND_SLACK: f64 = 0.85;
/// A climb goes on from at least so many of the fastest grids.
const LEAST_CLIMBERS: usize = 12;
/// A grid this much slower than is wanted may still have a neighbour that is fast enough.
const CLIMB_FROM: f64 = 1.25;

/// The times of the fastest results so far.
pub(super) struct Leaders {
    /// Their bits, which sort as the times do.
    times: BinaryHeap<u64>,
    count: usize,
    slowest_ns: f64,
}

impl Leaders {
    pub fn new(count: usize, slowest_ns: f64) -> Self {
        Self { times: BinaryHeap::new(), count, slowest_ns }
    }

    fn add(&mut self, step_ns: f64) {
        self.times.push(step_ns.to_bits());
        if self.times.len() > self.count {
            self.times.pop();
        }
    }

    fn to_beat_ns(&self) -> f64 {
        let last = self.times.peek().filter(|_| self.times.len() >= self.count);
        last.map_or(f64::INFINITY, |bits| f64::from_bits(*bits)).min(self.slowest_ns)
    }
}

/// For each grid a time that its step cannot beat. The rules are not asked, since most grids are never reached.
pub(super) struct Bounds<'a> {
    model: &'a FullModel,
    /// With its fastest switches.
    job: &'a Workload,
    pricings: HashMap<BlockShape, Pricing<'a>>,
}

impl<'a> Bounds<'a> {
    pub fn new(model: &'a FullModel, job: &'a Workload) -> Self {
        Self { model, job, pricings: HashMap::new() }
    }

    fn of(&mut self, grid: &Layout) -> Result<f64, Refusal> {
        let pricing = match self.pricings.entry(BlockShape::of(grid)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                // Whole experts need no collectives of their own, and so are the fastest.
                let ideal = Layout { etp: Some(1), ..grid.clone() };
                new.insert(self.model.pricing(self.job, &ideal)?)
            }
        };
        Ok(BOUND_SLACK * pricing.least_step_ns(grid) * pricing.time_correction(grid))
    }

    /// The grids with their bounds, shortest first.
    fn sorted<'g>(&mut self, grids: Vec<&'g Layout>) -> Result<Vec<(f64, &'g Layout)>, Refusal> {
        let mut queue = Vec::with_capacity(grids.len());
        for grid in grids {
            queue.push((self.of(grid)?, grid));
        }
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(queue)
    }
}

/// Prices a grid, and gives the times of its results. It may leave out those that are slower than the time given.
pub(super) type Visit<'v> = dyn FnMut(&Layout, f64) -> Result<Vec<f64>, Refusal> + 'v;

pub(super) struct Walk<'a, 'v> {
    pub bounds: Bounds<'a>,
    pub leaders: Leaders,
    pub visit: &'v mut Visit<'v>,
}

impl Walk<'_, '_> {
    /// Visits every grid that may be among the leaders.
    pub fn through(mut self, grids: &[Layout]) -> Result<(), Refusal> {
        self.visit_all(grids.iter().collect()).map(drop)
    }

    /// Visits the leanest grid of each family, and then the neighbours of the leaders until none is faster.
    pub fn climb(mut self, grids: &[Layout], is_allowed: impl Fn(&Layout) -> bool) -> Result<(), Refusal> {
        self.leaders.count = self.leaders.count.max(LEAST_CLIMBERS);
        self.leaders.slowest_ns *= CLIMB_FROM;
        let neighbourhoods = Neighbourhoods::new(grids);
        let mut next = neighbourhoods.leanest(is_allowed);
        let mut seen = HashSet::new();
        let mut waiting = Vec::new();
        loop {
            next.retain(|grid| seen.insert(*grid));
            waiting.extend(self.visit_all(next)?);
            waiting.sort_by(|a, b| b.0.total_cmp(&a.0));
            match waiting.pop() {
                Some((step_ns, grid)) if step_ns <= self.leaders.to_beat_ns() => {
                    next = neighbourhoods.around(grid);
                }
                _ => return Ok(()),
            }
        }
    }

    /// Gives the grids that had results, each with its best time.
    fn visit_all<'g>(&mut self, grids: Vec<&'g Layout>) -> Result<Vec<(f64, &'g Layout)>, Refusal> {
        let mut timed = Vec::new();
        for (bound_ns, grid) in self.bounds.sorted(grids)? {
            let to_beat_ns = self.leaders.to_beat_ns();
            if to_beat_ns < bound_ns {
                break;
            }
            let times = (self.visit)(grid, to_beat_ns)?;
            for &step_ns in &times {
                self.leaders.add(step_ns);
            }
            timed.extend(times.into_iter().reduce(f64::min).map(|step_ns| (step_ns, grid)));
        }
        Ok(timed)
    }
}

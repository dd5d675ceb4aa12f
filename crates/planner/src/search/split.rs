//! Sharing layers between pipeline stages.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use profile_agent_core::job::even_split;

use crate::cost::{StageCosts, stage_ranges};

/// How many layers a stage of [`splits_with_equal_middle`] may be from the average. Periodic kinds of
/// layers repeat after four, so this range holds a stage of every phase.
const MIDDLE_SPREAD: u32 = 2;
const END_SPREAD: u32 = 8;

/// What a split is chosen for.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// Its slowest stage is fastest, with every stage strictly under the room.
    Fastest { room_bytes: f64 },
    /// Its fullest stage is emptiest.
    Smallest,
}

impl Goal {
    pub fn room_bytes(self) -> f64 {
        match self {
            Self::Fastest { room_bytes } => room_bytes,
            Self::Smallest => f64::INFINITY,
        }
    }

    /// None where the stage cannot take those layers.
    fn cost(self, costs: &impl StageCosts, stage: u32, layers: Range<u32>) -> Option<f64> {
        match self {
            Self::Fastest { room_bytes } => {
                let fits = room_bytes.is_infinite() || costs.memory_bytes(stage, layers.clone()) < room_bytes;
                fits.then(|| costs.time_ns(stage, layers))
            }
            Self::Smallest => Some(costs.memory_bytes(stage, layers)),
        }
    }

    pub fn best_split(self, costs: &impl StageCosts) -> Option<Vec<u32>> {
        minimize_worst(costs, |stage, layers| self.cost(costs, stage, layers))
    }
}

/// The split whose slowest stage is fastest, with every stage strictly under the limit.
pub fn fastest_split(costs: &impl StageCosts, limit_bytes: f64) -> Option<Vec<u32>> {
    Goal::Fastest { room_bytes: limit_bytes }.best_split(costs)
}

/// The split whose fullest stage is emptiest.
pub fn smallest_split(costs: &impl StageCosts) -> Option<Vec<u32>> {
    Goal::Smallest.best_split(costs)
}

/// The first of `splits` that best meets the goal.
pub(super) fn best_of<'s>(
    costs: &impl StageCosts,
    goal: Goal,
    splits: impl Iterator<Item = &'s Vec<u32>>,
) -> Option<&'s Vec<u32>> {
    let mut best = None;
    let mut least = f64::INFINITY;
    for split in splits {
        let worst = stage_ranges(split).try_fold(0.0, |worst: f64, (stage, layers)| {
            goal.cost(costs, stage, layers).filter(|cost| *cost < least).map(|cost| worst.max(cost))
        });
        if let Some(worst) = worst {
            (best, least) = (Some(split), worst);
        }
    }
    best
}

/// The splits near the even one in which only the first and the last stage differ from the rest, most
/// even first. Every trainer that has uneven stages has these. `stages` is 2 or more.
pub(super) fn splits_with_equal_middle(layers: u32, stages: u32) -> Vec<Vec<u32>> {
    let (average, middle_stages) = (layers / stages, stages - 2);
    let middles = match middle_stages {
        0 => average..=average,
        _ => average.saturating_sub(MIDDLE_SPREAD).max(1)..=average + MIDDLE_SPREAD,
    };
    let mut splits = Vec::new();
    for middle in middles {
        let at_ends = layers.saturating_sub(middle * middle_stages);
        for first in (1..at_ends).filter(|first| first.abs_diff(at_ends / 2) <= END_SPREAD) {
            let mut split = vec![middle; stages as usize];
            split[0] = first;
            split[stages as usize - 1] = at_ends - first;
            splits.push(split);
        }
    }
    splits.sort_by_key(|split| split.iter().map(|layers| layers * layers).sum::<u32>());
    splits
}

/// `cost` is never negative, and `None` where a stage cannot take those layers.
fn minimize_worst(
    costs: &impl StageCosts,
    cost: impl Fn(u32, Range<u32>) -> Option<f64>,
) -> Option<Vec<u32>> {
    let (stages, layers) = (costs.stages(), costs.layers());
    match stages {
        _ if stages > layers => None,
        1 => cost(0, 0..layers).map(|_| vec![layers]),
        _ if costs.layers_alike() => deal(stages, layers, |stage, count| cost(stage, 0..count)),
        _ => cut(stages as usize, layers as usize, cost),
    }
}

/// Gives each further layer to the stage that it leaves cheapest, which is exact for alike layers.
fn deal(stages: u32, layers: u32, cost: impl Fn(u32, u32) -> Option<f64>) -> Option<Vec<u32>> {
    // The bits of non-negative floats sort as the floats do. A tie goes to the later stage,
    // which holds fewer micro-batches.
    let offer = |stage, count| cost(stage, count).map(|cost| (Reverse(cost.to_bits()), stage));
    let mut split = vec![1; stages as usize];
    let mut offers = BinaryHeap::with_capacity(split.len());
    for stage in 0..stages {
        cost(stage, 1)?;
        offers.extend(offer(stage, 2));
    }
    for _ in stages..layers {
        let (_, stage) = offers.pop()?;
        split[stage as usize] += 1;
        offers.extend(offer(stage, split[stage as usize] + 1));
    }
    Some(split)
}

/// Where each stage starts when all from the last one on take every layer that they can.
fn earliest_starts(stages: u32, layers: u32, cost: impl Fn(u32, Range<u32>) -> Option<f64>) -> Vec<u32> {
    let mut starts = vec![layers; stages as usize + 1];
    for stage in (0..stages).rev() {
        let end = starts[stage as usize + 1];
        let possible = (0..end).rev().take_while(|&start| cost(stage, start..end).is_some());
        starts[stage as usize] = possible.last().unwrap_or(end);
    }
    starts
}

/// Dynamic programming over where each stage ends.
fn cut(stages: usize, layers: usize, cost: impl Fn(u32, Range<u32>) -> Option<f64>) -> Option<Vec<u32>> {
    // No stage of the best split costs more than the even split's worst, which leaves few places to cut.
    let even = even_split(layers as u32, stages as u32);
    let bound =
        stage_ranges(&even).map(|(stage, own)| cost(stage, own).unwrap_or(f64::INFINITY)).fold(0.0, f64::max);
    let cost = |stage, layers| cost(stage, layers).filter(|cost| *cost <= bound);
    let earliest = earliest_starts(stages as u32, layers as u32, cost);
    if earliest[0] > 0 {
        return None;
    }
    // `worst[end]` is the best worst cost of the stages so far when they hold layers `0..end`.
    let mut worst = vec![f64::INFINITY; layers + 1];
    worst[0] = 0.0;
    let mut starts = vec![vec![0; layers + 1]; stages];
    for (stage, starts) in starts.iter_mut().enumerate() {
        let mut next = vec![f64::INFINITY; layers + 1];
        let latest_end = layers - (stages - 1 - stage);
        let earliest_end = (earliest[stage + 1] as usize).max(stage + 1);
        for end in earliest_end..=latest_end {
            for start in (stage..end).rev().filter(|&start| worst[start].is_finite()) {
                match cost(stage as u32, start as u32..end as u32) {
                    Some(own) if own < next[end] => {
                        if own.max(worst[start]) < next[end] {
                            (next[end], starts[end]) = (own.max(worst[start]), start);
                        }
                    }
                    // An earlier start only costs more.
                    _ => break,
                }
            }
        }
        worst = next;
    }
    worst[layers].is_finite().then(|| {
        let mut end = layers;
        let from_last = starts.iter().rev().map(|starts| {
            let count = end - starts[end];
            end -= count;
            count as u32
        });
        let mut split: Vec<_> = from_last.collect();
        split.reverse();
        split
    })
}

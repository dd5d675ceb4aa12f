//! A model's blocks at one shape: the formulas, scaled to the blocks that were measured.

use super::architecture::Architecture;
use super::holdings::BlockHoldings;
use super::projections::DeviceShare;
use super::work::ModelWork;
use crate::cost::{Block, BlockSet, BlockShape, Layers, OperatorTimes};

/// A measured output layer with less than this share of its weights has them tied to the embedding's.
const TIED_WEIGHTS_SHARE: f64 = 0.5;
/// A measured shape counts with the inverse of its distance to this power, so the nearest ones decide.
const NEARNESS_POWER: i32 = 4;
/// A shape that would count for less than this share of the nearest one is left out.
const LEAST_WEIGHT: f64 = 0.01;
/// A doubling that brings communication counts as this many of the micro-batch size.
const SHARDING_DISTANCE: f64 = 2.0;

/// A value for each kind of block. The final norm counts with the tail.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct PerBlock<T> {
    pub head: T,
    pub layers: Layers<T>,
    pub tail: T,
}

impl<T> PerBlock<T> {
    pub fn zip<U, V>(&self, other: &PerBlock<U>, combine: impl Fn(&T, &U) -> V) -> PerBlock<V> {
        PerBlock {
            head: combine(&self.head, &other.head),
            layers: self.layers.zip(&other.layers, &combine),
            tail: combine(&self.tail, &other.tail),
        }
    }
}

impl PerBlock<Block> {
    pub fn measured(set: &BlockSet) -> Self {
        let tail = Block {
            forward_reserve_bytes: set.tail.forward_reserve_bytes,
            backward_reserve_bytes: set.tail.backward_reserve_bytes,
            ..set.norm.zip(&set.tail, |norm, tail| norm + tail)
        };
        Self { head: set.head, layers: set.layers.clone(), tail }
    }
}

/// For each of a block's figures, the measured value over the formula's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct BlockScale {
    pub forward: f64,
    pub backward: f64,
    pub weights: f64,
    pub kept: f64,
    pub working: f64,
}

impl BlockScale {
    const ONE: Self = Self { forward: 1.0, backward: 1.0, weights: 1.0, kept: 1.0, working: 1.0 };

    /// With its times moved by `share` of the way to `other`'s.
    fn times_towards(self, other: &Self, share: f64) -> Self {
        Self {
            forward: between(self.forward, other.forward, share),
            backward: between(self.backward, other.backward, share),
            ..self
        }
    }

    /// With its sizes moved by `share` of the way to `other`'s.
    fn sizes_towards(self, other: &Self, share: f64) -> Self {
        Self {
            weights: between(self.weights, other.weights, share),
            kept: between(self.kept, other.kept, share),
            working: between(self.working, other.working, share),
            ..self
        }
    }
}

fn between(from: f64, to: f64, share: f64) -> f64 {
    from + (to - from) * share
}

/// What the formulas missed at a shape that was profiled or rehearsed.
#[derive(Clone, Debug)]
pub(super) struct MeasuredShape {
    pub shape: BlockShape,
    pub scales: PerBlock<BlockScale>,
    /// A rehearsal gives sizes alone.
    pub is_timed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ScaledWork {
    pub holds: BlockHoldings,
    pub scale: BlockScale,
}

#[derive(Clone, Debug)]
pub(super) struct BlockCosts {
    pub model: Architecture,
    pub shape: BlockShape,
    pub expert_tp: u32,
    pub blocks: PerBlock<ScaledWork>,
    pub work: ModelWork,
    /// The hidden state between layers, and inside a tensor-parallel region.
    pub hidden_bytes: f64,
    pub whole_hidden_bytes: f64,
    /// Doublings between this shape and the nearest one with measured times, and with measured sizes.
    pub time_distance: f64,
    pub size_distance: f64,
    pub has_measured_sizes: bool,
    /// The gradients and optimizer state that captures show, over the formulas'. Frozen weights have none.
    pub trained_scale: f64,
    pub prediction_inputs: BlockHoldings,
}

impl BlockCosts {
    /// The formulas alone, with the operators' times where a database has them.
    pub fn new(model: Architecture, shape: BlockShape, expert_tp: u32, operators: &OperatorTimes) -> Self {
        let look_up = |kernel, calls: f64| Some(calls * operators.get(&kernel)?.ns);
        let share = DeviceShare::new(&model, shape, expert_tp);
        let unscaled = |holds| ScaledWork { holds, scale: BlockScale::ONE };
        Self {
            blocks: PerBlock {
                head: unscaled(BlockHoldings::head(&share)),
                layers: model.kinds.map(|_, &kind| unscaled(BlockHoldings::layer(&share, kind))),
                tail: unscaled(BlockHoldings::tail(&share)),
            },
            work: ModelWork::new(share, &look_up),
            hidden_bytes: share.hidden_bytes(),
            whole_hidden_bytes: share.whole_hidden_bytes(),
            time_distance: 0.0,
            size_distance: 0.0,
            has_measured_sizes: false,
            trained_scale: 1.0,
            prediction_inputs: BlockHoldings::prediction_inputs(&share),
            model,
            shape,
            expert_tp,
        }
    }

    /// What turns the formulas' figures into the measured ones, given the formulas' times for both passes. A figure
    /// of zero was not measured.
    pub fn scales_for(
        &self,
        measured: &PerBlock<Block>,
        times: &PerBlock<(f64, f64)>,
    ) -> PerBlock<BlockScale> {
        let ratio = |seen: f64, formula: f64| if seen > 0.0 && formula > 0.0 { seen / formula } else { 1.0 };
        let weight_bytes = |holds: &BlockHoldings| holds.weight_bytes(self.model.element);
        let formulas = self.blocks.zip(times, |block, times| (block.holds, *times));
        let mut scales = measured.zip(&formulas, |block, (holds, (forward_ns, backward_ns))| BlockScale {
            forward: ratio(block.forward_ns, *forward_ns),
            backward: ratio(block.backward_ns, *backward_ns),
            weights: ratio(block.weight_bytes, weight_bytes(holds)),
            kept: ratio(block.activation_bytes, holds.kept() - holds.swapped),
            working: ratio(block.reserve_bytes(), holds.working),
        });
        // A tied output layer shows no weights of its own where it shares a stage with the embedding.
        if measured.tail.weight_bytes < TIED_WEIGHTS_SHARE * weight_bytes(&self.blocks.tail.holds) {
            scales.tail.weights = 1.0;
        }
        scales
    }

    /// With what the formulas missed at the nearest of the `measured` shapes.
    pub fn scaled_to(mut self, measured: &[MeasuredShape]) -> Self {
        let all: Vec<_> = measured.iter().collect();
        let timed: Vec<_> = measured.iter().filter(|seen| seen.is_timed).collect();
        self.has_measured_sizes = !measured.is_empty();
        self.size_distance = self.take_mean(&all, BlockScale::sizes_towards);
        self.time_distance = self.take_mean(&timed, BlockScale::times_towards);
        self
    }

    /// Sets some of the scales to their mean over `measured`, weighted by nearness. A shape that was measured
    /// itself takes its own scales alone. Returns the distance to the nearest.
    fn take_mean(
        &mut self,
        measured: &[&MeasuredShape],
        towards: fn(BlockScale, &BlockScale, f64) -> BlockScale,
    ) -> f64 {
        let distances: Vec<f64> = measured.iter().map(|seen| distance(seen.shape, self.shape)).collect();
        let nearest = distances.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let mut total_weight = 0.0;
        for (seen, distance) in measured.iter().zip(distances) {
            let weight = if distance == 0.0 { 1.0 } else { (nearest / distance).powi(NEARNESS_POWER) };
            if weight > LEAST_WEIGHT {
                total_weight += weight;
                self.blocks = self.blocks.zip(&seen.scales, |own, seen| ScaledWork {
                    scale: towards(own.scale, seen, weight / total_weight),
                    ..*own
                });
            }
        }
        nearest
    }
}

/// How many doublings lie between two shapes. A switch counts as one.
fn distance(a: BlockShape, b: BlockShape) -> f64 {
    let mut sum = 0.0;
    for dimension in BlockShape::dimensions() {
        let (in_a, in_b) = (a.get(dimension), b.get(dimension));
        if dimension.about().is_toggle {
            sum += f64::from(in_a.abs_diff(in_b));
        } else {
            let doublings = (f64::from(in_a.max(1)) / f64::from(in_b.max(1))).log2().abs();
            sum += if dimension.divides_the_job() { SHARDING_DISTANCE * doublings } else { doublings };
        }
    }
    sum
}

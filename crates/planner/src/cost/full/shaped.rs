//! A model's blocks at one shape: the formulas, scaled to the blocks that were measured.

use super::architecture::Architecture;
use super::network::{Group, Network};
use super::work::{Counter, Work};
use crate::cost::{Block, BlockSet, BlockShape, Layers, OperatorTimes};

/// The share of tensor-parallel communication that overlap with the matmuls leaves exposed.
const OVERLAPPED_SHARE: f64 = 0.4;
/// The host's time for one tensor-parallel exchange, as a share of a layer's: one call among forty.
const EXCHANGE_LAUNCHES: f64 = 0.025;

/// A value for each kind of block. The final norm counts with the tail.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Blocks<T> {
    pub head: T,
    pub layers: Layers<T>,
    pub tail: T,
}

impl<T> Blocks<T> {
    pub fn zip<U, V>(&self, other: &Blocks<U>, combine: impl Fn(&T, &U) -> V) -> Blocks<V> {
        Blocks {
            head: combine(&self.head, &other.head),
            layers: self.layers.zip(&other.layers, &combine),
            tail: combine(&self.tail, &other.tail),
        }
    }
}

impl Blocks<Block> {
    pub fn measured(set: &BlockSet) -> Self {
        let tail = Block {
            forward_reserve_bytes: set.tail.forward_reserve_bytes,
            backward_reserve_bytes: set.tail.backward_reserve_bytes,
            ..set.norm.zip(&set.tail, |norm, tail| norm + tail)
        };
        Self { head: set.head, layers: set.layers.clone(), tail }
    }
}

/// Measured over formula.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scale {
    pub forward: f64,
    pub backward: f64,
    pub weights: f64,
    pub kept: f64,
    pub working: f64,
}

impl Scale {
    const ONE: Self = Self { forward: 1.0, backward: 1.0, weights: 1.0, kept: 1.0, working: 1.0 };

    /// A step of `share` from `self` towards `other`.
    fn towards(&self, other: &Self, share: f64) -> Self {
        let step = |from: f64, to: f64| from + (to - from) * share;
        Self {
            forward: step(self.forward, other.forward),
            backward: step(self.backward, other.backward),
            weights: step(self.weights, other.weights),
            kept: step(self.kept, other.kept),
            working: step(self.working, other.working),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Part {
    pub work: Work,
    pub scale: Scale,
}

/// One micro-batch through one block, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Passes {
    pub forward: f64,
    pub backward: f64,
    /// The parts of those spent in collectives.
    pub forward_collectives: f64,
    pub backward_collectives: f64,
    /// The part of forward that selective recompute repeats.
    pub attention: f64,
    /// How far the host sets the pace, from 0 to 1.
    pub host_bound: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Shaped {
    pub model: Architecture,
    pub shape: BlockShape,
    pub expert_tp: u32,
    pub parts: Blocks<Part>,
    pub hidden_bytes: f64,
    whole_hidden_bytes: f64,
    /// Doublings between this shape and the nearest measured one.
    pub distance: f64,
}

/// How many doublings lie between two shapes. Changes that bring communication count twice.
fn distance(a: BlockShape, b: BlockShape) -> f64 {
    let mut sum = 0.0;
    for dimension in BlockShape::dimensions() {
        let (in_a, in_b) = (a.get(dimension), b.get(dimension));
        if dimension.about().is_switch {
            sum += f64::from(in_a.abs_diff(in_b));
        } else {
            let doublings = (f64::from(in_a.max(1)) / f64::from(in_b.max(1))).log2().abs();
            sum += if dimension.divides_the_job() { 2.0 * doublings } else { doublings };
        }
    }
    sum
}

impl Shaped {
    /// `measured` holds the scales of the profiled shapes.
    pub fn new(
        model: Architecture,
        shape: BlockShape,
        expert_tp: u32,
        measured: &[(BlockShape, Blocks<Scale>)],
        operators: &OperatorTimes,
    ) -> Self {
        let look_up = |kernel, times: f64| Some(times * operators.get(&kernel)?.ns);
        let counter = Counter::new(&model, shape, expert_tp, &look_up);
        let part = |work| Part { work, scale: Scale::ONE };
        let mut parts = Blocks {
            head: part(counter.head()),
            layers: model.is_expert_layer.map(|_, &has_experts| part(counter.layer(has_experts))),
            tail: part(counter.tail()),
        };
        let nearest = measured.iter().map(|(seen, _)| distance(*seen, shape)).reduce(f64::min).unwrap_or(0.0);
        // A running mean, weighted steeply by nearness. A measured shape takes its own scales alone.
        let mut total = 0.0;
        for (seen, scales) in measured {
            let weight = if *seen == shape { 1.0 } else { (nearest / distance(*seen, shape)).powi(4) };
            if weight > 0.01 {
                total += weight;
                let blend = |part: &Part, seen: &Scale| Part {
                    scale: part.scale.towards(seen, weight / total),
                    ..*part
                };
                parts = parts.zip(scales, blend);
            }
        }
        let (hidden_bytes, whole_hidden_bytes) = (counter.hidden_bytes(), counter.whole_hidden_bytes());
        Self { model, shape, expert_tp, parts, hidden_bytes, whole_hidden_bytes, distance: nearest }
    }

    /// What turns the formulas' figures into the measured ones. A figure of zero was not measured.
    pub fn scales(&self, measured: &Blocks<Block>, network: &Network) -> Blocks<Scale> {
        let ratio = |seen: f64, formula: f64| if seen > 0.0 && formula > 0.0 { seen / formula } else { 1.0 };
        let formulas = self.parts.zip(&self.passes(network), |part, passes| (part.work, *passes));
        let mut scales = measured.zip(&formulas, |block, (work, passes)| Scale {
            forward: ratio(block.forward_ns, passes.forward),
            backward: ratio(block.backward_ns, passes.backward),
            weights: ratio(
                block.weight_bytes,
                (work.parameters + work.expert_parameters) * self.model.element,
            ),
            kept: ratio(block.activation_bytes, work.kept()),
            working: ratio(block.reserve_bytes(), work.working),
        });
        // A tied output layer shows no weights of its own where it shares a stage with the embedding.
        if measured.tail.weight_bytes < 0.5 * self.parts.tail.work.parameters * self.model.element {
            scales.tail.weights = 1.0;
        }
        scales
    }

    pub fn passes(&self, network: &Network) -> Blocks<Passes> {
        let ends = network.speeds.ends;
        Blocks {
            head: self.passes_of(&self.parts.head, network, ends),
            layers: self.parts.layers.map(|_, layer| self.passes_of(layer, network, 1.0)),
            tail: self.passes_of(&self.parts.tail, network, ends),
        }
    }

    fn passes_of(&self, Part { work, scale }: &Part, network: &Network, factor: f64) -> Passes {
        let (speeds, model, shape) = (network.speeds, &self.model, self.shape);
        let memory_ns = |bytes: f64| bytes / (speeds.memory_bytes * speeds.generation);
        let looked_up = |ns: [f64; 2]| ns.map(|ns| speeds.operators * ns);
        let [attention, attention_backward] = work.attention_ns.map_or_else(
            || {
                let ns = work.attention_flops / (speeds.attention_flops * speeds.generation)
                    + memory_ns(work.score_traffic);
                // A fused kernel computes the scores again.
                [ns, ns * if model.flash { 2.5 } else { 2.0 }]
            },
            looked_up,
        );
        let [products, products_backward] = looked_up(work.matmul_ns);
        let rest = (work.matmul_flops - work.looked_up_flops) / (speeds.matmul_flops * speeds.generation)
            + memory_ns(work.traffic)
            + work.launches * speeds.kernels_ns;
        // Every micro-batch adds to the gradients.
        let accumulation =
            memory_ns((work.parameters + work.expert_parameters) * 2.0 * model.options.gradient);

        let exposed = if model.options.overlap_tensor && shape.sp() { OVERLAPPED_SHARE } else { 1.0 };
        let exchange =
            exposed * network.gather_ns(self.whole_hidden_bytes, Group { size: shape.tp(), stride: 1 });
        let ulysses = Group { size: model.options.context.ulysses_size(shape.cp()), stride: shape.tp() };
        let ring = Group { size: shape.cp() / ulysses.size, stride: shape.tp() * ulysses.size };
        let ring_ns = |bytes: f64, attention: f64| match ring.size > 1 && bytes > 0.0 {
            // Each send hides behind one block of attention.
            true => {
                f64::from(ring.size - 1)
                    * (network.pass_on_ns(bytes, ring) - attention / f64::from(ring.size)).max(0.0)
            }
            false => 0.0,
        };
        let both_ways = network.all_to_all_ns(work.attention_tensors, ulysses)
            + 2.0
                * network.all_to_all_ns(work.dispatched, Group { size: shape.ep(), stride: self.expert_tp });
        let forward_collectives =
            work.forward_exchanges * exchange + both_ways + ring_ns(work.key_values, attention);
        let backward_collectives = work.backward_exchanges * exchange
            + both_ways
            + ring_ns(2.0 * work.key_values, attention_backward);

        // The host launches ahead of the device, so the slower of the two sets the pace.
        let calls = if shape.tp() > 1 { EXCHANGE_LAUNCHES * work.forward_exchanges } else { 0.0 };
        let host =
            work.launches * speeds.host_ns * (1.0 + calls + speeds.straggling * f64::from(shape.tp() - 1));
        let pace =
            |host: f64, device: f64| factor * soft_max(host, device).max(work.swapped / speeds.swap_bytes);
        let device_forward = rest + products + attention + forward_collectives;
        let device_backward =
            2.0 * rest + products_backward + accumulation + attention_backward + backward_collectives;
        let (forward, backward) =
            (scale.forward * pace(host, device_forward), scale.backward * pace(2.0 * host, device_backward));
        Passes {
            forward,
            backward,
            forward_collectives: factor * scale.forward * forward_collectives,
            backward_collectives: factor * scale.backward * backward_collectives,
            attention: forward * attention / device_forward,
            host_bound: (host / soft_max(host, device_forward)).powi(2),
        }
    }
}

/// Kernels differ in length, so host and device each hold the other up where they are nearly level.
fn soft_max(a: f64, b: f64) -> f64 {
    (a.powi(3) + b.powi(3)).cbrt()
}

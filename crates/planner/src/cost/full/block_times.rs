//! The time of one micro-batch in each block: its kernels, its exchanges, and the host that launches them.

use super::block_costs::{BlockCosts, BlockScale, PerBlock, ScaledWork};
use super::network::Network;
use super::parameters::Speeds;
use super::work::{BlockWork, CALLS_A_LAYER, Collective, Cover, Exchange, Kernels, Part};
use crate::cost::Block;

/// Fused attention's rate is stated for keys and values of 128 each, and so for this many operations a score.
const USUAL_FLOPS_A_SCORE: f64 = 512.0;

/// One micro-batch through one block, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct BlockTimes {
    pub forward: PassTime,
    pub backward: PassTime,
    /// The parts of the forward pass that can be repeated alone.
    pub attention: f64,
    pub feed_forward: f64,
    pub norms: f64,
    pub activation: f64,
    pub first_product: f64,
    /// What the job's flags repeat or offload in every layer that is not recomputed whole.
    pub modules: f64,
    /// The part of the backward pass that a schedule may put off.
    pub weight_gradients: f64,
    /// How far the host sets the pace, from 0 to 1.
    pub host_bound: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct PassTime {
    pub ns: f64,
    /// The part of that spent waiting for exchanges.
    pub exchanges: f64,
    /// The part of those that the opposite pass of another micro-batch can hide.
    pub saved_by_pairing: f64,
    /// What it takes further where its tensors go to the host, or come back.
    pub swapping: f64,
}

impl PassTime {
    fn times(self, factor: f64) -> Self {
        Self {
            ns: factor * self.ns,
            exchanges: factor * self.exchanges,
            saved_by_pairing: factor * self.saved_by_pairing,
            swapping: self.swapping,
        }
    }
}

impl BlockTimes {
    /// With what the formulas missed in measured blocks, and with the block's swap.
    fn of(self, block: &ScaledWork, factor: f64, speeds: &Speeds) -> Self {
        let (forward, backward) = (factor * block.scale.forward, factor * block.scale.backward);
        let swap_ns = block.holds.swapped / speeds.swap_bytes;
        let with_swap = |pass: PassTime| PassTime { swapping: speeds.exposed_ns(swap_ns, pass.ns), ..pass };
        Self {
            forward: with_swap(self.forward.times(forward)),
            backward: with_swap(self.backward.times(backward)),
            attention: forward * self.attention,
            feed_forward: forward * self.feed_forward,
            norms: forward * self.norms,
            activation: forward * self.activation,
            first_product: forward * self.first_product,
            modules: forward * self.modules,
            weight_gradients: backward * self.weight_gradients,
            host_bound: self.host_bound,
        }
    }
}

/// One pass through some parts of a block, before the host and the device are set against each other.
#[derive(Clone, Copy, Default)]
struct PassLoad {
    kernels_ns: f64,
    exchanges_ns: f64,
    dispatch_ns: f64,
    host_ns: f64,
}

impl PassLoad {
    fn device_ns(&self) -> f64 {
        self.kernels_ns + self.exchanges_ns
    }

    fn sum(parts: &[Self]) -> Self {
        let total = |figure: fn(&Self) -> f64| parts.iter().map(figure).sum();
        Self {
            kernels_ns: total(|part| part.kernels_ns),
            exchanges_ns: total(|part| part.exchanges_ns),
            dispatch_ns: total(|part| part.dispatch_ns),
            host_ns: total(|part| part.host_ns),
        }
    }

    /// The host launches ahead of the device, so the slower of the two sets the pace.
    fn paced(&self, opposite: &Self, speeds: &Speeds) -> PassTime {
        let ns = soft_max(self.host_ns, self.device_ns());
        let hidden_ns = self.dispatch_ns - speeds.exposed_ns(self.dispatch_ns, opposite.kernels_ns);
        let saved_by_pairing = ns - soft_max(self.host_ns, self.device_ns() - hidden_ns);
        PassTime { ns, exchanges: self.exchanges_ns, saved_by_pairing, swapping: 0.0 }
    }
}

impl BlockCosts {
    pub fn times(&self, network: &Network) -> PerBlock<BlockTimes> {
        let (speeds, work) = (network.speeds, &self.work);
        let kinds: Vec<_> = work.kinds.iter().map(|kind| self.times_of(kind, network)).collect();
        PerBlock {
            head: self.times_of(&work.head, network).of(&self.blocks.head, speeds.ends, speeds),
            layers: self.blocks.layers.zip(&work.layers, |layer, &kind| kinds[kind].of(layer, 1.0, speeds)),
            tail: self.times_of(&work.tail, network).of(&self.blocks.tail, speeds.ends, speeds),
        }
    }

    /// What turns the formulas' figures into the measured ones.
    pub fn scales(&self, measured: &PerBlock<Block>, network: &Network) -> PerBlock<BlockScale> {
        let times = self.times(network);
        self.scales_for(measured, &times.zip(&times, |times, _| (times.forward.ns, times.backward.ns)))
    }

    fn times_of(&self, work: &BlockWork, network: &Network) -> BlockTimes {
        let speeds = network.speeds;
        let forward_parts = work.parts().map(|passes| self.load(&passes.forward, network));
        let backward_parts = work.parts().map(|passes| self.load(&passes.backward, network));
        let (forward_load, backward_load) = (PassLoad::sum(&forward_parts), PassLoad::sum(&backward_parts));
        let forward = forward_load.paced(&backward_load, speeds);
        // A part that runs again is held up by the host as much as the whole pass was.
        let stretch = forward.ns / forward_load.device_ns().max(f64::MIN_POSITIVE);
        let [_, core, feed_forward] = forward_parts;
        let repeated_ns = if work.repeats_feed_forward { feed_forward.device_ns() } else { 0.0 };
        let offload_ns = speeds.exposed_ns(work.offloaded_bytes / speeds.swap_bytes, forward.ns);
        BlockTimes {
            modules: stretch * (speeds.kernels_ns(&work.modules_again) + repeated_ns) + 2.0 * offload_ns,
            forward,
            backward: backward_load.paced(&forward_load, speeds),
            attention: stretch * core.device_ns(),
            feed_forward: stretch * feed_forward.device_ns(),
            norms: stretch * speeds.kernels_ns(&work.norms_again),
            activation: stretch * speeds.kernels_ns(&work.activation_again),
            first_product: stretch * speeds.kernels_ns(&work.first_product_again),
            weight_gradients: work
                .parts()
                .iter()
                .map(|passes| speeds.kernels_ns(&passes.weight_gradients))
                .sum(),
            host_bound: (forward_load.host_ns / forward.ns.max(f64::MIN_POSITIVE)).powi(2),
        }
    }

    fn load(&self, part: &Part, network: &Network) -> PassLoad {
        let speeds = network.speeds;
        let waiting_for_peers = 1.0 + speeds.straggling * f64::from(self.shape.tp() - 1);
        let call_ns = waiting_for_peers * speeds.host_ns / CALLS_A_LAYER;
        let mut load = PassLoad {
            kernels_ns: speeds.kernels_ns(&part.kernels)
                + speeds.awaiting * part.kernels.awaited_calls * call_ns,
            host_ns: part.kernels.calls * call_ns,
            ..PassLoad::default()
        };
        for exchange in &part.exchanges {
            let ns = exposed_ns(exchange, network);
            load.exchanges_ns += ns;
            if exchange.is_dispatch {
                load.dispatch_ns += ns;
            }
        }
        load
    }
}

impl Speeds {
    /// The device's time for some kernels.
    pub fn kernels_ns(&self, kernels: &Kernels) -> f64 {
        let products = (kernels.product_flops + self.experts * kernels.expert_flops) / self.matmul_flops;
        // The softmax costs as much for a narrow head as for a wide one.
        let softmax_flops = self.softmax * USUAL_FLOPS_A_SCORE * kernels.scores;
        let attention =
            (kernels.attention_flops + softmax_flops) / (1.0 + self.softmax) / self.attention_flops;
        let bytes = self.operands * kernels.operand_bytes
            + kernels.bytes
            + self.unfused * kernels.unfused_bytes
            + self.loss * kernels.logit_bytes;
        (products + attention) / self.generation
            + self.memory_ns(bytes)
            + self.operators * kernels.looked_up_ns
            + kernels.calls * self.starts_ns / CALLS_A_LAYER
    }

    /// What is left of a transfer of `ns` that runs beside `cover_ns` of other work. Each slows the other.
    pub fn exposed_ns(&self, ns: f64, cover_ns: f64) -> f64 {
        ns - ns.min(cover_ns) / (1.0 + self.interference)
    }
}

/// The time that the device waits for an exchange.
fn exposed_ns(exchange: &Exchange, network: &Network) -> f64 {
    let (speeds, group) = (network.speeds, exchange.group);
    let whole_ns = |parts: f64| {
        let bytes = exchange.bytes / parts;
        let one_ns = match exchange.collective {
            Collective::Gather => network.gather_ns(bytes, group),
            Collective::AllToAll => network.all_to_all_ns(bytes, group),
            Collective::PassOn => network.pass_on_ns(bytes, group),
        };
        exchange.count * parts * one_ns
    };
    match &exchange.cover {
        Cover::None => whole_ns(1.0),
        Cover::Beside(kernels) => speeds.exposed_ns(whole_ns(1.0), speeds.kernels_ns(kernels)),
        Cover::InParts(kernels, parts) => {
            // One part has nothing to run beside.
            let (ns, overlapping) = (whole_ns(*parts), 1.0 - 1.0 / parts);
            ns / parts + speeds.exposed_ns(overlapping * ns, overlapping * speeds.kernels_ns(kernels))
        }
        Cover::Fused(kernels) => {
            let ns = whole_ns(1.0);
            ns - ns.min(speeds.kernels_ns(kernels)) / (1.0 + speeds.fused_interference)
        }
    }
}

/// Kernels differ in length, so host and device each hold the other up where they are nearly level.
fn soft_max(a: f64, b: f64) -> f64 {
    (a.powi(3) + b.powi(3)).cbrt()
}

//! The time of one micro-batch in each block: its kernels, its collectives, and the host that launches them.

use super::block_costs::{BlockCosts, BlockScale, PerBlock, ScaledWork};
use super::network::{Network, RankGroup};
use super::parameters::Speeds;
use super::work::{BlockWork, PassPair};
use crate::cost::Block;

/// The share of tensor-parallel communication that overlap with the products leaves exposed. It is assumed:
/// no table that the model was shaped on has such overlap.
const EXPOSED_UNDER_OVERLAP: f64 = 0.4;
/// The host's time for one tensor-parallel exchange, as a share of a layer's: one call among forty.
const EXCHANGE_LAUNCHES: f64 = 0.025;
/// A backward pass computes the gradients of both inputs and weights, each as costly as the forward pass.
const BACKWARD_FACTOR: f64 = 2.0;
/// A fused attention kernel also computes the scores again: five products where forward has two.
const FUSED_ATTENTION_BACKWARD_FACTOR: f64 = 2.5;

/// One micro-batch through one block, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct BlockTimes {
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

impl BlockCosts {
    pub fn times(&self, network: &Network) -> PerBlock<BlockTimes> {
        let ends = network.speeds.ends;
        PerBlock {
            head: self.times_of(&self.blocks.head, network, ends),
            layers: self.blocks.layers.map(|_, layer| self.times_of(layer, network, 1.0)),
            tail: self.times_of(&self.blocks.tail, network, ends),
        }
    }

    /// What turns the formulas' figures into the measured ones.
    pub fn scales(&self, measured: &PerBlock<Block>, network: &Network) -> PerBlock<BlockScale> {
        let times = self.times(network);
        self.scales_for(measured, &times.zip(&times, |times, _| (times.forward, times.backward)))
    }

    fn times_of(
        &self,
        ScaledWork { work, holds, scale }: &ScaledWork,
        network: &Network,
        factor: f64,
    ) -> BlockTimes {
        let speeds = network.speeds;
        let attention = self.attention_ns(work, speeds);
        let others = self.other_kernels_ns(work, holds.trained_parameters(), speeds);
        let collectives = self.collectives_ns(work, network, attention);
        let device_forward = others.forward + attention.forward + collectives.forward;
        let device_backward = others.backward + attention.backward + collectives.backward;

        // The host launches ahead of the device and swaps run beside both, so the slowest sets the pace.
        let host_forward = self.launch_ns(work, speeds);
        let swap_ns = holds.swapped / speeds.swap_bytes;
        let forward_pace = soft_max(host_forward, device_forward);
        let backward_pace = soft_max(BACKWARD_FACTOR * host_forward, device_backward);
        let forward = factor * scale.forward * forward_pace.max(swap_ns);
        BlockTimes {
            forward,
            backward: factor * scale.backward * backward_pace.max(swap_ns),
            forward_collectives: factor * scale.forward * collectives.forward,
            backward_collectives: factor * scale.backward * collectives.backward,
            attention: forward * attention.forward / device_forward,
            host_bound: (host_forward / forward_pace).powi(2),
        }
    }

    fn attention_ns(&self, work: &BlockWork, speeds: &Speeds) -> PassPair {
        if let Some(looked_up) = work.attention_ns {
            return looked_up.times(speeds.operators);
        }
        let arithmetic = work.attention_flops / (speeds.attention_flops * speeds.generation);
        let forward = arithmetic + speeds.memory_ns(work.score_traffic);
        let backward_factor =
            if self.model.flash { FUSED_ATTENTION_BACKWARD_FACTOR } else { BACKWARD_FACTOR };
        PassPair { forward, backward: backward_factor * forward }
    }

    /// The products, and all that only moves memory.
    fn other_kernels_ns(&self, work: &BlockWork, trained: f64, speeds: &Speeds) -> PassPair {
        let looked_up = work.matmul_ns.times(speeds.operators);
        let products = (work.matmul_flops - work.looked_up_flops) / (speeds.matmul_flops * speeds.generation);
        let by_formula = products + speeds.memory_ns(work.traffic) + work.launches * speeds.kernels_ns;
        // Every micro-batch reads the gradients, adds to them and writes them back.
        let accumulation = speeds.memory_ns(2.0 * trained * self.model.options.gradient);
        PassPair {
            forward: by_formula + looked_up.forward,
            backward: BACKWARD_FACTOR * by_formula + looked_up.backward + accumulation,
        }
    }

    /// What stays exposed of tensor, context and expert communication.
    fn collectives_ns(&self, work: &BlockWork, network: &Network, attention: PassPair) -> PassPair {
        let (shape, options) = (self.shape, &self.model.options);
        let tensor = RankGroup { size: shape.tp(), stride: 1 };
        let ulysses = RankGroup { size: options.context.ulysses_size(shape.cp()), stride: shape.tp() };
        let ring = RankGroup { size: shape.cp() / ulysses.size, stride: shape.tp() * ulysses.size };
        let experts = RankGroup { size: shape.ep(), stride: self.expert_tp };

        let exposed = if options.overlap_tensor && shape.sp() { EXPOSED_UNDER_OVERLAP } else { 1.0 };
        let exchange = exposed * network.gather_ns(self.whole_hidden_bytes, tensor);
        let dispatch_and_combine = 2.0 * network.all_to_all_ns(work.dispatched, experts);
        let all_to_alls = network.all_to_all_ns(work.attention_tensors, ulysses) + dispatch_and_combine;
        let ring_forward = exposed_ring_ns(network, ring, work.key_values, attention.forward);
        // Backward, the gradients of the keys and values travel with them.
        let ring_backward = exposed_ring_ns(network, ring, 2.0 * work.key_values, attention.backward);
        PassPair {
            forward: work.forward_exchanges * exchange + all_to_alls + ring_forward,
            backward: work.backward_exchanges * exchange + all_to_alls + ring_backward,
        }
    }

    /// The host's time to launch a block's forward pass.
    fn launch_ns(&self, work: &BlockWork, speeds: &Speeds) -> f64 {
        let tp = self.shape.tp();
        let exchanges = if tp > 1 { EXCHANGE_LAUNCHES * work.forward_exchanges } else { 0.0 };
        let waiting_for_peers = speeds.straggling * f64::from(tp - 1);
        work.launches * speeds.host_ns * (1.0 + exchanges + waiting_for_peers)
    }
}

/// Ring attention sends `bytes` on at each hop, and each send hides behind one block of the attention.
fn exposed_ring_ns(network: &Network, ring: RankGroup, bytes: f64, attention_ns: f64) -> f64 {
    if ring.size <= 1 || bytes <= 0.0 {
        return 0.0;
    }
    let block_ns = attention_ns / f64::from(ring.size);
    f64::from(ring.size - 1) * (network.pass_on_ns(bytes, ring) - block_ns).max(0.0)
}

/// Kernels differ in length, so host and device each hold the other up where they are nearly level.
fn soft_max(a: f64, b: f64) -> f64 {
    (a.powi(3) + b.powi(3)).cbrt()
}

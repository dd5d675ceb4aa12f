//! The MLP, or the experts and the exchanges that bring them their tokens.

use super::linear::Products;
use super::{BlockWork, Collective, Cover, Exchange, Kernels, Passes, WorkCounter};
use crate::cost::full::architecture::Experts;
use crate::cost::full::implementation::Dispatcher;
use crate::cost::full::network::RankGroup;
use crate::cost::full::options::ZeroMemory;
use crate::cost::full::projections::Projection;
use crate::cost::full::role::Role;

const ACTIVATION_CALLS: f64 = 2.0;
/// An unfused gate writes each of its further tensors, and reads it again.
const UNFUSED_GATE_TOUCHES: f64 = 2.0;
/// The router's softmax, top-k, auxiliary loss and counts, over a tensor of a few bytes a token and expert.
const ROUTER_CALLS: f64 = 35.0;
const ROUTER_BYTES: f64 = 100.0;
/// The dispatched tokens are sorted by rank and by expert, and both are undone.
const DISPATCH_TOUCHES: f64 = 8.0;
const DISPATCH_CALLS: f64 = 20.0;
/// Unfused, they are also weighed on their own, and added into a tensor of zeros.
const UNFUSED_DISPATCH_TOUCHES: f64 = 8.0;
const UNFUSED_DISPATCH_CALLS: f64 = 12.0;
/// The host must read each expert's count before it can launch their work, so the device runs dry.
const AWAITED_CALLS: f64 = 20.0;

/// What runs in an expert layer that the dispatch does not depend on.
#[derive(Clone, Copy)]
struct Independent {
    shared: Products,
    expert_weight_gradients: Kernels,
}

impl WorkCounter<'_> {
    pub(super) fn feed_forward(&self, work: &mut BlockWork, layers: &[Projection]) {
        let (routed, others): (Vec<Projection>, Vec<_>) =
            layers.iter().partition(|layer| layer.role.is_routed());
        let (routers, dense): (Vec<Projection>, Vec<_>) =
            others.iter().partition(|layer| layer.role == Role::Router);
        let recomputed = self.model.saving.recomputed;
        for last in layers.iter().filter(|layer| matches!(layer.role, Role::MlpOut | Role::ExpertOut)) {
            let activation = self.activation(last);
            work.feed_forward.add_elementwise(activation);
            work.activation_again += activation;
            if recomputed.expert_activations && last.role.is_routed() {
                work.modules_again += activation;
            }
        }
        work.repeats_feed_forward =
            if routed.is_empty() { recomputed.dense_mlp } else { recomputed.expert_layer };
        let mut shared = Products::default();
        if !dense.is_empty() {
            shared = self.parallel_region(&mut work.feed_forward, &dense);
        }
        let Some(experts) = self.model.experts.filter(|_| !routed.is_empty()) else { return };

        for router in routers {
            work.feed_forward.add_products(self.linear(router));
            let bytes = ROUTER_BYTES * router.tokens * router.outputs;
            work.feed_forward.add_elementwise(Kernels::unfused(bytes, ROUTER_CALLS));
        }
        let mut expert_weight_gradients = Kernels::default();
        for layer in routed {
            let products = self.linear(layer);
            work.feed_forward.add_products(products);
            expert_weight_gradients += products.weight_gradient;
            if layer.role == Role::ExpertIn {
                work.first_product_again = products.forward;
            }
        }
        if self.model.options.zero_memory != ZeroMemory::Off {
            work.feed_forward.backward.kernels += std::mem::take(&mut work.activation_again);
        }
        self.dispatch(&mut work.feed_forward, experts, Independent { shared, expert_weight_gradients });
    }

    /// The activation function before an MLP's `last` linear layer.
    fn activation(&self, last: &Projection) -> Kernels {
        let bytes = last.tokens * last.inputs * self.model.element;
        let one_by_one = if self.implementation.groups_experts { 1.0 } else { last.copies };
        let fused = Kernels::moving((self.share.gates() + 1.0) * bytes, ACTIVATION_CALLS * one_by_one);
        if self.model.saving.gate_tensors == 0.0 {
            fused
        } else {
            fused
                + Kernels::unfused(
                    UNFUSED_GATE_TOUCHES * self.model.saving.gate_tensors * bytes,
                    ACTIVATION_CALLS * one_by_one,
                )
        }
    }

    fn dispatch(&self, passes: &mut Passes, experts: Experts, independent: Independent) {
        let (options, implementation) = (&self.model.options, self.implementation);
        let arrived = self.routed_bytes(experts) * self.share.expert_tp;
        let mut sorting = Kernels::moving(DISPATCH_TOUCHES * arrived, DISPATCH_CALLS);
        if !self.model.saving.fuses_permutation {
            sorting += Kernels::unfused(UNFUSED_DISPATCH_TOUCHES * arrived, UNFUSED_DISPATCH_CALLS);
        }
        passes.add_elementwise(sorting);
        passes.forward.kernels.awaited_calls += AWAITED_CALLS;

        let Independent { shared, expert_weight_gradients } = independent;
        let (mut beside_forward, mut beside_backward) = (Kernels::default(), Kernels::default());
        if options.overlap_experts || implementation.overlaps_shared_expert {
            beside_forward = shared.forward;
            beside_backward = shared.input_gradient + shared.weight_gradient;
        }
        if options.overlap_experts {
            beside_backward += expert_weight_gradients;
        }
        // Zero memory keeps no dispatched tokens, so the backward pass sorts them and sends them once more.
        let mut backward_trips = 2.0;
        if options.zero_memory != ZeroMemory::Off {
            passes.backward.kernels += sorting.times(0.5);
            backward_trips += 1.0;
        }
        let ways = self.ways_to_experts(experts);
        let all_bytes: f64 = ways.iter().map(|way| way.bytes).sum();
        for way in ways {
            let way = Exchange { is_dispatch: true, ..way };
            let beside = |kernels: Kernels| Cover::Beside(kernels.times(way.bytes / all_bytes));
            passes.forward.exchange(way.times(2.0).under(beside(beside_forward)));
            passes.backward.exchange(way.times(backward_trips).under(beside(beside_backward)));
        }
        if implementation.dispatcher == Dispatcher::AllGather && !implementation.overlaps_routing {
            // Each token's weight for every expert is gathered too, and whether it was chosen.
            let group = self.expert_ranks();
            let bytes = f64::from(group.size) * self.share.own_tokens * experts.count * self.model.element;
            passes.exchange_both_ways(Exchange::new(Collective::Gather, group, bytes).times(2.0));
        }
    }

    /// The tokens that the busiest rank receives.
    fn routed_bytes(&self, experts: Experts) -> f64 {
        self.share.routed_tokens(experts) * self.model.hidden * self.model.element
    }

    /// The ranks over which one copy of the experts is spread.
    fn expert_ranks(&self) -> RankGroup {
        RankGroup { size: (self.share.expert_ranks * self.share.expert_tp) as u32, stride: 1 }
    }

    /// The exchanges that bring the tokens to the experts. As many bring the results back.
    fn ways_to_experts(&self, experts: Experts) -> Vec<Exchange> {
        let (hidden, routed) = (self.share.hidden_bytes(), self.routed_bytes(experts));
        let inner = RankGroup { size: self.share.expert_tp as u32, stride: 1 };
        let outer = RankGroup { size: self.share.expert_ranks as u32, stride: inner.size };
        let across = Exchange::new(Collective::AllToAll, outer, routed);
        let within = Exchange::new(Collective::Gather, inner, routed * self.share.expert_tp);
        let all = self.expert_ranks();
        let mut ways = match self.implementation.dispatcher {
            Dispatcher::AllGather => {
                vec![Exchange::new(Collective::Gather, all, hidden * f64::from(all.size))]
            }
            Dispatcher::AllToAll => vec![across, within],
            Dispatcher::SequenceAllToAll => {
                vec![Exchange::new(Collective::AllToAll, inner, hidden), across, within]
            }
        };
        ways.retain(|way| way.group.size > 1);
        ways
    }
}

//! What an MLP or a layer of experts holds for one micro-batch.

use super::{Droppable, HalfLayer, weight_gradient_bytes};
use crate::cost::full::layer_kind::FeedForward;
use crate::cost::full::options::ZeroMemory;
use crate::cost::full::projections::{DeviceShare, Projection};
use crate::cost::full::role::Role;

// The copies of the dispatched tokens that MindSpeed has at once while it sorts them and undoes that.
const FUSED_SORTING_COPIES: f64 = 2.5;
const UNFUSED_SORTING_COPIES: f64 = 4.5;

/// The bytes of an MLP's inner tensors.
#[derive(Clone, Copy, Default)]
struct Inner {
    /// The first product's output.
    product: f64,
    /// What the activation function makes of it, and keeps.
    activations: f64,
    working: f64,
}

impl Inner {
    fn of(share: &DeviceShare, projections: &[Projection], first: Role, second: Role) -> Self {
        let model = share.model;
        let find = |role| projections.iter().find(|each| each.role == role);
        let Some((first, second)) = find(first).zip(find(second)) else { return Self::default() };
        let width = mean_tokens(share, second) * second.inputs * model.element;
        let is_read_again = model.options.adapters.is_none_or(|adapters| adapters.adapts(second.role));
        // MindSpeed keeps the experts' activations before and after it weights them.
        let is_weighted = second.role.is_routed() && model.saving.is_mindspeed;
        let tensors = f64::from(u8::from(is_read_again) + u8::from(is_weighted)) + model.saving.gate_tensors;
        let product = share.gates() * width;
        // Backward has the product's gradient, and then the first weight's in place of the activations.
        let working = product.max(product - width + weight_gradient_bytes(share, first.parameters()));
        Self { product, activations: tensors * width, working }
    }
}

/// The tokens at the mean load. What the busiest rank has beyond that is counted apart.
fn mean_tokens(share: &DeviceShare, projection: &Projection) -> f64 {
    match share.model.experts.filter(|_| projection.role.is_routed()) {
        Some(experts) => share.own_tokens * experts.chosen * share.expert_tp,
        None => projection.tokens,
    }
}

pub(super) fn holdings(
    share: &DeviceShare,
    kind: FeedForward,
    projections: &[Projection],
) -> (HalfLayer, Droppable) {
    let recomputed = &share.model.saving.recomputed;
    let dense = Inner::of(share, projections, Role::MlpIn, Role::MlpOut);
    let mut half = HalfLayer {
        kept_split: dense.product + dense.activations,
        working: dense.working,
        ..HalfLayer::default()
    };
    let mut droppable = Droppable { activations: dense.activations, ..Droppable::default() };
    let has_experts = kind == FeedForward::Experts;
    if has_experts {
        droppable.expert_products = dense.product;
        add_experts(share, projections, &mut half, &mut droppable);
    }
    let is_recomputed = if has_experts { recomputed.expert_layer } else { recomputed.dense_mlp };
    if is_recomputed {
        return (
            HalfLayer { working: half.kept() + half.working, ..HalfLayer::default() },
            Droppable::default(),
        );
    }
    (half, Droppable { mlp: half.kept(), ..droppable })
}

/// Adds the routed experts to `half`, which has the shared ones.
fn add_experts(
    share: &DeviceShare,
    projections: &[Projection],
    half: &mut HalfLayer,
    droppable: &mut Droppable,
) {
    let (model, saving) = (share.model, &share.model.saving);
    let routed = Inner::of(share, projections, Role::ExpertIn, Role::ExpertOut);
    let routed_layers = || projections.iter().filter(|each| each.role.is_routed());
    let arrived =
        routed_layers().next().map_or(0.0, |first| mean_tokens(share, first) * model.hidden * model.element);
    half.kept_split += routed.product + routed.activations;
    half.kept_hidden += arrived;
    droppable.activations += routed.activations;
    droppable.expert_products += routed.product;
    if saving.is_mindspeed {
        let copies = if saving.fuses_permutation { FUSED_SORTING_COPIES } else { UNFUSED_SORTING_COPIES };
        let group = share.expert_ranks * share.expert_tp;
        let gathered = if saving.gathers_tokens { 2.0 * group * share.hidden_bytes() } else { 0.0 };
        let gradients = weight_gradient_bytes(share, routed_layers().map(Projection::parameters).sum());
        half.working =
            half.working.max(copies * arrived + gathered).max(gradients + arrived + routed.product);
    } else {
        // The experts' outputs are kept too, to be weighted.
        half.kept_hidden += arrived / share.expert_tp;
        half.working += routed.product + arrived;
    }

    let mut dropped = 0.0;
    if model.options.zero_memory != ZeroMemory::Off {
        half.kept_hidden -= arrived;
        half.working += arrived;
        dropped = droppable.activations;
    } else if saving.recomputed.expert_activations {
        dropped = routed.activations;
    }
    half.kept_split -= dropped;
    half.working += dropped;
    droppable.activations -= dropped;

    let excess = model.experts.map_or(0.0, |experts| share.excess_load(experts, experts.groups));
    let routed_kept =
        if model.options.zero_memory == ZeroMemory::Off { arrived + routed.activations } else { 0.0 };
    half.uneven = excess * (routed_kept + routed.product);
    half.working *= 1.0 + excess;
}

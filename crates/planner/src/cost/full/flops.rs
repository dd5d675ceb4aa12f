//! The arithmetic that training a model takes, whatever its layout.

use profile_agent_core::job::{Layout, Workload};

use super::architecture::Architecture;
use super::layer_kind::{LayerKind, Mixer};
use super::projections::DeviceShare;
use super::work::{Passes, WorkCounter};
use crate::cost::{BlockProfile, BlockShape};

/// Attention's backward pass computes two products for each one of the forward pass.
const ATTENTION_BACKWARD_FACTOR: f64 = 2.0;

/// The floating-point operations of one step, as MFU counts them: the products and the unmasked part of attention,
/// without recompute. Frozen weights have no gradients. `None` where a size is unknown.
pub fn training_flops(workload: &Workload, profile: &BlockProfile) -> Option<f64> {
    let model = Architecture::of(workload, profile).ok()?;
    let counter =
        WorkCounter::new(DeviceShare::new(&model, BlockShape::of(&Layout::default()), 1), &|_, _| None);
    let forward_passes = if model.options.has_reference_model { 2.0 } else { 1.0 };
    let of_products =
        |passes: &Passes| forward_passes * passes.forward.kernels.flops() + passes.backward.kernels.flops();
    let of_layer = |kind: &LayerKind| {
        let work = counter.layer(*kind);
        // The count must not depend on how much of the masked part a kernel skips.
        let core = match kind.mixer {
            Mixer::Attention { window } => counter.attention_flops(counter.needed_keys(window)),
            Mixer::Sparse(indexer) => counter.attention_flops(counter.needed_keys(Some(indexer.keys))),
            _ => work.core.forward.kernels.flops(),
        };
        of_products(&work.mixer)
            + of_products(&work.feed_forward)
            + (forward_passes + ATTENTION_BACKWARD_FACTOR) * core
    };
    let output = of_products(&counter.tail().mixer);
    let predictions =
        model.prediction_layers * (of_layer(model.kinds.get(model.layers.saturating_sub(1))) + output);
    let of_sample = model.kinds.sum(0..model.layers, of_layer) + output + predictions;
    Some(of_sample * f64::from(workload.global_batch_size))
}

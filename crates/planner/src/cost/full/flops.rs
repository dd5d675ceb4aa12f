//! The arithmetic that training a model takes, whatever its layout.

use profile_agent_core::job::{Layout, Workload};

use super::architecture::Architecture;
use super::work::{BlockWork, WorkCounter};
use crate::cost::{BlockProfile, BlockShape};

/// A backward pass computes two products for each one of the forward pass.
const PASSES: f64 = 3.0;

/// The floating-point operations of one step, as MFU counts them: the products and the unmasked half of
/// attention, without recompute. `None` where a size is unknown.
pub fn training_flops(workload: &Workload, profile: &BlockProfile) -> Option<f64> {
    // Only fused attention skips the masked half, and the count must not depend on the kernel.
    let model = Architecture { flash: true, ..Architecture::of(workload, profile).ok()? };
    let counter = WorkCounter::new(&model, BlockShape::of(&Layout::default()), 1, &|_, _| None);
    let flops = |work: BlockWork| work.matmul_flops + work.attention_flops;
    let layers = model.kinds.map(|_, &kind| flops(counter.layer(kind)));
    let output = flops(counter.tail());
    let predictions = model.prediction_layers * (layers.get(model.layers.saturating_sub(1)) + output);
    let forward = layers.sum(0..model.layers, |layer| *layer) + output + predictions;
    Some(PASSES * forward * f64::from(workload.global_batch_size))
}

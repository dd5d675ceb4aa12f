//! Which operators a model's blocks call.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use profile_agent_core::job::{Layout, Workload, divisors};

use super::architecture::Architecture;
use super::projections::DeviceShare;
use super::work::{BlockWork, WorkCounter};
use crate::cost::{BlockShape, Evidence, TimedKernel};

/// No device holds the activations of a micro-batch with more tokens.
const MAX_TOKENS: f64 = (1 << 22) as f64;
/// Operators are looked up for `tp`, `cp` and micro-batch sizes up to this.
const MAX_SIZE: u32 = 1024;

/// How often one micro-batch calls each kernel on its way through the whole model.
pub(super) fn calls(model: &Architecture, shape: BlockShape) -> BTreeMap<TimedKernel, f64> {
    let calls = RefCell::new(BTreeMap::new());
    // The counter asks for the time of each kernel that it meets, which is how they are noted.
    let count = |blocks: f64, block: &dyn Fn(&WorkCounter) -> BlockWork| {
        let note = |kernel, times: f64| {
            *calls.borrow_mut().entry(kernel).or_default() += times * blocks;
            None
        };
        // No kernel of the routed experts is looked up, so their sharding does not matter.
        block(&WorkCounter::new(DeviceShare::new(model, shape, 1), &note));
    };
    count(1.0, &|counter| counter.tail());
    for (layers, &kind) in model.kinds.within(0..model.layers) {
        count(layers, &|counter| counter.layer(kind));
    }
    calls.into_inner()
}

/// The kernels of every shape that `workload` can take, and of those that the evidence has.
pub fn kernels_needed(workload: &Workload, evidence: &Evidence) -> BTreeSet<TimedKernel> {
    let mut kernels = BTreeSet::new();
    let mut add = |job: &Workload, shapes: Vec<BlockShape>| {
        let Ok(model) = Architecture::of(job, &evidence.profile) else { return };
        for shape in shapes {
            let tokens = model.sequence * f64::from(shape.mbs()) / f64::from(shape.cp());
            if f64::from(shape.tp()) <= model.heads && (1.0..=MAX_TOKENS).contains(&tokens) {
                kernels.extend(calls(&model, shape).into_keys());
            }
        }
    };
    add(workload, dense_shapes(workload));
    add(
        evidence.profiled.as_ref().unwrap_or(workload),
        evidence.profile.sets.iter().map(|set| set.shape).collect(),
    );
    for run in &evidence.runs {
        add(&run.workload, vec![BlockShape::of(&run.layout)]);
    }
    kernels
}

/// The shapes that the job can give all but its routed experts.
fn dense_shapes(workload: &Workload) -> Vec<BlockShape> {
    let devices = workload.cluster.devices;
    let batch_sizes: Vec<_> = divisors(workload.global_batch_size, MAX_SIZE).collect();
    let mut shapes = Vec::new();
    for tp in divisors(devices, MAX_SIZE) {
        for cp in divisors(devices / tp, MAX_SIZE) {
            for &mbs in &batch_sizes {
                shapes.extend(
                    [false, true].map(|sp| BlockShape::of(&Layout { tp, sp, cp, mbs, ..Layout::default() })),
                );
            }
        }
    }
    shapes
}

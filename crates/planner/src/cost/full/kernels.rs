//! Which operators a model's blocks call.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use profile_agent_core::job::{Layout, Workload, divisors};

use super::architecture::Architecture;
use super::work::Counter;
use crate::cost::{BlockShape, Evidence, Kernel};

/// No device holds the activations of a micro-batch with more tokens.
const MAX_TOKENS: f64 = (1 << 22) as f64;

/// How often one micro-batch calls each kernel on its way through the whole model.
pub(super) fn calls(model: &Architecture, shape: BlockShape) -> BTreeMap<Kernel, f64> {
    let (calls, blocks) = (RefCell::new(BTreeMap::new()), RefCell::new(1.0));
    let note = |kernel, times: f64| {
        *calls.borrow_mut().entry(kernel).or_default() += times * *blocks.borrow();
        None
    };
    let counter = Counter::new(model, shape, shape.tp(), &note);
    counter.tail();
    for (count, &has_experts) in model.is_expert_layer.within(0..model.layers) {
        blocks.replace(count);
        counter.layer(has_experts);
    }
    calls.into_inner()
}

/// The kernels of every shape that `workload` can take, and of those that the evidence has.
pub fn kernels_needed(workload: &Workload, evidence: &Evidence) -> BTreeSet<Kernel> {
    let (devices, batch) = (workload.cluster.devices, workload.global_batch_size);
    let mut kernels = BTreeSet::new();
    let mut add = |job: &Workload, shapes: &mut dyn Iterator<Item = BlockShape>| {
        let Ok(model) = Architecture::of(job, &evidence.profile) else { return };
        let is_possible = |shape: &BlockShape| {
            f64::from(shape.tp()) <= model.heads
                && (1.0..=MAX_TOKENS)
                    .contains(&(model.sequence * f64::from(shape.mbs()) / f64::from(shape.cp())))
        };
        shapes.filter(is_possible).for_each(|shape| kernels.extend(calls(&model, shape).into_keys()));
    };
    let batches: Vec<_> = divisors(batch, 1024).collect();
    let grids = divisors(devices, 1024).flat_map(|tp| divisors(devices / tp, 1024).map(move |cp| (tp, cp)));
    let mut shapes = grids.flat_map(|(tp, cp)| {
        batches.iter().flat_map(move |&mbs| {
            [false, true].map(|sp| BlockShape::of(&Layout { tp, sp, cp, mbs, ..Layout::default() }))
        })
    });
    add(workload, &mut shapes);
    add(
        evidence.profiled.as_ref().unwrap_or(workload),
        &mut evidence.profile.sets.iter().map(|set| set.shape),
    );
    for run in &evidence.runs {
        add(&run.workload, &mut [BlockShape::of(&run.layout)].into_iter());
    }
    kernels
}

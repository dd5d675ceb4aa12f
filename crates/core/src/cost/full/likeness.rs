//! How alike two runs are, and so how far what the formulas miss in one carries over to the other.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::cost::MemoryTerms;
use crate::strategy::{Layout, Workload};

/// A run's place in the space of layouts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Point {
    model: u64,
    /// Doublings of tp, cp and ep, and sp.
    sharding: [f64; 4],
    mbs: f64,
    /// Doublings of pp and vpp.
    pipeline: [f64; 2],
    /// Doublings of dp, and the distributed optimizer.
    data: [f64; 2],
    /// The share of layers recomputed, and selective recompute.
    recompute: [f64; 2],
    /// For memory: whether the stage is the first, and the last.
    ends: [bool; 2],
    /// How much of the usual scatter its figure has.
    pub weight: f64,
}

/// Weights and optimizer state can be counted, so a peak is as uncertain as the rest of it is large.
pub(super) fn memory_weight(terms: &MemoryTerms) -> f64 {
    let counted = terms.weights + terms.gradients + terms.optimizer;
    0.5 + 2.0 * (1.0 - counted / (terms.total() - terms.correction))
}

fn squared_distance<const N: usize>(a: [f64; N], b: [f64; N]) -> f64 {
    a.into_iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
}

impl Point {
    pub fn new(workload: &Workload, layout: &Layout) -> Self {
        let (log, flag) = (|size: u32| f64::from(size).log2(), |on: bool| f64::from(u8::from(on)));
        let model = &workload.model;
        let sizes =
            (model.num_layers, model.hidden_size, model.ffn_hidden_size, model.seq_length, model.num_experts);
        let chunk = f64::from(model.num_layers.unwrap_or(1)) / f64::from(layout.pp * layout.vpp);
        let share = layout.recompute_layers.map_or(1.0, |count| (f64::from(count) / chunk).min(1.0));
        Self {
            model: BuildHasherDefault::<DefaultHasher>::default().hash_one(sizes),
            sharding: [log(layout.tp), log(layout.cp), log(layout.ep), flag(layout.sp)],
            mbs: log(layout.mbs),
            pipeline: [log(layout.pp), log(layout.vpp)],
            data: [log(layout.dp), flag(layout.dist_opt)],
            recompute: [flag(layout.recompute) * share, flag(layout.selective_recompute)],
            ends: [false; 2],
            weight: 1.0,
        }
    }

    pub fn on_stage(self, is_first: bool, is_last: bool) -> Self {
        Self { ends: [is_first, is_last], ..self }
    }

    pub fn weighted(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// The product of the weights and a correlation in equal parts: the same kernels, the same sharding, and nearness in every dimension.
    pub fn likeness(&self, other: &Self) -> f64 {
        let same_model = self.model == other.model;
        let same_sharding = self.sharding == other.sharding;
        let same_kernels = same_model && same_sharding && self.mbs == other.mbs;
        let ends = self.ends.iter().zip(other.ends).filter(|(a, b)| **a != *b).count() as f64;
        let apart = squared_distance(self.sharding, other.sharding)
            + (self.mbs - other.mbs).powi(2)
            + squared_distance(self.pipeline, other.pipeline)
            + squared_distance(self.data, other.data) / 4.0
            + 4.0 * (squared_distance(self.recompute, other.recompute) + ends);
        let near = (-apart / 8.0).exp();
        let across_models = if same_model { 1.0 } else { 0.5 };
        let parts =
            f64::from(u8::from(same_kernels)) + across_models * (f64::from(u8::from(same_sharding)) + near);
        self.weight * other.weight * parts / 3.0
    }
}

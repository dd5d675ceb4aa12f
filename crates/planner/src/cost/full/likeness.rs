//! How alike two runs are, and so how far what the formulas miss in one carries over to the other.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use profile_agent_core::job::{Layout, Workload};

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
    pub spans_nodes: bool,
    /// How much of the usual scatter its figure has.
    weight: f64,
    /// The same for each part of the scatter: what runs share that have the same kernels, the same
    /// sharding, or nearness in every dimension.
    parts: [f64; 3],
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
        let share = layout.recompute.count().map_or(1.0, |count| (f64::from(count) / chunk).min(1.0));
        Self {
            model: BuildHasherDefault::<DefaultHasher>::default().hash_one(sizes),
            sharding: [log(layout.tp), log(layout.cp), log(layout.ep), flag(layout.sp)],
            mbs: log(layout.mbs),
            pipeline: [log(layout.pp), log(layout.vpp)],
            data: [log(layout.dp), flag(layout.dist_opt)],
            recompute: [flag(layout.recompute.is_whole()) * share, flag(layout.recompute.is_selective())],
            ends: [false; 2],
            spans_nodes: workload.cluster.devices > workload.cluster.devices_per_node,
            weight: 1.0,
            parts: [1.0; 3],
        }
    }

    pub fn on_stage(self, is_first: bool, is_last: bool) -> Self {
        Self { ends: [is_first, is_last], ..self }
    }

    /// For time. The formulas miss most in the kernels, and above all where the host sets their pace,
    /// since it keeps a less steady one than the device. A network that others share unsettles all parts.
    pub fn paced(self, host_bound: f64) -> Self {
        let weight = if self.spans_nodes { 1.5 } else { 1.0 };
        Self { parts: [0.7 + host_bound, 0.7, 0.6], weight, ..self }
    }

    pub fn weighted(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// The covariance of what the formulas miss in the two, in units of the usual scatter.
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
        let alike = [
            f64::from(u8::from(same_kernels)),
            across_models * f64::from(u8::from(same_sharding)),
            across_models * near,
        ];
        let sum: f64 = (0..3).map(|part| alike[part] * self.parts[part] * other.parts[part]).sum();
        self.weight * other.weight * sum / 3.0
    }
}

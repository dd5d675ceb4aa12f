//! How alike two runs are, and so how far what the formulas miss in one carries over to the other.
//!
//! The constants here were chosen by judgement, with the residuals of the measured tables in view.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use profile_agent_core::job::{Dimension, Layout, Workload};

use crate::cost::BlockShape;

/// Two layouts this many doublings apart share `exp(−½)` of what the formulas miss in nearby layouts.
const LENGTH_SCALE: f64 = 2.0;
/// Being the first stage or not, or the last, counts as this many doublings.
const END_STAGE_DISTANCE: f64 = 2.0;
/// The share of a discrepancy that carries over to another model.
const ACROSS_MODELS: f64 = 0.5;
/// A network that other jobs share multiplies the scatter of a step's time by this.
const SHARED_NETWORK_SCATTER: f64 = 1.5;
/// The parts of the scatter of times, where the device sets the pace.
const TIME_SCATTER: ScatterParts = ScatterParts { kernels: 0.7, sharding: 0.7, nearness: 0.6 };

/// Standard deviations of three independent parts of a discrepancy, as multiples of the usual one.
#[derive(Clone, Copy, Debug, PartialEq)]
struct ScatterParts {
    /// Shared by runs of one model at one block shape.
    kernels: f64,
    /// Shared by runs that shard their blocks alike, at any micro-batch size.
    sharding: f64,
    /// Shared by runs as far as they are near in every dimension.
    nearness: f64,
}

impl ScatterParts {
    const COUNT: f64 = 3.0;
}

/// A run's place in the space of layouts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LayoutPoint {
    model_hash: u64,
    /// Its block shape, whatever the micro-batch size.
    sharding: BlockShape,
    mbs: u32,
    /// For each of [`Dimension::ALL`], its distance in doublings from the plainest layout.
    coordinates: [f64; Dimension::ALL.len()],
    /// For memory: whether the stage is the first, and whether it is the last.
    ends: [bool; 2],
    pub spans_nodes: bool,
    /// How much of the usual scatter its figure has.
    scatter: f64,
    parts: ScatterParts,
}

/// How far one doubling of a size, or turning a switch on, takes a layout.
fn step_length(dimension: Dimension) -> f64 {
    match dimension {
        // These change only what happens once a step.
        Dimension::Dp | Dimension::DistOpt => 0.5,
        Dimension::Recompute | Dimension::SelectiveRecompute => 2.0,
        _ => 1.0,
    }
}

fn coordinate(workload: &Workload, layout: &Layout, dimension: Dimension) -> f64 {
    let value = f64::from(layout.get(dimension));
    let steps = match (dimension, layout.recompute.count()) {
        (Dimension::Recompute, Some(recomputed)) => {
            let chunk_layers =
                f64::from(workload.model.num_layers.unwrap_or(1)) / f64::from(layout.pp * layout.vpp);
            (f64::from(recomputed) / chunk_layers).min(1.0)
        }
        // The experts usually follow tp, which has its own coordinate.
        (Dimension::Etp, _) => (value / f64::from(layout.tp)).log2(),
        _ if dimension.about().is_toggle => value,
        _ => value.max(1.0).log2(),
    };
    steps * step_length(dimension)
}

impl LayoutPoint {
    pub fn new(workload: &Workload, layout: &Layout) -> Self {
        let model = &workload.model;
        let sizes =
            (model.num_layers, model.hidden_size, model.ffn_hidden_size, model.seq_length, model.num_experts);
        Self {
            model_hash: BuildHasherDefault::<DefaultHasher>::default().hash_one(sizes),
            sharding: BlockShape::of(layout).with(Dimension::Mbs, 1),
            mbs: layout.mbs,
            coordinates: std::array::from_fn(|index| coordinate(workload, layout, Dimension::ALL[index])),
            ends: [false; 2],
            spans_nodes: workload.cluster.devices > workload.cluster.devices_per_node,
            scatter: 1.0,
            parts: ScatterParts { kernels: 1.0, sharding: 1.0, nearness: 1.0 },
        }
    }

    /// The point of one stage's memory.
    pub fn on_stage(self, is_first: bool, is_last: bool) -> Self {
        Self { ends: [is_first, is_last], ..self }
    }

    /// The point of a step's time. The formulas miss most in the kernels, and above all where the host sets
    /// their pace (`host_bound`, from 0 to 1), since it keeps a less steady one than the device.
    pub fn for_time(self, host_bound: f64) -> Self {
        Self {
            parts: ScatterParts { kernels: TIME_SCATTER.kernels + host_bound, ..TIME_SCATTER },
            scatter: if self.spans_nodes { SHARED_NETWORK_SCATTER } else { 1.0 },
            ..self
        }
    }

    pub fn with_scatter(self, scatter: f64) -> Self {
        Self { scatter, ..self }
    }

    fn squared_distance(&self, other: &Self) -> f64 {
        let mut sum = 0.0;
        for index in 0..self.coordinates.len() {
            let difference = self.coordinates[index] - other.coordinates[index];
            sum += difference * difference;
        }
        for end in 0..self.ends.len() {
            if self.ends[end] != other.ends[end] {
                sum += END_STAGE_DISTANCE * END_STAGE_DISTANCE;
            }
        }
        sum
    }

    /// The covariance of what the formulas miss in the two, in units of the usual variance.
    pub fn covariance(&self, other: &Self) -> f64 {
        let is_same_model = self.model_hash == other.model_hash;
        let across_models = if is_same_model { 1.0 } else { ACROSS_MODELS };
        let nearness = (-self.squared_distance(other) / (2.0 * LENGTH_SCALE * LENGTH_SCALE)).exp();
        let mut shared = across_models * nearness * self.parts.nearness * other.parts.nearness;
        if self.sharding == other.sharding {
            shared += across_models * self.parts.sharding * other.parts.sharding;
            if is_same_model && self.mbs == other.mbs {
                shared += self.parts.kernels * other.parts.kernels;
            }
        }
        self.scatter * other.scatter * shared / ScatterParts::COUNT
    }
}

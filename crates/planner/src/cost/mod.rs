//! Time and memory of one layout. `docs/cost-model.md` has the formulas.

mod block_profile;
pub mod blocks;
mod estimate;
mod evidence;
mod from_runs;
mod full;
mod layers;
mod operators;
pub mod schedule;
mod shape;
mod tinker;

use std::ops::Range;

use profile_agent_core::job::{Illegal, Layout, Workload};

pub use block_profile::{Bandwidths, Block, BlockProfile, BlockSet, Collective, CollectiveCurve, Links};
pub use estimate::{
    Basis, BlockEstimate, Confidence, Estimate, MemoryTerms, Spread, StageEstimate, TimeTerms,
};
pub use evidence::{Evidence, MeasuredRun};
pub use from_runs::{block_profile, captured_hardware, evidence, workload_of};
pub use full::{
    FullModel, FullStages, Pricing, kernels_needed, training_flops, typical_outside_bytes, unmodelled_flags,
};
pub use layers::{Layers, stage_ranges};
pub use operators::{AttentionCall, Kernel, KernelTime, OperatorTimes};
pub use shape::BlockShape;
pub use tinker::TinkerModel;

/// Why a layout has no price, or a problem no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Illegal(#[from] Illegal),
    /// The layout may run, but the planner lacks what it needs to price it.
    #[error("{0}")]
    Unknown(String),
}

pub trait CostModel {
    /// Prices a layout, with its layers split as it lists them or else evenly.
    fn estimate(&self, workload: &Workload, layout: &Layout) -> Result<Estimate, Refusal>;
}

/// What a layout's stages would cost with any share of the layers. More layers never cost less.
pub trait StageCosts {
    fn stages(&self) -> u32;
    fn layers(&self) -> u32;
    /// A stage's costs depend only on how many layers it has.
    fn layers_alike(&self) -> bool;
    /// One micro-batch, forward and backward.
    fn time_ns(&self, stage: u32, layers: Range<u32>) -> f64;
    fn memory_bytes(&self, stage: u32, layers: Range<u32>) -> f64;
}

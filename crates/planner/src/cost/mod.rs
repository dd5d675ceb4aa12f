//! Time and memory of one layout. `docs/cost-model.md` has the formulas.

mod block_profile;
pub mod blocks;
mod estimate;
mod evidence;
pub mod folded;
mod from_runs;
mod full;
mod ground;
mod interface;
mod layers;
mod operators;
mod refusals;
pub mod schedule;
mod shape;
mod solo;
mod tinker;

pub use block_profile::{
    Bandwidths, Block, BlockProfile, BlockSet, CollectiveCurve, CollectiveKind, Crowding, Links,
};
pub use estimate::{
    Basis, BlockEstimate, Confidence, Estimate, MemoryTerms, Spread, StageEstimate, TimeTerms,
};
pub use evidence::{Evidence, MeasuredRun};
pub use from_runs::{block_profile, captured_hardware, evidence, ground_of, workload_of};
pub use full::{FittedRun, PublishedRun, SpeedShifts, fit_speeds};
pub use full::{
    FullModel, FullStages, Pricing, ShardCluster, ShardTraffic, kernels_needed, solo_step_ns, training_flops,
    typical_outside_bytes,
};
pub use ground::{Ground, RestsOn};
pub use interface::{CostModel, Refusal, StageCosts};
pub use layers::{Layers, stage_ranges};
pub use operators::{AttentionCall, KernelTime, OperatorTimes, TimedKernel};
pub use refusals::Refusals;
pub use shape::BlockShape;
pub use solo::SoloStep;
pub use tinker::TinkerModel;

//! The `full` cost model: formulas from the model's sizes, calibrated by whatever was measured.
//!
//! In the order of a calculation: `architecture` fills in the model's sizes, its `layer_kind`s and the job's
//! `options`, `projections` gives one device's share of them, `holdings` and `work` count what a block holds and does,
//! `block_costs` and `block_times` make bytes and times of that, `placement` puts the blocks on stages, and
//! `memory` and `time` price the stages. `calibrate` fits the `parameters` of all these, and `pricing`
//! applies the fitted `model` to layouts.

mod architecture;
mod block_costs;
mod block_times;
mod calibrate;
mod calibrated;
mod chunk_memory;
mod chunk_times;
mod covariance;
mod flops;
mod history;
mod holdings;
mod implementation;
mod in_flight;
mod kernels;
mod layer_kind;
mod machine;
mod masks;
mod matrix;
mod measured_state;
mod memory;
mod model;
mod network;
mod options;
mod outside;
mod parameters;
mod placement;
mod prepared_run;
mod pricing;
mod projections;
mod regression;
mod role;
mod saving;
mod shard_traffic;
mod solo_step;
mod speed_fit;
mod time;
mod work;

pub use flops::training_flops;
pub use kernels::kernels_needed;
pub use model::FullModel;
pub use outside::typical_outside_bytes;
pub use pricing::{FullStages, Pricing};
pub use shard_traffic::{ShardCluster, ShardTraffic};
pub use solo_step::solo_step_ns;
pub use speed_fit::{FittedRun, PublishedRun, SpeedShifts, fit_speeds};

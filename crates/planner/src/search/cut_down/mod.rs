//! Small runs that stand for a job on more devices than are at hand.

mod evidence;
mod fixed_runs;
mod same_shapes;
mod small_run;

pub use evidence::{are_cut_down, evidence_about};
pub use fixed_runs::{mindspeed_runs, tinker_run};
pub use same_shapes::cut_down;
pub use small_run::SmallRun;

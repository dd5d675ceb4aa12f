//! Prices layouts, searches them, and chooses the next run. It reads no file and prints nothing, since
//! the loaded library calls it as well as the command.
//!
//! A caller reads its inputs into [`Sources`]. These make a [`Problem`], which a [`Planner`] answers.
//! Dependencies run one way: `device`, `cost`, `search`, `note`, `problem`, `comparison`, `priced`, `planner`, and the rest.

#![forbid(unsafe_code)]

mod baseline;
mod comparison;
pub mod cost;
pub mod device;
mod explanation;
mod formula_caveats;
mod note;
mod overview;
mod planner;
mod prediction;
mod priced;
mod problem;
pub mod proposal;
mod remarks;
pub mod search;
mod shortlist;
mod sweep;

pub use baseline::Baseline;
pub use comparison::{Comparison, FlagChange, Gain, GainBasis};
pub use explanation::Explanation;
pub use note::Note;
pub use overview::{Overview, ShownLayout};
pub use planner::Planner;
pub use prediction::{TablePrediction, predict};
pub use priced::PricedLayout;
pub use problem::{
    CostModelKind, FoundOperators, JobOrigin, OperatorSource, Problem, ScriptJob, Sources, Stated,
};
pub use sweep::{MAX_SWEEP_POINTS, Sweep, SweepPoint};

//! Planning: from a user's folders, script and flags to priced layouts, and to what is shown of them.

mod bounds;
mod document;
mod explain;
mod folder;
mod operators;
pub mod page;
mod planner;
mod problem;
mod report;
mod small;
mod tables;

use profile_agent_core::units::MIB;

pub use bounds::{Bounds, dimension_option};
pub use document::{Document, Entry};
pub use explain::explain;
pub use folder::write_results;
pub use planner::Planner;
pub use problem::{CostModelName, Problem, Request, load_captures};
pub use report::{describe, details, nothing_fits, summary};
pub use small::CutDown;
pub use tables::{Calibration, settle_limit};

/// Tinker's, which leaves room on a device of 64 GiB.
pub const DEFAULT_LIMIT_BYTES: f64 = 57000.0 * MIB;

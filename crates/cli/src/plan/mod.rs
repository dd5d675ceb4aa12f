//! The command's side of planning: its options, reading what they name, and writing the results.

mod bounds;
mod document;
mod folder;
mod inputs;
mod model;
mod operators;
mod request;
mod switch_options;
mod values;

pub use bounds::{Bounds, dimension_option};
pub use document::ResultsDocument;
pub use folder::write_results;
pub use inputs::{Gathered, gather, gather_swept, load_captures, read_sources, script_job};
pub use request::{CostModelOption, Request};
pub use switch_options::SwitchOptions;
pub use values::Values;

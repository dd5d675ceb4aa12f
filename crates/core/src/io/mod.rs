//! The one way in for people's files, and the one way out for ours.

mod write;

pub use write::{DATA_MODE, write_whole};

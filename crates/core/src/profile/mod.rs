//! Captures as statistics: per module and step, per rank, and ranks merged into runs.

mod communication;
mod early_captures;
mod holders;
mod inner_loss;
pub mod levels;
mod merge;
mod module;
mod rank;
mod run;
mod stats;
pub mod timeline;

pub use communication::Communication;
pub use holders::{Holder, HolderKind, Holdings};
pub use merge::{Merged, groups, merge};
pub use module::{ModuleProfile, PassProfile};
pub use rank::{Drift, RankProfile};
pub use run::{Loaded, Run, SlowPeer, load, load_sample, same_model};
pub use stats::{Summary, median};

//! The loop of trials: propose a layout, run it under the agent, learn, and repeat.

mod answers;
mod campaign;
mod contest;
mod exhaustion;
mod logs;
pub mod node;
mod orders;
mod outcome;
mod policy;
mod progress;
mod ranking;
mod record;
mod result;
mod resume;
mod runner;
mod settings;
mod solo;
mod store;
mod supplies;
pub mod tinker;
mod verdict;
mod watch;

pub use campaign::{Budget, Campaign};
pub use outcome::judge;
pub use policy::{Method, TrialPolicy};
pub use record::TrialRecord;
pub use settings::TrialSettings;
pub use store::Store;
pub use verdict::{Source, Verdict, choices};

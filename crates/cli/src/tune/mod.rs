//! The loop of trials: propose a layout, run it under the agent, learn, and repeat.

mod answers;
mod bench;
mod campaign;
mod course;
mod logs;
pub mod node;
mod outcome;
mod result;
mod store;
pub mod tinker;
mod watch;

pub use bench::Setup;
pub use campaign::{Budget, Campaign};
pub use course::{Course, Method};

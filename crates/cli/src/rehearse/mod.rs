//! Rehearsal: the job's own trainer plays one rank at a time on a driver that computes nothing or on one device.
//!
//! [`rehearse`] takes a [`Request`] and gives a [`Verdict`]. It prints nothing.

mod budget;
mod captures;
mod command_line;
mod description;
mod display;
mod environment;
mod installation;
mod job;
mod kept;
mod lengths;
mod play;
mod progress;
mod remarks;
mod request;
mod rounds;
mod runner;
mod step_time;
mod verdict;
mod whole;

pub use description::describe;
pub use display::ProgressDisplay;
pub use installation::cache_folder;
pub use kept::rehearse_or_recall;
pub use progress::{Activity, Observer, Progress};
pub use request::{Depth, Request, Solo, Subject};
pub use verdict::{Layer, LengthSource, Stage, Verdict};
pub use whole::rehearse;

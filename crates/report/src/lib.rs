//! What people look at.

#![forbid(unsafe_code)]

mod advice;
pub mod devices;
pub mod diff;
pub mod findings;
pub mod html;
pub mod plan;
pub mod proposal;
pub mod run;
mod step_summary;
pub mod terminal;
pub mod trace;

//! What people look at.

#![forbid(unsafe_code)]

pub mod devices;
pub mod diff;
pub mod findings;
pub mod html;
pub mod memory;
pub mod plan;
pub mod proposal;
pub mod run;
pub mod terminal;
pub mod timeline;
pub mod trace;

//! What people look at.

pub mod diff;
pub mod findings;
pub mod html;
pub mod memory;
pub mod proposal;
pub mod run;
pub mod timeline;
pub mod trace;

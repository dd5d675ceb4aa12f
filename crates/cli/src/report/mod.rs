//! What people look at.

pub mod findings;
pub mod proposal;
pub mod run;

//! Starting other programs.

pub mod bandwidth;
pub mod preload;

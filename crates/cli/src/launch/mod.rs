//! Starting other programs.

pub mod preload;

//! Starting other programs.

pub mod bandwidth;
pub mod doctor;
pub mod preload;

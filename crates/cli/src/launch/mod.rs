//! Starting other programs.

pub mod bandwidth;
pub mod doctor;
pub mod family;
pub mod preload;

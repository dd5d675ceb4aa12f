//! Choosing among layouts.

pub mod next;

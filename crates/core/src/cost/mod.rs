//! Time and memory of one layout.

pub mod blocks;

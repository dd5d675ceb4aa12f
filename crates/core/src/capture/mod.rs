//! The capture file: one window of one rank. `docs/formats.md` describes the bytes.

mod records;

pub use records::*;

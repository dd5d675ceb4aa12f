//! The one way in for people's files, and the one way out for ours.

mod error;
mod json;
mod number;
mod table;
mod text;
mod write;

pub use error::InputError;
pub use json::read_json;
pub use table::{Column, Row, Table};
pub use text::{MAX_TEXT_BYTES, decode, read_text};
pub use write::{DATA_MODE, write_whole};

//! The one way in for people's files, and the one way out for ours.

mod column_names;
mod error;
mod json;
mod long_table;
mod number;
mod records;
mod table;
mod text;
mod unit_slips;
mod write;

pub use error::InputError;
pub use json::{json_error, read_json};
pub use long_table::LongTable;
pub use number::{Numbers, grouped_number};
pub use table::{Column, Row, Table};
pub use text::{MAX_TEXT_BYTES, decode, guess_encoding, printable, printable_lines, read_text};
pub use unit_slips::{UnitSlip, find_unit_slip};
pub use write::{DATA_MODE, write_whole};

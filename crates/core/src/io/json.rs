//! JSON files that people edit.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::{InputError, MAX_TEXT_BYTES, read_text};

/// Reads one JSON document. The error names line and column.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, InputError> {
    serde_json::from_str(&read_text(path, MAX_TEXT_BYTES)?).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
        InputError::new(path, cause).at_line(error.line() as u64).in_column(error.column())
    })
}

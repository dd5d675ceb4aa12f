//! JSON files that people edit.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::error::InputError;
use super::text::{MAX_TEXT_BYTES, read_text};

/// Reads one JSON document. The error names line and column.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, InputError> {
    serde_json::from_str(&read_text(path, MAX_TEXT_BYTES)?).map_err(|error| json_error(path, &error))
}

/// The parser's error, with its place in front as for every other file.
pub fn json_error(path: &Path, error: &serde_json::Error) -> InputError {
    let message = error.to_string();
    let place = format!(" at line {} column {}", error.line(), error.column());
    let cause = message.strip_suffix(&place).unwrap_or(&message);
    InputError::new(path, cause).at_line(error.line() as u64).in_column(error.column())
}

//! What is wrong with a file, and where.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// Reads as `runs.csv, line 3, column step_ms: "x" is not a number`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputError {
    pub path: PathBuf,
    pub line: Option<u64>,
    pub column: Option<String>,
    pub cause: String,
}

impl InputError {
    pub fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), line: None, column: None, cause: cause.to_string() }
    }

    pub fn at_line(self, line: u64) -> Self {
        Self { line: Some(line), ..self }
    }

    pub fn in_column(self, column: impl Display) -> Self {
        Self { column: Some(column.to_string()), ..self }
    }
}

impl Display for InputError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.path.display())?;
        if let Some(line) = self.line {
            write!(out, ", line {line}")?;
        }
        if let Some(column) = &self.column {
            write!(out, ", column {}", column.escape_debug())?;
        }
        write!(out, ": {}", self.cause)
    }
}

impl std::error::Error for InputError {}

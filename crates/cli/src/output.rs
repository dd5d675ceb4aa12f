//! Standard output and standard error. A closed pipe is an error to return, never a panic.

mod table;
mod terminal;

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use profile_agent_core::capture::EXTENSION;
use profile_agent_core::io::{DATA_MODE, write_whole};
use serde::Serialize;

pub use table::Table;
pub use terminal::{Style, unstyled};

/// Prints a result, followed by a line end.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    writeln!(out, "{text}")?;
    out.flush()
}

/// Prints the one document of a `--json` command.
pub fn print_json(document: &impl Serialize) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, document)?;
    writeln!(out)?;
    out.flush()
}

/// Writes a result whole, with its folder. A symbolic link is replaced, not followed.
pub fn write_file(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let name = path.display();
    let is_capture = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(EXTENSION));
    ensure!(!is_capture, "{name} is a capture's name: choose another");
    ensure!(!path.exists() || path.is_file(), "{name} is not a file: name a file to write");
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    Ok(write_whole(path, content, DATA_MODE)?)
}

/// Says something beside the result, on standard error.
pub fn note(text: impl Display) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "profile-agent: {text}");
}

/// A table that fits the terminal. The first `text_columns` align left, the figures right.
pub fn table(header: &[impl ToString], text_columns: usize) -> Table {
    Table::new(header, text_columns, terminal::width())
}

/// Users' text with control characters spelled out, so that it cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|c| match c.is_control() {
            true => c.escape_default().collect(),
            false => vec![c],
        })
        .collect()
}

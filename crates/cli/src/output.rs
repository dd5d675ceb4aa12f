//! Standard output and standard error. A closed pipe is an error to return, never a panic.
//!
//! Control characters are spelled out here, so that no name from a file can drive the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use profile_agent_report::terminal::styled;
use serde::Serialize;

pub use profile_agent_formats::folder::write_file;
pub use profile_agent_report::terminal::{Table, printable, table, unstyled};

/// Prints a result, followed by a line end. It keeps its styles where standard output shows colour.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut out = anstream::stdout().lock();
    out.write_all(styled(&format!("{text}\n")).as_bytes())?;
    out.flush()
}

/// Prints the one document of a `--json` command.
pub fn print_json(document: &impl Serialize) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, document)?;
    writeln!(out)?;
    out.flush()
}

/// Says something beside the result, on standard error.
pub fn note(text: impl Display) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "profile-agent: {}", unstyled(&text.to_string()));
}

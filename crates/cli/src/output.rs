//! Standard output and standard error. A closed pipe is an error to return, never a panic.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

pub use profile_agent_formats::folder::write_file;
pub use profile_agent_report::terminal::{Table, printable, table, unstyled};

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

/// Says something beside the result, on standard error.
pub fn note(text: impl Display) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "profile-agent: {text}");
}

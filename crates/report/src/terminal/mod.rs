//! What standard output can show.

mod style;
mod table;

use std::{env, io};

use textwrap::{Options, WordSeparator, WordSplitter};

pub use profile_agent_core::io::printable;
pub use style::{Style, styled, unstyled};
pub use table::Table;

/// `COLUMNS`, or the terminal's width. A pipe has none.
fn width() -> Option<usize> {
    let asked = env::var("COLUMNS").ok().and_then(|columns| columns.trim().parse().ok());
    let own = || terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| usize::from(width.0));
    asked.filter(|&columns| columns > 0).or_else(own)
}

/// A table that fits the terminal. The first `text_columns` align left, the figures right.
pub fn table(header: &[impl ToString], text_columns: usize) -> Table {
    Table::new(header, text_columns, width())
}

/// `text` after `label`, wrapped to the terminal at spaces only, so that a flag or a path stays whole.
pub fn hanging(label: &str, text: &str) -> String {
    let indent = " ".repeat(label.len());
    let options = Options::new(width().unwrap_or(usize::MAX))
        .initial_indent(label)
        .subsequent_indent(&indent)
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::fill(text, options)
}

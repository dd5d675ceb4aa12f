//! What standard output can show.

mod table;

use std::env;
use std::io::{self, IsTerminal};

pub use table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Heading,
    Bad,
    Good,
}

const RESET: &str = "\x1b[0m";

impl Style {
    const ALL: [Self; 3] = [Self::Heading, Self::Bad, Self::Good];

    fn code(self) -> &'static str {
        match self {
            Self::Heading => "\x1b[1m",
            Self::Bad => "\x1b[31m",
            Self::Good => "\x1b[32m",
        }
    }

    /// The text in this style where standard output shows colour, and otherwise as it is.
    pub fn apply(self, text: &str) -> String {
        let has_colour = io::stdout().is_terminal()
            && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && env::var_os("TERM").is_none_or(|name| name != "dumb");
        if has_colour { format!("{}{text}{RESET}", self.code()) } else { text.to_owned() }
    }
}

/// Text that was made for the terminal, for a file.
pub fn unstyled(text: &str) -> String {
    Style::ALL.iter().fold(text.replace(RESET, ""), |text, style| text.replace(style.code(), ""))
}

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

/// Users' text with control characters spelled out, so that it cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|c| match c.is_control() {
            true => c.escape_default().collect(),
            false => vec![c],
        })
        .collect()
}

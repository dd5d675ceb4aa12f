//! Splitting a table's text into rows of cells.

use csv::StringRecord;

/// What people put in front of a line to take it out.
const COMMENT_MARKS: [&str; 2] = ["#", "//"];

/// One row that holds anything, with its cells trimmed.
#[derive(Debug)]
pub(super) struct Record {
    /// Where it starts, counted from 1.
    pub line: u64,
    /// Where it starts in the text, with any blank lines before it.
    pub offset: usize,
    pub cells: StringRecord,
    /// A quote in it is not closed where a cell ends, and so has taken in other cells or lines.
    pub has_open_quote: bool,
}

pub(super) fn records(text: &str, separator: u8) -> impl Iterator<Item = Record> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let next = move || {
        let start = reader.position().clone();
        let mut cells = StringRecord::new();
        // Reading valid text from memory, with rows of any length, cannot fail.
        if !reader.read_record(&mut cells).ok()? {
            return None;
        }
        let with_blank_lines = text.get(start.byte() as usize..reader.position().byte() as usize)?;
        let written = with_blank_lines.trim_start_matches('\n');
        let line = start.line() + (with_blank_lines.len() - written.len()) as u64;
        if cells.iter().any(|cell| cell.trim().len() != cell.len()) {
            cells.trim();
        }
        let has_open_quote = has_open_quote(written, char::from(separator));
        Some(Record { line, offset: start.byte() as usize, cells, has_open_quote })
    };
    std::iter::from_fn(next).filter(|record| !record.cells.as_slice().is_empty())
}

/// The `csv` crate accepts any quoting, and has no way to report that it had to guess.
fn has_open_quote(mut written: &str, separator: char) -> bool {
    loop {
        if let Some(quoted) = written.strip_prefix('"') {
            let Some(length) = closing_quote(quoted) else { return true };
            written = &quoted[length + 1..];
            let after_quote = written.split(separator).next().unwrap_or_default();
            if !after_quote.trim().is_empty() && quoted[..length].contains([separator, '\n']) {
                return true;
            }
        }
        let Some((_, rest)) = written.split_once(separator) else { return false };
        written = rest;
    }
}

/// The place of the first quote that is not doubled.
fn closing_quote(text: &str) -> Option<usize> {
    let mut start = 0;
    loop {
        let at = start + text[start..].find('"')?;
        if !text[at + 1..].starts_with('"') {
            return Some(at);
        }
        start = at + 2;
    }
}

impl Record {
    /// Whether a cell holds a whole row, as it does between two stray quotes on different lines.
    pub fn holds_other_rows(&self, separator: u8, width: usize) -> bool {
        let separators = |cell: &str| cell.bytes().filter(|byte| *byte == separator).count();
        self.cells.iter().any(|cell| cell.contains('\n') && separators(cell) + 1 >= width.max(2))
    }

    /// The first cell without its comment mark, if it has one.
    pub fn commented_text(&self) -> Option<&str> {
        let first = self.cells.get(0).filter(|cell| !cell.eq_ignore_ascii_case("#N/A"))?;
        COMMENT_MARKS.iter().find_map(|mark| first.strip_prefix(mark))
    }

    /// A full row that starts like `#1` is not sure to be a comment: that may be its label.
    pub fn is_surely_comment(&self, width: usize) -> bool {
        let Some(text) = self.commented_text() else { return false };
        let is_full_row = self.cells.len() >= width && self.cells.iter().skip(1).any(|cell| !cell.is_empty());
        !is_full_row || text.starts_with([' ', '\t', '#', '"'])
    }
}

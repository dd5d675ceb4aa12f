//! Tables that fit a width without ever breaking a figure.
//!
//! A table that is too wide first wraps its headers, then its text, and at last goes on below with the
//! columns that are left, beside the first column again.

use std::fmt::{self, Display};

use profile_agent_core::io::printable;
use textwrap::core::display_width;
use textwrap::{Options, WordSeparator, WordSplitter};

use super::style::Style;

const GAP: usize = 2;
/// Text is not wrapped to less than this.
const NARROWEST_TEXT: usize = 16;

pub struct Table {
    header: Vec<String>,
    rows: Vec<(Vec<String>, Option<Style>)>,
    text_columns: usize,
    width: Option<usize>,
}

#[derive(Clone, Copy)]
struct Column {
    index: usize,
    width: usize,
}

impl Table {
    /// The first `text_columns` align left, the figures right.
    pub fn new(header: &[impl ToString], text_columns: usize, width: Option<usize>) -> Self {
        Self {
            header: header.iter().map(|name| printable(&name.to_string())).collect(),
            rows: Vec::new(),
            text_columns,
            width,
        }
    }

    pub fn add_row(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        self.add_styled_row(cells, None);
    }

    pub fn add_styled_row(
        &mut self,
        cells: impl IntoIterator<Item = impl Into<String>>,
        style: Option<Style>,
    ) {
        let mut cells: Vec<String> = cells.into_iter().map(|cell| printable(&cell.into())).collect();
        cells.resize(self.header.len(), String::new());
        self.rows.push((cells, style));
    }

    pub fn add_rows(&mut self, rows: impl IntoIterator<Item = impl IntoIterator<Item = impl Into<String>>>) {
        rows.into_iter().for_each(|cells| self.add_row(cells));
    }

    /// A column that is as wide as its cells, and as its header by `header_width`.
    fn column(&self, index: usize, header_width: fn(&str) -> usize) -> Column {
        let cells = self.rows.iter().map(|(cells, _)| display_width(&cells[index]));
        Column { index, width: cells.max().unwrap_or(0).max(header_width(&self.header[index])).max(1) }
    }

    /// The blocks of columns to print, one below the other.
    fn arrange(&self) -> Vec<Vec<Column>> {
        let indices = 0..self.header.len();
        let natural: Vec<_> = indices.clone().map(|index| self.column(index, display_width)).collect();
        let Some(room) = self.width.filter(|&room| total_width(&natural) > room) else {
            return vec![natural];
        };
        let unwrapped: Vec<_> = indices.map(|index| self.column(index, longest_word)).collect();
        let first = self.narrowest(unwrapped[0]);
        let mut blocks = vec![vec![first]];
        for column in unwrapped[1..].iter().map(|&column| self.narrowest(column)) {
            match blocks.last_mut() {
                Some(block) if block.len() == 1 || total_width(block) + GAP + column.width <= room => {
                    block.push(column)
                }
                _ => blocks.push(vec![first, column]),
            }
        }
        // What room is left goes back to the text, the narrowest first.
        for block in &mut blocks {
            for _ in total_width(block)..room {
                let wrapped = block.iter_mut().filter(|column| column.width < unwrapped[column.index].width);
                let Some(column) = wrapped.min_by_key(|column| column.width) else { break };
                column.width += 1;
            }
        }
        blocks
    }

    fn is_text(&self, column: Column) -> bool {
        column.index < self.text_columns
    }

    fn narrowest(&self, column: Column) -> Column {
        if self.is_text(column) {
            Column { width: column.width.min(NARROWEST_TEXT), ..column }
        } else {
            column
        }
    }

    /// The lines that one row takes in one block.
    fn lines(&self, cells: &[String], block: &[Column], style: Option<Style>) -> Vec<String> {
        let wrapped: Vec<_> = block.iter().map(|column| wrap(&cells[column.index], column.width)).collect();
        let mut lines = Vec::new();
        for line_index in 0..wrapped.iter().map(Vec::len).max().unwrap_or(0) {
            let mut line = String::new();
            for (pieces, &column) in wrapped.iter().zip(block) {
                let piece = pieces.get(line_index).map_or("", |piece| piece.as_ref());
                let padding = " ".repeat(column.width.saturating_sub(display_width(piece)));
                line.extend(if self.is_text(column) { [piece, &padding] } else { [&padding, piece] });
                line.extend([" "; GAP]);
            }
            let line = line.trim_end();
            lines.push(style.map_or_else(|| line.to_owned(), |style| style.apply(line)));
        }
        lines
    }
}

fn total_width(columns: &[Column]) -> usize {
    columns.iter().map(|column| column.width + GAP).sum::<usize>().saturating_sub(GAP)
}

fn longest_word(text: &str) -> usize {
    text.split(' ').map(display_width).max().unwrap_or(0)
}

/// At spaces, and in a long path or list after a dot or a comma.
fn wrap(text: &str, width: usize) -> Vec<std::borrow::Cow<'_, str>> {
    fn words(text: &str) -> Box<dyn Iterator<Item = textwrap::core::Word<'_>> + '_> {
        Box::new(text.split_inclusive([' ', '.', ',']).map(textwrap::core::Word::from))
    }
    if display_width(text) <= width {
        return vec![text.into()];
    }
    let options = Options::new(width).word_separator(WordSeparator::Custom(words));
    textwrap::wrap(text, options.word_splitter(WordSplitter::NoHyphenation))
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut blocks = Vec::new();
        for block in self.arrange() {
            let mut lines = self.lines(&self.header, &block, Some(Style::Heading));
            for (cells, style) in &self.rows {
                lines.extend(self.lines(cells, &block, *style));
            }
            blocks.push(lines.join("\n"));
        }
        out.write_str(&blocks.join("\n\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::unstyled;

    fn shown(width: Option<usize>) -> String {
        let mut table = Table::new(&["module", "forward time", "backward", "activations"], 1, width);
        table.add_row(["decoder.layers.0.self_attention", "1.25 ms", "2.50 ms", "12.00 MiB"]);
        table.add_row(["嵌入层", "0.5 µs", "-", "1 B"]);
        unstyled(&table.to_string())
    }

    #[test]
    fn columns_line_up_whatever_the_script() {
        let text = shown(None);
        assert_eq!(text.lines().map(display_width).collect::<Vec<_>>(), [68; 3], "{text}");
    }

    #[test]
    fn any_width_is_kept_and_no_figure_is_broken() {
        for width in 29..80 {
            let text = shown(Some(width));
            assert!(text.lines().all(|line| display_width(line) <= width), "{width}:\n{text}");
            assert!(
                ["1.25 ms", "2.50 ms", "12.00 MiB", "self_attention"].iter().all(|cell| text.contains(cell))
            );
        }
    }
}

//! Tables that fit a width without ever breaking a figure.
//!
//! A table that is too wide first wraps its headers, then its text, and at last goes on below with the
//! columns that are left, beside the first column again.

use std::fmt::{self, Display};

use textwrap::core::display_width;
use textwrap::{Options, WordSeparator, WordSplitter};

use super::Style;

const GAP: usize = 2;
/// Text is not wrapped to less than this.
const NARROWEST_TEXT: usize = 16;

pub struct Table {
    header: Vec<String>,
    rows: Vec<(Vec<String>, Option<Style>)>,
    text_columns: usize,
    width: Option<usize>,
}

impl Table {
    /// The first `text_columns` align left, the figures right.
    pub fn new(header: &[impl ToString], text_columns: usize, width: Option<usize>) -> Self {
        Self {
            header: header.iter().map(ToString::to_string).collect(),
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
        let mut cells: Vec<String> = cells.into_iter().map(Into::into).collect();
        cells.resize(self.header.len(), String::new());
        self.rows.push((cells, style));
    }

    pub fn add_rows(&mut self, rows: impl IntoIterator<Item = impl IntoIterator<Item = impl Into<String>>>) {
        rows.into_iter().for_each(|cells| self.add_row(cells));
    }

    /// The blocks to print, each as its columns with their widths.
    fn arrange(&self) -> Vec<Vec<(usize, usize)>> {
        let content =
            |column: usize| self.rows.iter().map(|row| display_width(&row.0[column])).max().unwrap_or(0);
        let content: Vec<_> = (0..self.header.len()).map(content).collect();
        let with_header = |header_width: fn(&str) -> usize| -> Vec<(usize, usize)> {
            content
                .iter()
                .zip(&self.header)
                .map(|(&own, name)| own.max(header_width(name)).max(1))
                .enumerate()
                .collect()
        };
        let natural = with_header(display_width);
        let Some(room) = self.width.filter(|&room| total(&natural) > room) else { return vec![natural] };
        let columns = with_header(|name| name.split(' ').map(display_width).max().unwrap_or(0));
        let narrowest = |&(column, width): &(usize, usize)| match column < self.text_columns {
            true => (column, width.min(NARROWEST_TEXT)),
            false => (column, width),
        };
        let mut blocks = vec![vec![narrowest(&columns[0])]];
        for column in columns[1..].iter().map(narrowest) {
            match blocks.last_mut().filter(|block| block.len() == 1 || total(block) + GAP + column.1 <= room)
            {
                Some(block) => block.push(column),
                None => blocks.push(vec![narrowest(&columns[0]), column]),
            }
        }
        // What room is left goes back to the text, the narrowest first.
        for block in &mut blocks {
            for _ in total(block)..room {
                let wrapped = block.iter_mut().filter(|(column, width)| *width < columns[*column].1);
                let Some((_, width)) = wrapped.min_by_key(|(_, width)| *width) else { break };
                *width += 1;
            }
        }
        blocks
    }

    fn lines(&self, cells: &[String], block: &[(usize, usize)], style: Option<Style>) -> Vec<String> {
        let wrapped: Vec<_> = block.iter().map(|&(column, width)| wrap(&cells[column], width)).collect();
        let line = |index: usize| {
            let mut line = String::new();
            for (pieces, &(column, width)) in wrapped.iter().zip(block) {
                let piece = pieces.get(index).map_or("", |piece| piece.as_ref());
                let padding = " ".repeat(width.saturating_sub(display_width(piece)));
                line.extend(if column < self.text_columns { [piece, &padding] } else { [&padding, piece] });
                line.extend([" "; GAP]);
            }
            line.truncate(line.trim_end().len());
            match style {
                Some(style) => style.apply(&line),
                None => line,
            }
        };
        (0..wrapped.iter().map(Vec::len).max().unwrap_or(0)).map(line).collect()
    }
}

fn total(columns: &[(usize, usize)]) -> usize {
    columns.iter().map(|(_, width)| width + GAP).sum::<usize>().saturating_sub(GAP)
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
        let block = |block: &Vec<(usize, usize)>| {
            let rows = self.rows.iter().flat_map(|(cells, style)| self.lines(cells, block, *style));
            self.lines(&self.header, block, Some(Style::Heading))
                .into_iter()
                .chain(rows)
                .collect::<Vec<_>>()
                .join("\n")
        };
        out.write_str(&self.arrange().iter().map(block).collect::<Vec<_>>().join("\n\n"))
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

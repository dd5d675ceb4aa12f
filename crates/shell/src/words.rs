//! The pieces of a word.

use brush_parser::word::WordPieceWithSource;

use crate::text::{Cell, Text, computed};

/// A word on its way through expansion.
#[derive(Clone)]
pub enum Part {
    /// Written without quotes: active in a pattern, but never split.
    Bare(Text),
    Quoted(Text),
    /// The result of an expansion without quotes.
    Loose(Text),
    /// The gap between two elements of an array.
    Gap,
}

impl Part {
    pub fn expanded(text: Text, quoted: bool) -> Self {
        if quoted { Self::Quoted(text) } else { Self::Loose(text) }
    }
}

pub fn flatten(parts: Vec<Part>) -> Text {
    let text = |part| match part {
        Part::Bare(text) | Part::Quoted(text) | Part::Loose(text) => text,
        Part::Gap => computed(' '),
    };
    parts.into_iter().flat_map(text).collect()
}

/// A word's cells, addressed by the byte offsets that the parser reports.
pub struct Written<'w> {
    cells: &'w [Cell],
    offsets: Vec<usize>,
}

impl<'w> Written<'w> {
    pub fn new(cells: &'w [Cell], text: &str) -> Self {
        Self { cells, offsets: text.char_indices().map(|(offset, _)| offset).collect() }
    }

    pub fn of(&self, piece: &WordPieceWithSource) -> &'w [Cell] {
        let index = |offset| self.offsets.partition_point(|start| *start < offset);
        &self.cells[index(piece.start_index)..index(piece.end_index)]
    }
}

/// The code between backquotes, where a backslash escapes only itself, `$` and a backquote.
pub fn backquoted(cells: &[Cell]) -> Text {
    let mut code = Text::new();
    let mut rest = inner(cells, 1, 1).iter().peekable();
    while let Some(cell) = rest.next() {
        let escaped = rest.next_if(|next| cell.ch == '\\' && matches!(next.ch, '\\' | '$' | '`'));
        code.push(escaped.unwrap_or(cell).clone());
    }
    code
}

pub fn inner(cells: &[Cell], before: usize, after: usize) -> &[Cell] {
    cells.get(before..cells.len().saturating_sub(after)).unwrap_or_default()
}

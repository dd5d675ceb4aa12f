//! Strings whose every character remembers where it was written.

use std::ops::Range;
use std::sync::Arc;

/// The script itself. The files that it reads are numbered after it.
pub const MAIN_FILE: usize = 0;

/// The unknown that stands for the folder in which the script starts.
pub const START_FOLDER: usize = 0;

/// Characters of one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub file: usize,
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

/// The expansions that carried a character, the latest first.
#[derive(Debug)]
struct Hop {
    span: Span,
    earlier: Option<Arc<Hop>>,
}

#[derive(Clone, Debug)]
pub struct Cell {
    pub ch: char,
    /// File and position; none for a computed character.
    origin: Option<(u32, u32)>,
    hops: Option<Arc<Hop>>,
}

pub type Text = Vec<Cell>;

/// An unknown piece of text is one character of a private-use plane, so that it passes through
/// `eval` and the parser like any other.
const FIRST_PLACEHOLDER: u32 = 0xF0000;
pub const MAX_UNKNOWNS: usize = 0xFFFE;

pub fn is_placeholder(c: char) -> bool {
    (FIRST_PLACEHOLDER..FIRST_PLACEHOLDER + MAX_UNKNOWNS as u32).contains(&u32::from(c))
}

impl Cell {
    pub fn computed(ch: char) -> Self {
        Self { ch, origin: None, hops: None }
    }

    pub fn placeholder(unknown: usize) -> Self {
        Self::computed(char::from_u32(FIRST_PLACEHOLDER + unknown as u32).unwrap_or('\u{F0000}'))
    }

    pub fn unknown(&self) -> Option<usize> {
        is_placeholder(self.ch).then(|| (u32::from(self.ch) - FIRST_PLACEHOLDER) as usize)
    }

    pub fn origin(&self) -> Option<Span> {
        self.origin.map(|(file, at)| Span { file: file as usize, start: at as usize, end: at as usize + 1 })
    }

    /// Whether the same expansions carried both.
    pub fn came_with(&self, other: &Self) -> bool {
        self.hops.as_ref().map(Arc::as_ptr) == other.hops.as_ref().map(Arc::as_ptr)
    }

    /// Where it was written, then each expansion that passed it on.
    pub fn trail(&self) -> Vec<Span> {
        let hops = std::iter::successors(self.hops.as_deref(), |hop| hop.earlier.as_deref());
        let mut trail: Vec<Span> = hops.map(|hop| hop.span).chain(self.origin()).collect();
        trail.reverse();
        trail
    }
}

/// Where a word was written, and then each expansion that passed it on. It tells one command of the
/// code from another, also inside a string for `eval`.
pub type Trail = Vec<Span>;

pub fn trail_of(word: &[Cell]) -> Trail {
    word.first().map(Cell::trail).unwrap_or_default()
}

pub fn placeholder(unknown: usize) -> Text {
    vec![Cell::placeholder(unknown)]
}

pub fn written(file: usize, chars: &[char]) -> Text {
    let cell = |(at, &ch)| Cell { ch, origin: Some((file as u32, at as u32)), hops: None };
    chars.iter().enumerate().map(cell).collect()
}

pub fn computed(text: impl ToString) -> Text {
    text.to_string().chars().map(Cell::computed).collect()
}

pub fn string(text: &[Cell]) -> String {
    text.iter().map(|cell| cell.ch).collect()
}

/// The last part of a path.
pub fn base_name(word: &[Cell]) -> String {
    string(word).rsplit('/').next().unwrap_or_default().to_owned()
}

pub fn first_unknown(text: &[Cell]) -> Option<usize> {
    text.iter().find_map(Cell::unknown)
}

pub fn joined(words: &[Text]) -> Text {
    words.join(&Cell::computed(' '))
}

/// From the first written character to the last, if they lie in that order in one file.
pub fn extent(text: &[Cell]) -> Option<Span> {
    let (first, last) = (text.first()?.origin()?, text.last()?.origin()?);
    (first.file == last.file && first.start < last.end).then_some(Span { end: last.end, ..first })
}

/// Records that the expansion at `span` produced `text`.
pub fn pass_through(text: &mut [Cell], span: Span) {
    let mut shared: Option<Arc<Hop>> = None;
    for cell in text {
        let earlier = cell.hops.take();
        let address = |hop: &Option<Arc<Hop>>| hop.as_ref().map(Arc::as_ptr);
        if shared.as_ref().is_none_or(|hop| address(&hop.earlier) != address(&earlier)) {
            shared = Some(Arc::new(Hop { span, earlier }));
        }
        cell.hops.clone_from(&shared);
    }
}

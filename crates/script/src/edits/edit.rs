//! One replacement in a script's text.

use std::ops::Range;

pub struct Edit {
    pub range: Range<usize>,
    pub text: String,
}

impl Edit {
    pub(super) fn replace(range: Range<usize>, text: impl Into<String>) -> Self {
        Self { range, text: text.into() }
    }

    pub(super) fn insert(at: usize, text: String) -> Self {
        Self { range: at..at, text }
    }
}

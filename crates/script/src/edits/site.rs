//! Where a flag stands in the script's own text.

use std::ops::Range;

use profile_agent_shell::{Cell, Document, MAIN_FILE, Span, extent};

use crate::flags::FlagUse;

/// The places of a flag's name and of its values, or of the expansions that yield them.
pub(super) struct Site {
    pub name: Range<usize>,
    values: Vec<Range<usize>>,
}

impl Site {
    /// None where the flag is put together from pieces, or comes from another file.
    pub fn of(flag: &FlagUse, document: &Document) -> Option<Self> {
        let name = literal(&flag.word)?;
        let mut site = Self { name: name.range(), values: Vec::new() };
        let words = if flag.conditional { &flag.values_if_passed } else { &flag.values };
        for word in words {
            site.add_value(word, document)?;
        }
        Some(site)
    }

    /// Finds the text that yields one more word of the value. It must follow what is known of the flag so far.
    fn add_value(&mut self, word: &[Cell], document: &Document) -> Option<()> {
        let word_start = self.values.last().unwrap_or(&self.name).end;
        let mut found: Option<Range<usize>> = None;
        for cell in word {
            let mut places = cell.trail();
            places.retain(|place| place.file == MAIN_FILE);

            // One expansion yields many characters, and may yield several words.
            let latest = found.as_ref().or(self.values.last());
            if latest.is_some_and(|latest| places.iter().any(|place| place.end == latest.end)) {
                continue;
            }

            let from = found.as_ref().map_or(word_start, |found| found.end);
            let next = places.iter().find(|place| is_next_after(from, place, document))?;
            let start = found.map_or(next.start, |found| found.start);
            found = Some(start..next.end);
        }
        self.values.extend(found);
        Some(())
    }

    pub fn value(&self) -> Option<Range<usize>> {
        Some(self.values.first()?.start..self.values.last()?.end)
    }

    /// The flag and its value with the quotes that may belong to them, widest first.
    pub fn extents(&self, document: &Document) -> Vec<Range<usize>> {
        let mut bare_end = self.name.end;
        let mut quoted_end = self.name.end;
        for word in std::iter::once(&self.name).chain(&self.values) {
            bare_end = bare_end.max(word.end);
            quoted_end = quoted_end.max(with_quotes(word.clone(), document).end);
        }
        let quoted_start = with_quotes(self.name.clone(), document).start;

        let each_word_quoted = quoted_start..quoted_end;
        let quoted_together = with_quotes(each_word_quoted.clone(), document);
        let mut extents = vec![quoted_together, each_word_quoted, self.name.start..bare_end];
        // In `ARGS="--flag"` the quotes belong to the assignment.
        extents.retain(|extent| extent.start == self.name.start || !follows_equals_sign(extent, document));
        extents.dedup();
        extents
    }
}

/// The place of a word that stands in the script letter for letter.
pub(super) fn literal(word: &[Cell]) -> Option<Span> {
    extent(word).filter(|span| span.file == MAIN_FILE && span.range().len() == word.len())
}

/// Whether only blanks, quotes, a line's continuation or an equals sign lie between `from` and `place`.
fn is_next_after(from: usize, place: &Span, document: &Document) -> bool {
    let is_gap = |c: &char| c.is_whitespace() || "\\=\"'".contains(*c);
    place.start >= from && document.chars[from..place.start].iter().all(is_gap)
}

fn follows_equals_sign(range: &Range<usize>, document: &Document) -> bool {
    document.chars[..range.start].ends_with(&['='])
}

/// The range together with the pair of quotes around it, if there is one.
pub(super) fn with_quotes(range: Range<usize>, document: &Document) -> Range<usize> {
    for quote in ["\\\"", "\"", "'"] {
        let Some(start) = range.start.checked_sub(quote.len()) else { continue };
        let end = range.end + quote.len();
        if document.text(start..range.start) == quote && document.text(range.end..end) == quote {
            return start..end;
        }
    }
    range
}

/// The blanks with which the line of `at` begins.
pub(super) fn indentation(at: usize, document: &Document) -> String {
    let before = &document.chars[document.line_start(at)..at];
    before.iter().take_while(|c| c.is_whitespace()).collect()
}

//! Replaces one word that a script arrives at, wherever it was written or passed on.

use std::ops::Range;

use super::Script;
use super::document::Document;
use super::edits::Edit;
use super::shell::{Cell, MAIN_FILE, Span};

impl Script {
    /// The script after an edit, if it can still be read.
    pub(super) fn reread(&self, edit: &Edit) -> Option<Self> {
        let document = self.trace.document().replaced(edit.range.clone(), &edit.text);
        Self::evaluate(self.path(), document, self.inputs.clone(), self.mode).ok()
    }

    /// The first way of writing `code` for `word` whose result is `right`. `code` may hold `${NAME}`.
    pub(super) fn substitute(
        &self,
        word: &[Cell],
        code: &str,
        right: impl Fn(&Self) -> bool,
    ) -> Option<Self> {
        let ranges = ranges(word, self.trace.document()).into_iter();
        let edits =
            ranges.flat_map(|range| quotings(code).map(move |text| Edit { range: range.clone(), text }));
        edits.filter_map(|edit| self.reread(&edit)).find(right)
    }

    /// As [`Self::substitute`], but adds `code` as a word after `word`.
    pub(super) fn append(&self, word: &[Cell], code: &str, right: impl Fn(&Self) -> bool) -> Option<Self> {
        let document = self.trace.document();
        let ends = spans(word.last()).flat_map(|span| {
            is_quote(document, span.end).then_some(span.end + 1).into_iter().chain([span.end])
        });
        let edits = ends.flat_map(|end| {
            quotings(code).map(move |text| Edit { range: end..end, text: format!(" {text}") })
        });
        edits.filter_map(|edit| self.reread(&edit)).find(right)
    }
}

/// Where the script itself wrote or passed on a character, nearest to its use first.
fn spans(cell: Option<&Cell>) -> impl Iterator<Item = Span> + use<> {
    cell.map(Cell::trail).unwrap_or_default().into_iter().rev().filter(|span| span.file == MAIN_FILE)
}

fn is_quote(document: &Document, at: usize) -> bool {
    document.chars.get(at).is_some_and(|c| "\"'".contains(*c))
}

fn ranges(word: &[Cell], document: &Document) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for first in spans(word.first()) {
        let on_its_line = |last: &Span| first.start < last.end && last.end <= document.line_end(first.end);
        for last in spans(word.last()).filter(on_its_line) {
            let start = first.start - usize::from(first.start > 0 && is_quote(document, first.start - 1));
            let end = last.end + usize::from(is_quote(document, last.end));
            for range in [start..end, first.start..last.end, start..last.end, first.start..end] {
                if !ranges.contains(&range) {
                    ranges.push(range);
                }
            }
        }
    }
    ranges
}

/// For a command, a string of flags, and code for `eval` in either kind of quotes.
fn quotings(code: &str) -> impl Iterator<Item = String> + use<> {
    let escaped = code.replace('$', "\\$");
    let quoted = [format!("\"{code}\""), format!("\\\"{escaped}\\\""), format!("'\"{code}\"'")];
    let mut all = Vec::from(quoted);
    all.insert(if code.contains('/') { 1 } else { 0 }, code.to_owned());
    all.into_iter()
}

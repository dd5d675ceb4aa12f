//! Replaces one word that a script arrives at, wherever it was written or passed on.

use profile_agent_shell::Document;
use profile_agent_shell::{Cell, MAIN_FILE, Span};

use super::Script;
use super::edits::Edit;

impl Script {
    /// The script after an edit, if it can still be read.
    pub(super) fn reread(&self, edit: &Edit) -> Option<Self> {
        self.reread_files([(MAIN_FILE, edit)])
    }

    /// As [`Self::reread`], for edits of any of the script's files. Those of one file must come last
    /// to first. Only a script with a workspace can have other files than its own edited.
    pub(super) fn reread_files<'e>(
        &self,
        edits: impl IntoIterator<Item = (usize, &'e Edit)>,
    ) -> Option<Self> {
        let mut document = self.trace.document().clone();
        let mut inputs = self.inputs.clone();
        for (file, edit) in edits {
            let (path, unedited) = &self.trace.files[file];
            let target = match file {
                MAIN_FILE => &mut document,
                _ => inputs.workspace.as_mut()?.edited_files.entry(path.clone()).or_insert(unedited.clone()),
            };
            *target = target.replaced(edit.range.clone(), &edit.text);
        }
        Self::evaluate(self.path(), document, inputs, self.mode).ok()
    }

    /// The first way of writing `code` for `word` whose result is `right`. `code` may hold `${NAME}`.
    pub(super) fn substitute(
        &self,
        word: &[Cell],
        code: &str,
        right: impl Fn(&Self) -> bool,
    ) -> Option<Self> {
        let places = self.places_of(word).into_iter();
        let edits = places.flat_map(|place| {
            quotings(code).map(move |text| (place.file, Edit { range: place.range(), text }))
        });
        edits.filter_map(|(file, edit)| self.reread_files([(file, &edit)])).find(right)
    }

    /// Where a word may be replaced, with and without the quotes around it, nearest to its use first.
    fn places_of(&self, word: &[Cell]) -> Vec<Span> {
        let mut places = Vec::new();
        for first in spans(word.first()) {
            let document = &self.trace.files[first.file].1;
            let is_on_its_line = |last: &Span| {
                last.file == first.file && first.start < last.end && last.end <= document.line_end(first.end)
            };
            for last in spans(word.last()).filter(is_on_its_line) {
                let start = first.start - usize::from(first.start > 0 && is_quote(document, first.start - 1));
                let end = last.end + usize::from(is_quote(document, last.end));
                for (start, end) in
                    [(start, end), (first.start, last.end), (start, last.end), (first.start, end)]
                {
                    let place = Span { file: first.file, start, end };
                    if !places.contains(&place) {
                        places.push(place);
                    }
                }
            }
        }
        places
    }

    /// As [`Self::substitute`], but adds `code` as a word after `word`.
    pub(super) fn append(&self, word: &[Cell], code: &str, right: impl Fn(&Self) -> bool) -> Option<Self> {
        let document = self.trace.document();
        let ends = spans(word.last()).filter(|span| span.file == MAIN_FILE).flat_map(|span| {
            is_quote(document, span.end).then_some(span.end + 1).into_iter().chain([span.end])
        });
        let edits = ends.flat_map(|end| {
            quotings(code).map(move |text| Edit { range: end..end, text: format!(" {text}") })
        });
        edits.filter_map(|edit| self.reread(&edit)).find(right)
    }
}

/// Where a character was written or passed on, nearest to its use first.
fn spans(cell: Option<&Cell>) -> impl Iterator<Item = Span> + use<> {
    cell.map(Cell::trail).unwrap_or_default().into_iter().rev()
}

fn is_quote(document: &Document, at: usize) -> bool {
    document.chars.get(at).is_some_and(|c| "\"'".contains(*c))
}

/// For a command, a string of flags, and code for `eval` in either kind of quotes.
fn quotings(code: &str) -> impl Iterator<Item = String> + use<> {
    let escaped = code.replace('$', "\\$");
    let quoted = [format!("\"{code}\""), format!("\\\"{escaped}\\\""), format!("'\"{code}\"'")];
    let mut all = Vec::from(quoted);
    all.insert(if code.contains('/') { 1 } else { 0 }, code.to_owned());
    all.into_iter()
}

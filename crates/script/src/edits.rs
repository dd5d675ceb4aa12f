//! The ways in which a flag could be changed, removed or added, neatest first.
//!
//! The same characters may stand in a command, a string, an array or code for `eval`. So these are
//! proposals only: the caller reads each result back and takes the first that has the right effect.

use std::ops::Range;

use profile_agent_shell::Document;
use profile_agent_shell::{Cell, MAIN_FILE, Span, Trace, extent, joined, string};

use super::flags::Flag;

pub struct Edit {
    pub range: Range<usize>,
    pub text: String,
}

fn edit(range: Range<usize>, text: impl Into<String>) -> Edit {
    Edit { range, text: text.into() }
}

/// Where a flag's name and its value, or the expansion that yields it, stand in the script itself.
struct Site {
    name: Range<usize>,
    values: Vec<Range<usize>>,
}

impl Site {
    fn of(flag: &Flag, document: &Document) -> Option<Self> {
        let name = extent(&flag.word)
            .filter(|span| span.file == MAIN_FILE && span.range().len() == flag.word.len())?;
        let mut values: Vec<Range<usize>> = Vec::new();
        for word in if flag.conditional { &flag.values_if_passed } else { &flag.values } {
            let start = values.last().map_or(name.end, |last| last.end);
            let mut value: Option<Range<usize>> = None;
            for trail in word.iter().map(Cell::trail) {
                let known = value.as_ref().or(values.last());
                if known.is_some_and(|known| {
                    trail.iter().any(|span| span.file == MAIN_FILE && span.end == known.end)
                }) {
                    continue;
                }
                let from = value.as_ref().map_or(start, |value| value.end);
                let follows = |span: &&Span| {
                    span.file == MAIN_FILE
                        && span.start >= from
                        && document.chars[from..span.start].iter().all(is_gap)
                };
                let span = trail.iter().find(follows)?;
                value = Some(value.map_or(span.start, |value| value.start)..span.end);
            }
            values.extend(value);
        }
        Some(Self { name: name.range(), values })
    }

    fn value(&self) -> Option<Range<usize>> {
        Some(self.values.first()?.start..self.values.last()?.end)
    }

    /// The flag and its value with the quotes that belong to them, widest first.
    fn wholes(&self, document: &Document) -> Vec<Range<usize>> {
        let words = || std::iter::once(&self.name).chain(&self.values);
        let end = words().map(|word| with_quotes(word.clone(), document).end).max().unwrap_or(self.name.end);
        let name = with_quotes(self.name.clone(), document);
        let is_assigned = |range: &Range<usize>| range.start > 0 && document.chars[range.start - 1] == '=';
        let bare = self.name.start..words().map(|word| word.end).max().unwrap_or(end);
        let mut wholes = vec![with_quotes(name.start..end, document), name.start..end, bare];
        wholes.retain(|range| !is_assigned(range) || range.start == self.name.start);
        wholes.dedup();
        wholes
    }
}

fn is_gap(c: &char) -> bool {
    c.is_whitespace() || "\\=\"'".contains(*c)
}

fn with_quotes(range: Range<usize>, document: &Document) -> Range<usize> {
    let surrounds = |quote: &&str| {
        let (start, end) = (range.start.checked_sub(quote.len()), range.end + quote.len());
        start.is_some_and(|start| document.text(start..range.start) == *quote)
            && document.text(range.end..end) == *quote
    };
    match ["\\\"", "\"", "'"].into_iter().find(surrounds) {
        Some(quote) => range.start - quote.len()..range.end + quote.len(),
        None => range,
    }
}

fn quotings(value: &str) -> Vec<String> {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || ",._-".contains(c)) {
        return vec![value.to_owned()];
    }
    vec![format!("'{value}'"), format!("\\\"{value}\\\""), format!("\"{value}\""), value.to_owned()]
}

/// Changes the assignment that a flag's value comes from, as in `TP=8`.
pub fn at_variable(flag: &Flag, value: &str, document: &Document) -> Option<Edit> {
    let ([word], site) = (flag.values.as_slice(), Site::of(flag, document)?) else { return None };
    let literal = extent(word).filter(|span| span.file == MAIN_FILE && span.range().len() == word.len())?;
    // Through a second variable, the number may mean something else too: `PP=$NODES`.
    let inside = |outer: &Span| outer.start <= literal.start && literal.end <= outer.end;
    let hops: Vec<Span> = word[0].trail().into_iter().filter(|span| !inside(span)).collect();
    (hops.first()?.range() == site.value()?).then(|| edit(literal.range(), value))
}

/// Changes the value where it stands beside the flag.
pub fn at_flag(flag: &Flag, value: &str, document: &Document) -> Vec<Edit> {
    let Some(range) = Site::of(flag, document).and_then(|site| site.value()) else { return Vec::new() };
    // Quotes that are there already come first.
    let bare = (with_quotes(range.clone(), document) != range).then(|| value.to_owned());
    bare.into_iter().chain(quotings(value)).map(|text| edit(range.clone(), text)).collect()
}

pub fn removals(flag: &Flag, document: &Document) -> Vec<Edit> {
    let wholes = Site::of(flag, document).map(|site| site.wholes(document)).unwrap_or_default();
    wholes.into_iter().flat_map(|whole| cuts(whole, document)).map(|range| edit(range, "")).collect()
}

fn cuts(whole: Range<usize>, document: &Document) -> Vec<Range<usize>> {
    let (line_start, line_end) = (document.line_start(whole.start), document.line_end(whole.end));
    let (before, after) = (document.text(line_start..whole.start), document.text(whole.end..line_end));
    let is_blank = |c: &char| matches!(c, ' ' | '\t');
    let left = whole.start - before.chars().rev().take_while(is_blank).count();
    let right = whole.end + after.chars().take_while(is_blank).count();
    let mut cuts = Vec::new();
    if left > line_start {
        cuts.extend((left < whole.start).then_some(left..whole.end));
    } else {
        let next_line = (line_end + 1).min(document.chars.len());
        let closes =
            document.text(next_line..document.line_end(next_line)).trim_start().starts_with(['"', '\'', ')']);
        let is_chained = line_start >= 2 && document.chars[line_start - 2] == '\\';
        let ends_chain = is_chained && (after.trim().is_empty() && !closes || after.trim().starts_with('#'));
        if ends_chain {
            // The line before must not go on into whatever follows.
            let blanks = document.chars[..line_start - 2].iter().rev().take_while(|c| is_blank(c)).count();
            cuts.push(line_start - 2 - blanks..whole.end);
        }
        if matches!(after.trim(), "" | "\\") {
            cuts.push(line_start..next_line);
        }
    }
    cuts.extend([whole.start..right, whole]);
    cuts
}

/// Filters a flag out of the variable that a sourced file put it in.
pub fn filters(flag: &Flag, trace: &Trace) -> Vec<Edit> {
    let document = trace.document();
    let trail = flag.word.first().map(Cell::trail).unwrap_or_default();
    let command = trail.first().and_then(|origin| trace.sourced_at.get(&origin.file));
    let (Some(command), Some(usage)) = (command, trail.iter().find(|span| span.file == MAIN_FILE)) else {
        return Vec::new();
    };
    let usage = document.text(usage.range());
    let is_name = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
    let variable: String = usage.trim_start_matches(['$', '{']).chars().take_while(is_name).collect();
    let (name, value) = (string(&flag.word), string(&joined(&flag.values)));
    let shebang = document.text(0..document.line_end(0));
    let is_posix = shebang.starts_with("#!") && !shebang.contains("bash");
    let is_plain = name.chars().chain(value.chars()).all(|c| is_name(&c) || "-,. ".contains(c));
    if command.file != MAIN_FILE || is_posix || variable.is_empty() || !is_plain {
        return Vec::new();
    }
    let indent = indentation(command.start, document);
    let (start, close) = match usage.contains('[') {
        true => (format!("\n{indent}{variable}=(${{{variable}[*]/"), "/})"),
        false => (format!("\n{indent}{variable}=${{{variable}/"), "/}"),
    };
    // After the filters that are there already.
    let mut end = document.line_end(command.end);
    while document.text(end..end + start.chars().count()) == start {
        end = document.line_end(end + 1);
    }
    let patterns = match value.is_empty() {
        true => vec![name],
        false => vec![format!("{name} {value}"), format!("{name}={value}")],
    };
    patterns.iter().map(|pattern| edit(end..end, format!("{start}{pattern}{close}"))).collect()
}

fn indentation(at: usize, document: &Document) -> String {
    document.chars[document.line_start(at)..at].iter().take_while(|c| c.is_whitespace()).collect()
}

/// Adds a flag after `anchor`, on a line of its own where the anchor has one.
pub fn after_flag(anchor: &Flag, name: &str, value: &str, document: &Document) -> Vec<Edit> {
    let Some(site) = Site::of(anchor, document) else { return Vec::new() };
    let joint = if document.chars.get(site.name.end) == Some(&'=') { '=' } else { ' ' };
    let mut edits = Vec::new();
    for whole in site.wholes(document) {
        let (indent, line_end) = (indentation(whole.start, document), document.line_end(whole.end));
        let is_first = document.line_start(whole.start) + indent.chars().count() == whole.start;
        let (after, end) = (document.text(whole.end..line_end), whole.end..whole.end);
        for flag in spellings(name, joint, value) {
            if is_first && after.trim() == "\\" {
                edits.push(edit(line_end..line_end, format!("\n{indent}{flag} \\")));
            } else if is_first && (after.trim().is_empty() || after.trim().starts_with('#')) {
                edits.push(edit(line_end..line_end, format!("\n{indent}{flag}")));
                edits.push(edit(end.clone(), format!(" \\\n{indent}{flag}")));
            }
            edits.push(edit(end.clone(), format!(" {flag}")));
        }
    }
    edits
}

/// Adds a flag after a word of the command, wherever that word was written or passed on.
pub fn after_word(word: &[Cell], name: &str, value: &str, document: &Document) -> Vec<Edit> {
    let trail = word.last().map(Cell::trail).unwrap_or_default();
    let ends = trail.into_iter().rev().filter(|span| span.file == MAIN_FILE).flat_map(|span| {
        let closes = document.chars.get(span.end).is_some_and(|c| "\"'".contains(*c));
        closes.then_some(span.end + 1).into_iter().chain([span.end])
    });
    ends.flat_map(|end| {
        spellings(name, ' ', value).into_iter().map(move |flag| edit(end..end, format!(" {flag}")))
    })
    .collect()
}

fn spellings(name: &str, joint: char, value: &str) -> Vec<String> {
    match value {
        "" => vec![name.to_owned()],
        _ => quotings(value).iter().map(|value| format!("{name}{joint}{value}")).collect(),
    }
}

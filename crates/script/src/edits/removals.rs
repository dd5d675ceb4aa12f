//! Taking a flag away.

use std::ops::Range;

use profile_agent_shell::{Document, MAIN_FILE, Trace, joined, string};

use super::edit::Edit;
use super::site::{Site, indentation};
use crate::flags::FlagUse;

/// Cuts the flag out of the script's own text.
pub fn removals(flag: &FlagUse, document: &Document) -> Vec<Edit> {
    let Some(site) = Site::of(flag, document) else { return Vec::new() };
    let ranges = site.extents(document).into_iter().flat_map(|extent| cuts(extent, document));
    ranges.map(|range| Edit::replace(range, "")).collect()
}

/// The ranges that take `flag` away, beginning with those that leave no stray blank or empty line.
fn cuts(flag: Range<usize>, document: &Document) -> Vec<Range<usize>> {
    let with_blanks_before = start_of_blanks(flag.start, document);
    let blanks_after = document.chars[flag.end..].iter().take_while(|c| is_blank(c)).count();

    let mut cuts = Vec::new();
    if with_blanks_before == document.line_start(flag.start) {
        cuts = cuts_at_line_start(&flag, document);
    } else if with_blanks_before < flag.start {
        cuts.push(with_blanks_before..flag.end);
    }
    cuts.push(flag.start..flag.end + blanks_after);
    cuts.push(flag);
    cuts
}

/// A flag that begins its line may take the line with it.
fn cuts_at_line_start(flag: &Range<usize>, document: &Document) -> Vec<Range<usize>> {
    let line_start = document.line_start(flag.start);
    let line_end = document.line_end(flag.end);
    let next_line_start = (line_end + 1).min(document.chars.len());
    let rest = document.text(flag.end..line_end);
    let rest = rest.trim();

    let next_line = document.text(next_line_start..document.line_end(next_line_start));
    let closes_on_next_line = next_line.trim_start().starts_with(['"', '\'', ')']);
    let ends_command = rest.starts_with('#') || (rest.is_empty() && !closes_on_next_line);
    let continues_line_before = document.chars[..line_start].ends_with(&['\\', '\n']);

    let mut cuts = Vec::new();
    if continues_line_before && ends_command {
        // The backslash must go too, or the line before would run on into whatever follows.
        let backslash = line_start - "\\\n".len();
        cuts.push(start_of_blanks(backslash, document)..flag.end);
    }
    if matches!(rest, "" | "\\") {
        cuts.push(line_start..next_line_start);
    }
    cuts
}

fn is_blank(c: &char) -> bool {
    matches!(c, ' ' | '\t')
}

/// Where the run of blanks that ends at `end` begins.
fn start_of_blanks(end: usize, document: &Document) -> usize {
    end - document.chars[..end].iter().rev().take_while(|c| is_blank(c)).count()
}

/// Filters a flag out of the variable that a sourced file put it in, as in `ARGS=${ARGS/--flag/}`.
pub fn filters(flag: &FlagUse, trace: &Trace) -> Vec<Edit> {
    let document = trace.document();
    let Some(sourced) = SourcedVariable::of(flag, trace) else { return Vec::new() };
    let name = string(&flag.word);
    let value = string(&joined(&flag.values));
    let is_literal_pattern = name.chars().chain(value.chars()).all(|c| is_in_name(c) || "-,. ".contains(c));
    // Only bash has this kind of expansion.
    if !is_for_bash(document) || !is_literal_pattern {
        return Vec::new();
    }

    let indent = indentation(sourced.command.start, document);
    let variable = &sourced.name;
    let (opening, closing) = if sourced.is_array {
        (format!("\n{indent}{variable}=(${{{variable}[*]/"), "/})")
    } else {
        (format!("\n{indent}{variable}=${{{variable}/"), "/}")
    };

    // The new filter goes after those that are there already.
    let mut end = document.line_end(sourced.command.end);
    while document.text(end..end + opening.chars().count()) == opening {
        end = document.line_end(end + 1);
    }

    let patterns = if value.is_empty() {
        vec![name]
    } else {
        vec![format!("{name} {value}"), format!("{name}={value}")]
    };
    patterns.iter().map(|pattern| Edit::insert(end, format!("{opening}{pattern}{closing}"))).collect()
}

/// A variable through which a flag comes into the script from a file that it sources.
struct SourcedVariable {
    name: String,
    is_array: bool,
    /// The script's `source` command.
    command: Range<usize>,
}

impl SourcedVariable {
    fn of(flag: &FlagUse, trace: &Trace) -> Option<Self> {
        let trail = flag.word.first()?.trail();
        let origin = trail.first()?;
        let command = trace.sourced_at.get(&origin.file).filter(|command| command.file == MAIN_FILE)?;
        let expansion = trail.iter().find(|place| place.file == MAIN_FILE)?;
        let expansion = trace.document().text(expansion.range());
        let name: String =
            expansion.trim_start_matches(['$', '{']).chars().take_while(|c| is_in_name(*c)).collect();
        (!name.is_empty()).then(|| Self { name, is_array: expansion.contains('['), command: command.range() })
    }
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_for_bash(document: &Document) -> bool {
    let first_line = document.text(0..document.line_end(0));
    !first_line.starts_with("#!") || first_line.contains("bash")
}

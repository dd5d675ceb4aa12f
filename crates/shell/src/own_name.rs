//! Where a script uses its own name to find other files, as in `$(dirname "$0")`.
//!
//! A use that the reader came to is judged by where its value went. One in a branch that was not taken is
//! judged by the text around it.

use std::ops::Range;

use crate::document::Document;
use crate::text::{Span, Trail};
use crate::trace::Trace;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnName {
    /// `$0`, which in a sourced file is the script that reads it.
    StartedScript,
    /// `$BASH_SOURCE`.
    ThisFile,
}

/// One expansion whose value has to stay what it is when the file moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnNameUse {
    pub name: OwnName,
    /// The position of its `$`.
    pub start: usize,
    /// The parameter's name, with its index if it has one.
    pub parameter: Range<usize>,
}

/// The longer of two that start alike comes first.
const PARAMETERS: [(&str, OwnName); 5] = [
    ("0", OwnName::StartedScript),
    ("BASH_SOURCE[0]", OwnName::ThisFile),
    ("BASH_SOURCE[-1]", OwnName::StartedScript),
    ("BASH_SOURCE[@]", OwnName::ThisFile),
    ("BASH_SOURCE", OwnName::ThisFile),
];

/// The uses in one of [`Trace::files`], in order. Those that only print, copy or start the script are left out.
pub fn own_folder_uses(trace: &Trace, file: usize) -> Vec<OwnNameUse> {
    let document = &trace.files[file].1;
    let mut uses = Vec::new();
    for own_use in (0..document.chars.len()).filter_map(|at| own_name_at(document, at)) {
        let passes_through =
            |trail: &&Trail| trail.iter().any(|span| span.file == file && span.start == own_use.start);
        let cuts: Vec<&Trail> = trace.cut_paths.iter().filter(passes_through).collect();
        if trace.started_paths.iter().any(|trail| passes_through(&trail))
            && !is_cut_in_place(document, &own_use)
        {
            // `SELF=$0` may serve both `dirname "$SELF"` and `sbatch "$SELF"`, and the second means the copy.
            let last_hops = cuts.iter().filter_map(|trail| trail.last()).filter(|span| span.file == file);
            uses.extend(last_hops.filter_map(|span| variable_at(document, *span, own_use.name)));
        } else if !cuts.is_empty() || is_cut_in_place(document, &own_use) {
            uses.push(own_use);
        }
    }
    uses.sort_by_key(|own_use| own_use.start);
    uses.dedup();
    uses
}

/// Whether the script runs or submits `$0`.
pub fn starts_itself(trace: &Trace) -> bool {
    let own_name = |span: &Span| own_name_at(&trace.files[span.file].1, span.start);
    let mut names = trace.started_paths.iter().filter_map(|trail| own_name(trail.first()?));
    names.any(|own_use| own_use.name == OwnName::StartedScript)
}

fn is_name_char(c: &char) -> bool {
    c.is_ascii_alphanumeric() || *c == '_'
}

/// Where the name starts in an expansion that has its `$` at `start`.
fn name_start(document: &Document, start: usize) -> Option<usize> {
    match document.chars.get(start..)? {
        ['$', '{', ..] => Some(start + 2),
        ['$', ..] => Some(start + 1),
        _ => None,
    }
}

fn own_name_at(document: &Document, start: usize) -> Option<OwnNameUse> {
    let first = name_start(document, start)?;
    let has_braces = first == start + 2;
    let stands_here = |(parameter, _): &&(&str, OwnName)| {
        let end = first + parameter.len();
        let goes_on = document.chars.get(end).is_some_and(|c| is_name_char(c) || (has_braces && *c == '['));
        // Without braces, an index is no part of the name, and `$0` ends after its digit.
        let is_whole =
            if has_braces { !goes_on } else { !parameter.contains('[') && (*parameter == "0" || !goes_on) };
        is_whole && document.text(first..end) == *parameter
    };
    let &(parameter, name) = PARAMETERS.iter().find(stands_here)?;
    Some(OwnNameUse { name, start, parameter: first..first + parameter.len() })
}

fn variable_at(document: &Document, expansion: Span, name: OwnName) -> Option<OwnNameUse> {
    let first = name_start(document, expansion.start)?;
    let length = document.chars[first..].iter().take_while(|c| is_name_char(c)).count();
    (length > 0).then_some(OwnNameUse { name, start: expansion.start, parameter: first..first + length })
}

/// Whether the use is `${0%...}`, or an operand of `dirname`, outside comments and single quotes.
fn is_cut_in_place(document: &Document, own_use: &OwnNameUse) -> bool {
    let before = document.text(document.line_start(own_use.start)..own_use.start);
    let is_single_quoted = before.matches('\'').count() % 2 == 1 && !before.contains('"');
    if before.trim_start().starts_with('#') || before.ends_with('\\') || is_single_quoted {
        return false;
    }
    let has_braces = own_use.parameter.start == own_use.start + 2;
    if has_braces && document.chars.get(own_use.parameter.end) == Some(&'%') {
        return true;
    }
    let Some((_, operand)) = before.rsplit_once("dirname") else { return false };
    operand.matches(')').count() <= operand.matches('(').count()
        && !operand.contains([';', '&', '|', '`', '\''])
}

//! Adding a flag.

use profile_agent_shell::{Cell, Document, MAIN_FILE};

use super::edit::Edit;
use super::site::{Site, indentation};
use super::values::quotings;
use crate::flags::FlagUse;

/// Adds a flag after `anchor`, on a line of its own where the anchor has one.
pub fn after_flag(anchor: &FlagUse, name: &str, value: &str, document: &Document) -> Vec<Edit> {
    let Some(site) = Site::of(anchor, document) else { return Vec::new() };
    // The new flag is joined to its value as the anchor is.
    let joint = if document.chars.get(site.name.end) == Some(&'=') { '=' } else { ' ' };

    let mut edits = Vec::new();
    for extent in site.extents(document) {
        let indent = indentation(extent.start, document);
        let begins_line = document.line_start(extent.start) + indent.chars().count() == extent.start;
        let line_end = document.line_end(extent.end);
        let rest = document.text(extent.end..line_end);
        let rest = rest.trim();

        for flag in spellings(name, joint, value) {
            if begins_line && rest == "\\" {
                edits.push(Edit::insert(line_end, format!("\n{indent}{flag} \\")));
            } else if begins_line && (rest.is_empty() || rest.starts_with('#')) {
                // Lines of a string or an array need no backslash, and the last line of a command does.
                edits.push(Edit::insert(line_end, format!("\n{indent}{flag}")));
                edits.push(Edit::insert(extent.end, format!(" \\\n{indent}{flag}")));
            }
            edits.push(Edit::insert(extent.end, format!(" {flag}")));
        }
    }
    edits
}

/// Adds a flag after a word of the command, wherever that word was written or passed on.
pub fn after_word(word: &[Cell], name: &str, value: &str, document: &Document) -> Vec<Edit> {
    let Some(last) = word.last() else { return Vec::new() };
    let mut ends = Vec::new();
    for place in last.trail().into_iter().rev().filter(|place| place.file == MAIN_FILE) {
        let is_before_quote = matches!(document.chars.get(place.end), Some('"' | '\''));
        if is_before_quote {
            ends.push(place.end + 1);
        }
        ends.push(place.end);
    }

    let flags = spellings(name, ' ', value);
    let mut edits = Vec::new();
    for end in ends {
        edits.extend(flags.iter().map(|flag| Edit::insert(end, format!(" {flag}"))));
    }
    edits
}

fn spellings(name: &str, joint: char, value: &str) -> Vec<String> {
    if value.is_empty() {
        return vec![name.to_owned()];
    }
    quotings(value).iter().map(|value| format!("{name}{joint}{value}")).collect()
}

//! The regular expressions of `[[ =~ ]]`, `grep` and `sed`, in terms of the `regex-lite` crate.

use std::iter::Peekable;
use std::ops::Range;
use std::str::Chars;

use regex_lite::RegexBuilder;

use crate::text::{Cell, string};

const MAX_COMPILED_BYTES: usize = 1 << 16;
/// Longer text is not searched for a longer match.
const MAX_CHECKED_BYTES: usize = 500;
/// In the basic syntax these are operators only after a backslash.
const EXTENDED_OPERATORS: &str = "(){}|+?";

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Basic,
    Extended,
    Perl,
    Fixed,
}

pub struct Regex {
    anywhere: regex_lite::Regex,
    /// The same for a whole text, where the pattern has alternatives.
    whole: Option<regex_lite::Regex>,
}

/// The cells that the whole pattern and then each group matched.
pub type Groups = Vec<Option<Range<usize>>>;

impl Regex {
    /// None for what the crate lacks, such as a back-reference.
    pub fn new(pattern: &str, syntax: Syntax, ignores_case: bool) -> Option<Self> {
        let pattern = match syntax {
            Syntax::Perl => pattern.to_owned(),
            Syntax::Fixed => regex_lite::escape(pattern),
            Syntax::Basic | Syntax::Extended => translated(pattern, syntax)?,
        };
        let build = |pattern: &str| {
            let mut builder = RegexBuilder::new(pattern);
            builder.case_insensitive(ignores_case).dot_matches_new_line(true).size_limit(MAX_COMPILED_BYTES);
            builder.build().ok()
        };
        let has_alternatives = syntax != Syntax::Perl && pattern.contains('|');
        let whole = if has_alternatives { Some(build(&format!("^(?:{pattern})$"))?) } else { None };
        Some(Self { anywhere: build(&pattern)?, whole })
    }

    pub fn is_match(&self, text: &[Cell]) -> bool {
        self.anywhere.is_match(&string(text))
    }

    /// The first `count` matches. Of two alternatives POSIX takes the longer and the crate the first, so
    /// the answer is None where that may make a difference.
    pub fn matches(&self, text: &[Cell], count: usize) -> Option<Vec<Groups>> {
        let haystack = string(text);
        let offsets: Vec<usize> = haystack.char_indices().map(|(offset, _)| offset).collect();
        let cell_at = |offset: usize| offsets.partition_point(|start| *start < offset);
        let mut all = Vec::new();
        for captures in self.anywhere.captures_iter(&haystack).take(count) {
            let found = captures.get(0)?;
            if self.may_match_more(&haystack[found.start()..], found.len()) {
                return None;
            }
            let cells = |group: regex_lite::Match| cell_at(group.start())..cell_at(group.end());
            all.push(captures.iter().map(|group| group.map(cells)).collect());
        }
        Some(all)
    }

    fn may_match_more(&self, text: &str, matched: usize) -> bool {
        let Some(whole) = &self.whole else { return false };
        let mut longer = (matched + 1..=text.len()).filter_map(|end| text.get(..end));
        text.len() > MAX_CHECKED_BYTES || longer.any(|start| whole.is_match(start))
    }
}

fn translated(pattern: &str, syntax: Syntax) -> Option<String> {
    let is_basic = syntax == Syntax::Basic;
    let mut result = String::new();
    let mut rest = pattern.chars().peekable();
    while let Some(c) = rest.next() {
        let starts_branch = result.is_empty() || result.ends_with(['(', '|']);
        let follows_repetition =
            result.ends_with(['*', '+', '?']) && !result[..result.len() - 1].ends_with('\\');
        let (c, is_escaped) = if c == '\\' { (rest.next()?, true) } else { (c, false) };
        let is_operator = match c {
            _ if EXTENDED_OPERATORS.contains(c) => is_escaped == is_basic,
            _ if is_escaped => false,
            '^' => !is_basic || starts_branch,
            '$' => !is_basic || matches!(rest.peek(), None | Some('\\')),
            '*' => !starts_branch,
            _ => matches!(c, '.' | '['),
        };
        match c {
            // The crate would take `*?` for a lazy star.
            '?' if is_operator && (follows_repetition || starts_branch) => return None,
            '[' if is_operator => result += &bracket(&mut rest)?,
            _ if is_operator => result.push(c),
            's' | 'S' | 'w' | 'W' | 'b' | 'n' | 't' | '<' | '>' if is_escaped => result.extend(['\\', c]),
            _ if is_escaped && c.is_alphanumeric() => return None,
            _ => result += &regex_lite::escape(&c.to_string()),
        }
    }
    Some(result)
}

/// A bracket expression, after its `[`.
fn bracket(rest: &mut Peekable<Chars>) -> Option<String> {
    let mut class = String::from("[");
    class.extend(rest.next_if_eq(&'^'));
    if rest.next_if_eq(&']').is_some() {
        class += "\\]";
    }
    loop {
        match rest.next()? {
            ']' => return Some(class + "]"),
            '[' if rest.peek() == Some(&':') => {
                class.push('[');
                class.extend(rest.by_ref().take_while(|c| *c != ']'));
                class.push(']');
            }
            // `sed` reads `\t` and `\n` here as a tab and a line end, and `grep` does not.
            '\\' if rest.peek().is_some_and(|next| next.is_alphabetic()) => return None,
            c @ ('\\' | '[' | '&' | '~') => class.extend(['\\', c]),
            c => class.push(c),
        }
    }
}

//! Shell patterns, matched against text that keeps its origins.

use crate::text::{Cell, Text, is_placeholder};
use crate::words::{Part, flatten};

enum Token {
    Char(char),
    AnyChar,
    AnyText,
    Class { negated: bool, ranges: Vec<(char, char)> },
}

pub struct Pattern(Vec<Token>);

impl Pattern {
    /// None for what cannot be decided here: unknown text and extended patterns.
    pub fn new(parts: Vec<Part>) -> Option<Self> {
        let mut chars = Vec::new();
        for part in parts {
            let active = matches!(part, Part::Bare(_) | Part::Loose(_));
            chars.extend(flatten(vec![part]).iter().map(|cell| (cell.ch, active)));
        }
        let (mut tokens, mut rest) = (Vec::new(), chars.as_slice());
        while let [first, others @ ..] = rest {
            rest = others;
            let class_end = if *first == ('[', true) { class_end(others) } else { None };
            tokens.push(match (*first, class_end) {
                ((c, _), _) if is_placeholder(c) => return None,
                (('(' | '\\', true), _) => return None,
                (('*', true), _) => Token::AnyText,
                (('?', true), _) => Token::AnyChar,
                (('[', true), Some(end)) => {
                    rest = &others[end + 1..];
                    class(&others[..end].iter().map(|c| c.0).collect::<Vec<_>>())?
                }
                ((c, _), _) => Token::Char(c),
            });
        }
        Some(Self(tokens))
    }

    /// Whether trying it at every position of `text` would take too long.
    pub fn is_costly(&self, text: &[Cell]) -> bool {
        const MAX_COMPARISONS: usize = 1 << 26;
        let stars = self.0.iter().filter(|token| matches!(token, Token::AnyText)).count();
        stars.saturating_mul(text.len().saturating_pow(2)) > MAX_COMPARISONS
    }

    pub fn matches_anything(&self) -> bool {
        matches!(self.0.as_slice(), [Token::AnyText])
    }

    pub fn matches(&self, text: &[Cell]) -> bool {
        self.prefix_lengths(text).last() == Some(&text.len())
    }

    /// The lengths of all starts of `text` that match, ascending.
    pub fn prefix_lengths(&self, text: &[Cell]) -> Vec<usize> {
        self.ends_of_matches(text, |c| [c, c])
    }

    pub fn matches_in_any_case(&self, text: &[Cell]) -> bool {
        self.ends_of_matches(text, |c| [c.to_ascii_lowercase(), c.to_ascii_uppercase()]).last()
            == Some(&text.len())
    }

    /// `forms` gives what a character of the text may count as.
    fn ends_of_matches(&self, text: &[Cell], forms: fn(char) -> [char; 2]) -> Vec<usize> {
        let mut ends = vec![0];
        for token in &self.0 {
            let Some(&shortest) = ends.first() else { break };
            let accepts = |c: char| match token {
                Token::Char(wanted) => forms(c).contains(wanted),
                Token::Class { negated, ranges } => {
                    let is_listed = |c: &char| ranges.iter().any(|(first, last)| (first..=last).contains(&c));
                    forms(c).iter().any(is_listed) != *negated
                }
                Token::AnyChar | Token::AnyText => true,
            };
            ends = match token {
                Token::AnyText => (shortest..=text.len()).collect(),
                _ => ends
                    .iter()
                    .filter(|at| text.get(**at).is_some_and(|c| accepts(c.ch)))
                    .map(|at| at + 1)
                    .collect(),
            };
        }
        ends
    }

    /// Replaces the first `count` longest matches.
    pub fn replace(&self, text: &[Cell], replacement: &[Cell], mut count: usize) -> Text {
        let (mut result, mut rest) = (Text::new(), text);
        while count > 0 && !rest.is_empty() {
            match self.prefix_lengths(rest).pop().filter(|length| *length > 0) {
                Some(length) => {
                    result.extend_from_slice(replacement);
                    (rest, count) = (&rest[length..], count - 1);
                }
                None => {
                    result.push(rest[0].clone());
                    rest = &rest[1..];
                }
            }
        }
        [&result, rest].concat()
    }
}

/// The place of the `]` that ends a class. One that comes first, or ends a name such as `[:digit:]`, does not.
fn class_end(inside: &[(char, bool)]) -> Option<usize> {
    let first = usize::from(matches!(inside.first()?.0, '!' | '^'));
    let ends_name = |at: usize| inside[at - 1].0 == ':' && inside[..at].iter().any(|(c, _)| *c == '[');
    (first + 1..inside.len()).find(|at| inside[*at].0 == ']' && !ends_name(*at))
}

fn class(inside: &[char]) -> Option<Token> {
    let negated = matches!(inside, ['!' | '^', ..]);
    let (mut rest, mut ranges) = (&inside[usize::from(negated)..], Vec::new());
    loop {
        rest = match rest {
            [] => return Some(Token::Class { negated, ranges }),
            ['[', ':', ..] => {
                let (name, others) = rest.split_at(rest.iter().position(|c| *c == ']')? + 1);
                ranges.extend(named_class(&String::from_iter(name))?.into_iter().map(|c| (c, c)));
                others
            }
            [first, '-', last, others @ ..] => {
                ranges.push((*first, *last));
                others
            }
            [only, others @ ..] => {
                ranges.push((*only, *only));
                others
            }
        };
    }
}

/// The ASCII characters of a class such as `[:digit:]`.
pub fn named_class(name: &str) -> Option<Vec<char>> {
    let belongs: fn(&char) -> bool = match name {
        "[:lower:]" => char::is_ascii_lowercase,
        "[:upper:]" => char::is_ascii_uppercase,
        "[:digit:]" => char::is_ascii_digit,
        "[:alpha:]" => char::is_ascii_alphabetic,
        "[:alnum:]" => char::is_ascii_alphanumeric,
        "[:punct:]" => char::is_ascii_punctuation,
        "[:space:]" => char::is_ascii_whitespace,
        "[:blank:]" => |c| matches!(c, ' ' | '\t'),
        _ => return None,
    };
    Some(('\0'..='\x7f').filter(belongs).collect())
}

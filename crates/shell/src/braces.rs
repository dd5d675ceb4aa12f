//! `{a,b}` and `{1..4}`.

use brush_parser::ParserOptions;
use brush_parser::word::{self, BraceExpressionMember as Member, BraceExpressionOrText as Piece};

use crate::numbers::sequence;

const MAX_WORDS: usize = 2000;
/// The parser panics on a bound that overflows.
const MAX_DIGITS: usize = 18;

pub enum Braces {
    Absent,
    /// The words, still to be expanded in the other ways.
    Words(Vec<String>),
    /// They are too many, or of a form that is not followed.
    Unknown,
}

pub fn expand_braces(word: &str) -> Braces {
    if !word.contains('{') || !(word.contains(',') || word.contains("..")) {
        return Braces::Absent;
    }
    let mut bounds = word
        .split('{')
        .skip(1)
        .filter(|rest| rest.contains(".."))
        .flat_map(|rest| rest.split(['.', '}', '-', '+']));
    if bounds.any(|bound| bound.len() > MAX_DIGITS && bound.starts_with(|c: char| c.is_ascii_digit())) {
        return Braces::Unknown;
    }
    let Ok(Some(pieces)) = word::parse_brace_expansions(word, &ParserOptions::default()) else {
        return Braces::Absent;
    };
    if !pieces.iter().any(|piece| matches!(piece, Piece::Expr(_))) {
        return Braces::Absent;
    }
    // The parser drops the leading zeros that `{01..10}` asks for.
    let has_leading_zero =
        |bound: &str| bound.starts_with('0') && bound[1..].starts_with(|c: char| c.is_ascii_digit());
    if word.contains("..") && word.split(['{', '.', '-']).skip(1).any(has_leading_zero) {
        return Braces::Unknown;
    }
    combinations(&pieces).map_or(Braces::Unknown, Braces::Words)
}

fn combinations(pieces: &[Piece]) -> Option<Vec<String>> {
    let mut words = vec![String::new()];
    for piece in pieces {
        let endings = match piece {
            Piece::Text(text) => vec![text.clone()],
            Piece::Expr(members) => members.iter().map(choices).collect::<Option<Vec<_>>>()?.concat(),
        };
        if words.len() * endings.len() > MAX_WORDS {
            return None;
        }
        words =
            words.iter().flat_map(|start| endings.iter().map(move |end| format!("{start}{end}"))).collect();
    }
    Some(words)
}

fn choices(member: &Member) -> Option<Vec<String>> {
    let counted = |first: i64, increment: i64, last: i64| {
        let step = increment.checked_abs()?.max(1);
        sequence(first, if first <= last { step } else { -step }, last)
    };
    match *member {
        Member::Child(ref pieces) => combinations(pieces),
        Member::NumberSequence { start, end, increment } => {
            Some(counted(start, increment, end)?.iter().map(i64::to_string).collect())
        }
        Member::CharSequence { start, end, increment } => {
            let codes = counted(u32::from(start).into(), increment, u32::from(end).into())?;
            let letter = |code: &i64| char::from_u32(*code as u32).filter(char::is_ascii_alphabetic);
            codes.iter().map(|code| Some(letter(code)?.to_string())).collect()
        }
    }
}

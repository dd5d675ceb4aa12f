//! Programs that pick, order and join lines.

use crate::numbers::decimal;
use crate::options::Options;
use crate::text::{Cell, Text, computed, joined, string};

const DEFAULT_LINES: &str = "10";

/// The lines without their ends.
pub fn lines(text: &[Cell]) -> Vec<&[Cell]> {
    let mut lines: Vec<&[Cell]> = text.split(|cell| cell.ch == '\n').collect();
    lines.pop_if(|last| last.is_empty());
    lines
}

/// The lines, each with its end.
pub fn unlines(lines: impl IntoIterator<Item = impl AsRef<[Cell]>>) -> Text {
    let mut text = Text::new();
    for line in lines {
        text.extend_from_slice(line.as_ref());
        text.push(Cell::computed('\n'));
    }
    text
}

pub fn line(text: impl ToString) -> Text {
    unlines([computed(text)])
}

pub fn words(text: &[Cell]) -> impl Iterator<Item = &[Cell]> {
    text.split(|cell| cell.ch.is_ascii_whitespace()).filter(|word| !word.is_empty())
}

pub fn cat(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    Options::without_operands(arguments, "").map(|_| input.to_vec())
}

pub fn head_or_tail(program: &str, arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let is_count = |word: &Text| string(word).strip_prefix('-').and_then(decimal).is_some();
    let (count, units): (String, Vec<&[Cell]>) = match arguments {
        [only] if is_count(only) => {
            (string(&only[1..]), input.split_inclusive(|cell| cell.ch == '\n').collect())
        }
        _ => {
            let options = Options::without_operands(arguments, "n:c:")?;
            match options.value('c') {
                Some(count) => {
                    (count.to_owned(), string(input).is_ascii().then(|| input.chunks(1).collect())?)
                }
                None => (
                    options.value('n').unwrap_or(DEFAULT_LINES).to_owned(),
                    input.split_inclusive(|cell| cell.ch == '\n').collect(),
                ),
            }
        }
    };
    let number: usize = count.trim_start_matches(['+', '-']).parse().ok()?;
    let all = units.len();
    let range = match program {
        "head" if count.starts_with('-') => 0..all.saturating_sub(number),
        "head" => 0..number.min(all),
        _ if count.starts_with('+') => number.saturating_sub(1).min(all)..all,
        _ => all.saturating_sub(number)..all,
    };
    Some(units[range].concat())
}

pub fn paste(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let options = Options::without_operands(arguments, "sd:").filter(|options| options.has('s'))?;
    let delimiter: char = options.value('d').unwrap_or("\t").parse().ok()?;
    Some(unlines([lines(input).join(&Cell::computed(delimiter))]))
}

/// The order of text depends on the locale, so only lines of digits are sorted.
pub fn sort(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let options = Options::without_operands(arguments, "nru")?;
    let mut lines = lines(input);
    if lines.iter().any(|line| decimal(&string(line)).is_none_or(|number| number < 0)) {
        return None;
    }
    lines.sort_by_key(|line| (options.has('n').then_some(line.len()), string(line)));
    if options.has('u') {
        lines.dedup_by_key(|line| string(line));
    }
    if options.has('r') {
        lines.reverse();
    }
    Some(unlines(lines))
}

pub fn uniq(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    Options::without_operands(arguments, "")?;
    let mut lines = lines(input);
    lines.dedup_by_key(|line| string(line));
    Some(unlines(lines))
}

/// Without a command, it prints its input's words on one line.
pub fn xargs(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let words: Vec<Text> = words(input).map(<[Cell]>::to_vec).collect();
    let only_prints = arguments.is_empty() || string(&joined(arguments)) == "echo";
    let has_quotes = input.iter().any(|cell| matches!(cell.ch, '\'' | '"' | '\\'));
    let starts_with_option =
        words.first().is_some_and(|first| ["-n", "-e", "-E"].contains(&string(first).as_str()));
    (only_prints && !has_quotes && !starts_with_option).then(|| unlines([joined(&words)]))
}

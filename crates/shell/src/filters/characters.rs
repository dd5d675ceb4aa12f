//! Programs that cut, change and count characters.

use std::ops::RangeInclusive;

use super::lines::{line, lines, unlines, words};
use crate::escapes::{Escapes, unescaped};
use crate::options::Options;
use crate::pattern::named_class;
use crate::text::{Cell, Text, first_unknown, string};

pub fn cut(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let options = Options::without_operands(arguments, "d:f:c:b:s")?;
    let ranges = ranges(options.value('f').or(options.value('c')).or(options.value('b'))?)?;
    let is_wanted = |index: usize| ranges.iter().any(|range| range.contains(&(index + 1)));
    let delimiter: char = options.value('d').unwrap_or("\t").parse().ok()?;
    let mut kept = Vec::new();
    for line in lines(input) {
        let pieces: Vec<&[Cell]> = if options.has('f') {
            line.split(|cell| cell.ch == delimiter).collect()
        } else {
            // `cut` counts bytes.
            string(line).is_ascii().then(|| line.chunks(1).collect())?
        };
        let wanted: Vec<&[Cell]> =
            (0..pieces.len()).filter(|index| is_wanted(*index)).map(|index| pieces[index]).collect();
        if !options.has('f') {
            kept.push(wanted.concat());
        } else if pieces.len() > 1 {
            kept.push(wanted.join(&Cell::computed(delimiter)));
        } else if !options.has('s') {
            kept.push(line.to_vec());
        }
    }
    Some(unlines(kept))
}

/// A list such as `1,3-5,7-`.
fn ranges(list: &str) -> Option<Vec<RangeInclusive<usize>>> {
    let bound = |text: &str, open: usize| if text.is_empty() { Some(open) } else { text.parse().ok() };
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(bound(first, 1)?..=bound(last, usize::MAX)?)
            .filter(|range| !item.is_empty() && *range.start() > 0)
    };
    list.split(',').map(range).collect()
}

pub fn tr(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let options = Options::parse(arguments, "cds")?;
    let sets: Vec<Vec<char>> =
        options.operands.iter().map(|set| character_set(set)).collect::<Option<_>>()?;
    let (from, to) = match (sets.as_slice(), options.has('d'), options.has('s')) {
        ([from], true, false) | ([from], false, true) => (from, None),
        ([from, to], false, _) if !to.is_empty() && !options.has('c') => (from, Some(to)),
        _ => return None,
    };
    // An unknown's flags stay what they are only if no more than the space between them changes.
    let touches_words = options.has('c') || sets.concat().iter().any(|c| !c.is_whitespace() && *c != '\\');
    if touches_words && first_unknown(input).is_some() {
        return None;
    }
    let is_chosen = |c: char| from.contains(&c) != options.has('c');
    let mut text = Text::new();
    for cell in input.iter().filter(|cell| !(options.has('d') && is_chosen(cell.ch))) {
        let replacement =
            to.zip(from.iter().rposition(|c| *c == cell.ch)).map(|(to, at)| to[at.min(to.len() - 1)]);
        let cell = replacement.map_or_else(|| cell.clone(), Cell::computed);
        let is_squeezed = options.has('s') && to.map_or(is_chosen(cell.ch), |to| to.contains(&cell.ch));
        if !(is_squeezed && text.last().is_some_and(|last| last.ch == cell.ch)) {
            text.push(cell);
        }
    }
    Some(text)
}

fn character_set(written: &[Cell]) -> Option<Vec<char>> {
    let written = string(&unescaped(written, Escapes::C)?);
    if !written.is_ascii() {
        return None;
    }
    let mut set = Vec::new();
    let mut rest = written.as_str();
    while !rest.is_empty() {
        let length = match *rest.as_bytes() {
            [b'[', b':', ..] => {
                let length = rest.find(']')? + 1;
                set.extend(named_class(&rest[..length])?);
                length
            }
            [b'[', b'=', ..] | [b'[', _, b'*', ..] => return None,
            [first, b'-', last, ..] if first > last => return None,
            [first, b'-', last, ..] => {
                set.extend((first..=last).map(char::from));
                3
            }
            _ => {
                set.extend(rest.chars().next());
                1
            }
        };
        rest = &rest[length..];
    }
    Some(set)
}

pub fn rev(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    Options::without_operands(arguments, "").filter(|_| string(input).is_ascii())?;
    let mut text = input.to_vec();
    text.split_mut(|cell| cell.ch == '\n').for_each(<[Cell]>::reverse);
    Some(text)
}

pub fn wc(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let [option] = arguments else { return None };
    Some(line(match string(option).as_str() {
        "-l" => input.iter().filter(|cell| cell.ch == '\n').count(),
        "-w" => words(input).count(),
        "-c" | "-m" if string(input).is_ascii() => input.len(),
        _ => return None,
    }))
}

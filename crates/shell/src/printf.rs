//! `printf`'s formats.

use crate::escapes::{Escapes, unescaped};
use crate::numbers::decimal;
use crate::text::{Cell, Text, computed, first_unknown, string};

const MAX_WIDTH: usize = 1000;
const DEFAULT_DECIMALS: usize = 6;

/// One `%` and what follows it.
struct Conversion {
    aligns_left: bool,
    pads_with_zeros: bool,
    width: usize,
    precision: Option<usize>,
    letter: char,
}

/// None for a format that is not understood, or for a number that is not plain.
pub fn formatted(format: &[Cell], mut values: &[Text]) -> Option<Text> {
    let mut text = Text::new();
    // The format is used again while values are left.
    loop {
        let values_before = values.len();
        let mut rest = format;
        while !rest.is_empty() {
            let (literal, after) =
                rest.split_at(rest.iter().position(|cell| cell.ch == '%').unwrap_or(rest.len()));
            text.extend(unescaped(literal, Escapes::C)?);
            rest = after;
            if rest.split_off_first().is_none() {
                break;
            }
            match Conversion::parse(&mut rest)? {
                Conversion { letter: '%', .. } => text.push(Cell::computed('%')),
                conversion => {
                    text.extend(conversion.apply(values.split_off_first().map_or(&[], Vec::as_slice))?)
                }
            }
        }
        if values.is_empty() || values.len() == values_before {
            return Some(text);
        }
        if text.len() > MAX_WIDTH * MAX_WIDTH {
            return None;
        }
    }
}

impl Conversion {
    fn parse(rest: &mut &[Cell]) -> Option<Self> {
        let length = rest.iter().position(|cell| !matches!(cell.ch, '0'..='9' | '-' | '.'))?;
        let written = string(&rest[..length]);
        let letter = rest[length].ch;
        *rest = &rest[length + 1..];
        let size = |digits: &str| format!("0{digits}").parse().ok().filter(|size| *size <= MAX_WIDTH);
        let unaligned = written.trim_start_matches('-');
        let (width, precision) = match unaligned.split_once('.') {
            Some((width, precision)) => (width, Some(size(precision)?)),
            None => (unaligned, None),
        };
        Some(Self {
            aligns_left: written.starts_with('-'),
            pads_with_zeros: width.starts_with('0') && !matches!(letter, 's' | 'b' | 'q'),
            width: size(width)?,
            precision,
            letter,
        })
    }

    fn apply(&self, value: &[Cell]) -> Option<Text> {
        let is_plain = self.width == 0 && self.precision.is_none();
        if first_unknown(value).is_some() {
            return (self.letter == 's' && is_plain).then(|| value.to_vec());
        }
        let number = if value.is_empty() { "0".to_owned() } else { string(value) };
        let text = match (self.letter, self.precision) {
            ('s', None) => value.to_vec(),
            ('s', Some(length)) if string(value).is_ascii() => value[..length.min(value.len())].to_vec(),
            ('b', None) => unescaped(value, Escapes::Echo)?,
            ('q', None) => with_backslashes(value)?,
            ('d' | 'i', None) => computed(decimal(&number)?),
            ('x', None) => computed(format!("{:x}", decimal(&number)?)),
            ('f', decimals) => {
                let number = number.parse::<f64>().ok().filter(|number| number.is_finite())?;
                computed(format!("{number:.*}", decimals.unwrap_or(DEFAULT_DECIMALS)))
            }
            _ => return None,
        };
        Some(self.padded(text))
    }

    fn padded(&self, mut text: Text) -> Text {
        let missing = self.width.saturating_sub(string(&text).len());
        let (at, filler) = if self.aligns_left {
            (text.len(), " ")
        } else if self.pads_with_zeros {
            (usize::from(string(&text).starts_with('-')), "0")
        } else {
            (0, " ")
        };
        text.splice(at..at, computed(filler.repeat(missing)));
        text
    }
}

/// A word as `%q` writes it, unless that takes `$'...'`.
fn with_backslashes(word: &[Cell]) -> Option<Text> {
    if word.is_empty() {
        return Some(computed("''"));
    }
    let mut text = Text::new();
    for cell in word {
        if cell.ch.is_control() || matches!(cell.ch, '#' | '~') {
            return None;
        }
        if " !\"$&'()*,;<>?[\\]^`{|}".contains(cell.ch) {
            text.push(Cell::computed('\\'));
        }
        text.push(cell.clone());
    }
    Some(text)
}

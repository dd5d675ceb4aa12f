//! Backslash escapes, as `echo -e`, `printf` and `$'...'` read them.

use crate::text::{Cell, Text};

#[derive(Clone, Copy, PartialEq)]
pub enum Escapes {
    /// `echo -e` and `%b`, where an octal number starts with a zero.
    Echo,
    /// A format and `$'...'`, which also have escaped quotes.
    C,
}

/// None for an escape that gives no ASCII character.
pub fn unescaped(mut text: &[Cell], escapes: Escapes) -> Option<Text> {
    let mut plain = Text::new();
    while let Some(cell) = text.split_off_first() {
        let Some(next) = text.first().filter(|_| cell.ch == '\\') else {
            plain.push(cell.clone());
            continue;
        };
        let (ch, length) = match next.ch {
            'n' => ('\n', 1),
            't' => ('\t', 1),
            'r' => ('\r', 1),
            'a' => ('\x07', 1),
            'b' => ('\x08', 1),
            'f' => ('\x0c', 1),
            'v' => ('\x0b', 1),
            'e' | 'E' => ('\x1b', 1),
            '\\' => ('\\', 1),
            '\'' | '"' | '?' if escapes == Escapes::C => (next.ch, 1),
            '0'..='7' if escapes == Escapes::C => numbered(text, 0, 8, 3)?,
            '0' => numbered(text, 1, 8, 3)?,
            'x' => numbered(text, 1, 16, 2)?,
            '1'..='7' | 'c' | 'u' | 'U' => return None,
            _ => ('\\', 0),
        };
        plain.push(Cell::computed(ch));
        text = &text[length..];
    }
    Some(plain)
}

/// The character whose number starts at `start`, and where that number ends.
fn numbered(text: &[Cell], start: usize, radix: u32, most_digits: usize) -> Option<(char, usize)> {
    let digits: Vec<u32> =
        text[start..].iter().take(most_digits).map_while(|cell| cell.ch.to_digit(radix)).collect();
    let code = digits.iter().fold(0, |code, digit| code * radix + digit);
    let ch = char::from_u32(code).filter(|ch| ch.is_ascii() && *ch != '\0')?;
    Some((ch, start + digits.len()))
}

/// A word in single quotes, which the shell reads back as it is.
pub fn quoted(word: &[Cell]) -> Text {
    let mut text = vec![Cell::computed('\'')];
    for cell in word {
        if cell.ch == '\'' {
            text.extend("'\\'".chars().map(Cell::computed));
        }
        text.push(cell.clone());
    }
    text.push(Cell::computed('\''));
    text
}

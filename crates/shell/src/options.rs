//! The short options of builtins and small programs.

use crate::text::{Text, string};

pub struct Options<'w> {
    given: Vec<(char, String)>,
    pub operands: &'w [Text],
}

impl<'w> Options<'w> {
    /// `known` is written as for `getopts`: `d:s` is `-d VALUE` and `-s`. None where any other option is given.
    pub fn parse(mut words: &'w [Text], known: &str) -> Option<Self> {
        let mut given = Vec::new();
        while let [first, rest @ ..] = words {
            let word = string(first);
            let Some(letters) = word.strip_prefix('-').filter(|letters| !letters.is_empty()) else { break };
            words = rest;
            if letters == "-" {
                break;
            }
            for (at, letter) in letters.char_indices() {
                if !takes_value(known, letter)? {
                    given.push((letter, String::new()));
                    continue;
                }
                let mut value = letters[at + letter.len_utf8()..].to_owned();
                if value.is_empty() {
                    value = string(words.split_off_first()?);
                }
                given.push((letter, value));
                break;
            }
        }
        Some(Self { given, operands: words })
    }

    /// For a program that is to read standard input, and so is given no file.
    pub fn without_operands(words: &'w [Text], known: &str) -> Option<Self> {
        Self::parse(words, known).filter(|options| options.operands.iter().all(|word| string(word) == "-"))
    }

    pub fn has(&self, letter: char) -> bool {
        self.value(letter).is_some()
    }

    pub fn value(&self, letter: char) -> Option<&str> {
        self.values(letter).last()
    }

    pub fn values(&self, letter: char) -> impl Iterator<Item = &str> {
        self.given.iter().filter(move |(own, _)| *own == letter).map(|(_, value)| value.as_str())
    }
}

/// None where `known` lacks the letter.
pub fn takes_value(known: &str, letter: char) -> Option<bool> {
    let (_, after) = known.split_once(letter).filter(|_| letter != ':')?;
    Some(after.starts_with(':'))
}

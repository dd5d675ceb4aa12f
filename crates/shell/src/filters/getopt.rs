//! util-linux's `getopt`, which puts a script's arguments in order for `eval set --`.

use super::lines::unlines;
use crate::escapes::quoted;
use crate::options::takes_value;
use crate::text::{Text, computed, joined, string};

/// The options that the script takes, each with a colon if it has a value.
#[derive(Default)]
struct Known {
    short: String,
    long: Vec<String>,
}

/// None also for arguments that it would refuse.
pub fn getopt(arguments: &[Text]) -> Option<Text> {
    let (own, given) = arguments.split_at(arguments.iter().position(|word| string(word) == "--")?);
    let known = Known::parse(own)?;
    let mut rest = &given[1..];
    let mut options = Vec::new();
    let mut operands = Vec::new();
    while let Some(word) = rest.split_off_first() {
        let text = string(word);
        if text == "--" {
            break;
        }
        let (name, has_value, attached) = if let Some(long) = text.strip_prefix("--") {
            let name = long.split('=').next()?;
            let has_value = known.long.iter().find(|own| own.trim_end_matches(':') == name)?.ends_with(':');
            (format!("--{name}"), has_value, word.get(name.chars().count() + "--=".len()..))
        } else if text.starts_with('-') && word.len() > 1 {
            (
                string(&word[..2]),
                takes_value(&known.short, word[1].ch)?,
                Some(&word[2..]).filter(|rest| !rest.is_empty()),
            )
        } else {
            operands.push(quoted(word));
            continue;
        };
        options.push(computed(name));
        match (has_value, attached) {
            (true, Some(value)) => options.push(quoted(value)),
            (true, None) => options.push(quoted(rest.split_off_first()?)),
            (false, Some(_)) => return None,
            (false, None) => {}
        }
    }
    operands.extend(rest.iter().map(|word| quoted(word)));
    Some(unlines([joined(&[vec![Text::new()], options, vec![computed("--")], operands].concat())]))
}

impl Known {
    fn parse(mut words: &[Text]) -> Option<Self> {
        let mut known = Self::default();
        let mut has_short = false;
        while let Some(word) = words.split_off_first() {
            let word = string(word);
            let (option, value) = match word.split_once('=') {
                Some((option, value)) => (option, value.to_owned()),
                None => (word.as_str(), string(words.split_off_first()?)),
            };
            match option {
                // Optional values and the modes that a leading sign asks for are not followed.
                _ if value.contains("::") || value.starts_with(['+', '-']) => return None,
                "-o" | "--options" => (known.short, has_short) = (value, true),
                "-l" | "--long" | "--longoptions" => {
                    known.long.extend(value.split([',', ' ', '\n']).map(str::to_owned))
                }
                "-n" | "--name" => {}
                _ => return None,
            }
        }
        has_short.then_some(known)
    }
}

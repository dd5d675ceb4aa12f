//! The `s`, `d` and `p` commands of `sed`.

use super::lines::{lines, unlines};
use crate::options::Options;
use crate::regex::{Groups, Regex, Syntax};
use crate::text::{Cell, Text, string};

const MAX_LINE_CHARS: usize = 1 << 16;

enum Address {
    Every,
    Line(usize),
    Last,
    Matching(Regex),
}

enum Action {
    Delete,
    Print,
    Substitute { regex: Regex, replacement: String, is_global: bool, prints: bool },
}

pub fn sed(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    let options = Options::parse(arguments, "nErse:")?;
    let program = match options.operands {
        [] => options.values('e').collect::<Vec<_>>().join("\n"),
        [only] if !options.has('e') => string(only),
        _ => return None,
    };
    let syntax = if options.has('E') || options.has('r') { Syntax::Extended } else { Syntax::Basic };
    let commands = parse(&program, syntax)?;
    let lines = lines(input);
    let mut printed = Vec::new();
    'lines: for (index, line) in lines.iter().enumerate() {
        let mut line = line.to_vec();
        for (address, action) in &commands {
            let applies = match address {
                Address::Every => true,
                Address::Line(number) => index + 1 == *number,
                Address::Last => index + 1 == lines.len(),
                Address::Matching(regex) => regex.is_match(&line),
            };
            match action {
                _ if !applies => {}
                Action::Delete => continue 'lines,
                Action::Print => printed.push(line.clone()),
                Action::Substitute { regex, replacement, is_global, prints } => {
                    let matches = regex.matches(&line, if *is_global { usize::MAX } else { 1 })?;
                    line = substituted(&line, &matches, replacement)?;
                    printed.extend((*prints && !matches.is_empty()).then(|| line.clone()));
                }
            }
        }
        printed.extend((!options.has('n')).then_some(line));
    }
    let mut text = unlines(printed);
    // A last line without an end gets none.
    if input.last().is_some_and(|last| last.ch != '\n') {
        text.pop();
    }
    Some(text)
}

fn parse(mut program: &str, syntax: Syntax) -> Option<Vec<(Address, Action)>> {
    let mut commands = Vec::new();
    loop {
        program = program.trim_start_matches([';', ' ', '\n']);
        if program.is_empty() {
            return Some(commands);
        }
        let address = address(&mut program, syntax)?;
        commands.push((address, action(&mut program, syntax)?));
    }
}

fn address(program: &mut &str, syntax: Syntax) -> Option<Address> {
    let after_digits = program.trim_start_matches(|c: char| c.is_ascii_digit());
    if let Ok(number) = program[..program.len() - after_digits.len()].parse() {
        *program = after_digits;
        return Some(Address::Line(number));
    }
    if let Some(rest) = program.strip_prefix('$') {
        *program = rest;
        return Some(Address::Last);
    }
    let Some(rest) = program.strip_prefix('/') else { return Some(Address::Every) };
    *program = rest;
    Some(Address::Matching(regex(&delimited(program, '/')?, syntax, false)?))
}

fn action(program: &mut &str, syntax: Syntax) -> Option<Action> {
    let mut chars = program.trim_start().chars();
    let letter = chars.next()?;
    let delimiter = if letter == 's' { chars.next() } else { None };
    *program = chars.as_str();
    let parts = match delimiter {
        Some(delimiter) => Some((delimited(program, delimiter)?, delimited(program, delimiter)?)),
        None => None,
    };
    let (flags, rest) = program.split_once([';', '\n']).unwrap_or((program, ""));
    *program = rest;
    match (letter, parts, flags.trim()) {
        ('d', _, "") => Some(Action::Delete),
        ('p', _, "") => Some(Action::Print),
        (_, Some((pattern, replacement)), flags) if flags.chars().all(|flag| "gpiI".contains(flag)) => {
            Some(Action::Substitute {
                regex: regex(&pattern, syntax, flags.contains(['i', 'I']))?,
                replacement,
                is_global: flags.contains('g'),
                prints: flags.contains('p'),
            })
        }
        _ => None,
    }
}

/// An empty pattern would repeat the one before.
fn regex(pattern: &str, syntax: Syntax, ignores_case: bool) -> Option<Regex> {
    Regex::new(pattern, syntax, ignores_case).filter(|_| !pattern.is_empty())
}

/// Takes the text up to the next delimiter that has no backslash.
fn delimited(program: &mut &str, delimiter: char) -> Option<String> {
    let mut text = String::new();
    let mut chars = program.chars();
    loop {
        match chars.next()? {
            c if c == delimiter => break,
            '\\' => match chars.next()? {
                c if c == delimiter => text.push(c),
                c => text.extend(['\\', c]),
            },
            c => text.push(c),
        }
    }
    *program = chars.as_str();
    Some(text)
}

fn substituted(line: &[Cell], matches: &[Groups], replacement: &str) -> Option<Text> {
    let mut text = Text::new();
    let mut copied = 0;
    for groups in matches {
        let whole = groups[0].clone()?;
        text.extend_from_slice(&line[copied..whole.start]);
        copied = whole.end;
        let mut chars = replacement.chars();
        while let Some(c) = chars.next() {
            match (c, if c == '\\' { chars.next() } else { None }) {
                ('&', _) => text.extend_from_slice(&line[whole.clone()]),
                (_, Some(digit @ '0'..='9')) => {
                    let group = groups.get(digit.to_digit(10)? as usize)?;
                    text.extend_from_slice(&line[group.clone().unwrap_or_default()]);
                }
                (_, Some('n')) => text.push(Cell::computed('\n')),
                (_, Some('t')) => text.push(Cell::computed('\t')),
                (_, Some(letter)) if letter.is_alphabetic() => return None,
                (_, escaped) => text.push(Cell::computed(escaped.unwrap_or(c))),
            }
            if text.len() > MAX_LINE_CHARS {
                return None;
            }
        }
    }
    text.extend_from_slice(&line[copied..]);
    Some(text)
}

//! `$NAME` and the forms of `${...}`.

use std::ops::Range;

use anyhow::Result;
use brush_parser::word::{
    Parameter, ParameterExpr as Expr, ParameterTestType, ParameterTransformOp as Operator, SpecialParameter,
    SubstringMatchKind,
};

use crate::escapes::quoted;
use crate::pattern::Pattern;
use crate::shell::Shell;
use crate::status::{SUCCESS, Status};
use crate::text::{Cell, Text, computed, first_unknown, placeholder, string};
use crate::words::{Part, flatten};

/// Variables that the machine or bash sets.
const AMBIENT: [&str; 13] = [
    "HOME",
    "USER",
    "LOGNAME",
    "HOSTNAME",
    "PATH",
    "RANDOM",
    "SECONDS",
    "UID",
    "EUID",
    "PPID",
    "OSTYPE",
    "SHELL",
    "PIPESTATUS",
];

/// A parameter's words: none when it is unset, and several only for `$@` and whole arrays.
struct Value {
    words: Vec<Text>,
    /// Each word is an argument of its own even inside quotes.
    separate: bool,
}

impl Shell<'_> {
    pub(crate) fn parameter(&mut self, expression: &Expr, cells: &[Cell], quoted: bool) -> Result<Vec<Part>> {
        // The parser gives the operand as a plain string. It stands just before the closing brace.
        let operand = |text: &Option<String>| {
            let end = cells.len().saturating_sub(1);
            &cells[end.saturating_sub(text.as_ref().map_or(0, |text| text.chars().count()))..end]
        };
        let value = match expression {
            Expr::Parameter { parameter, indirect } => self.required(parameter, *indirect)?,
            Expr::UseDefaultValues { parameter, indirect, test_type, default_value }
            | Expr::AssignDefaultValues { parameter, indirect, test_type, default_value } => {
                let value = self.lookup(parameter, *indirect)?;
                let parts = match self.is_missing(&value, test_type) {
                    Status::Known(false) => return Ok(self.parts(value, quoted)),
                    Status::Known(true) => self.operand(operand(default_value), quoted)?,
                    Status::Unknown(unknown) => vec![Part::expanded(placeholder(unknown), quoted)],
                };
                if let (Expr::AssignDefaultValues { .. }, Parameter::Named(name)) = (expression, parameter) {
                    self.set(name, flatten(parts.clone()));
                }
                return Ok(parts);
            }
            Expr::UseAlternativeValue { parameter, indirect, test_type, alternative_value } => {
                let value = self.lookup(parameter, *indirect)?;
                match self.is_missing(&value, test_type) {
                    Status::Known(true) => single(Text::new()),
                    Status::Known(false) => return self.operand(operand(alternative_value), quoted),
                    Status::Unknown(unknown) => {
                        let alternative = flatten(self.operand(operand(alternative_value), quoted)?);
                        single(self.either(&alternative, &[], unknown))
                    }
                }
            }
            Expr::IndicateErrorIfNullOrUnset { parameter, indirect, test_type, .. } => {
                let value = self.lookup(parameter, *indirect)?;
                match self.is_missing(&value, test_type) {
                    SUCCESS => {
                        single(placeholder(self.unknown(format!("{parameter}, which the script requires"))))
                    }
                    _ => value,
                }
            }
            Expr::ParameterLength { parameter, indirect } => self.length(parameter, *indirect)?,
            Expr::MemberKeys { variable_name, concatenate } => {
                let variable = self.state.variable(variable_name).cloned().unwrap_or_default();
                let keys = variable.elements.iter().map(|(key, _)| computed(key));
                let open = variable.open_ended.map(|unknown| placeholder(self.derived(unknown)));
                Value { words: keys.chain(open).collect(), separate: !concatenate }
            }
            other => self.transformed(other, cells)?,
        };
        Ok(self.parts(value, quoted))
    }

    fn operand(&mut self, word: &[Cell], quoted: bool) -> Result<Vec<Part>> {
        let split = |part| if let Part::Bare(text) = part { Part::Loose(text) } else { part };
        Ok(self.expand(word, quoted)?.into_iter().map(split).collect())
    }

    fn parts(&self, value: Value, quoted: bool) -> Vec<Part> {
        if value.separate || !quoted {
            let parts = value.words.into_iter().flat_map(|word| [Part::Gap, Part::expanded(word, quoted)]);
            return parts.skip(1).collect();
        }
        let separator = computed(String::from_iter(self.separators().chars().next()));
        vec![Part::Quoted(value.words.join(separator.as_slice()))]
    }

    fn is_missing(&mut self, value: &Value, test: &ParameterTestType) -> Status {
        let text = value.words.concat();
        match test {
            _ if value.words.is_empty() => SUCCESS,
            ParameterTestType::Unset if text.is_empty() => Status::Known(false),
            _ => self.is_empty(&text),
        }
    }

    /// A parameter used without a default.
    fn required(&mut self, parameter: &Parameter, indirect: bool) -> Result<Value> {
        let value = self.lookup(parameter, indirect)?;
        let unknown = match parameter {
            _ if !value.words.is_empty() => return Ok(value),
            Parameter::Positional(number) if self.state.hidden.is_empty() => {
                self.unknown(format!("the script's argument ${number}"))
            }
            Parameter::Named(name) if self.state.unset_is_error => {
                self.unknown(format!("${name}, which the script requires"))
            }
            _ => return Ok(value),
        };
        self.trace.unknowns[unknown].absent = true;
        Ok(single(placeholder(unknown)))
    }

    fn lookup(&mut self, parameter: &Parameter, indirect: bool) -> Result<Value> {
        let one = |word: Option<Text>| Value { words: Vec::from_iter(word), separate: false };
        let value = match parameter {
            Parameter::Named(name) => one(self.element(name, "0")),
            Parameter::NamedWithIndex { name, index } => match self.key(name, index)? {
                Ok(key) => one(self.element(name, &key)),
                Err(unknown) => single(placeholder(unknown)),
            },
            Parameter::NamedWithAllIndices { name, concatenate } => {
                let words = self.state.variable(name).map(|variable| variable.values());
                Value {
                    words: words.unwrap_or_else(|| Vec::from_iter(self.element(name, "0"))),
                    separate: !concatenate,
                }
            }
            Parameter::Positional(0) | Parameter::Special(SpecialParameter::ShellName) => {
                single(self.state.script_name.clone())
            }
            Parameter::Positional(number) => one(self.state.arguments.get(*number as usize - 1).cloned()),
            Parameter::Special(SpecialParameter::AllPositionalParameters { concatenate }) => {
                Value { words: self.state.arguments.clone(), separate: !concatenate }
            }
            Parameter::Special(SpecialParameter::PositionalParameterCount) => {
                single(computed(self.state.arguments.len()))
            }
            Parameter::Special(SpecialParameter::LastExitStatus) => {
                match self.state.last_status.unwrap_or(SUCCESS) {
                    Status::Known(true) => single(computed(0)),
                    Status::Known(false) => single(computed(self.state.last_code.unwrap_or(1).max(1))),
                    Status::Unknown(unknown) => single(placeholder(unknown)),
                }
            }
            Parameter::Special(_) => single(placeholder(self.unknown(parameter.to_string()))),
        };
        self.reads.extend(value.words.iter().map(|word| self.trace.fingerprint(word)));
        if !indirect {
            return Ok(value);
        }
        let name = value.words.concat();
        match brush_parser::word::parse_parameter(&string(&name), &Default::default()) {
            Ok(target) if first_unknown(&name).is_none() => self.lookup(&target, false),
            _ => Ok(single(placeholder(self.unknown(format!("the variable that {parameter} names"))))),
        }
    }

    /// One element of a variable, or none when it is unset.
    pub(crate) fn element(&mut self, name: &str, key: &str) -> Option<Text> {
        let variable = self.state.variable(name);
        let is_always_set = AMBIENT.contains(&name) || name.starts_with("BASH");
        let text = match (variable.and_then(|v| v.open_ended), variable.and_then(|v| v.get(key))) {
            (Some(unknown), _) if key != "0" => placeholder(self.derived(unknown)),
            (_, Some(text)) => text.clone(),
            _ if name == "PWD" => self.state.folder.clone(),
            _ if is_always_set
                || self.conventions.ambient_prefixes.iter().any(|prefix| name.starts_with(prefix)) =>
            {
                let unknown = self.unknown(format!("${name}, which is set where the job runs"));
                // Outside a batch job, a scheduler's variable with a default takes that.
                self.trace.unknowns[unknown].absent = !is_always_set && !self.conventions.is_batch_job;
                placeholder(unknown)
            }
            _ => placeholder(self.state.unread_code?),
        };
        self.reads.push(self.trace.fingerprint(&text));
        Some(text)
    }

    /// The key that an index stands for, or the unknown that hides it.
    pub(crate) fn key(&mut self, name: &str, index: &str) -> Result<Result<String, usize>> {
        let variable = self.state.variable(name).cloned().unwrap_or_default();
        if variable.associative {
            let key = self.expand_scalar(&computed(index))?;
            return Ok(
                first_unknown(&key).map_or_else(|| Ok(string(&key)), |unknown| Err(self.derived(unknown)))
            );
        }
        let last = variable.last_index().unwrap_or(-1);
        let from_end = |index: i64| if index < 0 { (index + 1).saturating_add(last) } else { index };
        Ok(self.arithmetic(&computed(index))?.map(|index| from_end(index).to_string()))
    }

    fn length(&mut self, parameter: &Parameter, indirect: bool) -> Result<Value> {
        let words = self.lookup(parameter, indirect)?.words;
        let (length, unknown) = match parameter {
            Parameter::NamedWithAllIndices { name, .. } => match self.state.variable(name) {
                Some(variable) => (words.len(), variable.open_ended),
                None => (0, first_unknown(&words.concat())),
            },
            Parameter::Special(SpecialParameter::AllPositionalParameters { .. }) => (words.len(), None),
            _ => (words.concat().len(), first_unknown(&words.concat())),
        };
        Ok(single(unknown.map_or_else(|| computed(length), |unknown| placeholder(self.derived(unknown)))))
    }

    /// The forms that cut, replace or change case.
    fn transformed(&mut self, expression: &Expr, cells: &[Cell]) -> Result<Value> {
        let (parameter, pattern) = match expression {
            Expr::RemoveSmallestPrefixPattern { parameter, indirect: false, pattern }
            | Expr::RemoveLargestPrefixPattern { parameter, indirect: false, pattern }
            | Expr::RemoveSmallestSuffixPattern { parameter, indirect: false, pattern }
            | Expr::RemoveLargestSuffixPattern { parameter, indirect: false, pattern } => {
                (parameter, pattern.as_deref().unwrap_or_default())
            }
            Expr::ReplaceSubstring { parameter, indirect: false, pattern, .. } => {
                (parameter, pattern.as_str())
            }
            Expr::UppercasePattern { parameter, indirect: false, pattern }
            | Expr::LowercasePattern { parameter, indirect: false, pattern }
            | Expr::UppercaseFirstChar { parameter, indirect: false, pattern }
            | Expr::LowercaseFirstChar { parameter, indirect: false, pattern }
                if pattern.as_ref().is_none_or(String::is_empty) =>
            {
                (parameter, "")
            }
            Expr::Substring { parameter, indirect: false, .. }
            | Expr::Transform {
                parameter,
                indirect: false,
                op: Operator::Quoted | Operator::ToLowerCase | Operator::ToUpperCase,
            } => (parameter, ""),
            _ => return Ok(single(placeholder(self.unknown(format!("the expansion {}", string(cells)))))),
        };
        let mut value = self.required(parameter, false)?;
        if let Expr::Substring { offset, length, .. } = expression {
            return self.substring(
                parameter,
                value,
                &offset.value,
                length.as_ref().map(|length| &*length.value),
            );
        }
        let pattern = Pattern::new(self.expand(&computed(pattern), false)?);
        let replacement = match expression {
            Expr::ReplaceSubstring { replacement: Some(text), .. } => self.expand_scalar(&computed(text))?,
            _ => Text::new(),
        };
        let keeps_start = !matches!(
            expression,
            Expr::RemoveSmallestPrefixPattern { .. } | Expr::RemoveLargestPrefixPattern { .. }
        );
        for word in &mut value.words {
            if keeps_start {
                self.note_cut(word);
            }
            *word = match (&pattern, first_unknown(word)) {
                (_, Some(unknown)) => placeholder(self.derived(unknown)),
                (Some(pattern), _) if pattern.is_costly(word) => {
                    placeholder(self.unknown(format!("{} on a text this long", string(cells))))
                }
                (None, _) => placeholder(self.unknown(format!("the pattern in {}", string(cells)))),
                (Some(pattern), None) => transform(expression, word, pattern, &replacement),
            };
        }
        Ok(value)
    }

    fn substring(
        &mut self,
        parameter: &Parameter,
        mut value: Value,
        offset: &str,
        length: Option<&str>,
    ) -> Result<Value> {
        let offset = self.arithmetic(&computed(offset))?;
        let length = length.map(|length| self.arithmetic(&computed(length))).transpose()?.transpose();
        let (offset, length) = match (offset, length, first_unknown(&value.words.concat())) {
            (Ok(offset), Ok(length), None) => (offset, length),
            (Err(unknown), ..) | (_, Err(unknown), _) | (.., Some(unknown)) => {
                return Ok(single(placeholder(self.derived(unknown))));
            }
        };
        let range = |size: usize| substring_range(size as i64, offset, length);
        if let Parameter::Special(SpecialParameter::AllPositionalParameters { .. }) = parameter {
            value.words.insert(0, self.state.script_name.clone());
        } else if !matches!(parameter, Parameter::NamedWithAllIndices { .. }) {
            let text = value.words.concat();
            return Ok(single(text[range(text.len())].to_vec()));
        }
        value.words = value.words[range(value.words.len())].to_vec();
        Ok(value)
    }
}

/// A negative offset or length counts from the end.
fn substring_range(size: i64, offset: i64, length: Option<i64>) -> Range<usize> {
    let start = if offset < 0 { size + offset } else { offset };
    let start = if start < 0 { size } else { start.min(size) };
    let end = match length {
        None => size,
        Some(length) if length < 0 => size + length,
        Some(length) => start.saturating_add(length),
    };
    start as usize..end.clamp(start, size) as usize
}

fn single(word: Text) -> Value {
    Value { words: vec![word], separate: false }
}

fn with_first_changed(word: &[Cell], change: fn(&str) -> String) -> Text {
    let (first, rest) = word.split_at(word.len().min(1));
    [&computed(change(&string(first))), rest].concat()
}

fn transform(expression: &Expr, word: &[Cell], pattern: &Pattern, replacement: &[Cell]) -> Text {
    let prefixes = || pattern.prefix_lengths(word);
    let suffixes = || (0..=word.len()).filter(|start| pattern.matches(&word[*start..]));
    let with_prefix =
        |end: Option<usize>| end.map_or(word.to_vec(), |end| [replacement, &word[end..]].concat());
    let with_suffix =
        |start: Option<usize>| start.map_or(word.to_vec(), |start| [&word[..start], replacement].concat());
    match expression {
        Expr::UppercasePattern { .. } | Expr::Transform { op: Operator::ToUpperCase, .. } => {
            computed(string(word).to_uppercase())
        }
        Expr::LowercasePattern { .. } | Expr::Transform { op: Operator::ToLowerCase, .. } => {
            computed(string(word).to_lowercase())
        }
        Expr::UppercaseFirstChar { .. } => with_first_changed(word, str::to_uppercase),
        Expr::LowercaseFirstChar { .. } => with_first_changed(word, str::to_lowercase),
        Expr::Transform { .. } => quoted(word),
        Expr::RemoveSmallestPrefixPattern { .. } => with_prefix(prefixes().first().copied()),
        Expr::RemoveLargestPrefixPattern { .. }
        | Expr::ReplaceSubstring { match_kind: SubstringMatchKind::Prefix, .. } => {
            with_prefix(prefixes().pop())
        }
        Expr::RemoveSmallestSuffixPattern { .. } => with_suffix(suffixes().next_back()),
        Expr::ReplaceSubstring { match_kind: SubstringMatchKind::FirstOccurrence, .. } => {
            pattern.replace(word, replacement, 1)
        }
        Expr::ReplaceSubstring { match_kind: SubstringMatchKind::Anywhere, .. } => {
            pattern.replace(word, replacement, usize::MAX)
        }
        _ => with_suffix(suffixes().next()),
    }
}

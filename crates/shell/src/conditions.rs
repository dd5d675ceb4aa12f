//! `[ ]`, `[[ ]]` and the patterns of `case`.

use anyhow::Result;
use brush_parser::ast::{BinaryPredicate as Binary, ExtendedTestExpr, TestExpr, UnaryPredicate as Unary};

use crate::pattern::Pattern;
use crate::regex::{Regex, Syntax};
use crate::shell::Shell;
use crate::source::Source;
use crate::status::{FAILURE, SUCCESS, Status};
use crate::text::{Cell, Text, computed, first_unknown, string};
use crate::words::{Part, flatten};

impl Shell<'_> {
    pub(crate) fn test(&mut self, arguments: &[Text]) -> Status {
        let words: Vec<String> = arguments.iter().map(|word| string(word)).collect();
        // Bash reports a malformed test, such as one with an empty variable, and takes it as false.
        brush_parser::test_command::parse(&words).map_or(FAILURE, |test| self.plain_test(&test))
    }

    fn plain_test(&mut self, test: &TestExpr) -> Status {
        match test {
            TestExpr::False => FAILURE,
            TestExpr::Literal(word) => self.is_empty(&computed(word)).negated(),
            TestExpr::And(left, right) => both(self.plain_test(left), self.plain_test(right)),
            TestExpr::Or(left, right) => either(self.plain_test(left), self.plain_test(right)),
            TestExpr::Not(inner) => self.plain_test(inner).negated(),
            TestExpr::Parenthesized(inner) => self.plain_test(inner),
            TestExpr::UnaryTest(predicate, word) => self.unary(predicate, &computed(word)),
            TestExpr::BinaryTest(predicate, left, right) => {
                self.binary(predicate, &computed(left), &computed(right))
            }
        }
    }

    pub(crate) fn extended_test(&mut self, source: &Source, test: &ExtendedTestExpr) -> Result<Status> {
        Ok(match test {
            ExtendedTestExpr::And(left, right) => match self.extended_test(source, left)? {
                FAILURE => FAILURE,
                left => both(left, self.extended_test(source, right)?),
            },
            ExtendedTestExpr::Or(left, right) => match self.extended_test(source, left)? {
                SUCCESS => SUCCESS,
                left => either(left, self.extended_test(source, right)?),
            },
            ExtendedTestExpr::Not(inner) => self.extended_test(source, inner)?.negated(),
            ExtendedTestExpr::Parenthesized(inner) => self.extended_test(source, inner)?,
            ExtendedTestExpr::UnaryTest(predicate, word) => {
                let text = self.expand_scalar(&source.word(word))?;
                self.unary(predicate, &text)
            }
            ExtendedTestExpr::BinaryTest(predicate, left, right) => {
                let (left, right) = (self.expand_scalar(&source.word(left))?, source.word(right));
                match predicate {
                    Binary::StringExactlyMatchesPattern => self.matches(&left, &right)?,
                    Binary::StringDoesNotExactlyMatchPattern => self.matches(&left, &right)?.negated(),
                    Binary::StringMatchesRegex | Binary::StringContainsSubstring => {
                        self.matches_regex(&left, &right)?
                    }
                    _ if ordering_test(predicate).is_some() => {
                        let (left, right) = (self.arithmetic_text(&left)?, self.arithmetic_text(&right)?);
                        self.binary(predicate, &left, &right)
                    }
                    _ => {
                        let right = self.expand_scalar(&right)?;
                        self.binary(predicate, &left, &right)
                    }
                }
            }
        })
    }

    pub(crate) fn matches(&mut self, subject: &[Cell], pattern: &[Cell]) -> Result<Status> {
        let parts = self.expand(pattern, false)?;
        if parts.iter().all(|part| matches!(part, Part::Quoted(text) if text.is_empty())) {
            return Ok(self.is_empty(subject));
        }
        Ok(match (Pattern::new(parts), first_unknown(subject)) {
            (Some(pattern), _) if pattern.matches_anything() => SUCCESS,
            (_, Some(unknown)) => Status::Unknown(self.derived(unknown)),
            (Some(pattern), None) if self.state.ignores_case => {
                Status::Known(pattern.matches_in_any_case(subject))
            }
            (Some(pattern), None) => Status::Known(pattern.matches(subject)),
            (None, None) => Status::Unknown(self.unknown(format!("the pattern {}", string(pattern)))),
        })
    }

    /// `=~`, which leaves its groups in `BASH_REMATCH`.
    fn matches_regex(&mut self, subject: &[Cell], word: &[Cell]) -> Result<Status> {
        const GROUPS: &str = "BASH_REMATCH";
        let mut pattern = Text::new();
        for part in self.expand(word, false)? {
            let is_quoted = matches!(part, Part::Quoted(_));
            for cell in flatten(vec![part]) {
                if is_quoted && "\\.*+?()[]{}|^$".contains(cell.ch) {
                    pattern.push(Cell::computed('\\'));
                }
                pattern.push(cell);
            }
        }
        let hidden_by = first_unknown(subject).or(first_unknown(&pattern));
        let regex = Regex::new(&string(&pattern), Syntax::Extended, self.state.ignores_case)
            .filter(|_| hidden_by.is_none());
        if let Some(matches) = regex.as_ref().and_then(|regex| regex.matches(subject, 1)) {
            let groups =
                matches.iter().flatten().map(|group| subject[group.clone().unwrap_or_default()].to_vec());
            self.set_array(GROUPS, groups.collect());
            return Ok(Status::Known(!matches.is_empty()));
        }
        let unknown = match hidden_by {
            Some(cause) => self.derived(cause),
            None => self.unknown(format!("the regular expression {}", string(word))),
        };
        self.forget_array(GROUPS, unknown);
        Ok(regex.map_or(Status::Unknown(unknown), |regex| Status::Known(regex.is_match(subject))))
    }

    fn unary(&mut self, predicate: &Unary, text: &[Cell]) -> Status {
        match predicate {
            Unary::StringHasZeroLength => self.is_empty(text),
            Unary::StringHasNonZeroLength => self.is_empty(text).negated(),
            Unary::ShellVariableIsSetAndAssigned => self.is_set(text),
            _ if text.is_empty() => FAILURE,
            Unary::FileExists | Unary::FileExistsAndIsRegularFile | Unary::FileExistsAndIsReadable
                if self.find_file(text).is_some() =>
            {
                SUCCESS
            }
            // What is missing here may exist where the job runs.
            _ => Status::Unknown(self.unknown(format!("the outcome of the file test `{predicate}`"))),
        }
    }

    /// `-v`, of a variable or of one element.
    fn is_set(&mut self, word: &[Cell]) -> Status {
        if let Some(unknown) = first_unknown(word) {
            return Status::Unknown(self.derived(unknown));
        }
        let word = string(word);
        let (name, index) =
            word.strip_suffix(']').and_then(|word| word.split_once('[')).unwrap_or((&word, "0"));
        match self.element(name, index) {
            Some(value) => first_unknown(&value).map_or(SUCCESS, Status::Unknown),
            None => FAILURE,
        }
    }

    fn binary(&mut self, predicate: &Binary, left: &[Cell], right: &[Cell]) -> Status {
        let equal = match predicate {
            Binary::StringExactlyMatchesString | Binary::StringExactlyMatchesPattern => Some(true),
            Binary::StringDoesNotExactlyMatchString | Binary::StringDoesNotExactlyMatchPattern => Some(false),
            _ => None,
        };
        if let Some(equal) = equal.filter(|_| left.is_empty() || right.is_empty()) {
            let empty = self.is_empty(&[left, right].concat());
            return if equal { empty } else { empty.negated() };
        }
        if let Some(unknown) = first_unknown(left).or(first_unknown(right)) {
            return Status::Unknown(self.derived(unknown));
        }
        let (left, right) = (string(left), string(right));
        if let Some(holds) = ordering_test(predicate) {
            let numbers = left.trim().parse::<i64>().ok().zip(right.trim().parse::<i64>().ok());
            return Status::Known(numbers.is_some_and(|(left, right)| holds(left.cmp(&right))));
        }
        match equal {
            Some(equal) => Status::Known((left == right) == equal),
            None => Status::Unknown(self.unknown(format!("the outcome of the test `{predicate}`"))),
        }
    }
}

fn ordering_test(predicate: &Binary) -> Option<fn(std::cmp::Ordering) -> bool> {
    use std::cmp::Ordering;
    Some(match predicate {
        Binary::ArithmeticEqualTo => Ordering::is_eq,
        Binary::ArithmeticNotEqualTo => Ordering::is_ne,
        Binary::ArithmeticLessThan => Ordering::is_lt,
        Binary::ArithmeticLessThanOrEqualTo => Ordering::is_le,
        Binary::ArithmeticGreaterThan => Ordering::is_gt,
        Binary::ArithmeticGreaterThanOrEqualTo => Ordering::is_ge,
        _ => return None,
    })
}

fn both(left: Status, right: Status) -> Status {
    match (left, right) {
        (FAILURE, _) | (_, FAILURE) => FAILURE,
        (SUCCESS, other) | (other, _) => other,
    }
}

fn either(left: Status, right: Status) -> Status {
    both(left.negated(), right.negated()).negated()
}

//! `[ ]`, `[[ ]]` and the patterns of `case`.

use anyhow::Result;
use brush_parser::ast::{BinaryPredicate as Binary, ExtendedTestExpr, TestExpr, UnaryPredicate as Unary};

use super::expand::Part;
use super::pattern::Pattern;
use super::source::Source;
use super::text::{Cell, Text, computed, first_unknown, string};
use super::{SUCCESS, Shell, Status};

const FAILURE: Status = Status::Known(false);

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
            ExtendedTestExpr::And(left, right) => {
                both(self.extended_test(source, left)?, self.extended_test(source, right)?)
            }
            ExtendedTestExpr::Or(left, right) => {
                either(self.extended_test(source, left)?, self.extended_test(source, right)?)
            }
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
            (Some(pattern), None) => Status::Known(pattern.matches(subject)),
            (None, None) => Status::Unknown(self.unknown(format!("the pattern {}", string(pattern)))),
        })
    }

    fn unary(&mut self, predicate: &Unary, text: &[Cell]) -> Status {
        match predicate {
            Unary::StringHasZeroLength => self.is_empty(text),
            Unary::StringHasNonZeroLength => self.is_empty(text).negated(),
            Unary::ShellVariableIsSetAndAssigned => match self.element(&string(text), "0") {
                Some(value) => first_unknown(&value).map_or(SUCCESS, Status::Unknown),
                None => FAILURE,
            },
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
        let is_word = right.chars().all(|c| c.is_alphanumeric() || "_- ".contains(c));
        Status::Known(match (predicate, equal) {
            (_, Some(equal)) => (left == right) == equal,
            (Binary::StringContainsSubstring | Binary::StringMatchesRegex, _) if is_word => {
                left.contains(&right)
            }
            _ => return Status::Unknown(self.unknown(format!("the outcome of the test `{predicate}`"))),
        })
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

//! Programs that count and calculate.

use super::formula::{Division, Formula};
use super::lines::{line, lines, unlines};
use crate::numbers::{decimal, sequence};
use crate::options::Options;
use crate::text::{Cell, Text, computed, joined, string};

pub fn seq(arguments: &[Text]) -> Option<Text> {
    let options = Options::parse(arguments, "s:")?;
    let bounds: Vec<i64> =
        options.operands.iter().map(|word| decimal(&string(word))).collect::<Option<_>>()?;
    let numbers = match bounds[..] {
        [last] => sequence(1, 1, last),
        [first, last] => sequence(first, 1, last),
        [first, step, last] => sequence(first, step, last),
        _ => None,
    }?;
    let numbers: Vec<String> = numbers.iter().map(i64::to_string).collect();
    let separator = options.value('s').unwrap_or("\n");
    Some(if numbers.is_empty() { Text::new() } else { line(numbers.join(separator)) })
}

pub fn expr(arguments: &[Text]) -> Option<i64> {
    let is_token = |word: String| {
        decimal(&word).is_some()
            || ["+", "-", "*", "/", "%", "(", ")", "<", ">", "<=", ">="].contains(&&*word)
    };
    if !arguments.iter().all(|word| is_token(string(word))) {
        return None;
    }
    whole_result(&string(&joined(arguments)))
}

/// Without `scale` or `-l`, it calculates in whole numbers.
pub fn bc(arguments: &[Text], input: &[Cell]) -> Option<Text> {
    Options::without_operands(arguments, "q")?;
    let mut results = Vec::new();
    for line in lines(input) {
        let line = string(line);
        let formula = line.trim().strip_prefix("scale=0;").unwrap_or(&line);
        if !formula.chars().all(|c| c.is_ascii_digit() || " +-*/%^()<>=!".contains(c)) {
            return None;
        }
        results.push(computed(whole_result(formula)?));
    }
    Some(unlines(results))
}

fn whole_result(text: &str) -> Option<i64> {
    let no_variables = |_: &str| None;
    let mut formula = Formula::new(text, Division::Whole, &no_variables);
    let result = formula.comparison()?.text()?;
    formula.is_finished().then(|| decimal(&result))?
}

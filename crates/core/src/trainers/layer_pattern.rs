//! Which layers of a model have experts.

use std::iter::Peekable;
use std::str::Chars;

use super::table::flag;
use crate::job::{Arguments, MAX_LAYERS, Trainers};

/// Deeper than any pattern that a person writes, and far from the end of the stack.
const MAX_NESTING: u32 = 32;

impl Arguments {
    /// The trainer's number for each real layer. It numbers the no-op layers too, which a cut-down model has lost.
    pub(super) fn layer_numbers(&self, layers: u32) -> Vec<u32> {
        let stages = self.stages().ok().filter(|stages| stages.layers == Some(layers));
        let mut no_op = stages.into_iter().flat_map(|stages| stages.noop).peekable();
        (0..).filter(|number| no_op.next_if_eq(number).is_none()).take(layers as usize).collect()
    }

    /// For each of a mixture's layers with these numbers, whether it has experts.
    pub(super) fn expert_layers(&self, numbers: &[u32]) -> Vec<bool> {
        let numbers = numbers.iter().copied();
        if self.trainers() == Trainers::DEEPSPEED {
            let interval = self.value_or_default(flag::EXPERT_INTERVAL).and_then(|text| text.parse().ok());
            return numbers.map(|number| (number + 1) % interval.unwrap_or(1).max(1) == 0).collect();
        }
        let listed = self.value(flag::MOE_LAYER_FREQ).and_then(read_pattern);
        let dense_layers = self.count(flag::FIRST_K_DENSE_REPLACE).unwrap_or(0);
        let period = self.count(flag::MOE_LAYER_FREQ).unwrap_or(1).max(1);
        let has_experts = |number: u32| match &listed {
            Some(pattern) => pattern.get(number as usize).or(pattern.last()).is_none_or(|&has| has),
            None => number >= dense_layers && number.is_multiple_of(period),
        };
        numbers.map(has_experts).collect()
    }
}

/// Reads the Python list expressions that Megatron takes, such as `([0]*3+[1]*58)` and `([1]*3+[0])*2`.
pub(super) fn read_pattern(text: &str) -> Option<Vec<bool>> {
    let text: String = text.chars().filter(|letter| !" '\"\\".contains(*letter)).collect();
    let mut letters = text.chars().peekable();
    let pattern = read_sum(&mut letters, 0)?;
    letters.next().is_none().then_some(pattern)
}

fn read_sum(letters: &mut Peekable<Chars>, depth: u32) -> Option<Vec<bool>> {
    let mut pattern = read_product(letters, depth)?;
    while letters.next_if_eq(&'+').is_some() {
        pattern.extend(read_product(letters, depth)?);
        pattern.truncate(MAX_LAYERS as usize);
    }
    Some(pattern)
}

fn read_product(letters: &mut Peekable<Chars>, depth: u32) -> Option<Vec<bool>> {
    let mut pattern = match letters.next()? {
        '(' if depth < MAX_NESTING => {
            let inner = read_sum(letters, depth + 1)?;
            letters.next_if_eq(&')').map(|_| inner)?
        }
        '[' => {
            let mut entries = Vec::new();
            while letters.next_if_eq(&']').is_none() {
                entries.push(read_number(letters)? != 0);
                letters.next_if_eq(&',');
            }
            entries
        }
        _ => return None,
    };
    while letters.next_if_eq(&'*').is_some() {
        let length = pattern.len().saturating_mul(read_number(letters)?).min(MAX_LAYERS as usize);
        pattern = pattern.iter().copied().cycle().take(length).collect();
    }
    Some(pattern)
}

fn read_number(letters: &mut Peekable<Chars>) -> Option<usize> {
    let digits: String = std::iter::from_fn(|| letters.next_if(char::is_ascii_digit)).collect();
    digits.parse().ok()
}

//! Whole numbers as text.

/// No script counts this far to make a command line.
const MAX_SEQUENCE: usize = 2000;

/// A number without leading zeros, which would make it octal in some places and not in others.
pub fn decimal(text: &str) -> Option<i64> {
    text.parse().ok().filter(|number: &i64| number.to_string() == text)
}

/// The numbers from `first` up to and with `last`. None where they are too many.
pub fn sequence(first: i64, step: i64, last: i64) -> Option<Vec<i64>> {
    let is_within = |number: &i64| if step > 0 { *number <= last } else { *number >= last };
    let all = std::iter::successors(Some(first), |number| number.checked_add(step));
    let numbers: Vec<i64> = all.take_while(is_within).take(MAX_SEQUENCE + 1).collect();
    (step != 0 && numbers.len() <= MAX_SEQUENCE).then_some(numbers)
}

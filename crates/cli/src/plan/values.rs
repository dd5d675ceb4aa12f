//! Options that take one size or sweep over several.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use profile_agent_planner::MAX_SWEEP_POINTS;

/// A value, a list or a range, as in `4`, `2,4,8` or `1-16`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Values {
    ranges: Vec<RangeInclusive<u32>>,
    step: Step,
}

/// How a range goes from one value to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    One,
    Doubling,
}

impl From<u32> for Values {
    fn from(value: u32) -> Self {
        Self { ranges: vec![value..=value], step: Step::One }
    }
}

impl Values {
    /// A range holds every count.
    pub(super) fn of_nodes(text: &str) -> Result<Self, &'static str> {
        let ranges = ranges(text, |number| number.parse().ok());
        let ranges =
            ranges.ok_or("write a count above 0, a list or a rising range, as in 4, 2,4,8 or 1-16")?;
        Ok(Self { ranges, step: Step::One })
    }

    /// A range doubles from its start, and holds its end too. `32k` is 32,768.
    pub(super) fn of_lengths(text: &str) -> Result<Self, &'static str> {
        let length = |text: &str| {
            let (digits, unit) = match text.to_ascii_lowercase().chars().last()? {
                'k' => (&text[..text.len() - 1], 1 << 10),
                'm' => (&text[..text.len() - 1], 1 << 20),
                _ => (text, 1),
            };
            digits.parse::<u32>().ok()?.checked_mul(unit)
        };
        let help = "write a length above 0, a list or a rising range, as in 4096, 8k,32k or 4k-128k";
        Ok(Self { ranges: ranges(text, length).ok_or(help)?, step: Step::Doubling })
    }

    /// Rising, and each once. `option` is for the message.
    pub(super) fn listed(&self, option: &str) -> Result<Vec<u32>> {
        let mut values = BTreeSet::new();
        for range in &self.ranges {
            let next = |value: &u32| match self.step {
                Step::One => value.checked_add(1),
                Step::Doubling => value.checked_mul(2),
            };
            let within =
                std::iter::successors(Some(*range.start()), next).take_while(|value| range.contains(value));
            values.extend(within.take(MAX_SWEEP_POINTS + 1).chain([*range.end()]));
            ensure!(
                values.len() <= MAX_SWEEP_POINTS,
                "{option} has over {MAX_SWEEP_POINTS} values, which is the limit of a sweep: list some, as in 64,128,256,512"
            );
        }
        Ok(values.into_iter().collect())
    }
}

fn ranges(text: &str, number: impl Fn(&str) -> Option<u32>) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |part: &str| {
        let (low, high) = part.split_once('-').unwrap_or((part, part));
        let range = number(low.trim())?..=number(high.trim())?;
        (*range.start() > 0 && !range.is_empty()).then_some(range)
    };
    text.split(',').map(range).collect()
}

/// A number of tokens, as in `300B`, `1.5T` or `2e12`.
pub(super) fn token_count(text: &str) -> Result<f64, &'static str> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" => Some(1.0),
        "m" => Some(1e6),
        "b" => Some(1e9),
        "t" => Some(1e12),
        _ => None,
    };
    let count = unit.zip(digits.parse::<f64>().ok()).map(|(unit, number)| unit * number);
    count
        .filter(|count| (1.0..=1e18).contains(count))
        .ok_or("write a number of tokens, as in 300B, 1.5T or 2e12")
}

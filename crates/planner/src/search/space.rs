//! The part of the layout space that a user leaves open.

use std::collections::BTreeMap;
use std::ops::{Index, RangeInclusive};
use std::str::FromStr;

use profile_agent_core::job::{Dimension, Layout, Switches};

/// The values that one dimension may take, as in `2`, `1,2,4`, `2-8` or `4-`. The default is any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowed(Vec<RangeInclusive<u32>>);

impl Allowed {
    pub fn only(value: u32) -> Self {
        Self(vec![value..=value])
    }

    pub fn is_any(&self) -> bool {
        self.0.is_empty()
    }

    /// The values, where each was named on its own.
    pub fn listed(&self) -> Option<Vec<u32>> {
        let mut values = Vec::new();
        for range in &self.0 {
            if range.start() != range.end() {
                return None;
            }
            values.push(*range.start());
        }
        Some(values)
    }

    pub fn contains(&self, value: impl Into<u32>) -> bool {
        let value = value.into();
        self.is_any() || self.0.iter().any(|range| range.contains(&value))
    }
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ranges: Option<Vec<_>> = text.split(',').map(parse_range).collect();
        ranges.map(Self).ok_or_else(|| "write a value, a list or a range, as in 2, 1,2,4 or 2-8".to_owned())
    }
}

/// One value, or a range that may be open at either end.
fn parse_range(text: &str) -> Option<RangeInclusive<u32>> {
    let Some((low, high)) = text.split_once('-') else {
        let value = text.trim().parse().ok()?;
        return Some(value..=value);
    };
    let low = parse_end(low, 0)?;
    let high = parse_end(high, u32::MAX)?;
    (low <= high).then_some(low..=high)
}

fn parse_end(text: &str, if_open: u32) -> Option<u32> {
    match text.trim() {
        "" => Some(if_open),
        number => number.parse().ok(),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Space {
    bounds: BTreeMap<Dimension, Allowed>,
    /// Every stage must have as many layers.
    pub even_stages: bool,
    /// Every layout gets these.
    pub switches: Switches,
    /// Further switches are searched, and so is the experts' tensor-parallel size.
    pub searches_switches: bool,
    /// Every layout is tried, however many there are.
    pub is_exhaustive: bool,
}

impl Space {
    pub fn with(mut self, dimension: Dimension, allowed: Allowed) -> Self {
        if allowed.is_any() {
            self.bounds.remove(&dimension);
        } else {
            self.bounds.insert(dimension, allowed);
        }
        self
    }

    pub fn contains(&self, layout: &Layout) -> bool {
        let has_its_switches = match self.searches_switches {
            true => layout.switches.include(&self.switches),
            false => layout.switches == self.switches,
        };
        has_its_switches && self.bounds_hold(layout)
    }

    /// [`Self::contains`], whatever the layout's switches.
    pub(super) fn bounds_hold(&self, layout: &Layout) -> bool {
        self.bounds.iter().all(|(dimension, allowed)| allowed.contains(layout.get(*dimension)))
    }
}

impl Index<Dimension> for Space {
    type Output = Allowed;

    fn index(&self, dimension: Dimension) -> &Allowed {
        static ANY: Allowed = Allowed(Vec::new());
        self.bounds.get(&dimension).unwrap_or(&ANY)
    }
}

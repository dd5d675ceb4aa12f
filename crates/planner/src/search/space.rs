//! The part of the layout space that a user leaves open.

use std::collections::BTreeMap;
use std::ops::{Index, RangeInclusive};
use std::str::FromStr;

use profile_agent_core::job::{Dimension, Layout};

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
        self.0.iter().map(|range| (range.start() == range.end()).then_some(*range.start())).collect()
    }

    pub fn contains(&self, value: impl Into<u32>) -> bool {
        let value = value.into();
        self.is_any() || self.0.iter().any(|range| range.contains(&value))
    }
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let end =
            |text: &str, open| if text.trim().is_empty() { Some(open) } else { text.trim().parse().ok() };
        let range = |part: &str| match part.split_once('-') {
            Some((low, high)) => Some(end(low, 0)?..=end(high, u32::MAX)?).filter(|range| !range.is_empty()),
            None => part.trim().parse().ok().map(|value| value..=value),
        };
        let ranges: Option<_> = text.split(',').map(range).collect();
        ranges.map(Self).ok_or_else(|| "write a value, a list or a range, as in 2, 1,2,4 or 2-8".to_owned())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Space {
    bounds: BTreeMap<Dimension, Allowed>,
    /// Every stage must have as many layers.
    pub even_stages: bool,
}

impl Space {
    pub fn with(mut self, dimension: Dimension, allowed: Allowed) -> Self {
        self.bounds.insert(dimension, allowed);
        self.bounds.retain(|_, allowed| !allowed.is_any());
        self
    }

    pub fn contains(&self, layout: &Layout) -> bool {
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

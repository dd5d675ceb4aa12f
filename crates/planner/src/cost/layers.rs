//! A model's layers, as runs of alike ones.

use std::ops::Range;

/// A value for each layer. The last run has no end, so a cut-down profile serves a deeper model.
#[derive(Clone, Debug, PartialEq)]
pub struct Layers<T> {
    /// Each run's first layer, rising from 0.
    runs: Vec<(u32, T)>,
}

impl<T> Layers<T> {
    pub fn alike(value: T) -> Self {
        Self { runs: vec![(0, value)] }
    }

    pub fn are_alike(&self) -> bool {
        self.runs.len() == 1
    }

    pub fn get(&self, layer: u32) -> &T {
        &self.runs[self.runs.partition_point(|(start, _)| *start <= layer) - 1].1
    }

    /// Each run's first layer and value.
    pub fn runs(&self) -> impl Iterator<Item = (u32, &T)> {
        self.runs.iter().map(|(start, value)| (*start, value))
    }

    /// The runs that meet `range`, each with how many of its layers do.
    pub fn within(&self, range: Range<u32>) -> impl Iterator<Item = (f64, &T)> {
        self.runs.iter().enumerate().filter_map(move |(index, (start, value))| {
            let end = self.runs.get(index + 1).map_or(u32::MAX, |next| next.0);
            let count = end.min(range.end).saturating_sub(range.start.max(*start));
            (count > 0).then_some((f64::from(count), value))
        })
    }

    pub fn sum(&self, range: Range<u32>, of: impl Fn(&T) -> f64) -> f64 {
        self.within(range).map(|(count, value)| count * of(value)).sum()
    }

    /// The largest value in `range`, or 0.
    pub fn max(&self, range: Range<u32>, of: impl Fn(&T) -> f64) -> f64 {
        self.within(range).map(|(_, value)| of(value)).fold(0.0, f64::max)
    }

    /// Combines two values for each layer.
    pub fn zip<U, V>(&self, other: &Layers<U>, combine: impl Fn(&T, &U) -> V) -> Layers<V> {
        let mut starts: Vec<_> =
            self.runs.iter().map(|run| run.0).chain(other.runs.iter().map(|run| run.0)).collect();
        starts.sort_unstable();
        starts.dedup();
        Layers {
            runs: starts
                .into_iter()
                .map(|start| (start, combine(self.get(start), other.get(start))))
                .collect(),
        }
    }

    /// Converts each run, given its first layer.
    pub fn map<U>(&self, mut convert: impl FnMut(u32, &T) -> U) -> Layers<U> {
        Layers { runs: self.runs().map(|(start, value)| (start, convert(start, value))).collect() }
    }
}

impl<T: PartialEq> Layers<T> {
    /// From one value a layer; `None` without any.
    pub fn from_each(values: impl IntoIterator<Item = T>) -> Option<Self> {
        let mut runs: Vec<_> = (0..).zip(values).collect();
        runs.dedup_by(|later, earlier| later.1 == earlier.1);
        (!runs.is_empty()).then_some(Self { runs })
    }
}

/// The layers of each stage, from how many each has.
pub fn stage_ranges(split: &[u32]) -> impl Iterator<Item = (u32, Range<u32>)> {
    let ranges = split.iter().scan(0, |next, count| {
        *next += count;
        Some(*next - count..*next)
    });
    (0..).zip(ranges)
}

//! Robust statistics over a window's few samples.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub n: usize,
}

impl Summary {
    /// `None` without samples.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_unstable_by(f64::total_cmp);
        let n = sorted.len();
        let (min, max) = (*sorted.first()?, *sorted.last()?);
        Some(Self { median: (sorted[(n - 1) / 2] + sorted[n / 2]) / 2.0, min, max, n })
    }

    /// The median of the parts' medians, between the extremes of all their samples.
    pub fn merge(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let parts: Vec<Self> = parts.into_iter().flatten().collect();
        let start = Self { n: 0, ..Self::of(parts.iter().map(|part| part.median))? };
        Some(parts.iter().fold(start, |all, part| Self {
            median: all.median,
            min: all.min.min(part.min),
            max: all.max.max(part.max),
            n: all.n + part.n,
        }))
    }

    /// The same samples in a unit `unit` times as large.
    pub fn per(self, unit: f64) -> Self {
        Self { median: self.median / unit, min: self.min / unit, max: self.max / unit, n: self.n }
    }
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> Option<f64> {
    Summary::of(samples).map(|summary| summary.median)
}

/// The change over the series relative to its median, where nine in ten pairs of samples agree on
/// its direction. The slope is the median over pairs, so one slow step makes no trend.
pub(super) fn trend(series: &[f64]) -> Option<f64> {
    const MIN_SAMPLES: usize = 4;
    // Pairs grow with the square, so a long window is thinned.
    const MAX_SAMPLES: usize = 64;
    if series.len() < MIN_SAMPLES {
        return None;
    }
    let series: Vec<f64> = series.iter().copied().step_by(series.len().div_ceil(MAX_SAMPLES)).collect();
    let series = series.as_slice();
    let slopes: Vec<f64> = (0..series.len())
        .flat_map(|late| (0..late).map(move |early| (series[late] - series[early]) / (late - early) as f64))
        .collect();
    let slope = median(slopes.iter().copied())?;
    let agreeing = slopes.iter().filter(|other| **other * slope > 0.0).count();
    let level = median(series.iter().copied()).filter(|level| *level > 0.0)?;
    (agreeing * 10 >= slopes.len() * 9).then(|| slope * (series.len() - 1) as f64 / level)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_even_count_takes_the_mean_of_the_middle() {
        assert_eq!(
            Summary::of([4.0, 1.0, 2.0, 9.0]),
            Some(Summary { median: 3.0, min: 1.0, max: 9.0, n: 4 })
        );
        assert_eq!(Summary::of([]), None);
    }

    #[test]
    fn a_trend_needs_more_than_an_outlier_or_noise() {
        assert_eq!(trend(&[80.0, 90.0, 100.0, 110.0, 120.0]), Some(0.4));
        assert_eq!(trend(&[300.0, 100.0, 100.0, 100.0, 100.0]), None);
        assert_eq!(trend(&[100.0, 130.0, 90.0, 140.0, 120.0]), None);
    }
}

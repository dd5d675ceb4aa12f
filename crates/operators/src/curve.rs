//! How long a device takes for an amount of work, whatever the operator: a launch, then a rate that
//! varies with size as caches overflow.

/// Points of the curve: one for each doubling of the work.
const OCTAVES: usize = 128;
/// No single operator moves a point by more than this factor from its neighbours' median.
const OUTLIER_FACTOR: f64 = 2.0;

#[derive(Debug)]
pub struct Curve {
    launch_us: f64,
    us_per_unit: f64,
    /// Logarithm of measured over straight-line time, at each octave.
    bends: Vec<f64>,
}

impl Curve {
    /// Fits pairs of work and time. `None` without any.
    pub fn fit(points: &[(f64, f64)], launch_us: f64) -> Option<Self> {
        // Long operators show the rate; short ones show mostly the launch.
        let rates = points.iter().map(|&(size, us)| ((us - launch_us).max(us / 2.0) / size, us));
        let us_per_unit = weighted_median(rates.collect())?;
        let mut curve = Self { launch_us, us_per_unit, bends: Vec::new() };
        let offsets: Vec<_> =
            points.iter().map(|&(size, us)| (size.log2(), (us / curve.straight(size)).ln())).collect();
        let (low, high) = offsets.iter().fold((f64::MAX, 0.0_f64), |(l, h), p| (l.min(p.0), h.max(p.0)));
        let bend = |octave: usize| {
            // Beyond what was measured, the rate stays what it last was.
            let place = (octave as f64).max(low).min(high);
            let near = offsets.iter().map(|&(at, offset)| (offset, (1.0 + (at - place).powi(2)).powi(-2)));
            robust_mean(near.collect())
        };
        curve.bends = (0..=OCTAVES).map(bend).collect::<Option<_>>()?;
        Some(curve)
    }

    fn straight(&self, size: f64) -> f64 {
        self.launch_us + size * self.us_per_unit
    }

    pub fn time_us(&self, size: f64) -> f64 {
        let place = size.log2().clamp(0.0, (OCTAVES - 1) as f64);
        let (below, above) = (self.bends[place as usize], self.bends[place as usize + 1]);
        self.straight(size) * (below + (above - below) * place.fract()).exp()
    }
}

fn weighted_median(mut values: Vec<(f64, f64)>) -> Option<f64> {
    values.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut left = values.iter().map(|pair| pair.1).sum::<f64>() / 2.0;
    values.into_iter().find_map(|(value, weight)| {
        left -= weight;
        (left <= 0.0).then_some(value)
    })
}

/// The weighted mean of logarithms, with outliers drawn in.
fn robust_mean(values: Vec<(f64, f64)>) -> Option<f64> {
    let (median, reach) = (weighted_median(values.clone())?, OUTLIER_FACTOR.ln());
    let total: f64 = values.iter().map(|pair| pair.1).sum();
    Some(values.iter().map(|(v, weight)| v.clamp(median - reach, median + reach) * weight / total).sum())
}

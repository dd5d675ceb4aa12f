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
        // Long operators show the rate and short ones mostly the launch, so each counts by its time.
        let rates = points.iter().map(|&(size, us)| {
            let working_us = (us - launch_us).max(us / 2.0);
            Weighted { value: working_us / size, weight: us }
        });
        let us_per_unit = weighted_median(rates.collect())?;
        let mut curve = Self { launch_us, us_per_unit, bends: Vec::new() };
        // Each point as its octave, and the logarithm of its time over the straight line's.
        let offsets: Vec<(f64, f64)> =
            points.iter().map(|&(size, us)| (size.log2(), (us / curve.straight(size)).ln())).collect();
        let lowest = offsets.iter().map(|(octave, _)| *octave).fold(f64::MAX, f64::min);
        let highest = offsets.iter().map(|(octave, _)| *octave).fold(0.0, f64::max);
        for octave in 0..=OCTAVES {
            // Beyond what was measured, the rate stays what it last was.
            let centre = (octave as f64).max(lowest).min(highest);
            let neighbours = offsets.iter().map(|&(own_octave, offset)| {
                let squared_distance = (own_octave - centre).powi(2);
                Weighted { value: offset, weight: (1.0 + squared_distance).powi(-2) }
            });
            curve.bends.push(robust_mean(neighbours.collect())?);
        }
        Some(curve)
    }

    fn straight(&self, size: f64) -> f64 {
        self.launch_us + size * self.us_per_unit
    }

    pub fn time_us(&self, size: f64) -> f64 {
        let octave = size.log2().clamp(0.0, (OCTAVES - 1) as f64);
        let below = self.bends[octave as usize];
        let above = self.bends[octave as usize + 1];
        let bend = below + (above - below) * octave.fract();
        self.straight(size) * bend.exp()
    }
}

#[derive(Clone, Copy)]
struct Weighted {
    value: f64,
    weight: f64,
}

fn weighted_median(mut items: Vec<Weighted>) -> Option<f64> {
    items.sort_by(|a, b| a.value.total_cmp(&b.value));
    let mut weight_left = items.iter().map(|item| item.weight).sum::<f64>() / 2.0;
    for item in items {
        weight_left -= item.weight;
        if weight_left <= 0.0 {
            return Some(item.value);
        }
    }
    None
}

/// The weighted mean of logarithms, with outliers drawn in.
fn robust_mean(items: Vec<Weighted>) -> Option<f64> {
    let median = weighted_median(items.clone())?;
    let reach = OUTLIER_FACTOR.ln();
    let total_weight: f64 = items.iter().map(|item| item.weight).sum();
    let share =
        |item: &Weighted| item.value.clamp(median - reach, median + reach) * item.weight / total_weight;
    Some(items.iter().map(share).sum())
}

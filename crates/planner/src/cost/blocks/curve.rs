//! A quantity known at a few micro-batch sizes, read off at another.

/// Points in rising order of size, one a size.
#[derive(Default)]
pub(super) struct MbsCurve(Vec<(f64, f64)>);

impl MbsCurve {
    pub fn add(&mut self, mbs: u32, value: f64) {
        self.0.push((f64::from(mbs), value));
    }

    /// Interpolated between the points, and level outside them.
    pub fn within(&self, mbs: u32) -> Option<f64> {
        let (first, last) = (self.0.first()?, self.0.last()?);
        let mbs = f64::from(mbs).clamp(first.0, last.0);
        Some(self.segment(mbs).map_or(first.1, |line| line.at(mbs)))
    }

    /// Bytes are exact, so the line through the nearest two points is too. With one point, all but
    /// `fixed` is taken to be proportional.
    pub fn size(&self, mbs: u32, fixed: f64) -> Option<f64> {
        let mbs = f64::from(mbs);
        let &(known, value) = self.0.first()?;
        let fixed = fixed.min(value);
        Some(self.segment(mbs).map_or(fixed + (value - fixed) * mbs / known, |line| line.at(mbs)).max(0.0))
    }

    /// Times are noisy, so outside the points a least-squares line continues the nearest one. It is
    /// held between constant and proportional, which are the physical extremes.
    pub fn time(&self, mbs: u32) -> f64 {
        let (Some(&first), Some(&last)) = (self.0.first(), self.0.last()) else { return 0.0 };
        let size = f64::from(mbs);
        if (first.0..=last.0).contains(&size) {
            return self.within(mbs).unwrap_or(first.1);
        }
        let (known, value) = if size < first.0 { first } else { last };
        let proportional = value / known;
        value + self.slope().map_or(proportional, |slope| slope.min(proportional).max(0.0)) * (size - known)
    }

    fn slope(&self) -> Option<f64> {
        let mean = self.0.iter().map(|(x, _)| x).sum::<f64>() / self.0.len() as f64;
        let spread: f64 = self.0.iter().map(|(x, _)| (x - mean).powi(2)).sum();
        (spread > 0.0).then(|| self.0.iter().map(|(x, y)| (x - mean) * y).sum::<f64>() / spread)
    }

    fn segment(&self, mbs: f64) -> Option<Line> {
        let pair = self.0.windows(2).find(|pair| mbs <= pair[1].0).or(self.0.windows(2).last())?;
        Some(Line { from: pair[0], slope: (pair[1].1 - pair[0].1) / (pair[1].0 - pair[0].0) })
    }
}

struct Line {
    from: (f64, f64),
    slope: f64,
}

impl Line {
    fn at(&self, x: f64) -> f64 {
        self.from.1 + self.slope * (x - self.from.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_point_scales_all_but_the_fixed_part() {
        let curve = MbsCurve(vec![(2.0, 140.0)]);
        assert_eq!(curve.size(8, 100.0), Some(260.0));
        assert_eq!(curve.time(4), 280.0);
    }

    #[test]
    fn two_points_find_the_fixed_part_themselves() {
        let curve = MbsCurve(vec![(1.0, 110.0), (2.0, 120.0)]);
        assert_eq!(curve.size(8, 0.0), Some(180.0));
        assert_eq!(curve.time(8), 180.0);
    }

    #[test]
    fn noisy_times_never_fall_with_size_or_outgrow_it() {
        assert_eq!(MbsCurve(vec![(1.0, 100.0), (2.0, 90.0)]).time(8), 90.0);
        assert_eq!(MbsCurve(vec![(1.0, 100.0), (2.0, 300.0)]).time(4), 600.0);
    }
}

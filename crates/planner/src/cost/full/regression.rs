//! Bayesian calibration of a formula.
//!
//! A measurement's logarithm is the formula's, plus a discrepancy that similar layouts share (a
//! Gaussian process), plus noise. The formula's parameters are shifts from their prior, in standard
//! deviations. The sizes of discrepancy and noise are learnt too, and an outlier gets its own noise.

use super::matrix::{Cholesky, dot};

const ROUNDS: usize = 3;
const STEPS_A_ROUND: usize = 8;
const SLOPE_STEP: f64 = 1e-3;
/// An outlier's own variance, in squares of its error.
const OUTLIER_SLACK: f64 = 4.0;

pub(super) trait Problem {
    fn parameters(&self) -> usize;
    /// The logarithms of the measurements.
    fn targets(&self) -> &[f64];
    /// The logarithms of the formula at each measurement.
    fn predict(&self, shifts: &[f64]) -> Vec<f64>;
    /// A cheaper formula with the same slopes.
    fn predict_roughly(&self, shifts: &[f64]) -> Vec<f64> {
        self.predict(shifts)
    }
    /// The covariance of two measurements' discrepancies, in units of the scatter. It scales the noise too.
    fn likeness(&self, a: usize, b: usize) -> f64;
}

/// Standard deviations of logarithms.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scatter {
    pub discrepancy: f64,
    pub noise: f64,
}

/// What is expected of measurements before any is made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usual {
    pub scatter: Scatter,
    /// The shares of them that are outliers, too low and too high.
    pub outliers: [f64; 2],
}

#[derive(Clone, Debug)]
pub(super) struct Posterior {
    pub shifts: Vec<f64>,
    pub scatter: Scatter,
    /// The logarithm of how likely the measurements are under this prior.
    pub evidence: f64,
    /// Each measurement's slopes by parameter.
    slopes: Vec<Vec<f64>>,
    /// The measurements' covariance, the parameters' share included.
    covariance: Cholesky,
    /// What each measurement adds to the discrepancy of a layout just like it.
    weights: Vec<f64>,
    /// What the chance of being an outlier adds for a new measurement: half the outliers' mean square,
    /// since Student's t, which the intervals use, has twice the variance of its scale.
    outlier_share: f64,
}

/// The slopes of `formula` at `shifts`, by parameter.
pub(super) fn slopes(shifts: &[f64], formula: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let base = formula(shifts);
    nudged(shifts).map(|shifts| (formula(&shifts) - base) / SLOPE_STEP).collect()
}

fn nudged(shifts: &[f64]) -> impl Iterator<Item = Vec<f64>> {
    (0..shifts.len()).map(|index| {
        let mut shifts = shifts.to_vec();
        shifts[index] += SLOPE_STEP;
        shifts
    })
}

impl Posterior {
    pub fn fit(problem: &impl Problem, usual: Usual) -> Self {
        let size = problem.targets().len();
        let mut fit = Fit {
            problem,
            likeness: (0..size).map(|a| (0..=a).map(|b| problem.likeness(a, b)).collect()).collect(),
            shifts: vec![0.0; problem.parameters()],
            // A loose start keeps an outlier from dragging the formula before it is known as one.
            scatter: if size == 0 { usual.scatter } else { Scatter { noise: 0.15, ..usual.scatter } },
            outlier_variance: vec![0.0; size],
            residuals: Vec::new(),
            slopes: Vec::new(),
        };
        let mut evidence = 0.0;
        if size > 0 {
            fit.linearize();
            for _ in 0..ROUNDS {
                fit.descend();
                evidence = fit.weigh(usual);
            }
            fit.descend();
        }
        let pull = fit.errors(fit.scatter).solve(&fit.residuals);
        Self {
            weights: pull.iter().map(|pull| pull * fit.scatter.discrepancy.powi(2)).collect(),
            covariance: fit.covariance(fit.scatter),
            outlier_share: fit.outlier_variance.iter().sum::<f64>()
                / (2.0 * OUTLIER_SLACK * size.max(1) as f64),
            evidence,
            shifts: fit.shifts,
            scatter: fit.scatter,
            slopes: fit.slopes,
        }
    }

    /// What to add to the formula's logarithm, for a layout with this likeness to each measurement.
    pub fn discrepancy(&self, likeness: &[f64]) -> f64 {
        dot(&self.weights, likeness)
    }

    /// What a new measurement adds to [`Self::variance`] by chance.
    pub fn noise_variance(&self, own: f64) -> f64 {
        own * self.scatter.noise.powi(2) + self.outlier_share
    }

    /// The variance of the logarithm of a layout's true figure, whose likeness to itself is `own`.
    pub fn variance(&self, slopes: &[f64], likeness: &[f64], own: f64) -> f64 {
        let shared = |(own, likeness): (&Vec<f64>, &f64)| {
            dot(own, slopes) + likeness * self.scatter.discrepancy.powi(2)
        };
        let shared: Vec<_> = self.slopes.iter().zip(likeness).map(shared).collect();
        let prior = dot(slopes, slopes) + own * self.scatter.discrepancy.powi(2);
        (prior - self.covariance.squared_length(&shared)).max(0.0)
    }
}

struct Fit<'a, P> {
    problem: &'a P,
    /// The lower triangle.
    likeness: Vec<Vec<f64>>,
    shifts: Vec<f64>,
    scatter: Scatter,
    outlier_variance: Vec<f64>,
    residuals: Vec<f64>,
    slopes: Vec<Vec<f64>>,
}

impl<P: Problem> Fit<'_, P> {
    fn residuals_at(&self, shifts: &[f64]) -> Vec<f64> {
        self.problem
            .targets()
            .iter()
            .zip(self.problem.predict(shifts))
            .map(|(target, got)| target - got)
            .collect()
    }

    fn linearize(&mut self) {
        let base = self.problem.predict_roughly(&self.shifts);
        let moved: Vec<_> =
            nudged(&self.shifts).map(|shifts| self.problem.predict_roughly(&shifts)).collect();
        let slopes =
            |(row, base): (usize, &f64)| moved.iter().map(|moved| (moved[row] - base) / SLOPE_STEP).collect();
        self.slopes = base.iter().enumerate().map(slopes).collect();
        self.residuals = self.residuals_at(&self.shifts);
    }

    fn error_entry(&self, scatter: Scatter, a: usize, b: usize) -> f64 {
        let own =
            if a == b { scatter.noise.powi(2) * self.likeness[a][a] + self.outlier_variance[a] } else { 0.0 };
        scatter.discrepancy.powi(2) * self.likeness[a][b] + own
    }

    /// The covariance of discrepancy and noise.
    fn errors(&self, scatter: Scatter) -> Cholesky {
        Cholesky::new(self.likeness.len(), |a, b| self.error_entry(scatter, a, b))
    }

    fn covariance(&self, scatter: Scatter) -> Cholesky {
        Cholesky::new(self.likeness.len(), |a, b| {
            self.error_entry(scatter, a, b) + dot(&self.slopes[a], &self.slopes[b])
        })
    }

    /// The residuals that the linearized formula would have at the prior's centre.
    fn prior_residuals(&self) -> Vec<f64> {
        self.residuals
            .iter()
            .zip(&self.slopes)
            .map(|(residual, slopes)| residual + dot(slopes, &self.shifts))
            .collect()
    }

    /// Gauss-Newton steps, each shortened until it helps.
    fn descend(&mut self) {
        let errors = self.errors(self.scatter);
        let cost = |residuals: &[f64], shifts: &[f64]| errors.squared_length(residuals) + dot(shifts, shifts);
        for _ in 0..STEPS_A_ROUND {
            let pull = self.covariance(self.scatter).solve(&self.prior_residuals());
            let goal = |index: usize| {
                self.slopes.iter().zip(&pull).map(|(row, pull)| row[index] * pull).sum::<f64>()
            };
            let step: Vec<_> =
                self.shifts.iter().enumerate().map(|(index, shift)| goal(index) - shift).collect();
            let longest = step.iter().fold(2.0f64, |most, part| most.max(part.abs()));
            let now = cost(&self.residuals, &self.shifts);
            let better = [1.0, 0.5, 0.2, 0.05].into_iter().find_map(|share| {
                let moved =
                    self.shifts.iter().zip(&step).map(|(shift, part)| shift + share * part * 2.0 / longest);
                let moved: Vec<_> = moved.collect();
                (cost(&self.residuals_at(&moved), &moved) < now - 0.01).then_some(moved)
            });
            let Some(better) = better else { return };
            self.shifts = better;
            self.linearize();
        }
    }

    /// Learns the scatter and finds the outliers, worst first. Returns the logarithm of the evidence.
    fn weigh(&mut self, Usual { scatter: usual, outliers }: Usual) -> f64 {
        let (residuals, size) = (self.prior_residuals(), self.likeness.len());
        self.outlier_variance.fill(0.0);
        let mut evidence = self.learn_scatter(usual, &residuals);
        let mut price = 0.0;
        for _ in 0..(size / 4).min(12) {
            let covariance = self.covariance(self.scatter);
            let pull = covariance.solve(&residuals);
            // Each measurement's error when predicted from the others, and that in standard deviations.
            let left_out = (0..size).filter(|&row| self.outlier_variance[row] == 0.0).map(|row| {
                let unit: Vec<_> = (0..size).map(|other| f64::from(u8::from(other == row))).collect();
                let precision = covariance.squared_length(&unit);
                (row, pull[row] / precision, pull[row].abs() / precision.sqrt())
            });
            let Some((row, error, _)) = left_out.max_by(|a, b| a.2.total_cmp(&b.2)) else { break };
            let before = self.scatter;
            self.outlier_variance[row] = OUTLIER_SLACK * error * error;
            price -= outliers[usize::from(error > 0.0)].ln();
            let without = self.learn_scatter(usual, &residuals) - price;
            // An outlier must earn its place, or any scatter could be explained away.
            if without < evidence {
                (self.outlier_variance[row], self.scatter) = (0.0, before);
                break;
            }
            evidence = without;
        }
        evidence
    }

    /// Sets the scatter to its posterior mean over a grid, and returns the logarithm of the evidence.
    fn learn_scatter(&mut self, usual: Scatter, residuals: &[f64]) -> f64 {
        let size = self.likeness.len();
        let shared: Vec<Vec<f64>> =
            (0..size).map(|a| (0..=a).map(|b| dot(&self.slopes[a], &self.slopes[b])).collect()).collect();
        let grid = (-2..=3).flat_map(|wide| (-2..=6).map(move |noisy| (f64::from(wide), f64::from(noisy))));
        let scored = grid.map(|(wide, noisy)| {
            let scatter =
                Scatter { discrepancy: usual.discrepancy * wide.exp2(), noise: usual.noise * noisy.exp2() };
            let covariance = Cholesky::new(size, |a, b| self.error_entry(scatter, a, b) + shared[a][b]);
            // Most machines are quiet, but some are very noisy, so that prior has a long tail.
            let prior = wide.powi(2) + noisy.abs() / 1.5;
            (scatter, -0.5 * (covariance.squared_length(residuals) + covariance.log_determinant() + prior))
        });
        let scored: Vec<_> = scored.collect();
        let best = scored.iter().map(|(_, score)| *score).fold(f64::NEG_INFINITY, f64::max);
        let mean = |of: &dyn Fn(&Scatter) -> f64| {
            scored.iter().map(|(scatter, score)| of(scatter) * (score - best).exp()).sum::<f64>()
        };
        let total = mean(&|_| 1.0);
        // With few runs the noise's mean is nearly geometric, or its prior's long tail would decide it.
        let power = size as f64 / (size as f64 + 4.0);
        self.scatter = Scatter {
            discrepancy: mean(&|s| s.discrepancy) / total,
            noise: (mean(&|s| s.noise.powf(power)) / total).powf(1.0 / power),
        };
        best + total.ln()
    }
}

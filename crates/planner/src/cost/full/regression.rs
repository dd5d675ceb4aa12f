//! Bayesian calibration of a formula.
//!
//! A measurement's logarithm is the formula's, plus a discrepancy that similar layouts share (a
//! Gaussian process), plus noise. The formula's parameters are shifts from their prior, in standard
//! deviations. The sizes of discrepancy and noise are learnt too, and an outlier gets its own noise.

use std::ops::RangeInclusive;

use super::matrix::{Cholesky, dot};

/// The fit alternates this often between the parameters and the scatter.
const ROUNDS: usize = 3;
const STEPS_A_ROUND: usize = 8;
/// In standard deviations of a parameter: the nudge that finds a slope, and the longest step that is taken.
const SLOPE_STEP: f64 = 1e-3;
const LONGEST_STEP: f64 = 2.0;
/// The shares of a step that are tried in turn, until one lowers the cost by at least [`LEAST_PROGRESS`].
const STEP_SHARES: [f64; 4] = [1.0, 0.5, 0.2, 0.05];
const LEAST_PROGRESS: f64 = 0.01;
/// The fit starts with this much noise, so that an outlier cannot drag the formula before it is known as one.
const STARTING_NOISE: f64 = 0.15;

/// An outlier's own variance, in squares of its error.
const OUTLIER_SLACK: f64 = 4.0;
/// At most one in so many measurements is an outlier, and at most so many in all.
const MEASUREMENTS_AN_OUTLIER: usize = 4;
const MAX_OUTLIERS: usize = 12;

/// The sizes of discrepancy and of noise that are weighed, in doublings from the expected ones.
const DISCREPANCY_DOUBLINGS: RangeInclusive<i32> = -2..=3;
const NOISE_DOUBLINGS: RangeInclusive<i32> = -2..=6;
/// Most machines are quiet but some are very noisy, so the noise's prior has an exponential tail, which falls
/// by a factor of e over this many doublings. The discrepancy's is normal, with a deviation of one doubling.
const NOISE_TAIL_DOUBLINGS: f64 = 3.0;
/// With this many measurements, the noise's mean is halfway between geometric and arithmetic.
const MEASUREMENTS_TO_TRUST_NOISE: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Precision {
    Exact,
    /// A cheaper formula with the same slopes will do.
    Rough,
}

/// Measurements, and a formula for them.
pub(super) trait Fittable {
    fn parameters(&self) -> usize;
    /// The logarithms of the measurements.
    fn targets(&self) -> &[f64];
    /// The logarithms of the formula at each measurement.
    fn predict(&self, shifts: &[f64], precision: Precision) -> Vec<f64>;
    /// The covariance of two measurements' discrepancies, in units of the scatter. It scales the noise too.
    fn covariance(&self, a: usize, b: usize) -> f64;
}

/// Standard deviations of logarithms.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scatter {
    pub discrepancy: f64,
    pub noise: f64,
}

/// What is expected of measurements before any is made.
#[derive(Clone, Copy, Debug)]
pub(super) struct ExpectedErrors {
    pub scatter: Scatter,
    /// The shares of them that are outliers below the truth, and above it.
    pub low_outlier_share: f64,
    pub high_outlier_share: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Posterior {
    pub shifts: Vec<f64>,
    /// The logarithm of how likely the measurements are under this prior.
    pub log_evidence: f64,
    scatter: Scatter,
    /// Each measurement's slopes by parameter.
    slopes: Vec<Vec<f64>>,
    /// The measurements' covariance, the parameters' share included.
    covariance: Cholesky,
    /// What each measurement adds to the discrepancy of a layout just like it.
    weights: Vec<f64>,
    /// What the chance of being an outlier adds to the variance of a new measurement.
    outlier_variance: f64,
}

/// The slopes of `formula` at `shifts`, by parameter.
pub(super) fn slopes(shifts: &[f64], formula: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let base = formula(shifts);
    nudged(shifts).map(|shifts| (formula(&shifts) - base) / SLOPE_STEP).collect()
}

/// `shifts` with each parameter in turn moved a little.
fn nudged(shifts: &[f64]) -> impl Iterator<Item = Vec<f64>> {
    (0..shifts.len()).map(|index| {
        let mut shifts = shifts.to_vec();
        shifts[index] += SLOPE_STEP;
        shifts
    })
}

fn lower_triangle(size: usize, entry: impl Fn(usize, usize) -> f64) -> Vec<Vec<f64>> {
    (0..size).map(|row| (0..=row).map(|column| entry(row, column)).collect()).collect()
}

impl Posterior {
    pub fn fit(measurements: &impl Fittable, expected: ExpectedErrors) -> Self {
        let size = measurements.targets().len();
        let mut fit = Fitting {
            measurements,
            covariances: lower_triangle(size, |a, b| measurements.covariance(a, b)),
            shifts: vec![0.0; measurements.parameters()],
            scatter: expected.scatter,
            outlier_variances: vec![0.0; size],
            residuals: Vec::new(),
            slopes: Vec::new(),
        };
        let mut log_evidence = 0.0;
        if size > 0 {
            fit.scatter.noise = STARTING_NOISE;
            fit.linearize();
            for _ in 0..ROUNDS {
                fit.descend();
                log_evidence = fit.find_outliers(expected);
            }
            fit.descend();
        }
        let pulls = fit.error_covariance().solve(&fit.residuals);
        let outliers_mean_square =
            fit.outlier_variances.iter().sum::<f64>() / (OUTLIER_SLACK * size.max(1) as f64);
        Self {
            weights: pulls.iter().map(|pull| pull * fit.scatter.discrepancy.powi(2)).collect(),
            covariance: fit.whole_covariance(),
            // The intervals use Student's t, which has twice the variance of its scale.
            outlier_variance: outliers_mean_square / 2.0,
            log_evidence,
            shifts: fit.shifts,
            scatter: fit.scatter,
            slopes: fit.slopes,
        }
    }

    /// What to add to the formula's logarithm, for a layout with this covariance with each measurement.
    pub fn discrepancy(&self, covariances: &[f64]) -> f64 {
        dot(&self.weights, covariances)
    }

    /// What a new measurement adds to [`Self::variance`] by chance. `own` is its layout's covariance with itself.
    pub fn noise_variance(&self, own: f64) -> f64 {
        own * self.scatter.noise.powi(2) + self.outlier_variance
    }

    /// The variance of the logarithm of a layout's true figure: its variance under the prior, less what the
    /// measurements explain.
    pub fn variance(&self, slopes: &[f64], covariances: &[f64], own: f64) -> f64 {
        let discrepancy_variance = self.scatter.discrepancy.powi(2);
        let mut shared = Vec::with_capacity(covariances.len());
        for (seen_slopes, covariance) in self.slopes.iter().zip(covariances) {
            shared.push(dot(seen_slopes, slopes) + covariance * discrepancy_variance);
        }
        let under_prior = dot(slopes, slopes) + own * discrepancy_variance;
        (under_prior - self.covariance.squared_length(&shared)).max(0.0)
    }
}

/// A fit under way.
struct Fitting<'a, M> {
    measurements: &'a M,
    /// The lower triangle of [`Fittable::covariance`].
    covariances: Vec<Vec<f64>>,
    shifts: Vec<f64>,
    scatter: Scatter,
    /// Zero for a measurement that is no outlier.
    outlier_variances: Vec<f64>,
    /// Each measurement less the formula, and the formula's slopes, at `shifts`.
    residuals: Vec<f64>,
    slopes: Vec<Vec<f64>>,
}

impl<M: Fittable> Fitting<'_, M> {
    fn size(&self) -> usize {
        self.covariances.len()
    }

    fn residuals_at(&self, shifts: &[f64]) -> Vec<f64> {
        let predicted = self.measurements.predict(shifts, Precision::Exact);
        self.measurements
            .targets()
            .iter()
            .zip(predicted)
            .map(|(target, predicted)| target - predicted)
            .collect()
    }

    fn linearize(&mut self) {
        let base = self.measurements.predict(&self.shifts, Precision::Rough);
        self.slopes = vec![Vec::with_capacity(self.shifts.len()); base.len()];
        for shifts in nudged(&self.shifts) {
            for (row, moved) in self.measurements.predict(&shifts, Precision::Rough).into_iter().enumerate() {
                self.slopes[row].push((moved - base[row]) / SLOPE_STEP);
            }
        }
        self.residuals = self.residuals_at(&self.shifts);
    }

    fn error_entry(&self, scatter: Scatter, a: usize, b: usize) -> f64 {
        let mut entry = scatter.discrepancy.powi(2) * self.covariances[a][b];
        if a == b {
            entry += scatter.noise.powi(2) * self.covariances[a][a] + self.outlier_variances[a];
        }
        entry
    }

    /// Of discrepancy and noise.
    fn error_covariance(&self) -> Cholesky {
        Cholesky::new(self.size(), |a, b| self.error_entry(self.scatter, a, b))
    }

    /// Of those and the parameters.
    fn whole_covariance(&self) -> Cholesky {
        Cholesky::new(self.size(), |a, b| {
            self.error_entry(self.scatter, a, b) + dot(&self.slopes[a], &self.slopes[b])
        })
    }

    /// The residuals that the linearized formula would have at the prior's centre.
    fn prior_residuals(&self) -> Vec<f64> {
        let rows = self.residuals.iter().zip(&self.slopes);
        rows.map(|(residual, slopes)| residual + dot(slopes, &self.shifts)).collect()
    }

    /// The step to the most probable parameters of the linearized formula, shortened to [`LONGEST_STEP`].
    fn gauss_newton_step(&self) -> Vec<f64> {
        let pulls = self.whole_covariance().solve(&self.prior_residuals());
        let mut step = Vec::with_capacity(self.shifts.len());
        for (parameter, shift) in self.shifts.iter().enumerate() {
            let goal: f64 =
                self.slopes.iter().zip(&pulls).map(|(slopes, pull)| slopes[parameter] * pull).sum();
            step.push(goal - shift);
        }
        let longest = step.iter().fold(LONGEST_STEP, |most, part| most.max(part.abs()));
        step.iter().map(|part| part * LONGEST_STEP / longest).collect()
    }

    /// Moves the parameters towards their most probable values, until no step helps.
    fn descend(&mut self) {
        let errors = self.error_covariance();
        let cost = |residuals: &[f64], shifts: &[f64]| errors.squared_length(residuals) + dot(shifts, shifts);
        for _ in 0..STEPS_A_ROUND {
            let step = self.gauss_newton_step();
            let to_beat = cost(&self.residuals, &self.shifts) - LEAST_PROGRESS;
            let better = STEP_SHARES.into_iter().find_map(|share| {
                let moved: Vec<_> =
                    self.shifts.iter().zip(&step).map(|(shift, part)| shift + share * part).collect();
                (cost(&self.residuals_at(&moved), &moved) < to_beat).then_some(moved)
            });
            let Some(better) = better else { return };
            self.shifts = better;
            self.linearize();
        }
    }

    /// Of the measurements that are no outliers yet, the one that the others predict worst, and by how much.
    fn most_surprising(&self, residuals: &[f64]) -> Option<(usize, f64)> {
        let covariance = self.whole_covariance();
        let pulls = covariance.solve(residuals);
        let mut worst = None;
        let mut most_deviations = 0.0;
        for row in (0..self.size()).filter(|&row| self.outlier_variances[row] == 0.0) {
            let mut unit = vec![0.0; self.size()];
            unit[row] = 1.0;
            let precision = covariance.squared_length(&unit);
            let deviations = pulls[row].abs() / precision.sqrt();
            if deviations >= most_deviations {
                most_deviations = deviations;
                worst = Some((row, pulls[row] / precision));
            }
        }
        worst
    }

    /// Learns the scatter and finds the outliers, worst first. Returns the logarithm of the evidence.
    fn find_outliers(&mut self, expected: ExpectedErrors) -> f64 {
        let residuals = self.prior_residuals();
        self.outlier_variances.fill(0.0);
        let mut log_evidence = self.learn_scatter(expected.scatter, &residuals);
        let mut log_chance_of_outliers = 0.0;
        for _ in 0..(self.size() / MEASUREMENTS_AN_OUTLIER).min(MAX_OUTLIERS) {
            let Some((row, error)) = self.most_surprising(&residuals) else { break };
            let scatter_before = self.scatter;
            self.outlier_variances[row] = OUTLIER_SLACK * error * error;
            let share = if error > 0.0 { expected.high_outlier_share } else { expected.low_outlier_share };
            log_chance_of_outliers += share.ln();
            // Calling a measurement an outlier always explains the rest better, so any scatter could be explained
            // away. It stays one only if that gain outweighs how rare outliers are.
            let as_outlier = self.learn_scatter(expected.scatter, &residuals) + log_chance_of_outliers;
            if as_outlier < log_evidence {
                self.outlier_variances[row] = 0.0;
                self.scatter = scatter_before;
                break;
            }
            log_evidence = as_outlier;
        }
        log_evidence
    }

    /// Sets the scatter to its posterior mean over a grid, and returns the logarithm of the evidence.
    fn learn_scatter(&mut self, expected: Scatter, residuals: &[f64]) -> f64 {
        let size = self.size();
        let of_parameters = lower_triangle(size, |a, b| dot(&self.slopes[a], &self.slopes[b]));
        let mut grid = Vec::new();
        for discrepancy_doublings in DISCREPANCY_DOUBLINGS.map(f64::from) {
            for noise_doublings in NOISE_DOUBLINGS.map(f64::from) {
                let scatter = Scatter {
                    discrepancy: expected.discrepancy * discrepancy_doublings.exp2(),
                    noise: expected.noise * noise_doublings.exp2(),
                };
                let covariance =
                    Cholesky::new(size, |a, b| self.error_entry(scatter, a, b) + of_parameters[a][b]);
                let log_likelihood =
                    -0.5 * (covariance.squared_length(residuals) + covariance.log_determinant());
                let log_prior =
                    -0.5 * discrepancy_doublings.powi(2) - noise_doublings.abs() / NOISE_TAIL_DOUBLINGS;
                grid.push((scatter, log_likelihood + log_prior));
            }
        }

        // With few runs the noise's mean is nearly geometric, or its prior's long tail would decide it.
        let power = size as f64 / (size as f64 + MEASUREMENTS_TO_TRUST_NOISE);
        // Weights are taken relative to the highest, since their own values would underflow.
        let highest = grid.iter().map(|(_, log_weight)| *log_weight).fold(f64::NEG_INFINITY, f64::max);
        let mut total_weight = 0.0;
        let mut sums = Scatter { discrepancy: 0.0, noise: 0.0 };
        for (scatter, log_weight) in grid {
            let weight = (log_weight - highest).exp();
            total_weight += weight;
            sums.discrepancy += weight * scatter.discrepancy;
            sums.noise += weight * scatter.noise.powf(power);
        }
        self.scatter = Scatter {
            discrepancy: sums.discrepancy / total_weight,
            noise: (sums.noise / total_weight).powf(1.0 / power),
        };
        highest + total_weight.ln()
    }
}

//! Parameters after a fit, and what the fit says of a layout that it did not see.

use super::covariance::LayoutPoint;
use super::parameters::{Parameters, Prior};
use super::regression::{self, Posterior};

#[derive(Clone, Debug)]
pub(super) struct Calibrated<P> {
    pub prior: Prior<P>,
    /// The most probable values.
    pub best: P,
    pub posterior: Posterior,
    /// One for each measurement that the fit saw.
    pub points: Vec<LayoutPoint>,
}

impl<P: Parameters> Calibrated<P> {
    fn covariances(&self, point: &LayoutPoint) -> Vec<f64> {
        self.points.iter().map(|seen| seen.covariance(point)).collect()
    }

    /// The factor by which runs like this one differ from the formulas.
    pub fn correction(&self, point: &LayoutPoint) -> f64 {
        self.posterior.discrepancy(&self.covariances(point)).exp()
    }

    /// How much the logarithm of a figure varies from run to run.
    pub fn noise_variance(&self, point: &LayoutPoint) -> f64 {
        self.posterior.noise_variance(point.covariance(point))
    }

    /// The variance of the logarithm of `formula`, without noise.
    pub fn variance(&self, point: &LayoutPoint, formula: impl Fn(&P) -> f64) -> f64 {
        let slopes =
            regression::slopes(&self.posterior.shifts, |shifts| formula(&self.prior.at(shifts)).ln());
        self.posterior.variance(&slopes, &self.covariances(point), point.covariance(point))
    }

    /// The variance of the logarithm of `ratio`, which is the figure at `above` over that at `below`, without noise.
    pub fn ratio_variance(&self, above: &LayoutPoint, below: &LayoutPoint, ratio: impl Fn(&P) -> f64) -> f64 {
        let slopes = regression::slopes(&self.posterior.shifts, |shifts| ratio(&self.prior.at(shifts)).ln());
        let differences: Vec<f64> =
            self.points.iter().map(|seen| seen.covariance(above) - seen.covariance(below)).collect();
        let own = above.covariance(above) + below.covariance(below) - 2.0 * above.covariance(below);
        self.posterior.variance(&slopes, &differences, own)
    }
}

//! Fitting one set of speeds to the published runs of many jobs, which is how the Ascend defaults are made.
//!
//! `examples/fit_speeds.rs` reads the tables and calls this.

use std::collections::BTreeMap;

use super::machine::MeasuredMachine;
use super::matrix::Cholesky;
use super::parameters::{Parameters, Prior, Speeds};
use super::prepared_run::PreparedRun;
use super::regression;
use crate::cost::{Evidence, MeasuredRun};
use crate::device::DeviceSpec;

const STEPS: usize = 6;
/// A full step can overshoot, since the weights change with the errors.
const STEP_SHARE: f64 = 0.8;
/// Errors are taken to follow Student's t with so many degrees of freedom, so a run far off pulls little.
const DEGREES_OF_FREEDOM: f64 = 3.0;

/// A timed run, and how far it counts.
#[derive(Clone, Debug)]
pub struct PublishedRun {
    pub device: DeviceSpec,
    pub run: MeasuredRun,
    /// The usual error of such a run's logarithm.
    pub scatter: f64,
    /// Several runs of one job share a weight of 1.
    pub weight: f64,
}

/// Each speed's distance from the rates that need no run, in standard deviations of its prior.
#[derive(Clone, Debug)]
pub struct SpeedShifts(Vec<f64>);

impl Default for SpeedShifts {
    fn default() -> Self {
        Self(vec![0.0; Speeds::COUNT])
    }
}

impl SpeedShifts {
    /// What multiplies each speed, by its name.
    pub fn factors(&self) -> BTreeMap<&'static str, f64> {
        let mut factors = Speeds::ONES.shifted(&Speeds::spread_among_devices(), &self.0);
        factors.named().into_iter().map(|(name, factor)| (name, *factor)).collect()
    }
}

/// A run that can be priced at any speeds.
pub struct FittedRun<'a> {
    published: &'a PublishedRun,
    machine: MeasuredMachine,
    prepared: PreparedRun<'a>,
}

impl<'a> FittedRun<'a> {
    /// `None` for a run that cannot be priced, or has no time.
    pub fn new(published: &'a PublishedRun) -> Option<Self> {
        published.run.step_ns?;
        let hardware = crate::device::Hardware::Known(published.device.clone());
        let machine = MeasuredMachine::new(&Evidence { hardware, ..Evidence::default() });
        Some(Self { published, prepared: PreparedRun::new(&machine, &published.run)?, machine })
    }

    fn speeds(&self, shifts: &[f64]) -> Speeds {
        Prior { centre: Speeds::from_peaks(&self.published.device), spread: Speeds::spread_among_devices() }
            .at(shifts)
    }

    /// The logarithm of the predicted time over the measured one.
    pub fn error(&self, shifts: &SpeedShifts) -> f64 {
        let speeds = self.speeds(&shifts.0);
        let predicted_ns = self.prepared.timed(&self.machine, &speeds).step_ns(&self.prepared.chunks);
        self.published.run.step_ns.map_or(0.0, |ns| (predicted_ns / ns).ln())
    }

    fn slopes(&self, shifts: &SpeedShifts) -> Vec<f64> {
        regression::slopes(&shifts.0, |shifts| {
            let speeds = self.speeds(shifts);
            self.prepared.timed(&self.machine, &speeds).rough_step_ns(&self.prepared.chunks).ln()
        })
    }
}

/// The most probable speeds, by reweighted Gauss-Newton steps from the rates that need no run.
pub fn fit_speeds(runs: &[&FittedRun]) -> SpeedShifts {
    let mut shifts = SpeedShifts::default();
    for _ in 0..STEPS {
        // The prior adds the identity to the curvature, and the shifts to the gradient.
        let mut curvature = vec![vec![0.0; Speeds::COUNT]; Speeds::COUNT];
        let mut gradient = shifts.0.clone();
        for run in runs {
            let (error, slopes) = (run.error(&shifts), run.slopes(&shifts));
            let variance = DEGREES_OF_FREEDOM * run.published.scatter.powi(2) + error * error;
            let weight = run.published.weight * (DEGREES_OF_FREEDOM + 1.0) / variance;
            for (row, slope) in slopes.iter().enumerate() {
                gradient[row] += weight * error * slope;
                for (entry, other) in curvature[row].iter_mut().zip(&slopes) {
                    *entry += weight * slope * other;
                }
            }
        }
        let entry = |row: usize, column: usize| curvature[row][column] + f64::from(u8::from(row == column));
        let step = Cholesky::new(Speeds::COUNT, entry).solve(&gradient);
        for (shift, part) in shifts.0.iter_mut().zip(step) {
            *shift -= STEP_SHARE * part;
        }
    }
    shifts
}

//! Fitting the parameters: first to measured blocks, then to whole runs.

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::median;

use super::block_costs::{BlockCosts, MeasuredShape, PerBlock};
use super::calibrated::Calibrated;
use super::covariance::LayoutPoint;
use super::machine::MeasuredMachine;
use super::outside::OutsideMemory;
use super::parameters::{Footprints, Parameters, Prior, Speeds};
use super::prepared_run::PreparedRun;
use super::regression::{ExpectedErrors, Fittable, Posterior, Precision, Scatter};

// These were chosen with the residuals of the measured tables in view.
/// Disturbances slow a run, and hardly ever speed it up.
const TIME_ERRORS: ExpectedErrors = ExpectedErrors {
    scatter: Scatter { discrepancy: 0.08, noise: 0.015 },
    low_outlier_share: 0.01,
    high_outlier_share: 0.2,
};
const PEAK_ERRORS: ExpectedErrors = ExpectedErrors {
    scatter: Scatter { discrepancy: 0.03, noise: 0.03 },
    low_outlier_share: 0.05,
    high_outlier_share: 0.05,
};
/// The spread of the logarithm of the optimizer's time, once captures have timed that on its own.
const TIMED_OPTIMIZER_SPREAD: f64 = 0.15;
/// Where a run shows only which side of its limit it was on, it counts as this share of the limit away.
const BEYOND_LIMIT: f64 = 0.05;

/// The fit takes time with the cube of its measurements.
const MAX_MEASUREMENTS: usize = 96;
/// Measured peaks leave a quarter of that room for the runs that only failed or succeeded.
const MAX_PEAKS: usize = MAX_MEASUREMENTS * 3 / 4;

/// Measurements of one figure, each of a subject `S`, and the formula with parameters `P` that predicts them.
struct Measurements<'a, P, S> {
    prior: Prior<P>,
    subjects: Vec<S>,
    points: Vec<LayoutPoint>,
    logarithms: Vec<f64>,
    formula: &'a dyn Fn(&P, &S, Precision) -> f64,
}

impl<'a, P: Parameters, S> Measurements<'a, P, S> {
    fn new(prior: Prior<P>, formula: &'a dyn Fn(&P, &S, Precision) -> f64) -> Self {
        Self { prior, subjects: Vec::new(), points: Vec::new(), logarithms: Vec::new(), formula }
    }

    /// A figure of zero was not measured, and is left out.
    fn add(&mut self, subject: S, point: LayoutPoint, measured: f64) {
        if measured > 0.0 && measured.is_finite() && self.subjects.len() < MAX_MEASUREMENTS {
            self.subjects.push(subject);
            self.points.push(point);
            self.logarithms.push(measured.ln());
        }
    }

    fn fit(&self, expected: ExpectedErrors) -> Calibrated<P> {
        let posterior = Posterior::fit(self, expected);
        let best = self.prior.at(&posterior.shifts);
        Calibrated { prior: self.prior, best, posterior, points: self.points.clone() }
    }
}

impl<P: Parameters, S> Fittable for Measurements<'_, P, S> {
    fn parameters(&self) -> usize {
        P::COUNT
    }

    fn targets(&self) -> &[f64] {
        &self.logarithms
    }

    fn predict(&self, shifts: &[f64], precision: Precision) -> Vec<f64> {
        let parameters = self.prior.at(shifts);
        self.subjects.iter().map(|subject| (self.formula)(&parameters, subject, precision).ln()).collect()
    }

    fn covariance(&self, a: usize, b: usize) -> f64 {
        self.points[a].covariance(&self.points[b])
    }
}

/// Fits the speeds to the profiled blocks, and notes in `machine` what the formulas then still miss.
/// Returns the speeds, unless no block was timed.
pub(super) fn fit_blocks(machine: &mut MeasuredMachine, profiled: &Workload) -> Option<Speeds> {
    let mut sets = Vec::new();
    for set in machine.profile.sets.iter().filter(|set| !set.out_of_memory) {
        sets.push((machine.block_costs(profiled, &set.shape.layout()).ok()?, set));
    }
    let formula = |speeds: &Speeds, costs: &&BlockCosts, _| {
        let times = costs.times(&machine.network(speeds, profiled));
        times.layers.sum(0..costs.model.layers, |layer| layer.forward.ns + layer.backward.ns)
    };
    let mut layer_times = Measurements::new(Speeds::prior(&machine.hardware), &formula);
    for (costs, set) in &sets {
        let ns = set.layers.sum(0..costs.model.layers, |layer| layer.forward_ns + layer.backward_ns);
        layer_times.add(costs, LayoutPoint::new(profiled, &set.shape.layout()), ns);
    }
    let speeds = layer_times.fit(TIME_ERRORS).best;
    let network = machine.network(&speeds, profiled);
    let measured = sets.iter().map(|(costs, set)| MeasuredShape {
        shape: set.shape,
        scales: costs.scales(&PerBlock::measured(set), &network),
        is_timed: set.is_timed(),
    });
    machine.measured_shapes = measured.collect();
    machine.profile.has_times().then_some(speeds)
}

pub(super) fn fit_time(
    machine: &MeasuredMachine,
    mut prior: Prior<Speeds>,
    runs: &[PreparedRun],
) -> Calibrated<Speeds> {
    let optimizer_ratios = runs.iter().filter_map(|prepared| {
        let formula_ns = prepared.timed(machine, &prior.centre).optimizer_ns(0, &prepared.chunks);
        Some(prepared.run.optimizer_ns? / formula_ns).filter(|ratio| *ratio > 0.0 && ratio.is_finite())
    });
    // Without timed blocks the ratio would hold the device's whole unknown speed, which the fit finds again.
    if let Some(ratio) = median(optimizer_ratios).filter(|_| machine.profile.has_times()) {
        prior.centre.optimizer *= ratio;
        prior.spread.optimizer = TIMED_OPTIMIZER_SPREAD;
    }
    let formula = |speeds: &Speeds, prepared: &&PreparedRun, precision| match precision {
        Precision::Exact => prepared.timed(machine, speeds).step_ns(&prepared.chunks),
        Precision::Rough => prepared.timed(machine, speeds).rough_step_ns(&prepared.chunks),
    };
    let mut steps = Measurements::new(prior, &formula);
    for prepared in runs.iter().filter(|prepared| !prepared.run.out_of_memory) {
        if let Some(step_ns) = prepared.run.step_ns {
            let host_bound = prepared.timed(machine, &prior.centre).host_bound();
            steps.add(prepared, prepared.point.for_time(host_bound), step_ns);
        }
    }
    steps.fit(TIME_ERRORS)
}

/// The peaks of stages, each known by its run and its number.
type StagePeaks<'a, 'r> = Measurements<'a, Footprints, (&'r PreparedRun<'r>, u32)>;

pub(super) fn fit_memory(
    prior: Prior<Footprints>,
    runs: &[PreparedRun],
    outside: &OutsideMemory,
) -> Calibrated<Footprints> {
    let formula =
        |sizes: &Footprints, &(prepared, stage): &(&PreparedRun, u32), _| prepared.stage_bytes(sizes, stage);
    let mut peaks = Measurements::new(prior, &formula);
    for prepared in runs.iter().filter(|prepared| !prepared.run.out_of_memory) {
        let stages = prepared.run.layout.pp;
        for &(stage, bytes) in &prepared.run.stage_memory_bytes {
            // After the second stage, those before the last teach little more.
            let teaches = stage < stages && (stage <= 1 || stage + 1 == stages);
            if teaches && peaks.subjects.len() < MAX_PEAKS {
                peaks.add((prepared, stage), prepared.stage_point(&prior.centre, stage), bytes);
            }
        }
    }
    let fitted = fit_likeliest_trainer(&mut peaks);

    // A bare success or failure is evidence only where the fit so far contradicts it.
    let measured_count = peaks.subjects.len();
    for prepared in runs {
        let run = prepared.run;
        let is_bare = run.out_of_memory || run.stage_memory_bytes.is_empty();
        let Some(limit_bytes) = run.limit_bytes.filter(|_| is_bare) else { continue };
        let Some((stage, predicted_bytes)) = prepared.fullest_stage(&fitted) else { continue };
        let room_bytes = limit_bytes - outside.bytes(&prepared.placement());
        if run.out_of_memory != (predicted_bytes > room_bytes) {
            let side = if run.out_of_memory { BEYOND_LIMIT } else { -BEYOND_LIMIT };
            peaks.add(
                (prepared, stage),
                prepared.stage_point(&prior.centre, stage),
                room_bytes * (1.0 + side),
            );
        }
    }
    if peaks.subjects.len() > measured_count { peaks.fit(PEAK_ERRORS) } else { fitted }
}

/// Nothing need say how a trainer splits its layers, or what it does with the inputs that it gathers. So each
/// habit that the peaks could show is fitted, and `peaks` keeps the prior of the likeliest.
fn fit_likeliest_trainer(peaks: &mut StagePeaks) -> Calibrated<Footprints> {
    let any_run =
        |holds: fn(&Layout) -> bool| peaks.subjects.iter().any(|(prepared, _)| holds(&prepared.run.layout));
    let usual = peaks.prior;
    let mut others = Vec::new();
    // Measured blocks have already shown what becomes of gathered inputs, and leave none of them in the prior.
    if usual.centre.gathered > 0.0 && any_run(|layout| layout.sp && layout.pp == 1) {
        others.push(usual.keeping_gathered());
    }
    if any_run(|layout| layout.pp > 1 && layout.num_layer_list.is_empty()) {
        let balancing: Vec<_> = [usual].iter().chain(&others).map(|prior| prior.balancing()).collect();
        others.extend(balancing);
    }
    let mut likeliest = peaks.fit(PEAK_ERRORS);
    for prior in others {
        peaks.prior = prior;
        let other = peaks.fit(PEAK_ERRORS);
        if other.posterior.log_evidence > likeliest.posterior.log_evidence {
            likeliest = other;
        }
    }
    peaks.prior = likeliest.prior;
    likeliest
}

//! Fitting the parameters: first to measured blocks, then to whole runs.

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::median;

use super::architecture::Architecture;
use super::likeness::Point;
use super::parameters::{Footprints, Parameters, Prior, Speeds};
use super::placed::{Chunks, Placed};
use super::regression::{Posterior, Problem, Scatter, Usual};
use super::shaped::{Blocks, Passes, Shaped};
use super::time::Timed;
use super::{Calibrated, Machine};
use crate::cost::{Block, MeasuredRun};

/// Disturbances slow a run, and hardly ever speed it up.
const TIMES: Usual = Usual { scatter: Scatter { discrepancy: 0.08, noise: 0.015 }, outliers: [0.01, 0.2] };
const PEAKS: Usual = Usual { scatter: Scatter { discrepancy: 0.03, noise: 0.03 }, outliers: [0.05, 0.05] };
/// The fit takes time with the cube of its measurements.
const MAX_MEASUREMENTS: usize = 96;
/// Where a run shows only which side of its limit it was on, it counts as this far from it.
const BEYOND_LIMIT: f64 = 0.05;

/// Measurements of one figure, and the formula for each.
struct Measurements<'a, P, S> {
    prior: Prior<P>,
    subjects: Vec<S>,
    points: Vec<Point>,
    targets: Vec<f64>,
    /// The flag asks for the exact formula.
    formula: &'a dyn Fn(&P, &S, bool) -> f64,
}

impl<'a, P: Parameters, S> Measurements<'a, P, S> {
    fn new(prior: Prior<P>, formula: &'a dyn Fn(&P, &S, bool) -> f64) -> Self {
        Self { prior, subjects: Vec::new(), points: Vec::new(), targets: Vec::new(), formula }
    }

    fn add(&mut self, subject: S, point: Point, measured: f64) {
        if measured > 0.0 && measured.is_finite() && self.targets.len() < MAX_MEASUREMENTS {
            self.subjects.push(subject);
            self.points.push(point);
            self.targets.push(measured.ln());
        }
    }

    fn fit(&self, usual: Usual) -> Calibrated<P> {
        let posterior = Posterior::fit(self, usual);
        let best = self.prior.at(&posterior.shifts);
        Calibrated { prior: self.prior, best, posterior, points: self.points.clone() }
    }

    fn logarithms(&self, shifts: &[f64], exact: bool) -> Vec<f64> {
        let parameters = self.prior.at(shifts);
        self.subjects.iter().map(|subject| (self.formula)(&parameters, subject, exact).ln()).collect()
    }
}

impl<P: Parameters, S> Problem for Measurements<'_, P, S> {
    fn parameters(&self) -> usize {
        P::COUNT
    }

    fn targets(&self) -> &[f64] {
        &self.targets
    }

    fn predict(&self, shifts: &[f64]) -> Vec<f64> {
        self.logarithms(shifts, true)
    }

    fn predict_roughly(&self, shifts: &[f64]) -> Vec<f64> {
        self.logarithms(shifts, false)
    }

    fn likeness(&self, a: usize, b: usize) -> f64 {
        self.points[a].likeness(&self.points[b])
    }
}

/// A run, ready to be priced again and again.
pub(super) struct Prepared<'a> {
    pub run: &'a MeasuredRun,
    shaped: Shaped,
    chunks: Chunks,
    point: Point,
}

impl<'a> Prepared<'a> {
    /// `None` for a run that cannot be priced.
    pub fn new(machine: &Machine, run: &'a MeasuredRun) -> Option<Self> {
        let MeasuredRun { workload, layout, .. } = run;
        workload.check_arithmetic(layout).ok()?;
        let shaped = machine.shaped(workload, layout).ok()?;
        let chunks = Placed { shaped: &shaped, workload, layout }.chunks();
        Some(Self { run, shaped, chunks, point: Point::new(workload, layout) })
    }

    fn placed(&self) -> Placed<'_> {
        Placed { shaped: &self.shaped, workload: &self.run.workload, layout: &self.run.layout }
    }

    fn stage_point(&self, sizes: &Footprints, stage: u32) -> Point {
        let (placed, chunks) = (self.placed(), self.chunks.of(stage));
        let weight = placed.memory_weight(sizes, stage, chunks, &placed.memory(sizes, stage, chunks));
        self.point.on_stage(stage == 0, self.placed().is_last(stage)).weighted(weight)
    }

    fn stage_bytes(&self, sizes: &Footprints, stage: u32) -> f64 {
        self.placed().memory(sizes, stage, self.chunks.of(stage)).total()
    }
}

/// Fits the speeds to the profiled blocks, and notes in `machine` what the formulas then still miss.
pub(super) fn learn_blocks(machine: &mut Machine, profiled: &Workload) -> Option<Speeds> {
    let model = Architecture::of(profiled, &machine.profile).ok()?;
    let sets = machine.profile.sets.iter().filter(|set| !set.out_of_memory).map(|set| {
        let shaped = Shaped::new(
            model.clone(),
            set.shape,
            profiled.expert_tp(&set.shape.layout()),
            &[],
            &machine.operators,
        );
        (shaped, Blocks::measured(set))
    });
    let sets: Vec<_> = sets.collect();
    let layers = 0..model.layers;
    let formula = |speeds: &Speeds, shaped: &&Shaped, _| {
        let passes = shaped.passes(&machine.network(speeds, profiled));
        passes.layers.sum(layers.clone(), |layer: &Passes| layer.forward + layer.backward)
    };
    let mut times = Measurements::new(Speeds::prior(&machine.hardware), &formula);
    for (shaped, measured) in &sets {
        let time = measured.layers.sum(layers.clone(), |layer: &Block| layer.forward_ns + layer.backward_ns);
        times.add(shaped, Point::new(profiled, &shaped.shape.layout()), time);
    }
    let speeds = times.fit(TIMES).best;
    let network = machine.network(&speeds, profiled);
    machine.scales =
        sets.iter().map(|(shaped, measured)| (shaped.shape, shaped.scales(measured, &network))).collect();
    (!sets.is_empty()).then_some(speeds)
}

pub(super) fn learn_time(
    machine: &Machine,
    mut prior: Prior<Speeds>,
    runs: &[Prepared],
) -> Calibrated<Speeds> {
    let optimizer_ratio = |run: &Prepared| {
        let timed = Timed::new(run.placed(), machine.network(&prior.centre, &run.run.workload));
        Some(run.run.optimizer_ns? / timed.optimizer_ns(0, &run.chunks)).filter(|ratio| *ratio > 0.0)
    };
    if let Some(ratio) =
        median(runs.iter().filter_map(optimizer_ratio)).filter(|_| !machine.scales.is_empty())
    {
        prior.centre.optimizer *= ratio;
        prior.spread.optimizer = 0.15;
    }
    let formula = |speeds: &Speeds, run: &&Prepared, exact| {
        let timed = Timed::new(run.placed(), machine.network(speeds, &run.run.workload));
        if exact { timed.step_ns(&run.chunks) } else { timed.rough_step_ns(&run.chunks) }
    };
    let mut times = Measurements::new(prior, &formula);
    for run in runs.iter().filter(|run| !run.run.out_of_memory) {
        let timed = Timed::new(run.placed(), machine.network(&prior.centre, &run.run.workload));
        times.add(run, run.point.paced(timed.host_bound()), run.run.step_ns.unwrap_or(0.0));
    }
    times.fit(TIMES)
}

pub(super) fn learn_memory(
    prior: Prior<Footprints>,
    runs: &[Prepared],
    outside_bytes: f64,
) -> Calibrated<Footprints> {
    let formula = |sizes: &Footprints, &(run, stage): &(&Prepared, u32), _| run.stage_bytes(sizes, stage);
    let mut peaks = Measurements::new(prior, &formula);
    // The stages between the ends teach little more, and a part of the room is kept for failures.
    let measured = runs.iter().filter(|run| !run.run.out_of_memory).flat_map(|run| {
        let telling = |stage: u32| stage <= 1 && stage < run.run.layout.pp || run.placed().is_last(stage);
        run.run.stage_memory_bytes.iter().filter(move |peak| telling(peak.0)).map(move |peak| (run, *peak))
    });
    for (run, (stage, bytes)) in measured.take(MAX_MEASUREMENTS * 3 / 4) {
        peaks.add((run, stage), run.stage_point(&prior.centre, stage), bytes);
    }
    // Nothing need say how a trainer splits its layers or what it does with gathered inputs, so the
    // peaks decide. Measured blocks have already shown the latter.
    let any = |holds: fn(&Layout) -> bool| peaks.subjects.iter().any(|(run, _)| holds(&run.run.layout));
    let mut trainers = vec![prior];
    if prior.centre.gathered > 0.0 && any(|layout| layout.sp && layout.pp == 1) {
        trainers.push(prior.keeping_gathered());
    }
    if any(|layout| layout.pp > 1 && layout.num_layer_list.is_empty()) {
        trainers.extend(trainers.clone().into_iter().map(Prior::balancing));
    }
    let mut fitted = peaks.fit(PEAKS);
    for &trainer in &trainers[1..] {
        peaks.prior = trainer;
        let other = peaks.fit(PEAKS);
        if other.posterior.evidence > fitted.posterior.evidence {
            fitted = other;
        }
    }
    peaks.prior = fitted.prior;
    // A bare success or failure is evidence only where the fit so far contradicts it.
    let before = peaks.targets.len();
    for run in runs.iter().filter(|run| run.run.out_of_memory || run.run.stage_memory_bytes.is_empty()) {
        let Some(room) = run.run.limit_bytes.map(|limit| limit - outside_bytes) else { continue };
        let bytes = |stage| {
            run.stage_bytes(&fitted.best, stage) * fitted.correction(&run.stage_point(&fitted.best, stage))
        };
        let stages = (0..run.run.layout.pp).map(|stage| (stage, bytes(stage)));
        let Some((stage, bytes)) = stages.max_by(|a, b| a.1.total_cmp(&b.1)) else { continue };
        if run.run.out_of_memory != (bytes > room) {
            let side = if run.run.out_of_memory { BEYOND_LIMIT } else { -BEYOND_LIMIT };
            peaks.add((run, stage), run.stage_point(&prior.centre, stage), room * (1.0 + side));
        }
    }
    if peaks.targets.len() > before {
        fitted = peaks.fit(PEAKS);
    }
    fitted
}

//! The `full` cost model: formulas from the model's sizes, calibrated by whatever was measured.

mod architecture;
mod calibrate;
mod flops;
mod history;
mod kernels;
mod likeness;
mod matrix;
mod memory;
mod network;
mod parameters;
mod placed;
mod pricing;
mod regression;
mod shaped;
mod time;
mod unmodelled;
mod work;

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::median;

use super::{BlockProfile, BlockShape, CostModel, Estimate, Evidence, MeasuredRun, OperatorTimes, Refusal};
use crate::device::Hardware;
use architecture::Architecture;
use calibrate::Prepared;
pub use flops::training_flops;
use history::History;
pub use kernels::kernels_needed;
use likeness::Point;
use network::Network;
pub use parameters::typical_outside_bytes;
use parameters::{Footprints, Parameters, Prior, Speeds};
pub use pricing::{FullStages, Pricing};
use regression::Posterior;
use shaped::{Blocks, Scale, Shaped};
pub use unmodelled::unmodelled_flags;

#[derive(Clone, Debug)]
pub struct FullModel {
    machine: Machine,
    time: Calibrated<Speeds>,
    memory: Calibrated<Footprints>,
    outside_bytes: f64,
    history: History,
}

impl FullModel {
    /// Learns from the evidence. Where there is more than the fit can take, runs of `planned`'s model go first.
    pub fn fit(evidence: &Evidence, planned: &Workload) -> Self {
        let hardware = &evidence.hardware;
        let mut machine = Machine {
            profile: evidence.profile.clone(),
            hardware: hardware.clone(),
            scales: Vec::new(),
            operators: evidence.operators.clone(),
        };
        let (speeds, footprints) =
            match calibrate::learn_blocks(&mut machine, evidence.profiled.as_ref().unwrap_or(planned)) {
                Some(fitted) => (
                    Speeds::prior(hardware).around_blocks(fitted),
                    Footprints::prior(hardware.kind()).around_blocks(),
                ),
                None => (Speeds::prior(hardware), Footprints::prior(hardware.kind())),
            };
        // Scrambled, so that the first runs of a sorted table are a fair sample of it.
        let mut runs: Vec<(u32, &MeasuredRun)> = (0..).zip(&evidence.runs).collect();
        runs.sort_by_key(|(index, run)| (run.workload.model != planned.model, index.reverse_bits()));
        let runs: Vec<_> = runs.into_iter().filter_map(|(_, run)| Prepared::new(&machine, run)).collect();
        let outside_bytes = median(evidence.runs.iter().filter_map(|run| run.outside_bytes))
            .unwrap_or(typical_outside_bytes(hardware.kind()));
        Self {
            time: calibrate::learn_time(&machine, speeds, &runs),
            memory: calibrate::learn_memory(footprints, &runs, outside_bytes),
            history: History::new(runs.iter().map(|prepared| prepared.run), &evidence.profile),
            outside_bytes,
            machine,
        }
    }

    /// Prepares to price the layouts that share `layout`'s [`BlockShape`].
    pub fn pricing<'a>(&'a self, workload: &'a Workload, layout: &Layout) -> Result<Pricing<'a>, Refusal> {
        Ok(Pricing::new(self, workload, self.machine.shaped(workload, layout)?))
    }

    /// The layouts in which this job has been run.
    pub fn layouts_run(&self, workload: &Workload) -> Vec<Layout> {
        self.history.layouts_run(workload)
    }

    /// The layouts of the runs that finished, whatever their jobs.
    pub fn layouts_finished(&self) -> Vec<Layout> {
        self.history.layouts_finished()
    }

    pub fn has_operator_times(&self) -> bool {
        !self.machine.operators.is_empty()
    }

    /// What a device needs beside its allocator.
    pub fn outside_bytes(&self) -> f64 {
        self.outside_bytes
    }

    /// The shapes that were profiled or run.
    pub fn measured_shapes(&self) -> impl Iterator<Item = BlockShape> {
        self.history.shapes()
    }
}

impl CostModel for FullModel {
    fn estimate(&self, workload: &Workload, layout: &Layout) -> Result<Estimate, Refusal> {
        workload.check_arithmetic(layout)?;
        Ok(self.pricing(workload, layout)?.estimate(layout))
    }
}

/// What is known before whole runs are looked at.
#[derive(Clone, Debug)]
struct Machine {
    profile: BlockProfile,
    hardware: Hardware,
    scales: Vec<(BlockShape, Blocks<Scale>)>,
    operators: OperatorTimes,
}

impl Machine {
    fn shaped(&self, workload: &Workload, layout: &Layout) -> Result<Shaped, Refusal> {
        let model = Architecture::of(workload, &self.profile)?;
        Ok(Shaped::new(
            model,
            BlockShape::of(layout),
            workload.expert_tp(layout),
            &self.scales,
            &self.operators,
        ))
    }

    fn network<'a>(&'a self, speeds: &'a Speeds, workload: &Workload) -> Network<'a> {
        let devices_per_node = workload.cluster.devices_per_node;
        Network::new(speeds, &self.profile.links, &self.hardware, devices_per_node)
    }
}

/// Parameters after a fit, with the runs that it saw.
#[derive(Clone, Debug)]
struct Calibrated<P> {
    prior: Prior<P>,
    best: P,
    posterior: Posterior,
    points: Vec<Point>,
}

impl<P: Parameters> Calibrated<P> {
    fn likeness(&self, point: &Point) -> Vec<f64> {
        self.points.iter().map(|seen| seen.likeness(point)).collect()
    }

    /// The factor by which runs like this one differ from the formulas.
    fn correction(&self, point: &Point) -> f64 {
        self.posterior.discrepancy(&self.likeness(point)).exp()
    }

    fn slopes(&self, formula: impl Fn(&P) -> f64) -> Vec<f64> {
        regression::slopes(&self.posterior.shifts, |shifts| formula(&self.prior.at(shifts)).ln())
    }

    fn noise_variance(&self, point: &Point) -> f64 {
        self.posterior.noise_variance(point.likeness(point))
    }

    /// Of the logarithm of `formula`, without noise.
    fn variance(&self, point: &Point, formula: impl Fn(&P) -> f64) -> f64 {
        self.posterior.variance(&self.slopes(formula), &self.likeness(point), point.likeness(point))
    }
}

//! The calibrated model applied to the layouts of one shape.

use std::ops::Range;

use profile_agent_core::job::{Layout, Workload};

use super::FullModel;
use super::kernels::calls;
use super::likeness::Point;
use super::parameters::{Footprints, Speeds};
use super::placed::{Chunks, Placed};
use super::shaped::{Part, Passes, Shaped};
use super::time::Timed;
use crate::cost::{
    Basis, BlockEstimate, Confidence, Estimate, Kernel, MemoryTerms, Spread, StageCosts, StageEstimate,
};

/// A layout fits when this many standard deviations of its memory are left free, up to a share of it.
const MARGIN: f64 = 0.5;
const MAX_MARGIN: f64 = 0.08;
/// The further uncertainty of time and of memory, for each doubling from the nearest profiled shape.
const TIME_PER_DOUBLING: f64 = 0.04;
const MEMORY_PER_DOUBLING: f64 = 0.01;
/// The least that other jobs on a network disturb a step, however quiet a few runs were.
const SHARED_NETWORK: f64 = 0.04;

/// Every layout given to it must pass [`Workload::check_arithmetic`] and have the shape it was made for.
#[derive(Clone, Debug)]
pub struct Pricing<'a> {
    model: &'a FullModel,
    workload: &'a Workload,
    shaped: Shaped,
    /// These depend on the shape alone, and a search asks for them with every layout.
    host_bound: f64,
    work_ns: f64,
}

impl<'a> Pricing<'a> {
    pub(super) fn new(model: &'a FullModel, workload: &'a Workload, shaped: Shaped) -> Self {
        let layout = shaped.shape.layout();
        let timed = |speeds| {
            Timed::new(
                Placed { shaped: &shaped, workload, layout: &layout },
                model.machine.network(speeds, workload),
            )
        };
        let (host_bound, work_ns) =
            (timed(&model.time.prior.centre).host_bound(), timed(&model.time.best).least_work_ns());
        Self { model, workload, shaped, host_bound, work_ns }
    }

    fn placed(&'a self, layout: &'a Layout) -> Placed<'a> {
        Placed { shaped: &self.shaped, workload: self.workload, layout }
    }

    fn timed(&'a self, layout: &'a Layout, speeds: &'a Speeds) -> Timed<'a> {
        Timed::new(self.placed(layout), self.model.machine.network(speeds, self.workload))
    }

    /// The costs of a layout's stages, for any split. With virtual stages only the even split has a meaning.
    pub fn stages(&'a self, layout: &'a Layout) -> FullStages<'a> {
        let point = Point::new(self.workload, layout);
        let correction = |first, last| self.model.memory.correction(&point.on_stage(first, last));
        FullStages {
            placed: self.placed(layout),
            timed: self.timed(layout, &self.model.time.best),
            sizes: &self.model.memory.best,
            corrections: [
                correction(true, layout.pp == 1),
                correction(false, false),
                correction(false, true),
            ],
        }
    }

    /// The embedding, each layer, and the output layer with its norm and loss.
    pub fn blocks(&self) -> Vec<BlockEstimate> {
        let passes = self.shaped.passes(&self.model.machine.network(&self.model.time.best, self.workload));
        let both = self.shaped.parts.zip(&passes, |part, passes| (*part, *passes));
        let cost = |path: String, (part, passes): &(Part, Passes)| BlockEstimate {
            path,
            forward_ns: passes.forward,
            backward_ns: passes.backward,
            activation_bytes: Some(part.scale.kept * part.work.kept()),
        };
        let layers = (0..self.shaped.model.layers)
            .map(|layer| cost(format!("decoder.layers.{layer}"), both.layers.get(layer)));
        let (head, tail) = (cost("embedding".into(), &both.head), cost("output_layer".into(), &both.tail));
        [head].into_iter().chain(layers).chain([tail]).collect()
    }

    /// The operators whose times the database only estimates, each with its share of the blocks' time.
    /// None for a shape whose blocks were measured whole.
    pub fn missing_operators(&self) -> Vec<(Kernel, f64)> {
        let (machine, shape) = (&self.model.machine, self.shaped.shape);
        if machine.operators.is_empty() || machine.profile.find(shape).is_some() {
            return Vec::new();
        }
        let missing = calls(&self.shaped.model, shape).into_iter().filter_map(|(kernel, count)| {
            let time = machine.operators.get(&kernel).filter(|time| !time.is_measured)?;
            Some((kernel, count * time.ns / self.work_ns))
        });
        missing.collect()
    }

    /// The step time of a layout whose stages are level and whose other costs are nil.
    pub fn least_step_ns(&self, layout: &Layout) -> f64 {
        let slots =
            f64::from(self.workload.micro_batches(layout)) + f64::from(layout.pp - 1) / f64::from(layout.vpp);
        slots * self.work_ns / f64::from(layout.pp)
    }

    /// A bound under the step time of a layout with its split, unless it was timed.
    pub fn bound_ns(&self, layout: &Layout) -> f64 {
        let least = self.timed(layout, &self.model.time.best).least_step_ns(&self.placed(layout).chunks());
        least * self.time_correction(layout)
    }

    /// The layout's memory, with the terms of time left at zero. Enough for [`Estimate::fits`].
    pub fn estimate_memory(&self, layout: &Layout) -> Estimate {
        self.memory_with_deviation(layout, &self.placed(layout).chunks()).0
    }

    fn memory_with_deviation(&self, layout: &Layout, chunks: &Chunks) -> (Estimate, f64) {
        let (model, costs, placed) = (self.model, self.stages(layout), self.placed(layout));
        let record = model.history.record(self.workload, layout, model.outside_bytes);
        let measured = |stage| {
            record
                .stage_memory_bytes
                .iter()
                .filter(|peak| peak.0 == stage)
                .map(|peak| peak.1)
                .reduce(f64::max)
        };
        let stages = (0..layout.pp).map(|stage| {
            let mut memory = costs.memory(stage, chunks.of(stage));
            memory.correction += measured(stage).map_or(0.0, |bytes| bytes - memory.total());
            StageEstimate { memory, ..StageEstimate::default() }
        });
        let stages: Vec<_> = stages.collect();
        let bytes = |stage: &u32| stages[*stage as usize].memory.total();
        let fullest = (0..layout.pp).max_by(|a, b| bytes(a).total_cmp(&bytes(b))).unwrap_or(0);
        let point = Point::new(self.workload, layout)
            .on_stage(fullest == 0, placed.is_last(fullest))
            .weighted(placed.memory_weight(
                &model.memory.best,
                fullest,
                chunks.of(fullest),
                &stages[fullest as usize].memory,
            ));
        let variance =
            model.memory.variance(&point, |sizes| placed.memory(sizes, fullest, chunks.of(fullest)).total());
        let deviation = (variance
            + model.memory.noise_variance(&point)
            + (MEMORY_PER_DOUBLING * self.shaped.distance).powi(2))
        .sqrt();
        let estimate = Estimate {
            layout: Layout { num_layer_list: placed.split(), ..layout.clone() },
            outside_bytes: model.outside_bytes,
            margin_bytes: if measured(fullest).is_some() {
                0.0
            } else {
                bytes(&fullest) * (MARGIN * deviation).min(MAX_MARGIN)
            },
            ran_within_bytes: record.ran_within_bytes,
            failed_within_bytes: record.failed_within_bytes,
            is_rehearsed: record.is_rehearsed,
            confidence: None,
            stages,
        };
        (estimate, deviation)
    }

    /// Fills in the terms of time. Returns whether the layout was timed.
    pub fn add_time(&self, estimate: &mut Estimate) -> bool {
        let (model, layout) = (self.model, &estimate.layout);
        let times = self.timed(layout, &model.time.best).stages(&self.placed(layout).chunks());
        let formula = times.iter().map(|time| time.total()).fold(0.0, f64::max);
        let measured = model.history.record(self.workload, layout, 0.0).step_ns;
        let factor = measured.map_or_else(|| self.time_correction(layout), |ns| ns / formula);
        for (stage, time) in estimate.stages.iter_mut().zip(times) {
            stage.time = time;
            stage.time.correction = time.total() * (factor - 1.0);
        }
        measured.is_some()
    }

    /// The factor by which timed runs like this layout differ from the formulas.
    pub fn time_correction(&self, layout: &Layout) -> f64 {
        self.model.time.correction(&self.time_point(layout))
    }

    fn time_point(&self, layout: &Layout) -> Point {
        Point::new(self.workload, layout).paced(self.host_bound)
    }

    pub fn estimate(&self, layout: &Layout) -> Estimate {
        let chunks = self.placed(layout).chunks();
        let (mut estimate, memory_deviation) = self.memory_with_deviation(layout, &chunks);
        let was_timed = self.add_time(&mut estimate);
        let point = self.time_point(layout);
        let variance =
            self.model.time.variance(&point, |speeds| self.timed(layout, speeds).rough_step_ns(&chunks));
        let learnable = variance + (TIME_PER_DOUBLING * self.shaped.distance).powi(2);
        let disturbance = if point.spans_nodes { SHARED_NETWORK.powi(2) } else { 0.0 };
        estimate.confidence = Some(Confidence {
            basis: if was_timed { Basis::Measured } else { self.model.history.basis(self.workload, layout) },
            time: Spread((learnable + self.model.time.noise_variance(&point) + disturbance).sqrt()),
            learnable_time: Spread(learnable.sqrt().max(1e-6)),
            memory: Spread(memory_deviation),
        });
        estimate
    }
}

pub struct FullStages<'a> {
    placed: Placed<'a>,
    timed: Timed<'a>,
    sizes: &'a Footprints,
    /// Of the first stage's memory, the middle ones' and the last one's.
    corrections: [f64; 3],
}

impl FullStages<'_> {
    fn memory(&self, stage: u32, chunks: &[Range<u32>]) -> MemoryTerms {
        let place = if stage == 0 { 0 } else { 1 + usize::from(self.placed.is_last(stage)) };
        let terms = self.placed.memory(self.sizes, stage, chunks);
        MemoryTerms {
            correction: terms.total()
                * (self.corrections[place]
                    .powf(self.placed.memory_weight(self.sizes, stage, chunks, &terms))
                    - 1.0),
            ..terms
        }
    }

    /// The fullest stage, with the layout's own split.
    pub fn peak_bytes(&self) -> f64 {
        let chunks = self.placed.chunks();
        (0..self.stages()).map(|stage| self.memory(stage, chunks.of(stage)).total()).fold(0.0, f64::max)
    }
}

impl StageCosts for FullStages<'_> {
    fn stages(&self) -> u32 {
        self.placed.layout.pp
    }

    fn layers(&self) -> u32 {
        self.placed.shaped.model.layers
    }

    fn layers_alike(&self) -> bool {
        self.placed.shaped.parts.layers.are_alike()
    }

    fn time_ns(&self, stage: u32, layers: Range<u32>) -> f64 {
        self.timed.load_ns(stage, &layers)
    }

    fn memory_bytes(&self, stage: u32, layers: Range<u32>) -> f64 {
        self.memory(stage, &[layers]).total()
    }
}

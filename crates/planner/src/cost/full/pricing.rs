//! The calibrated model applied to the layouts of one shape.

use std::ops::Range;

use profile_agent_core::job::{Layout, Workload};

use super::block_costs::{BlockCosts, PerBlock, ScaledWork};
use super::block_times::BlockTimes;
use super::covariance::LayoutPoint;
use super::history::LayoutRecord;
use super::kernels::calls;
use super::model::FullModel;
use super::parameters::{Footprints, Speeds};
use super::placement::{Chunk, StageChunks, StagePlacement};
use super::time::TimedLayout;
use crate::cost::Ground;
use crate::cost::{
    Basis, BlockEstimate, BlockSet, Confidence, CostModel, Estimate, MemoryTerms, Refusal, Spread,
    StageCosts, StageEstimate, TimedKernel,
};

/// A layout fits when this many standard deviations of its peak are left free, up to a share of the peak. On the
/// H100 table, about as many layouts are then wrongly said to fit as are wrongly refused.
const MARGIN_DEVIATIONS: f64 = 0.5;
const MAX_MARGIN_SHARE: f64 = 0.08;

// Further standard deviations of a figure's logarithm, all set by judgement.
/// For each doubling from the nearest profiled shape.
const TIME_SPREAD_PER_DOUBLING: f64 = 0.04;
const MEMORY_SPREAD_PER_DOUBLING: f64 = 0.01;
/// For times that were measured on another device.
const OTHER_DEVICE_SPREAD: f64 = 0.15;
/// The least that other jobs on a network disturb a step, however quiet a few runs were.
const SHARED_NETWORK_SPREAD: f64 = 0.04;
/// A spread divides in later formulas, so it is never quite zero.
const LEAST_SPREAD: f64 = 1e-6;

impl FullModel {
    /// Prepares to price the layouts that share `layout`'s block shape.
    pub fn pricing<'a>(&'a self, workload: &'a Workload, layout: &Layout) -> Result<Pricing<'a>, Refusal> {
        Ok(Pricing::new(self, workload, self.machine.block_costs(workload, layout)?))
    }

    /// How sure the ratio of two step times is, each of a settled job in its layout. Errors that the two share
    /// cancel, such as that of the device's speed, so a gain is surer than either time.
    pub fn ratio_spread(
        &self,
        above: (&Workload, &Layout),
        below: (&Workload, &Layout),
    ) -> Result<Spread, Refusal> {
        above.0.check_arithmetic(above.1)?;
        below.0.check_arithmetic(below.1)?;
        if above.0 == below.0 && above.0.usual_form(above.1) == below.0.usual_form(below.1) {
            return Ok(Spread(LEAST_SPREAD));
        }
        let (upper, lower) = (self.pricing(above.0, above.1)?, self.pricing(below.0, below.1)?);
        let (upper_chunks, lower_chunks) =
            (upper.placement(above.1).chunks(), lower.placement(below.1).chunks());
        let (upper_point, lower_point) = (upper.time_point(above.1), lower.time_point(below.1));
        let of_fit = self.time.ratio_variance(&upper_point, &lower_point, |speeds| {
            upper.timed(above.1, speeds).rough_step_ns(&upper_chunks)
                / lower.timed(below.1, speeds).rough_step_ns(&lower_chunks)
        });
        let has_one_shape = upper.costs.shape == lower.costs.shape;
        let of_shapes = if has_one_shape { 0.0 } else { upper.shape_variance() + lower.shape_variance() };
        let of_noise = self.time.noise_variance(&upper_point) + self.time.noise_variance(&lower_point);
        Ok(Spread((of_fit + of_shapes + of_noise).sqrt()))
    }
}

impl CostModel for FullModel {
    fn estimate(&self, workload: &Workload, layout: &Layout) -> Result<Estimate, Refusal> {
        workload.check_arithmetic(layout)?;
        Ok(self.pricing(workload, layout)?.estimate(layout))
    }
}

/// Every layout given to it must pass [`Workload::check_arithmetic`] and have the shape it was made for.
#[derive(Clone, Debug)]
pub struct Pricing<'a> {
    model: &'a FullModel,
    workload: &'a Workload,
    costs: BlockCosts,
    /// These depend on the shape alone, and a search asks for them with every layout.
    times: PerBlock<BlockTimes>,
    host_bound: f64,
    work_ns: f64,
}

impl<'a> Pricing<'a> {
    fn new(model: &'a FullModel, workload: &'a Workload, costs: BlockCosts) -> Self {
        let placement = StagePlacement { costs: &costs, workload, layout: &costs.shape.layout() };
        let timed = |speeds| TimedLayout::new(placement, model.machine.network(speeds, workload));
        let host_bound = timed(&model.time.prior.centre).host_bound();
        let network = model.machine.network(&model.time.best, workload);
        let times = costs.times(&network);
        let work_ns = TimedLayout::with_blocks(placement, network, &times).least_work_ns();
        Self { model, workload, costs, times, host_bound, work_ns }
    }

    fn placement(&'a self, layout: &'a Layout) -> StagePlacement<'a> {
        StagePlacement { costs: &self.costs, workload: self.workload, layout }
    }

    fn timed(&'a self, layout: &'a Layout, speeds: &'a Speeds) -> TimedLayout<'a> {
        TimedLayout::new(self.placement(layout), self.model.machine.network(speeds, self.workload))
    }

    /// [`Self::timed`] at the most probable speeds.
    fn best_timed(&'a self, layout: &'a Layout) -> TimedLayout<'a> {
        let network = self.model.machine.network(&self.model.time.best, self.workload);
        TimedLayout::with_blocks(self.placement(layout), network, &self.times)
    }

    /// The costs of a layout's stages, for any split. With virtual stages only the even split has a meaning.
    pub fn stages(&'a self, layout: &'a Layout) -> FullStages<'a> {
        let point = LayoutPoint::new(self.workload, layout);
        let correction = |is_first, is_last| self.model.memory.correction(&point.on_stage(is_first, is_last));
        FullStages {
            placement: self.placement(layout),
            timed: self.best_timed(layout),
            sizes: &self.model.memory.best,
            first_correction: correction(true, layout.pp == 1),
            middle_correction: correction(false, false),
            last_correction: correction(false, true),
        }
    }

    /// The embedding, each layer, and the output layer with its norm and loss.
    pub fn blocks(&self) -> Vec<BlockEstimate> {
        let times = &self.times;
        let estimate = |path: String, block: &ScaledWork, times: &BlockTimes| BlockEstimate {
            path,
            forward_ns: times.forward.ns,
            backward_ns: times.backward.ns,
            activation_bytes: Some(block.scale.kept * block.holds.kept()),
        };
        let blocks = &self.costs.blocks;
        let mut estimates = vec![estimate("embedding".into(), &blocks.head, &times.head)];
        for layer in 0..self.costs.model.layers {
            let path = format!("decoder.layers.{layer}");
            estimates.push(estimate(path, blocks.layers.get(layer), times.layers.get(layer)));
        }
        estimates.push(estimate("output_layer".into(), &blocks.tail, &times.tail));
        estimates
    }

    /// The operators whose times the database only estimates, each with its share of the blocks' time.
    /// None for a shape whose blocks were timed whole.
    pub fn missing_operators(&self) -> Vec<(TimedKernel, f64)> {
        let (machine, shape) = (&self.model.machine, self.costs.shape);
        if machine.operators.is_empty() || machine.profile.find(shape).is_some_and(BlockSet::is_timed) {
            return Vec::new();
        }
        let missing = calls(&self.costs.model, shape).into_iter().filter_map(|(kernel, count)| {
            let time = machine.operators.get(&kernel).filter(|time| !time.is_measured)?;
            Some((kernel, count * time.ns / self.work_ns))
        });
        missing.collect()
    }

    /// The step time of a layout whose stages are level and whose other costs are nil.
    pub fn least_step_ns(&self, layout: &Layout) -> f64 {
        let bubble_slots = match self.placement(layout).is_folded() {
            true => 0.0,
            false => f64::from(layout.pp - 1) / f64::from(layout.vpp),
        };
        let slots = f64::from(self.workload.micro_batches(layout)) + bubble_slots;
        slots * self.work_ns / f64::from(layout.pp)
    }

    /// A bound under the step time of a layout with its split, unless it was timed.
    pub fn bound_ns(&self, layout: &Layout) -> f64 {
        let least = self.best_timed(layout).least_step_ns(&self.placement(layout).chunks());
        least * self.time_correction(layout)
    }

    /// The layout's memory, with the terms of time left at zero. Enough for [`Estimate::fits`].
    pub fn estimate_memory(&self, layout: &Layout) -> Estimate {
        self.memory_with_spread(layout, &self.placement(layout).chunks()).0
    }

    /// What a device needs beside its allocator, unless a run of the layout shows otherwise.
    pub fn outside_bytes(&self, layout: &Layout) -> f64 {
        self.model.outside.bytes(&self.placement(layout))
    }

    fn record(&self, layout: &Layout) -> LayoutRecord {
        self.model.history.record(self.workload, layout, self.outside_bytes(layout))
    }

    fn memory_with_spread(&self, layout: &Layout, chunks: &StageChunks) -> (Estimate, Spread) {
        let record = self.record(layout);
        let outside_bytes = record.outside_bytes.unwrap_or_else(|| self.outside_bytes(layout));
        // A run that only succeeded shows that no stage held more than its device had room for.
        let room_bytes =
            record.ran_within_bytes.map(|bytes| bytes - outside_bytes).filter(|bytes| *bytes > 0.0);
        let formulas = self.stages(layout);
        let mut stages = Vec::with_capacity(layout.pp as usize);
        for stage in 0..layout.pp {
            let mut memory = formulas.memory(stage, chunks.of(stage));
            let known_bytes = record.peak_bytes(stage).or(room_bytes.filter(|room| *room < memory.total()));
            if let Some(bytes) = known_bytes {
                memory.correction += bytes - memory.total();
            }
            stages.push(StageEstimate { memory, ..StageEstimate::default() });
        }
        let bytes = |stage: &u32| stages[*stage as usize].memory.total();
        let fullest = (0..layout.pp).max_by(|a, b| bytes(a).total_cmp(&bytes(b))).unwrap_or(0);
        let spread =
            self.memory_spread(layout, fullest, chunks.of(fullest), &stages[fullest as usize].memory);
        let margin_share = match record.peak_bytes(fullest) {
            Some(_) => 0.0,
            None => (MARGIN_DEVIATIONS * spread.0).min(MAX_MARGIN_SHARE),
        };
        let estimate = Estimate {
            layout: Layout { num_layer_list: self.placement(layout).split(), ..layout.clone() },
            outside_bytes,
            margin_bytes: margin_share * bytes(&fullest),
            ran_within_bytes: record.ran_within_bytes,
            failed_within_bytes: record.failed_within_bytes,
            is_rehearsed: record.is_rehearsed,
            rests_on: record.rests_on,
            confidence: None,
            stages,
        };
        (estimate, spread)
    }

    fn memory_spread(&self, layout: &Layout, stage: u32, chunks: &[Chunk], terms: &MemoryTerms) -> Spread {
        let (fitted, placement) = (&self.model.memory, self.placement(layout));
        let point = LayoutPoint::new(self.workload, layout)
            .on_stage(stage == 0, placement.is_last(stage))
            .with_scatter(placement.memory_scatter(&fitted.best, stage, chunks, terms));
        let of_fit = fitted.variance(&point, |sizes| placement.memory(sizes, stage, chunks).total());
        let of_shape = (MEMORY_SPREAD_PER_DOUBLING * self.costs.size_distance).powi(2);
        Spread((of_fit + fitted.noise_variance(&point) + of_shape).sqrt())
    }

    /// Fills in the terms of time.
    pub fn add_time(&self, estimate: &mut Estimate) {
        let layout = &estimate.layout;
        let times = self.best_timed(layout).stages(&self.placement(layout).chunks());
        let formula_ns = times.iter().map(|time| time.total()).fold(0.0, f64::max);
        let measured_ns = self.record(layout).step_ns;
        let factor = measured_ns.map_or_else(|| self.time_correction(layout), |ns| ns / formula_ns);
        for (stage, time) in estimate.stages.iter_mut().zip(times) {
            stage.time = time;
            stage.time.correction = time.total() * (factor - 1.0);
        }
    }

    /// The factor by which timed runs like this layout differ from the formulas.
    pub fn time_correction(&self, layout: &Layout) -> f64 {
        self.model.time.correction(&self.time_point(layout))
    }

    fn time_point(&self, layout: &Layout) -> LayoutPoint {
        LayoutPoint::new(self.workload, layout).for_time(self.host_bound)
    }

    /// What the distance from the nearest profiled shape adds to the variance of a time's logarithm.
    fn shape_variance(&self) -> f64 {
        (TIME_SPREAD_PER_DOUBLING * self.costs.time_distance).powi(2)
    }

    pub fn estimate(&self, layout: &Layout) -> Estimate {
        let chunks = self.placement(layout).chunks();
        let (mut estimate, memory) = self.memory_with_spread(layout, &chunks);
        self.add_time(&mut estimate);
        let was_timed = estimate.rests_on.time == Ground::Trial;

        // These are variances. A run of the layout would settle the first three, and never the others.
        let (fitted, point) = (&self.model.time, self.time_point(layout));
        let of_fit = fitted.variance(&point, |speeds| self.timed(layout, speeds).rough_step_ns(&chunks));
        let of_shape = self.shape_variance();
        let of_device = if self.model.is_from_other_device { OTHER_DEVICE_SPREAD.powi(2) } else { 0.0 };
        let of_network = if point.spans_nodes { SHARED_NETWORK_SPREAD.powi(2) } else { 0.0 };
        let learnable = of_fit + of_shape + of_device;
        estimate.confidence = Some(Confidence {
            basis: if was_timed { Basis::Measured } else { self.model.history.basis(self.workload, layout) },
            time: Spread((learnable + fitted.noise_variance(&point) + of_network).sqrt()),
            learnable_time: Spread(learnable.sqrt().max(LEAST_SPREAD)),
            memory,
        });
        estimate
    }
}

pub struct FullStages<'a> {
    placement: StagePlacement<'a>,
    timed: TimedLayout<'a>,
    sizes: &'a Footprints,
    /// The factors by which runs like this one differ from the formula for a stage's memory, at the usual scatter.
    first_correction: f64,
    middle_correction: f64,
    last_correction: f64,
}

impl FullStages<'_> {
    fn memory(&self, stage: u32, chunks: &[Chunk]) -> MemoryTerms {
        let usual_factor = match stage {
            0 => self.first_correction,
            _ if self.placement.is_last(stage) => self.last_correction,
            _ => self.middle_correction,
        };
        let terms = self.placement.memory(self.sizes, stage, chunks);
        // The logarithm of the correction is proportional to the stage's own scatter.
        let factor = usual_factor.powf(self.placement.memory_scatter(self.sizes, stage, chunks, &terms));
        MemoryTerms { correction: terms.total() * (factor - 1.0), ..terms }
    }

    /// The fullest stage, with the layout's own split.
    pub fn peak_bytes(&self) -> f64 {
        let chunks = self.placement.chunks();
        (0..self.stages()).map(|stage| self.memory(stage, chunks.of(stage)).total()).fold(0.0, f64::max)
    }
}

impl StageCosts for FullStages<'_> {
    fn stages(&self) -> u32 {
        self.placement.layout.pp
    }

    fn layers(&self) -> u32 {
        self.placement.costs.model.layers
    }

    fn layers_alike(&self) -> bool {
        self.placement.costs.blocks.layers.are_alike()
    }

    fn time_ns(&self, stage: u32, layers: Range<u32>) -> f64 {
        self.timed.load_ns(stage, &layers)
    }

    fn memory_bytes(&self, stage: u32, layers: Range<u32>) -> f64 {
        self.memory(stage, &[Chunk::alone(layers)]).total()
    }
}

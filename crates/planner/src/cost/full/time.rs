//! A step's time: the pipeline, then each stage's gradient reduction and optimizer step.

use std::borrow::Cow;
use std::ops::Range;

use super::block_costs::PerBlock;
use super::block_times::BlockTimes;
use super::chunk_times::{ChunkCost, ChunkTimer};
use super::network::{Network, RankGroup};
use super::placement::{Chunk, StageChunks, StagePlacement};
use crate::cost::TimeTerms;
use crate::cost::folded::FoldedSchedule;
use crate::cost::schedule::PipelineSchedule;

/// The share of gradient communication that overlap leaves exposed at least: the last bucket, and the slowing
/// of the compute beside it. It is assumed.
const LEAST_EXPOSED_SHARE: f64 = 0.1;
/// Bytes that Adam, gradient clipping and zeroing read and write for a parameter, counted in fp32.
const OPTIMIZER_TRAFFIC_BYTES: f64 = 46.0;
/// `--reuse-fp32-param` reads and writes the fp32 weights twice more, to join their halves and to part them.
const REJOINING_BYTES: f64 = 16.0;

/// How exactly the pipeline is timed.
#[derive(Clone, Copy)]
enum Approximation {
    /// Close, for slopes.
    Rough,
    /// Never too long, for a search's bounds.
    Least,
}

/// A layout with its blocks timed.
pub(super) struct TimedLayout<'a> {
    placement: StagePlacement<'a>,
    network: Network<'a>,
    blocks: Cow<'a, PerBlock<BlockTimes>>,
}

impl<'a> TimedLayout<'a> {
    pub fn new(placement: StagePlacement<'a>, network: Network<'a>) -> Self {
        Self { placement, network, blocks: Cow::Owned(placement.costs.times(&network)) }
    }

    /// With the times that the blocks have on this network, which all layouts of a shape share.
    pub fn with_blocks(
        placement: StagePlacement<'a>,
        network: Network<'a>,
        blocks: &'a PerBlock<BlockTimes>,
    ) -> Self {
        Self { placement, network, blocks: Cow::Borrowed(blocks) }
    }

    fn timer(&self) -> ChunkTimer<'_> {
        ChunkTimer { placement: self.placement, network: &self.network, blocks: &self.blocks }
    }

    /// How far the host sets the pace of the layers, from 0 to 1.
    pub fn host_bound(&self) -> f64 {
        self.blocks.layers.get(self.placement.last_layer()).host_bound
    }

    /// One micro-batch through a stage of one chunk.
    pub fn load_ns(&self, stage: u32, layers: &Range<u32>) -> f64 {
        self.timer().cost(stage, &Chunk::alone(layers.clone())).terms.total()
    }

    /// One micro-batch through the whole model, without recompute or transfers.
    pub fn least_work_ns(&self) -> f64 {
        self.timer().least_work_ns()
    }

    /// In the model's order.
    fn chunk_costs(&self, chunks: &StageChunks) -> Vec<ChunkCost> {
        let (placement, timer) = (self.placement, self.timer());
        let cost = |index: u32| {
            let stage = placement.stage_of(index);
            timer.cost(stage, &chunks.of(stage)[(index / placement.layout.pp) as usize])
        };
        (0..placement.layout.pp * placement.depth()).map(cost).collect()
    }

    /// The sum of one figure over a stage's chunks.
    fn stage_sum(&self, stage: u32, costs: &[ChunkCost], figure: fn(&ChunkCost) -> f64) -> f64 {
        if self.placement.is_folded() {
            return figure(&costs[stage as usize]) + figure(&costs[costs.len() - 1 - stage as usize]);
        }
        costs[stage as usize..].iter().step_by(self.placement.layout.pp as usize).map(figure).sum()
    }

    pub fn optimizer_ns(&self, stage: u32, chunks: &StageChunks) -> f64 {
        let (speeds, options) = (self.network.speeds, &self.placement.costs.model.options);
        let parameters = self.placement.parameters(stage, chunks.of(stage), 0.0);
        let rejoining = if options.implementation.rejoins_weights { REJOINING_BYTES } else { 0.0 };
        let traffic =
            parameters.owned * (OPTIMIZER_TRAFFIC_BYTES + rejoining) + parameters.all() * options.gradient;
        let mut ns = speeds.optimizer * speeds.memory_ns(traffic);
        if self.placement.swapped_optimizer_parts().is_some() {
            // The state comes from the host, and goes back.
            ns += 2.0 * parameters.owned * options.optimizer / speeds.optimizer_swap_bytes;
        }
        ns
    }

    /// One reduce-scatter or all-gather of `element_bytes` for each of a stage's parameters, among their replicas.
    fn replica_exchange_ns(&self, stage: u32, chunks: &StageChunks, element_bytes: f64) -> f64 {
        let (placement, network) = (self.placement, &self.network);
        let parameters = placement.parameters(stage, chunks.of(stage), 0.0);
        let dense = RankGroup { size: placement.dense_replicas(), stride: placement.layout.tp };
        let experts = RankGroup { size: placement.expert_replicas(), stride: placement.expert_shards() };
        // Gradients travel in buckets of about a layer, each with its own latency.
        let buckets = chunks.of(stage).iter().map(|chunk| chunk.layers.len() as f64).sum::<f64>().max(1.0);
        let bucket_ns = network.gather_ns(parameters.dense * element_bytes / buckets, dense)
            + network.gather_ns(parameters.expert * element_bytes / buckets, experts);
        let sharded_factor = if placement.layout.dist_opt { network.speeds.sharded_sync } else { 1.0 };
        network.speeds.sync * sharded_factor * buckets * bucket_ns
    }

    /// What stays exposed of a stage's gradient reduction and parameter gathering.
    fn sync_ns(&self, stage: u32, chunks: &StageChunks, costs: &[ChunkCost]) -> f64 {
        let (layout, model) = (self.placement.layout, &self.placement.costs.model);
        let scatter_ns = self.replica_exchange_ns(stage, chunks, model.options.gradient);
        // The distributed optimizer scatters the gradients and gathers the weights. Without it, the gradients
        // are all-reduced, which is a scatter and a gather of them.
        let mut reduce_ns = if layout.dist_opt { scatter_ns } else { 2.0 * scatter_ns };
        let mut gather_ns =
            if layout.dist_opt { self.replica_exchange_ns(stage, chunks, model.element) } else { 0.0 };
        if model.options.implementation.overlaps_gradients {
            reduce_ns = exposed_ns(reduce_ns, self.stage_sum(stage, costs, |cost| cost.times.backward_ns));
        }
        if model.options.implementation.overlaps_gather {
            gather_ns = exposed_ns(gather_ns, self.stage_sum(stage, costs, |cost| cost.times.forward_ns));
        }
        reduce_ns + gather_ns + self.tied_embedding_ns(stage)
    }

    /// The first and the last stage each hold a copy of tied weights, and exchange their gradients.
    fn tied_embedding_ns(&self, stage: u32) -> f64 {
        let (costs, stages) = (self.placement.costs, self.placement.layout.pp);
        let has_two_copies = costs.model.tied && !self.placement.has_output(0);
        if !has_two_copies || !(stage == 0 || self.placement.is_last(stage)) {
            return 0.0;
        }
        let bytes = costs.blocks.head.holds.parameters * costs.model.options.gradient;
        self.network.speeds.sync * self.timer().send_ns(bytes, 0, stages - 1)
    }

    /// When each stage ends its last backward pass.
    fn finish_ns(&self, costs: &[ChunkCost]) -> Vec<f64> {
        let (placement, options) = (self.placement, &self.placement.costs.model.options);
        let chunks: &Vec<_> = &costs.iter().map(|cost| cost.times).collect();
        if !placement.is_folded() {
            return PipelineSchedule { chunks, stages: placement.layout.pp as usize }
                .finish_ns(placement.micro_batches());
        }
        // Only the layers of `--moe-fb-overlap` can leave their weights' gradients for later.
        let deferred = |cost: &ChunkCost| if options.overlap_passes { cost.deferred_ns } else { 0.0 };
        let deferred_ns: &Vec<_> = &costs.iter().map(deferred).collect();
        let defers_at_end = options.implementation.defers_last_weight_gradients;
        FoldedSchedule { chunks, deferred_ns, defers_at_end }.finish_ns(placement.micro_batches())
    }

    /// Each stage's time until it has updated its weights.
    pub fn stages(&self, chunks: &StageChunks) -> Vec<TimeTerms> {
        let micro_batches = self.placement.micro_batches();
        let costs = self.chunk_costs(chunks);
        let mut stages = Vec::with_capacity(self.placement.layout.pp as usize);
        for (stage, finish_ns) in (0..).zip(self.finish_ns(&costs)) {
            let in_a_step = |figure| f64::from(micro_batches) * self.stage_sum(stage, &costs, figure);
            stages.push(TimeTerms {
                forward: in_a_step(|cost| cost.terms.forward),
                backward: in_a_step(|cost| cost.terms.backward),
                recompute: in_a_step(|cost| cost.terms.recompute),
                collectives: in_a_step(|cost| cost.terms.collectives),
                transfers: in_a_step(|cost| cost.terms.transfers),
                bubble: (finish_ns - in_a_step(|cost| cost.terms.total())).max(0.0),
                gradient_sync: self.sync_ns(stage, chunks, &costs),
                optimizer: self.optimizer_ns(stage, chunks) + self.network.speeds.step_ns,
                correction: 0.0,
            });
        }
        stages
    }

    pub fn step_ns(&self, chunks: &StageChunks) -> f64 {
        self.stages(chunks).iter().map(TimeTerms::total).fold(0.0, f64::max)
    }

    /// Close to [`Self::step_ns`] and far cheaper, for its slopes.
    pub fn rough_step_ns(&self, chunks: &StageChunks) -> f64 {
        self.first_stage_ns(chunks, Approximation::Rough)
    }

    /// No more than [`Self::step_ns`], and far cheaper.
    pub fn least_step_ns(&self, chunks: &StageChunks) -> f64 {
        self.first_stage_ns(chunks, Approximation::Least)
    }

    fn first_stage_ns(&self, chunks: &StageChunks, approximation: Approximation) -> f64 {
        let (stages, micro_batches) = (self.placement.layout.pp as usize, self.placement.micro_batches());
        let costs = self.chunk_costs(chunks);
        let mut times: Vec<_> = costs.iter().map(|cost| cost.times).collect();
        if self.placement.is_folded() {
            // The approximations look only at each stage's load, which unfolding leaves as it is.
            times[stages..].reverse();
        }
        let pipeline = PipelineSchedule { chunks: &times, stages };
        let finish_ns = match approximation {
            Approximation::Rough => pipeline.rough_finish_ns(micro_batches),
            Approximation::Least if self.placement.is_folded() => pipeline.busy_ns(micro_batches),
            Approximation::Least => pipeline.least_finish_ns(micro_batches),
        };
        finish_ns
            + self.sync_ns(0, chunks, &costs)
            + self.optimizer_ns(0, chunks)
            + self.network.speeds.step_ns
    }
}

/// What is left of communication that runs beside one micro-batch's pass of `cover_ns`.
fn exposed_ns(ns: f64, cover_ns: f64) -> f64 {
    (ns - cover_ns).max(LEAST_EXPOSED_SHARE * ns)
}

//! A step's time: the pipeline, then each stage's gradient reduction and optimizer step.

use std::ops::Range;

use super::block_costs::PerBlock;
use super::block_times::BlockTimes;
use super::network::{Network, RankGroup};
use super::placement::{Chunk, StageChunks, StagePlacement};
use crate::cost::TimeTerms;
use crate::cost::schedule::{ChunkTimes, PipelineSchedule};

/// The share of gradient communication that overlap leaves exposed at least: the last bucket, and the slowing
/// of the compute beside it. It is assumed.
const LEAST_EXPOSED_SHARE: f64 = 0.1;
/// Bytes that Adam, gradient clipping and zeroing read and write for a parameter, counted in fp32.
const OPTIMIZER_TRAFFIC_BYTES: f64 = 46.0;

/// A layout with its blocks timed.
pub(super) struct TimedLayout<'a> {
    placement: StagePlacement<'a>,
    network: Network<'a>,
    blocks: PerBlock<BlockTimes>,
}

/// One micro-batch through one chunk: by kind of work, and as the schedule sees it.
#[derive(Clone, Copy, Default)]
struct ChunkCost {
    terms: TimeTerms,
    times: ChunkTimes,
}

impl ChunkCost {
    fn add(&mut self, count: f64, block: &BlockTimes) {
        self.terms.forward += count * (block.forward - block.forward_collectives);
        self.terms.backward += count * (block.backward - block.backward_collectives);
        self.terms.collectives += count * (block.forward_collectives + block.backward_collectives);
        self.times.forward_ns += count * block.forward;
        self.times.backward_ns += count * block.backward;
    }
}

impl<'a> TimedLayout<'a> {
    pub fn new(placement: StagePlacement<'a>, network: Network<'a>) -> Self {
        Self { placement, network, blocks: placement.costs.times(&network) }
    }

    /// How far the host sets the pace of the layers, from 0 to 1.
    pub fn host_bound(&self) -> f64 {
        self.blocks.layers.get(self.placement.last_layer()).host_bound
    }

    /// Sending `bytes` from each rank of one stage to its peer in another.
    fn send_ns(&self, bytes: f64, from: u32, to: u32) -> f64 {
        let ranks_a_stage = self.placement.workload.cluster.devices / self.placement.layout.pp;
        self.network.send_ns(bytes, from.min(to) * ranks_a_stage, (from.max(to) + 1) * ranks_a_stage - 1)
    }

    /// Passing one micro-batch's hidden state, or its gradient, between two stages.
    fn transfer_ns(&self, from: u32, to: u32) -> f64 {
        // Megatron sends the hidden state in `tp` parts, with sequence parallelism or without.
        let bytes = self.placement.costs.whole_hidden_bytes / f64::from(self.placement.layout.tp);
        self.network.speeds.transfers * self.send_ns(bytes, from, to)
    }

    fn chunk(&self, stage: u32, chunk: &Chunk) -> ChunkCost {
        let (level, layers) = (chunk.level, &chunk.layers);
        let (placement, layout, blocks) = (self.placement, self.placement.layout, &self.blocks);
        let model = &placement.costs.model;
        let is_first = stage == 0 && level == 0;
        let is_last = placement.has_output(stage) && level + 1 == placement.depth();
        let mut cost = ChunkCost::default();
        for (count, layer) in blocks.layers.within(layers.clone()) {
            cost.add(count, layer);
        }
        if is_first {
            cost.add(1.0, &blocks.head);
        }
        if is_last {
            cost.add(1.0 + model.prediction_layers, &blocks.tail);
            cost.add(model.prediction_layers, blocks.layers.get(placement.last_layer()));
        }
        cost.add(1.0, &BlockTimes { forward: self.network.speeds.micro_batch_ns, ..BlockTimes::default() });
        cost.terms.recompute = if layout.recompute.is_selective() {
            blocks.layers.sum(layers.clone(), |layer| layer.attention)
        } else {
            blocks.layers.sum(placement.recomputed(chunk), |layer| layer.forward)
        };
        cost.times.backward_ns += cost.terms.recompute;

        let onward = if is_last { 0.0 } else { self.transfer_ns(stage, (stage + 1) % layout.pp) };
        if layout.vpp > 1 && model.options.overlap_transfers {
            cost.times.flight_ns = onward;
        } else {
            let back =
                if is_first { 0.0 } else { self.transfer_ns(stage, (stage + layout.pp - 1) % layout.pp) };
            cost.terms.transfers = onward + back;
            cost.times.forward_ns += onward;
            cost.times.backward_ns += back;
        }
        cost
    }

    /// One micro-batch through a stage of one chunk.
    pub fn load_ns(&self, stage: u32, layers: &Range<u32>) -> f64 {
        self.chunk(stage, &Chunk::alone(layers.clone())).terms.total()
    }

    /// One micro-batch through the whole model, without recompute or transfers.
    pub fn least_work_ns(&self) -> f64 {
        let both_passes = |block: &BlockTimes| block.forward + block.backward;
        let layers = self.blocks.layers.sum(0..self.placement.costs.model.layers, both_passes);
        both_passes(&self.blocks.head) + both_passes(&self.blocks.tail) + layers
    }

    /// In the model's order, in which chunk `i` is on stage `i % pp`.
    fn chunk_costs(&self, chunks: &StageChunks) -> Vec<ChunkCost> {
        let layout = self.placement.layout;
        let mut costs = Vec::with_capacity((layout.pp * layout.vpp) as usize);
        for level in 0..self.placement.depth() {
            costs.extend((0..layout.pp).map(|stage| self.chunk(stage, &chunks.of(stage)[level as usize])));
        }
        costs
    }

    /// The sum of one figure over a stage's chunks.
    fn stage_sum(&self, stage: u32, costs: &[ChunkCost], figure: fn(&ChunkCost) -> f64) -> f64 {
        costs[stage as usize..].iter().step_by(self.placement.layout.pp as usize).map(figure).sum()
    }

    pub fn optimizer_ns(&self, stage: u32, chunks: &StageChunks) -> f64 {
        let (speeds, options) = (self.network.speeds, &self.placement.costs.model.options);
        let parameters = self.placement.parameters(stage, chunks.of(stage), 0.0);
        let traffic = parameters.owned * OPTIMIZER_TRAFFIC_BYTES + parameters.all() * options.gradient;
        let mut ns = speeds.optimizer * speeds.memory_ns(traffic);
        if self.placement.swapped_optimizer_parts().is_some() {
            // The state comes from the host, and goes back.
            ns += 2.0 * parameters.owned * options.optimizer / speeds.swap_bytes;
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
        if model.options.overlap_gradients {
            reduce_ns = exposed_ns(reduce_ns, self.stage_sum(stage, costs, |cost| cost.times.backward_ns));
        }
        if model.options.overlap_gather {
            gather_ns = exposed_ns(gather_ns, self.stage_sum(stage, costs, |cost| cost.times.forward_ns));
        }
        reduce_ns + gather_ns + self.tied_embedding_ns(stage)
    }

    /// The first and the last stage each hold a copy of tied weights, and exchange their gradients.
    fn tied_embedding_ns(&self, stage: u32) -> f64 {
        let (costs, stages) = (self.placement.costs, self.placement.layout.pp);
        if !costs.model.tied || stages == 1 || !(stage == 0 || self.placement.is_last(stage)) {
            return 0.0;
        }
        let bytes = costs.blocks.head.holds.parameters * costs.model.options.gradient;
        self.network.speeds.sync * self.send_ns(bytes, 0, stages - 1)
    }

    /// Each stage's time until it has updated its weights.
    pub fn stages(&self, chunks: &StageChunks) -> Vec<TimeTerms> {
        let micro_batches = self.placement.micro_batches();
        let costs = self.chunk_costs(chunks);
        let times: Vec<_> = costs.iter().map(|cost| cost.times).collect();
        let pipeline = PipelineSchedule { chunks: &times, stages: self.placement.layout.pp as usize };
        let mut stages = Vec::with_capacity(pipeline.stages);
        for (stage, finish_ns) in (0..).zip(pipeline.finish_ns(micro_batches)) {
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
        self.first_stage_ns(chunks, |pipeline, count| pipeline.rough_finish_ns(count))
    }

    /// No more than [`Self::step_ns`], and far cheaper.
    pub fn least_step_ns(&self, chunks: &StageChunks) -> f64 {
        self.first_stage_ns(chunks, |pipeline, count| pipeline.least_finish_ns(count))
    }

    fn first_stage_ns(&self, chunks: &StageChunks, finish_ns: fn(PipelineSchedule, u32) -> f64) -> f64 {
        let costs = self.chunk_costs(chunks);
        let times: Vec<_> = costs.iter().map(|cost| cost.times).collect();
        let pipeline = PipelineSchedule { chunks: &times, stages: self.placement.layout.pp as usize };
        finish_ns(pipeline, self.placement.micro_batches())
            + self.sync_ns(0, chunks, &costs)
            + self.optimizer_ns(0, chunks)
            + self.network.speeds.step_ns
    }
}

/// What is left of communication that runs beside one micro-batch's pass of `cover_ns`.
fn exposed_ns(ns: f64, cover_ns: f64) -> f64 {
    (ns - cover_ns).max(LEAST_EXPOSED_SHARE * ns)
}

//! A step's time: the pipeline, then each stage's gradient reduction and optimizer step.

use std::ops::Range;

use super::network::{Group, Network};
use super::placed::{Chunks, Placed};
use super::shaped::{Blocks, Passes};
use crate::cost::TimeTerms;
use crate::cost::schedule::{ChunkTimes, Pipeline};

/// What overlap leaves exposed at least: the last bucket, and the slowing of the compute beside it.
const EXPOSED_SHARE: f64 = 0.1;
/// Bytes that Adam, gradient clipping and zeroing read and write for a parameter.
const OPTIMIZER_TRAFFIC: f64 = 46.0;

/// A layout with its blocks timed.
pub(super) struct Timed<'a> {
    placed: Placed<'a>,
    network: Network<'a>,
    passes: Blocks<Passes>,
}

/// One micro-batch through one chunk.
#[derive(Clone, Copy, Default)]
struct ChunkCost {
    terms: TimeTerms,
    times: ChunkTimes,
}

impl<'a> Timed<'a> {
    pub fn new(placed: Placed<'a>, network: Network<'a>) -> Self {
        Self { placed, network, passes: placed.shaped.passes(&network) }
    }

    /// How far the host sets the pace of the layers, from 0 to 1.
    pub fn host_bound(&self) -> f64 {
        self.passes.layers.get(self.placed.prediction_layer()).host_bound
    }

    /// Sending `bytes` from each rank of one stage to its peer in another.
    fn send_ns(&self, bytes: f64, from: u32, to: u32) -> f64 {
        let ranks_a_stage = self.placed.workload.cluster.devices / self.placed.layout.pp;
        self.network.send_ns(bytes, from.min(to) * ranks_a_stage, (from.max(to) + 1) * ranks_a_stage - 1)
    }

    /// Passing one micro-batch's hidden state, or its gradient, between two stages.
    fn transfer_ns(&self, from: u32, to: u32) -> f64 {
        // Megatron sends the hidden state in `tp` parts, with sequence parallelism or without.
        let parts = if self.placed.layout.sp { 1.0 } else { f64::from(self.placed.layout.tp) };
        self.network.speeds.transfers * self.send_ns(self.placed.shaped.hidden_bytes / parts, from, to)
    }

    fn chunk(&self, stage: u32, level: u32, layers: &Range<u32>) -> ChunkCost {
        let (placed, layout, passes) = (self.placed, self.placed.layout, &self.passes);
        let (is_first, is_last) =
            (stage == 0 && level == 0, placed.is_last(stage) && level + 1 == layout.vpp);
        let mut cost = ChunkCost::default();
        let mut add = |count: f64, block: &Passes| {
            cost.terms.forward += count * (block.forward - block.forward_collectives);
            cost.terms.backward += count * (block.backward - block.backward_collectives);
            cost.terms.collectives += count * (block.forward_collectives + block.backward_collectives);
            cost.times.forward_ns += count * block.forward;
            cost.times.backward_ns += count * block.backward;
        };
        passes.layers.within(layers.clone()).for_each(|(count, layer)| add(count, layer));
        if is_first {
            add(1.0, &passes.head);
        }
        if is_last {
            let extra = placed.shaped.model.prediction_layers;
            add(1.0 + extra, &passes.tail);
            add(extra, passes.layers.get(placed.prediction_layer()));
        }
        add(1.0, &Passes { forward: self.network.speeds.micro_batch_ns, ..Passes::default() });
        cost.terms.recompute = match layout.recompute.is_selective() {
            true => passes.layers.sum(layers.clone(), |layer| layer.attention),
            false => passes.layers.sum(placed.recomputed(layers).0, |layer| layer.forward),
        };
        cost.times.backward_ns += cost.terms.recompute;

        let transfer = |other: u32| self.transfer_ns(stage, other % layout.pp);
        let onward = if is_last { 0.0 } else { transfer(stage + 1) };
        if layout.vpp > 1 && placed.shaped.model.options.overlap_transfers {
            cost.times.flight_ns = onward;
        } else {
            let back = if is_first { 0.0 } else { transfer(stage + layout.pp - 1) };
            cost.terms.transfers = onward + back;
            cost.times.forward_ns += onward;
            cost.times.backward_ns += back;
        }
        cost
    }

    /// One micro-batch through a stage of one chunk.
    pub fn load_ns(&self, stage: u32, layers: &Range<u32>) -> f64 {
        self.chunk(stage, 0, layers).terms.total()
    }

    /// One micro-batch through the whole model, without recompute or transfers.
    pub fn least_work_ns(&self) -> f64 {
        let both = |block: &Passes| block.forward + block.backward;
        let passes = &self.passes;
        both(&passes.head) + both(&passes.tail) + passes.layers.sum(0..self.placed.shaped.model.layers, both)
    }

    fn chunk_costs(&self, chunks: &Chunks) -> Vec<ChunkCost> {
        let layout = self.placed.layout;
        let places = (0..layout.vpp).flat_map(|level| (0..layout.pp).map(move |stage| (stage, level)));
        places.map(|(stage, level)| self.chunk(stage, level, &chunks.of(stage)[level as usize])).collect()
    }

    pub fn optimizer_ns(&self, stage: u32, chunks: &Chunks) -> f64 {
        let (speeds, model) = (self.network.speeds, &self.placed.shaped.model);
        let parameters = self.placed.parameters(stage, chunks.of(stage));
        let traffic = parameters.owned * OPTIMIZER_TRAFFIC
            + (parameters.dense + parameters.expert) * model.options.gradient;
        let swapped =
            self.placed.swapped_optimizer_parts().map_or(0.0, |_| parameters.owned * model.options.optimizer);
        speeds.optimizer * traffic / (speeds.memory_bytes * speeds.generation)
            + 2.0 * swapped / speeds.swap_bytes
    }

    /// What stays exposed of a stage's gradient reduction and parameter gathering.
    fn sync_ns(&self, stage: u32, chunks: &Chunks, costs: &[ChunkCost]) -> f64 {
        let (placed, layout, network) = (self.placed, self.placed.layout, &self.network);
        let (model, options) = (&placed.shaped.model, placed.shaped.model.options);
        let parameters = placed.parameters(stage, chunks.of(stage));
        let (replicas, expert_replicas) = placed.replicas();
        let experts =
            Group { size: expert_replicas, stride: layout.ep.saturating_mul(placed.shaped.expert_tp) };
        // Gradients travel in buckets of about a layer, each with its own latency.
        let buckets = chunks.of(stage).iter().map(|layers| layers.len() as f64).sum::<f64>().max(1.0);
        let factor = network.speeds.sync * if layout.dist_opt { network.speeds.sharded_sync } else { 1.0 };
        let gather_ns = |element: f64| {
            let bucket_ns = |count: f64, group| network.gather_ns(count * element / buckets, group);
            let dense = bucket_ns(parameters.dense, Group { size: replicas, stride: layout.tp });
            factor * buckets * (dense + bucket_ns(parameters.expert, experts))
        };
        let own = || costs[stage as usize..].iter().step_by(layout.pp as usize).map(|cost| cost.times);
        let exposed = |ns: f64, overlaps: bool, cover: f64| {
            if overlaps { (ns - cover).max(EXPOSED_SHARE * ns) } else { ns }
        };
        let reduce = gather_ns(options.gradient) * if layout.dist_opt { 1.0 } else { 2.0 };
        let gather = if layout.dist_opt { gather_ns(model.element) } else { 0.0 };
        let shares_embedding = model.tied && layout.pp > 1 && (stage == 0 || placed.is_last(stage));
        let embedding = shares_embedding.then(|| {
            let bytes = placed.shaped.parts.head.work.parameters * options.gradient;
            network.speeds.sync * self.send_ns(bytes, 0, layout.pp - 1)
        });
        exposed(reduce, options.overlap_gradients, own().map(|times| times.backward_ns).sum())
            + exposed(gather, options.overlap_gather, own().map(|times| times.forward_ns).sum())
            + embedding.unwrap_or(0.0)
    }

    /// Each stage's time until it has updated its weights.
    pub fn stages(&self, chunks: &Chunks) -> Vec<TimeTerms> {
        let (stages, micro_batches) = (self.placed.layout.pp as usize, self.placed.micro_batches());
        let costs = self.chunk_costs(chunks);
        let times: Vec<_> = costs.iter().map(|cost| cost.times).collect();
        let finish = Pipeline { chunks: &times, stages }.finish_ns(micro_batches);
        let terms = (0..).zip(finish).map(|(stage, finish)| {
            let own = costs[stage as usize..].iter().step_by(stages);
            let sum = |of: fn(&TimeTerms) -> f64| {
                f64::from(micro_batches) * own.clone().map(|c| of(&c.terms)).sum::<f64>()
            };
            TimeTerms {
                forward: sum(|terms| terms.forward),
                backward: sum(|terms| terms.backward),
                recompute: sum(|terms| terms.recompute),
                collectives: sum(|terms| terms.collectives),
                transfers: sum(|terms| terms.transfers),
                bubble: (finish - sum(TimeTerms::total)).max(0.0),
                gradient_sync: self.sync_ns(stage, chunks, &costs),
                optimizer: self.optimizer_ns(stage, chunks) + self.network.speeds.step_ns,
                correction: 0.0,
            }
        });
        terms.collect()
    }

    pub fn step_ns(&self, chunks: &Chunks) -> f64 {
        self.stages(chunks).iter().map(TimeTerms::total).fold(0.0, f64::max)
    }

    /// Close to [`Self::step_ns`] and far cheaper, for its slopes.
    pub fn rough_step_ns(&self, chunks: &Chunks) -> f64 {
        self.first_stage_ns(chunks, |pipeline, count| pipeline.rough_finish_ns(count))
    }

    /// No more than [`Self::step_ns`], and far cheaper.
    pub fn least_step_ns(&self, chunks: &Chunks) -> f64 {
        self.first_stage_ns(chunks, |pipeline, count| pipeline.least_finish_ns(count))
    }

    fn first_stage_ns(&self, chunks: &Chunks, finish_ns: fn(Pipeline, u32) -> f64) -> f64 {
        let costs = self.chunk_costs(chunks);
        let times: Vec<_> = costs.iter().map(|cost| cost.times).collect();
        let pipeline = Pipeline { chunks: &times, stages: self.placed.layout.pp as usize };
        finish_ns(pipeline, self.placed.micro_batches())
            + self.sync_ns(0, chunks, &costs)
            + self.optimizer_ns(0, chunks)
            + self.network.speeds.step_ns
    }
}

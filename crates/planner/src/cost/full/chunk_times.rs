//! One micro-batch through one chunk: its blocks, what it recomputes and swaps, and its transfers.

use super::block_costs::PerBlock;
use super::block_times::{BlockTimes, PassTime};
use super::network::Network;
use super::options::ZeroMemory;
use super::placement::{Chunk, StagePlacement};
use crate::cost::TimeTerms;
use crate::cost::schedule::{ChunkTimes, chunks_in_flight};

/// A chunk's time by kind of work, and as the schedule sees it.
#[derive(Clone, Copy, Default)]
pub(super) struct ChunkCost {
    pub terms: TimeTerms,
    pub times: ChunkTimes,
    /// The part of its backward pass that DualPipeV may put off.
    pub deferred_ns: f64,
}

/// Times the chunks of one layout.
#[derive(Clone, Copy)]
pub(super) struct ChunkTimer<'a> {
    pub placement: StagePlacement<'a>,
    pub network: &'a Network<'a>,
    pub blocks: &'a PerBlock<BlockTimes>,
}

impl ChunkTimer<'_> {
    pub fn cost(&self, stage: u32, chunk: &Chunk) -> ChunkCost {
        let (placement, blocks) = (self.placement, self.blocks);
        let model = &placement.costs.model;
        let is_first = stage == 0 && chunk.level == 0;
        let is_last = placement.has_output(stage) && chunk.level + 1 == placement.depth();
        let paired_share = self.paired_share(stage);
        let mut cost = ChunkCost::default();
        for (count, layer) in blocks.layers.within(chunk.layers.clone()) {
            self.add_block(&mut cost, count, layer, paired_share);
        }
        if is_first {
            self.add_block(&mut cost, 1.0, &blocks.head, 0.0);
        }
        cost.terms.recompute = self.recompute_ns(chunk);
        if is_last {
            // Each further prediction embeds its tokens, and has a layer and a loss of its own.
            let (predictions, layer) = (model.prediction_layers, blocks.layers.get(placement.last_layer()));
            self.add_block(&mut cost, predictions, &blocks.head, 0.0);
            self.add_block(&mut cost, predictions, layer, 0.0);
            self.add_block(&mut cost, 1.0 + predictions, &blocks.tail, 0.0);
            if model.options.implementation.recomputes_prediction_layers {
                cost.terms.recompute += predictions * layer.forward.ns;
            }
        }
        cost.times.backward_ns += cost.terms.recompute;
        cost.terms.forward += self.network.speeds.micro_batch_ns;
        cost.times.forward_ns += self.network.speeds.micro_batch_ns;
        self.add_swaps(&mut cost, chunk);
        self.add_transfers(&mut cost, chunk.level * placement.layout.pp + self.place_in_level(stage, chunk));
        cost
    }

    /// The second level of a folded pipeline runs from the last stage to the first.
    fn place_in_level(&self, stage: u32, chunk: &Chunk) -> u32 {
        if self.placement.is_folded() && chunk.level == 1 {
            self.placement.layout.pp - 1 - stage
        } else {
            stage
        }
    }

    /// The share of a stage's passes that run beside an opposite one. Those that fill the pipeline and drain it do not.
    fn paired_share(&self, stage: u32) -> f64 {
        let placement = self.placement;
        if !placement.costs.model.options.implementation.pairs_passes {
            return 0.0;
        }
        let (stages, depth, micro_batches) =
            (placement.layout.pp, placement.depth(), placement.micro_batches());
        let alone = match placement.is_folded() {
            true => 2 * stages,
            false => chunks_in_flight(stage, stages, depth, micro_batches),
        };
        (1.0 - f64::from(alone) / (f64::from(micro_batches) * f64::from(depth))).max(0.0)
    }

    fn add_block(&self, cost: &mut ChunkCost, count: f64, block: &BlockTimes, paired_share: f64) {
        let split = |pass: &PassTime, passes: f64| {
            let exchanges_ns = pass.exchanges - paired_share * pass.saved_by_pairing;
            (passes * (pass.ns - pass.exchanges), passes * exchanges_ns)
        };
        let (forward_ns, forward_exchanges_ns) = split(&block.forward, count * self.models());
        let (backward_ns, backward_exchanges_ns) = split(&block.backward, count);
        cost.terms.forward += forward_ns;
        cost.terms.backward += backward_ns;
        cost.terms.collectives += forward_exchanges_ns + backward_exchanges_ns;
        cost.times.forward_ns += forward_ns + forward_exchanges_ns;
        cost.times.backward_ns += backward_ns + backward_exchanges_ns;
        cost.deferred_ns += count * block.weight_gradients.min(backward_ns / count.max(1.0));
    }

    /// The models that run forward.
    fn models(&self) -> f64 {
        if self.placement.costs.model.options.has_reference_model { 2.0 } else { 1.0 }
    }

    fn recompute_ns(&self, chunk: &Chunk) -> f64 {
        let (placement, layers) = (self.placement, &self.blocks.layers);
        let options = &placement.costs.model.options;
        let mut ns = layers.sum(placement.recomputed(chunk), |layer| layer.forward.ns);
        ns += layers.sum(placement.mlp_recomputed(chunk), |layer| layer.feed_forward);
        ns += layers.sum(placement.not_recomputed(chunk), |layer| layer.modules);
        if placement.layout.recompute.is_selective() && options.implementation.selects_attention {
            ns += layers.sum(chunk.layers.clone(), |layer| layer.attention);
        }
        ns += layers.sum(placement.counted(chunk, options.recompute_norm), |layer| layer.norms);
        ns += layers
            .sum(placement.counted(chunk, options.recompute_activation_function), |layer| layer.activation);
        if let ZeroMemory::FirstProduct(count) = options.zero_memory {
            ns += layers.sum(placement.counted(chunk, count), |layer| layer.first_product);
        }
        ns
    }

    fn add_swaps(&self, cost: &mut ChunkCost, chunk: &Chunk) {
        for (count, layer) in self.blocks.layers.within(self.placement.swapped(chunk)) {
            cost.terms.transfers += count * (layer.forward.swapping + layer.backward.swapping);
            cost.times.forward_ns += count * layer.forward.swapping;
            cost.times.backward_ns += count * layer.backward.swapping;
        }
    }

    /// `index` is the chunk's place in the model.
    fn add_transfers(&self, cost: &mut ChunkCost, index: u32) {
        let placement = self.placement;
        let is_last = index + 1 == placement.layout.pp * placement.depth();
        let onward_ns = if is_last { 0.0 } else { self.transfer_ns(index) };
        if placement.depth() > 1 && placement.costs.model.options.implementation.overlaps_transfers {
            cost.times.flight_ns = onward_ns;
            return;
        }
        let back_ns = index.checked_sub(1).map_or(0.0, |before| self.transfer_ns(before));
        cost.terms.transfers += onward_ns + back_ns;
        cost.times.forward_ns += onward_ns;
        cost.times.backward_ns += back_ns;
    }

    /// Passing one micro-batch's hidden state from a chunk to the next, or its gradient back.
    fn transfer_ns(&self, index: u32) -> f64 {
        let (placement, costs) = (self.placement, self.placement.costs);
        let (from, to) = (placement.stage_of(index), placement.stage_of(index + 1));
        if from == to {
            return 0.0;
        }
        let copies = self.models() * costs.model.options.implementation.residual_streams.unwrap_or(1.0);
        // Megatron sends the hidden state in `tp` parts, with sequence parallelism or without.
        let bytes = copies * costs.whole_hidden_bytes / f64::from(placement.layout.tp);
        self.network.speeds.transfers * self.send_ns(bytes, from, to)
    }

    /// Sending `bytes` from each rank of one stage to its peer in another.
    pub fn send_ns(&self, bytes: f64, from: u32, to: u32) -> f64 {
        let ranks_a_stage = self.placement.workload.cluster.devices / self.placement.layout.pp;
        self.network.send_ns(bytes, from.min(to) * ranks_a_stage, (from.max(to) + 1) * ranks_a_stage - 1)
    }

    /// No more than one micro-batch takes through the whole model, in any layout of this shape.
    pub fn least_work_ns(&self) -> f64 {
        let (blocks, model) = (self.blocks, &self.placement.costs.model);
        let paired_share = if model.options.implementation.pairs_passes { 1.0 } else { 0.0 };
        let mut cost = ChunkCost::default();
        for (count, block) in
            blocks.layers.within(0..model.layers).chain([(1.0, &blocks.head), (1.0, &blocks.tail)])
        {
            self.add_block(&mut cost, count, block, paired_share);
        }
        cost.terms.total()
    }
}

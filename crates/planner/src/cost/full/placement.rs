//! A layout's blocks placed on its stages.

use std::ops::Range;

use profile_agent_core::job::{Layout, Workload, even_split};
use profile_agent_core::trainers::Stages;

use super::block_costs::{BlockCosts, ScaledWork};
use super::holdings::BlockHoldings;
use super::options::LayerCount;
use crate::cost::folded::stage_of_chunk;
use crate::cost::stage_ranges;

#[derive(Clone, Copy, Debug)]
pub(super) struct StagePlacement<'a> {
    pub costs: &'a BlockCosts,
    pub workload: &'a Workload,
    pub layout: &'a Layout,
}

/// A stage's parameters on one device.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StageParameters {
    /// Counts of those that are trained.
    pub dense: f64,
    pub expert: f64,
    /// Those whose optimizer state this device holds.
    pub owned: f64,
    /// All weights, with the frozen ones and those of DPO's reference model.
    pub weight_bytes: f64,
}

impl StageParameters {
    pub fn all(&self) -> f64 {
        self.dense + self.expert
    }
}

impl StagePlacement<'_> {
    pub fn micro_batches(&self) -> u32 {
        self.workload.micro_batches(self.layout)
    }

    pub fn is_last(&self, stage: u32) -> bool {
        stage + 1 == self.layout.pp
    }

    /// DualPipeV lays the model down the pipeline and back up, in two chunks a stage.
    pub fn is_folded(&self) -> bool {
        self.costs.model.options.dual_pipe && self.layout.pp > 1 && self.layout.vpp == 1
    }

    /// The chunks on each stage.
    pub fn depth(&self) -> u32 {
        if self.is_folded() { 2 } else { self.layout.vpp }
    }

    /// Whether a stage has the output layer and the loss.
    pub fn has_output(&self, stage: u32) -> bool {
        if self.is_folded() { stage == 0 } else { self.is_last(stage) }
    }

    /// The stage of a chunk, by its place in the model.
    pub fn stage_of(&self, chunk: u32) -> u32 {
        stage_of_chunk(chunk as usize, self.layout.pp as usize, self.is_folded()) as u32
    }

    /// The layers on each stage. A stage may have none.
    pub fn split(&self) -> Vec<u32> {
        if self.layout.num_layer_list.is_empty() {
            return even_split(self.costs.model.layers, self.layout.pp);
        }
        self.layout.num_layer_list.clone()
    }

    pub fn chunks(&self) -> StageChunks {
        let (split, depth) = (self.split(), self.depth());
        let stated = self.stated_stages(&split);
        let counts: Vec<u32> = match stated {
            Some(stages) => stages.chunk_ranges().map(|positions| stages.real_layers_in(positions)).collect(),
            None => (0..self.layout.pp * depth)
                .map(|index| {
                    let layers = split[self.stage_of(index) as usize];
                    layers / depth + u32::from(index / self.layout.pp < layers % depth)
                })
                .collect(),
        };
        let mut leading_no_ops = stated.into_iter().flat_map(|stages| {
            let count =
                |positions: Range<u32>| positions.take_while(|place| stages.noop.contains(place)).count();
            stages.chunk_ranges().map(count)
        });
        let mut by_stage = vec![Chunk::default(); counts.len()];
        for (index, layers) in stage_ranges(&counts) {
            let level = index / self.layout.pp;
            let leading_no_ops = leading_no_ops.next().unwrap_or(0) as u32;
            by_stage[(self.stage_of(index) * depth + level) as usize] =
                Chunk { layers, level, leading_no_ops };
        }
        StageChunks { by_stage, depth: depth as usize }
    }

    /// The job's own chunks with their no-op layers, if this layout has its stages.
    fn stated_stages(&self, split: &[u32]) -> Option<&Stages> {
        let stages = self.costs.model.stated_stages.as_ref()?;
        let is_alike = stages.pp == self.layout.pp
            && stages.chunks.len() as u32 == self.layout.pp * self.depth()
            && stages.is_folded == self.is_folded();
        (is_alike && stages.list == split).then_some(stages)
    }

    /// The layers of a chunk that are among the first `count`, as MindSpeed counts them: no-op layers take a
    /// place, and by stage the first layers of all chunks come before their second ones.
    fn first_layers(&self, chunk: &Chunk, count: u32) -> Range<u32> {
        let places = match self.costs.model.options.counts_by_stage {
            true => count.saturating_sub(chunk.level.min(self.layout.vpp - 1)).div_ceil(self.layout.vpp),
            false => count,
        };
        let end = chunk.layers.start.saturating_add(places.saturating_sub(chunk.leading_no_ops));
        chunk.layers.start..end.min(chunk.layers.end)
    }

    /// The count of `--recompute-num-layers` under the method `block`; every layer under `uniform`.
    fn marked_count(&self) -> u32 {
        match self.layout.recompute.is_whole() {
            true => self.layout.recompute.layers_of(u32::MAX),
            false => self.costs.model.options.marked_layers,
        }
    }

    /// The layers of a chunk that are recomputed whole, which are its first ones. `--swap-attention` swaps
    /// those instead.
    pub fn recomputed(&self, chunk: &Chunk) -> Range<u32> {
        let swaps = self.costs.model.options.swap_attention.is_some();
        self.first_layers(chunk, if swaps { 0 } else { self.layout.recompute.layers_of(u32::MAX) })
    }

    /// The layers of a chunk whose MLP alone is recomputed, which is what recompute means under `--swap-attention`.
    pub fn mlp_recomputed(&self, chunk: &Chunk) -> Range<u32> {
        let swaps = self.costs.model.options.swap_attention.is_some();
        self.first_layers(chunk, if swaps { self.marked_count() } else { 0 })
    }

    /// The layers of a chunk that keep their activations.
    pub fn not_recomputed(&self, chunk: &Chunk) -> Range<u32> {
        self.recomputed(chunk).end..chunk.layers.end
    }

    /// The layers of a chunk that `--swap-attention` applies to.
    pub fn swapped(&self, chunk: &Chunk) -> Range<u32> {
        let count = self.layout.recompute.count().unwrap_or(u32::MAX);
        self.first_layers(chunk, if self.costs.model.options.swap_attention.is_some() { count } else { 0 })
    }

    /// The layers of a chunk that a switch with a count of layers applies to, such as the recompute of norms.
    pub fn counted(&self, chunk: &Chunk, count: LayerCount) -> Range<u32> {
        let further = match count {
            LayerCount::None => 0,
            LayerCount::First(count) => count,
            LayerCount::All => u32::MAX,
        };
        let marked = self.marked_count();
        self.first_layers(chunk, marked).end..self.first_layers(chunk, marked.saturating_add(further)).end
    }

    /// The ranks that hold the same dense weights.
    pub fn dense_replicas(&self) -> u32 {
        self.layout.dp * self.layout.cp
    }

    /// The ranks over which one copy of a layer's experts is spread.
    pub fn expert_shards(&self) -> u32 {
        self.layout.ep.saturating_mul(self.costs.expert_tp)
    }

    /// The ranks that hold the same experts.
    pub fn expert_replicas(&self) -> u32 {
        (self.layout.tp * self.dense_replicas() / self.expert_shards()).max(1)
    }

    /// The parts in which the optimizer's state visits the device. Only sharded state can be swapped.
    pub fn swapped_optimizer_parts(&self) -> Option<f64> {
        self.costs.model.options.swapped_optimizer_parts.filter(|_| self.layout.dist_opt)
    }

    /// Multi-token prediction repeats a layer like this one beside the output layer.
    pub fn last_layer(&self) -> u32 {
        self.costs.model.layers - 1
    }

    /// Of a stage with these chunks, and `further_layers` like its first.
    pub fn parameters(&self, stage: u32, chunks: &[Chunk], further_layers: f64) -> StageParameters {
        let (blocks, model) = (&self.costs.blocks, &self.costs.model);
        let mut parameters = StageParameters::default();
        let mut add = |count: f64, holds: &BlockHoldings| {
            parameters.dense += count * holds.parameters * self.costs.trained_scale;
            parameters.expert += count * holds.expert_parameters * self.costs.trained_scale;
            parameters.weight_bytes += count * holds.weight_bytes(model.element);
        };
        if self.has_output(stage) {
            add(model.prediction_layers, &self.costs.prediction_inputs);
        }
        let mut add = |count: f64, block: &ScaledWork| add(count * block.scale.weights, &block.holds);
        for (count, layer) in chunks.iter().flat_map(|chunk| blocks.layers.within(chunk.layers.clone())) {
            add(count, layer);
        }
        add(further_layers, blocks.layers.get(chunks[0].layers.start));
        // Multi-token prediction needs the embedding on the last stage too.
        if stage == 0 || (self.has_output(stage) && model.prediction_layers > 0.0 && !model.tied) {
            add(1.0, &blocks.head);
        }
        if self.has_output(stage) {
            let shares_the_embedding = model.tied && stage == 0;
            if !shares_the_embedding {
                add(1.0, &blocks.tail);
            }
            add(model.prediction_layers, blocks.layers.get(self.last_layer()));
        }
        if model.options.has_reference_model {
            parameters.weight_bytes *= 2.0;
        }
        parameters.owned = parameters.all();
        if self.layout.dist_opt {
            let share = |replicas: u32| (model.options.optimizer_instances / f64::from(replicas)).min(1.0);
            parameters.owned = parameters.dense * share(self.dense_replicas())
                + parameters.expert * share(self.expert_replicas());
        }
        parameters
    }
}

/// Consecutive layers on one stage.
#[derive(Clone, Debug, Default)]
pub(super) struct Chunk {
    /// Real layers, which are numbered without the no-op ones.
    pub layers: Range<u32>,
    /// Its place among its stage's chunks.
    pub level: u32,
    leading_no_ops: u32,
}

impl Chunk {
    /// The one chunk of a stage.
    pub fn alone(layers: Range<u32>) -> Self {
        Self { layers, ..Self::default() }
    }
}

/// Each stage's chunks.
#[derive(Clone, Debug)]
pub(super) struct StageChunks {
    by_stage: Vec<Chunk>,
    depth: usize,
}

impl StageChunks {
    pub fn of(&self, stage: u32) -> &[Chunk] {
        &self.by_stage[stage as usize * self.depth..][..self.depth]
    }
}

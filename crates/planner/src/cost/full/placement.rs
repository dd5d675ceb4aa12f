//! A layout's blocks placed on its stages.

use std::ops::Range;

use profile_agent_core::job::{Layout, Workload, even_split};

use super::block_costs::{BlockCosts, ScaledWork};
use crate::cost::stage_ranges;

#[derive(Clone, Copy, Debug)]
pub(super) struct StagePlacement<'a> {
    pub costs: &'a BlockCosts,
    pub workload: &'a Workload,
    pub layout: &'a Layout,
}

/// Counts of a stage's parameters on one device.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StageParameters {
    pub dense: f64,
    pub expert: f64,
    /// Those whose optimizer state this device holds.
    pub owned: f64,
}

impl StageParameters {
    fn add(&mut self, count: f64, block: &ScaledWork) {
        self.dense += count * block.work.parameters * block.scale.weights;
        self.expert += count * block.work.expert_parameters * block.scale.weights;
    }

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

    /// The layers on each stage. A stage may have none.
    pub fn split(&self) -> Vec<u32> {
        if self.layout.num_layer_list.is_empty() {
            return even_split(self.costs.model.layers, self.layout.pp);
        }
        self.layout.num_layer_list.clone()
    }

    pub fn chunks(&self) -> StageChunks {
        let split = self.split();
        let depth = self.layout.vpp;
        // The model runs through the first chunk of every stage, then through the second, and so on.
        let mut counts = Vec::with_capacity(split.len() * depth as usize);
        for level in 0..depth {
            counts.extend(split.iter().map(|layers| layers / depth + u32::from(level < layers % depth)));
        }
        let in_model_order: Vec<_> = stage_ranges(&counts).map(|(_, layers)| layers).collect();
        let mut by_stage = Vec::with_capacity(counts.len());
        for stage in 0..split.len() {
            by_stage.extend(in_model_order[stage..].iter().step_by(split.len()).cloned());
        }
        StageChunks { by_stage, depth: depth as usize }
    }

    /// The layers of a chunk that are recomputed whole, which are its first ones.
    pub fn recomputed(&self, chunk: &Range<u32>) -> Range<u32> {
        chunk.start..chunk.start + self.layout.recompute.layers_of(chunk.end - chunk.start)
    }

    /// The layers of a chunk that keep their activations.
    pub fn not_recomputed(&self, chunk: &Range<u32>) -> Range<u32> {
        self.recomputed(chunk).end..chunk.end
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
    pub fn parameters(&self, stage: u32, chunks: &[Range<u32>], further_layers: f64) -> StageParameters {
        let (blocks, model) = (&self.costs.blocks, &self.costs.model);
        let mut parameters = StageParameters::default();
        for (count, layer) in chunks.iter().flat_map(|chunk| blocks.layers.within(chunk.clone())) {
            parameters.add(count, layer);
        }
        parameters.add(further_layers, blocks.layers.get(chunks[0].start));
        // Multi-token prediction needs the embedding on the last stage too.
        if stage == 0 || (self.is_last(stage) && model.prediction_layers > 0.0 && !model.tied) {
            parameters.add(1.0, &blocks.head);
        }
        if self.is_last(stage) {
            let shares_the_embedding = model.tied && stage == 0;
            if !shares_the_embedding {
                parameters.add(1.0, &blocks.tail);
            }
            parameters.add(model.prediction_layers, blocks.layers.get(self.last_layer()));
        }
        parameters.owned = parameters.all();
        if self.layout.dist_opt {
            parameters.owned = parameters.dense / f64::from(self.dense_replicas())
                + parameters.expert / f64::from(self.expert_replicas());
        }
        parameters
    }
}

/// The layers of each stage's chunks.
#[derive(Clone, Debug)]
pub(super) struct StageChunks {
    by_stage: Vec<Range<u32>>,
    depth: usize,
}

impl StageChunks {
    pub fn of(&self, stage: u32) -> &[Range<u32>] {
        &self.by_stage[stage as usize * self.depth..][..self.depth]
    }
}

//! A layout's blocks placed on its stages.

use std::ops::Range;

use profile_agent_core::job::{Layout, Workload, even_split};

use super::shaped::{Part, Shaped};
use crate::cost::stage_ranges;

#[derive(Clone, Copy, Debug)]
pub(super) struct Placed<'a> {
    pub shaped: &'a Shaped,
    pub workload: &'a Workload,
    pub layout: &'a Layout,
}

/// A stage's parameters on one device.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StageParameters {
    pub dense: f64,
    pub expert: f64,
    /// Those whose optimizer state this device holds.
    pub owned: f64,
}

impl Placed<'_> {
    pub fn micro_batches(&self) -> u32 {
        self.workload.micro_batches(self.layout)
    }

    pub fn is_last(&self, stage: u32) -> bool {
        stage + 1 == self.layout.pp
    }

    pub fn split(&self) -> Vec<u32> {
        match self.layout.num_layer_list.is_empty() {
            true => even_split(self.shaped.model.layers, self.layout.pp),
            false => self.layout.num_layer_list.clone(),
        }
    }

    /// The layers of each stage's chunks.
    pub fn chunks(&self) -> Chunks {
        let (split, depth) = (self.split(), self.layout.vpp);
        let counts =
            (0..depth).flat_map(|level| split.iter().map(move |n| n / depth + u32::from(level < n % depth)));
        let in_order: Vec<_> = stage_ranges(&counts.collect::<Vec<_>>()).map(|(_, layers)| layers).collect();
        let by_stage =
            (0..split.len()).flat_map(|stage| in_order[stage..].iter().step_by(split.len()).cloned());
        Chunks { by_stage: by_stage.collect(), depth: depth as usize }
    }

    /// A chunk's layers that are recomputed, and those that are not.
    pub fn recomputed(&self, layers: &Range<u32>) -> (Range<u32>, Range<u32>) {
        let count = self.layout.recompute.layers_of(u32::MAX);
        let cut = layers.start.saturating_add(count).min(layers.end);
        (layers.start..cut, cut..layers.end)
    }

    /// The ranks that hold the same dense weights, and the same experts.
    pub fn replicas(&self) -> (u32, u32) {
        let Layout { tp, cp, dp, ep, .. } = *self.layout;
        (dp * cp, (tp * cp * dp / ep.saturating_mul(self.shaped.expert_tp)).max(1))
    }

    /// The parts in which the optimizer's state visits the device. Only sharded state can be swapped.
    pub fn swapped_optimizer_parts(&self) -> Option<f64> {
        self.shaped.model.options.swapped_optimizer_parts.filter(|_| self.layout.dist_opt)
    }

    /// The layer that multi-token prediction repeats beside the output layer.
    pub fn prediction_layer(&self) -> u32 {
        self.shaped.model.layers - 1
    }

    pub fn parameters(&self, stage: u32, chunks: &[Range<u32>]) -> StageParameters {
        self.parameters_with(stage, chunks, 0.0)
    }

    /// With `more` layers than the chunks have.
    pub fn parameters_with(&self, stage: u32, chunks: &[Range<u32>], more: f64) -> StageParameters {
        let (parts, model) = (&self.shaped.parts, &self.shaped.model);
        let (mut dense, mut expert) = (0.0, 0.0);
        let mut add = |count: f64, part: &Part| {
            dense += count * part.work.parameters * part.scale.weights;
            expert += count * part.work.expert_parameters * part.scale.weights;
        };
        for (count, layer) in chunks.iter().flat_map(|chunk| parts.layers.within(chunk.clone())) {
            add(count, layer);
        }
        add(more, parts.layers.get(chunks[0].start));
        // Multi-token prediction needs the embedding on the last stage too.
        if stage == 0 || (self.is_last(stage) && model.prediction_layers > 0.0 && !model.tied) {
            add(1.0, &parts.head);
        }
        if self.is_last(stage) {
            add(if model.tied && stage == 0 { 0.0 } else { 1.0 }, &parts.tail);
            add(model.prediction_layers, parts.layers.get(self.prediction_layer()));
        }
        let (dense_shards, expert_shards) = if self.layout.dist_opt { self.replicas() } else { (1, 1) };
        StageParameters {
            dense,
            expert,
            owned: dense / f64::from(dense_shards) + expert / f64::from(expert_shards),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Chunks {
    by_stage: Vec<Range<u32>>,
    depth: usize,
}

impl Chunks {
    pub fn of(&self, stage: u32) -> &[Range<u32>] {
        &self.by_stage[stage as usize * self.depth..][..self.depth]
    }
}

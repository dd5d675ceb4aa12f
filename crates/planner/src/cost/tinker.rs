//! Tinker's cost model: measured blocks and transfers, added up under 1F1B.

use std::ops::Range;

use profile_agent_core::job::{Layout, Workload, even_split};
use profile_agent_core::units::MIB;

use super::RestsOn;
use super::{
    Block, BlockProfile, BlockSet, BlockShape, CostModel, Estimate, MemoryTerms, Refusal, StageCosts,
    StageEstimate, TimeTerms, stage_ranges,
};

/// Gives the numbers of Tinker's optimizer 1.3.0.
#[derive(Clone, Copy, Debug)]
pub struct TinkerModel<'a> {
    pub profile: &'a BlockProfile,
}

impl<'a> TinkerModel<'a> {
    pub fn can_pipeline(&self) -> bool {
        self.profile.links.within_node.is_some() || self.profile.links.between_nodes.is_some()
    }

    /// The costs of a layout's stages, whatever its layer list.
    pub fn stages(&self, workload: &'a Workload, layout: &'a Layout) -> Result<TinkerStages<'a>, Refusal> {
        let unknown = |cause: &str| Refusal::Unknown(cause.to_owned());
        workload.check_arithmetic(layout)?;
        if layout.vpp > 1 || layout.recompute.is_selective() || layout.recompute.count().is_some() {
            return Err(unknown(
                "the tinker cost model has no virtual stages and recomputes all layers or none: use --cost-model full",
            ));
        }
        if layout.num_layer_list.contains(&0) {
            return Err(unknown("the tinker cost model needs a layer on every stage"));
        }
        if layout.pp > 1 && !self.can_pipeline() {
            return Err(unknown(
                "pp above 1 needs p2p_intra_node.csv or p2p_inter_node.csv, and the profile has neither",
            ));
        }
        let shape = BlockShape::of(layout);
        let blocks = self.profile.find(shape).ok_or_else(|| self.not_profiled(shape))?;
        let layers = workload.model.num_layers.ok_or_else(|| unknown("the number of layers is unknown"))?;
        Ok(TinkerStages { profile: self.profile, blocks, workload, layout, layers })
    }

    fn not_profiled(&self, shape: BlockShape) -> Refusal {
        let profiled: Vec<_> = self.profile.sets.iter().map(|set| format!("\n  {}", set.shape)).collect();
        Refusal::Unknown(format!(
            "{shape} is not profiled; --cost-model full can estimate it. Profiled are:{}",
            profiled.concat()
        ))
    }
}

impl CostModel for TinkerModel<'_> {
    fn estimate(&self, workload: &Workload, layout: &Layout) -> Result<Estimate, Refusal> {
        let costs = self.stages(workload, layout)?;
        let split = match layout.num_layer_list.is_empty() {
            true => even_split(costs.layers, layout.pp),
            false => layout.num_layer_list.clone(),
        };
        let micro_batches = f64::from(workload.micro_batches(layout));
        let once_through: f64 =
            stage_ranges(&split).map(|(stage, layers)| costs.time_ns(stage, layers)).sum();
        let stages = stage_ranges(&split).map(|(stage, layers)| {
            let one = costs.time(stage, layers.clone());
            let time = TimeTerms {
                forward: one.forward * micro_batches,
                backward: one.backward * micro_batches,
                recompute: one.recompute * micro_batches,
                transfers: one.transfers * micro_batches,
                bubble: once_through - one.total(),
                ..TimeTerms::default()
            };
            StageEstimate { time, memory: costs.memory(stage, layers) }
        });
        Ok(Estimate {
            stages: stages.collect(),
            layout: Layout { num_layer_list: split, ..layout.clone() },
            outside_bytes: 0.0,
            margin_bytes: 0.0,
            ran_within_bytes: None,
            failed_within_bytes: costs.blocks.out_of_memory.then_some(f64::INFINITY),
            is_rehearsed: false,
            rests_on: RestsOn::default(),
            confidence: None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TinkerStages<'a> {
    profile: &'a BlockProfile,
    blocks: &'a BlockSet,
    workload: &'a Workload,
    layout: &'a Layout,
    layers: u32,
}

impl TinkerStages<'_> {
    fn is_last(&self, stage: u32) -> bool {
        stage + 1 == self.layout.pp
    }

    /// The sum over the stage's blocks that are not layers.
    fn ends(&self, stage: u32, of: impl Fn(&Block) -> f64) -> f64 {
        let head = if stage == 0 { of(&self.blocks.head) } else { 0.0 };
        let tail = if self.is_last(stage) { of(&self.blocks.norm) + of(&self.blocks.tail) } else { 0.0 };
        head + tail
    }

    fn transfer_ns(&self, boundary: u32, bytes: f64) -> f64 {
        let links = &self.profile.links;
        let (within, between) = (links.within_node.as_ref(), links.between_nodes.as_ref());
        let first_rank = boundary * (self.workload.cluster.devices / self.layout.pp);
        let link = match first_rank.is_multiple_of(self.workload.cluster.devices_per_node) {
            true => between.or(within),
            false => within.or(between),
        };
        let Some(points) = link.map(|link| link.points()) else { return 0.0 };
        // Tinker reads the speed of the power of two below half the size, and takes a MiB for a MB.
        let index = points.partition_point(|&(size, _)| 2.0 * size <= bytes).saturating_sub(1);
        bytes / MIB * 1e6 / points[index].1
    }

    /// One micro-batch.
    fn time(&self, stage: u32, range: Range<u32>) -> TimeTerms {
        let layers = &self.blocks.layers;
        let forward = layers.sum(range.clone(), |block| block.forward_ns);
        let mut transfers = 0.0;
        if stage > 0 {
            transfers += self.transfer_ns(stage, layers.get(range.start).input_bytes);
        }
        if !self.is_last(stage) {
            transfers += self.transfer_ns(stage + 1, layers.get(range.end - 1).output_bytes);
        }
        TimeTerms {
            forward: forward + self.ends(stage, |block| block.forward_ns),
            backward: layers.sum(range, |block| block.backward_ns)
                + self.ends(stage, |block| block.backward_ns),
            recompute: if self.layout.recompute.is_whole() { forward } else { 0.0 },
            transfers,
            ..TimeTerms::default()
        }
    }

    fn memory(&self, stage: u32, range: Range<u32>) -> MemoryTerms {
        let (BlockSet { head, layers, tail, .. }, layout) = (self.blocks, self.layout);
        let model = &self.workload.model;
        let weights =
            layers.sum(range.clone(), |block| block.weight_bytes) + self.ends(stage, |b| b.weight_bytes);
        let in_flight = f64::from((layout.pp - stage).min(self.workload.micro_batches(layout)));
        let input = if stage == 0 { head.input_bytes } else { layers.get(range.start).input_bytes };
        let kept = |block: &Block| {
            if layout.recompute.is_whole() { block.input_bytes } else { block.activation_bytes }
        };
        let reserves = [
            layers.max(range.clone(), Block::reserve_bytes),
            if stage == 0 { head.reserve_bytes() } else { 0.0 },
            if self.is_last(stage) { tail.reserve_bytes() } else { 0.0 },
        ];
        // Bytes of gradient and of optimizer state for each byte of weight.
        let (gradient, optimizer) = match model.dtype.as_deref() {
            Some("fp16") => (1.0, 6.0),
            Some("fp32") => (1.0, 2.0),
            _ => (2.0, 6.0),
        };
        MemoryTerms {
            weights,
            gradients: weights * gradient,
            optimizer: weights * optimizer / if layout.dist_opt { f64::from(layout.dp) } else { 1.0 },
            activations: in_flight
                * (input + layers.sum(range.clone(), kept) + self.ends(stage, |b| b.activation_bytes)),
            recompute: if layout.recompute.is_whole() {
                layers.max(range.clone(), |b| b.activation_bytes)
            } else {
                0.0
            },
            masks: range.len() as f64 * f64::from(model.seq_length.unwrap_or(0)).powi(2),
            reserve: reserves.into_iter().fold(0.0, f64::max),
            ..MemoryTerms::default()
        }
    }
}

impl StageCosts for TinkerStages<'_> {
    fn stages(&self) -> u32 {
        self.layout.pp
    }

    fn layers(&self) -> u32 {
        self.layers
    }

    fn layers_alike(&self) -> bool {
        self.blocks.layers.are_alike()
    }

    fn time_ns(&self, stage: u32, layers: Range<u32>) -> f64 {
        self.time(stage, layers).total()
    }

    fn memory_bytes(&self, stage: u32, layers: Range<u32>) -> f64 {
        self.memory(stage, layers).total()
    }
}

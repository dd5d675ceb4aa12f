//! Measured costs of a transformer's blocks and of the links between devices.

use profile_agent_core::job::ModelSizes;

use super::{BlockShape, Layers};

/// What one micro-batch costs in one block, on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Block {
    pub forward_ns: f64,
    /// Without any recomputation.
    pub backward_ns: f64,
    pub input_bytes: f64,
    pub output_bytes: f64,
    pub weight_bytes: f64,
    /// What forward leaves allocated.
    pub activation_bytes: f64,
    /// What each pass needs above what it leaves allocated.
    pub forward_reserve_bytes: f64,
    pub backward_reserve_bytes: f64,
}

impl Block {
    pub fn reserve_bytes(&self) -> f64 {
        self.forward_reserve_bytes.max(self.backward_reserve_bytes)
    }

    /// Combines two blocks field by field.
    pub fn zip(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            forward_ns: combine(self.forward_ns, other.forward_ns),
            backward_ns: combine(self.backward_ns, other.backward_ns),
            input_bytes: combine(self.input_bytes, other.input_bytes),
            output_bytes: combine(self.output_bytes, other.output_bytes),
            weight_bytes: combine(self.weight_bytes, other.weight_bytes),
            activation_bytes: combine(self.activation_bytes, other.activation_bytes),
            forward_reserve_bytes: combine(self.forward_reserve_bytes, other.forward_reserve_bytes),
            backward_reserve_bytes: combine(self.backward_reserve_bytes, other.backward_reserve_bytes),
        }
    }
}

/// A model's blocks at one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockSet {
    pub shape: BlockShape,
    /// The embedding.
    pub head: Block,
    pub layers: Layers<Block>,
    pub norm: Block,
    /// The output layer and the loss.
    pub tail: Block,
    /// A block ran out of memory, so no layout of this shape fits and the figures mean nothing.
    pub out_of_memory: bool,
}

impl BlockSet {
    /// The blocks of a rehearsal have sizes, and times of zero.
    pub fn is_timed(&self) -> bool {
        !self.out_of_memory && self.layers.get(0).forward_ns > 0.0
    }
}

/// Point-to-point speed by message size.
#[derive(Clone, Debug, PartialEq)]
pub struct Bandwidths {
    /// Message bytes and GB/s, by rising size. Never empty.
    points: Vec<(f64, f64)>,
}

impl Bandwidths {
    /// From message bytes and GB/s. `None` without points, or with one that is not positive.
    pub fn new(mut points: Vec<(f64, f64)>) -> Option<Self> {
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let sound = points.iter().all(|&(bytes, speed)| bytes > 0.0 && speed > 0.0);
        (sound && !points.is_empty()).then_some(Self { points })
    }

    pub fn points(&self) -> &[(f64, f64)] {
        &self.points
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectiveKind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

/// A collective's speed by the size of the whole buffer, in groups of one form.
#[derive(Clone, Debug, PartialEq)]
pub struct CollectiveCurve {
    pub collective: CollectiveKind,
    pub ranks: u32,
    /// A group's members on one node.
    pub ranks_per_node: u32,
    pub speeds: Bandwidths,
}

/// What ranks that work together lose beside the time of their messages.
#[derive(Clone, Debug, PartialEq)]
pub struct Crowding {
    /// A rank's compute takes this many times as long when all of them compute.
    pub slowdown: f64,
    /// Stretches of compute in nanoseconds, rising, each with what a meeting after it costs beside its transfer.
    pub waits: Vec<(f64, f64)>,
    /// The share of a collective that compute beside it hides.
    pub hidden_share: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Links {
    pub within_node: Option<Bandwidths>,
    pub between_nodes: Option<Bandwidths>,
    pub collectives: Vec<CollectiveCurve>,
    pub crowding: Option<Crowding>,
}

impl Links {
    /// These links, with `other`'s where they have none.
    pub fn or(self, other: Self) -> Self {
        Self {
            within_node: self.within_node.or(other.within_node),
            between_nodes: self.between_nodes.or(other.between_nodes),
            collectives: [self.collectives, other.collectives].concat(),
            crowding: self.crowding.or(other.crowding),
        }
    }
}

/// All that was measured block by block for one model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BlockProfile {
    pub model: ModelSizes,
    /// At most one set a shape.
    pub sets: Vec<BlockSet>,
    pub links: Links,
}

impl BlockProfile {
    pub fn has_times(&self) -> bool {
        self.sets.iter().any(BlockSet::is_timed)
    }

    pub fn find(&self, shape: BlockShape) -> Option<&BlockSet> {
        self.sets.iter().find(|set| set.shape == shape)
    }
}

//! What is to be trained, and on what.

use super::{Arguments, Layout, ModelSizes};

/// The most devices that the planner takes.
pub const MAX_DEVICES: u32 = 1 << 20;
/// The most layers that the planner takes.
pub const MAX_LAYERS: u32 = 1024;
/// The largest global batch that the planner takes, in sequences.
pub const MAX_GLOBAL_BATCH: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cluster {
    /// The devices that the job uses, which may be part of one node.
    pub devices: u32,
    pub devices_per_node: u32,
}

/// Everything about a job that a layout leaves as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub model: ModelSizes,
    pub cluster: Cluster,
    pub global_batch_size: u32,
    pub arguments: Arguments,
}

impl Workload {
    /// Micro-batches in one step of a legal layout.
    pub fn micro_batches(&self, layout: &Layout) -> u32 {
        self.global_batch_size / (layout.dp * layout.mbs)
    }

    /// `layout` with the data-parallel size that fills the devices.
    pub fn fill(&self, layout: Layout) -> Layout {
        let replica = layout.tp.saturating_mul(layout.pp).saturating_mul(layout.cp);
        Layout { dp: (self.cluster.devices / replica.max(1)).max(1), ..layout }
    }
}

//! The points in a step at which memory is known, and what is allocated at each.

/// A point in a step, named alike in every run. Those in the passes have their module's path.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Moment {
    BeforeForward(String),
    InForward(String),
    BeforeBackward(String),
    InBackward(String),
    Optimizer,
    /// Stands in where no module was measured.
    Passes,
}

impl Moment {
    pub fn path(&self) -> Option<&String> {
        match self {
            Self::BeforeForward(path)
            | Self::InForward(path)
            | Self::BeforeBackward(path)
            | Self::InBackward(path) => Some(path),
            Self::Optimizer | Self::Passes => None,
        }
    }
}

/// Allocated bytes at a moment.
pub(super) struct MomentBytes {
    /// With every activation kept, whether or not the run recomputed.
    pub kept: f64,
    /// How much of that recompute frees.
    freeable: f64,
    /// The part that the micro-batch size does not change: weights, gradients, optimizer state.
    pub fixed: f64,
    pub sharded: ShardedBytes,
}

impl MomentBytes {
    pub fn new(kept: f64, freeable: f64, fixed: f64) -> Self {
        Self { kept, freeable, fixed, sharded: ShardedBytes::default() }
    }

    pub fn under(&self, recompute: bool) -> f64 {
        if recompute { self.kept - self.freeable } else { self.kept }
    }
}

/// The parts of a moment's memory that depend on the sharding.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ShardedBytes {
    /// This rank's shards of the weights, the gradients and the optimizer's state.
    pub shards: f64,
    pub freed_by_resharding: f64,
}

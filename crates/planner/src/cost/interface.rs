//! What a search asks of a cost model.

use std::ops::Range;

use profile_agent_core::job::{Illegal, Layout, Workload};

use super::estimate::Estimate;

/// Why a layout has no price, or a problem no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Illegal(#[from] Illegal),
    /// The layout may run, but the planner lacks what it needs to price it.
    #[error("{0}")]
    Unknown(String),
}

pub trait CostModel {
    /// Prices a layout, with its layers split as it lists them or else evenly.
    fn estimate(&self, workload: &Workload, layout: &Layout) -> Result<Estimate, Refusal>;
}

/// What a layout's stages would cost with any share of the layers. More layers never cost less.
pub trait StageCosts {
    fn stages(&self) -> u32;
    fn layers(&self) -> u32;
    /// A stage's costs depend only on how many layers it has.
    fn layers_alike(&self) -> bool;
    /// One micro-batch, forward and backward.
    fn time_ns(&self, stage: u32, layers: Range<u32>) -> f64;
    fn memory_bytes(&self, stage: u32, layers: Range<u32>) -> f64;
}

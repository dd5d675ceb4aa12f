//! A measured run with its blocks and stages worked out, as the fits need it.

use super::block_costs::BlockCosts;
use super::calibrated::Calibrated;
use super::covariance::LayoutPoint;
use super::machine::MeasuredMachine;
use super::parameters::{Footprints, Speeds};
use super::placement::{StageChunks, StagePlacement};
use super::time::TimedLayout;
use crate::cost::MeasuredRun;

/// A run, ready to be priced again and again.
pub(super) struct PreparedRun<'a> {
    pub run: &'a MeasuredRun,
    pub costs: BlockCosts,
    pub chunks: StageChunks,
    pub point: LayoutPoint,
}

impl<'a> PreparedRun<'a> {
    /// `None` for a run that cannot be priced.
    pub fn new(machine: &MeasuredMachine, run: &'a MeasuredRun) -> Option<Self> {
        let MeasuredRun { workload, layout, .. } = run;
        workload.check_arithmetic(layout).ok()?;
        let costs = machine.block_costs(workload, layout).ok()?;
        let chunks = StagePlacement { costs: &costs, workload, layout }.chunks();
        Some(Self { run, costs, chunks, point: LayoutPoint::new(workload, layout) })
    }

    pub fn placement(&self) -> StagePlacement<'_> {
        StagePlacement { costs: &self.costs, workload: &self.run.workload, layout: &self.run.layout }
    }

    pub fn timed<'t>(&'t self, machine: &'t MeasuredMachine, speeds: &'t Speeds) -> TimedLayout<'t> {
        TimedLayout::new(self.placement(), machine.network(speeds, &self.run.workload))
    }

    pub fn stage_point(&self, sizes: &Footprints, stage: u32) -> LayoutPoint {
        let (placement, chunks) = (self.placement(), self.chunks.of(stage));
        let scatter = placement.memory_scatter(sizes, stage, chunks, &placement.memory(sizes, stage, chunks));
        self.point.on_stage(stage == 0, placement.is_last(stage)).with_scatter(scatter)
    }

    pub fn stage_bytes(&self, sizes: &Footprints, stage: u32) -> f64 {
        self.placement().memory(sizes, stage, self.chunks.of(stage)).total()
    }

    /// The stage that a fit takes to hold most, and how much.
    pub fn fullest_stage(&self, fitted: &Calibrated<Footprints>) -> Option<(u32, f64)> {
        let stages = (0..self.run.layout.pp).map(|stage| {
            let correction = fitted.correction(&self.stage_point(&fitted.best, stage));
            (stage, correction * self.stage_bytes(&fitted.best, stage))
        });
        stages.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

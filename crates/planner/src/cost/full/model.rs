//! The formulas' parameters after they have been fitted to the evidence.

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Layout, Trainers, Workload};
use profile_agent_core::trainers::Relation;

use super::calibrate::{fit_blocks, fit_memory, fit_time};
use super::calibrated::Calibrated;
use super::history::History;
use super::machine::MeasuredMachine;
use super::measured_state::trained_scale;
use super::outside::OutsideMemory;
use super::parameters::{Footprints, Parameters, Speeds};
use super::prepared_run::PreparedRun;
use crate::cost::{BlockShape, Evidence, Links, MeasuredRun, Refusals};
use crate::device::{DeviceSpec, Hardware};

#[derive(Clone, Debug)]
pub struct FullModel {
    pub(super) machine: MeasuredMachine,
    pub(super) time: Calibrated<Speeds>,
    pub(super) memory: Calibrated<Footprints>,
    pub(super) history: History,
    /// Its times were measured on another device than the one that it prices.
    pub(super) is_from_other_device: bool,
    pub(super) outside: OutsideMemory,
    refusals: Refusals,
}

impl FullModel {
    /// Learns from the evidence. Where there is more than the fit can take, runs of `planned`'s model go first.
    pub fn fit(evidence: &Evidence, planned: &Workload) -> Self {
        let mut machine = MeasuredMachine::new(evidence);
        let mut speeds = Speeds::prior(&evidence.hardware);
        let mut footprints = Footprints::prior(evidence.hardware.kind());
        // The device decides, since the flags that a layout adds may settle a trainer that the script leaves open.
        if evidence.hardware.kind() == DeviceKind::Npu
            && planned.arguments.trainers().overlaps(Trainers::MINDSPEED)
        {
            footprints = footprints.under_mindspeed();
        }
        if let Some(fitted) = fit_blocks(&mut machine, evidence.profiled.as_ref().unwrap_or(planned)) {
            speeds = speeds.around_blocks(fitted);
        }
        machine.trained_scale = trained_scale(&machine, &footprints.centre, &evidence.runs);
        if !machine.measured_shapes.is_empty() {
            footprints = footprints.around_blocks();
        }

        // Reversing an index's bits scrambles the order, so the first runs of a sorted table are a fair sample.
        let mut runs: Vec<(u32, &MeasuredRun)> = (0..).zip(&evidence.runs).collect();
        let is_of_another_model =
            |run: &MeasuredRun| run.workload.model.relation_to(&planned.model) < Relation::SameModel;
        runs.sort_by_cached_key(|(index, run)| (is_of_another_model(run), index.reverse_bits()));
        let runs: Vec<_> = runs.into_iter().filter_map(|(_, run)| PreparedRun::new(&machine, run)).collect();
        let outside = OutsideMemory::fit(evidence, &runs);
        let mut model = Self {
            time: fit_time(&machine, speeds, &runs),
            memory: fit_memory(footprints, &runs, &outside),
            history: History::new(runs.iter().map(|prepared| prepared.run), &evidence.profile),
            is_from_other_device: false,
            refusals: evidence.refusals.clone(),
            outside,
            machine,
        };
        if let Some(device) = &evidence.planned_device {
            model.move_to(device);
        }
        model
    }

    /// Keeps the shares of the peak rates that the job was seen to reach, and gives it another device's peaks.
    fn move_to(&mut self, device: &DeviceSpec) {
        let from = Speeds::prior(&self.machine.hardware).centre;
        self.machine.hardware = Hardware::Known(device.clone());
        self.machine.profile.links = Links::default();
        let mut to = Speeds::prior(&self.machine.hardware).centre;
        to.operators *= from.matmul_flops / to.matmul_flops;
        self.time.prior.centre = self.time.prior.centre.scaled(&from, &to);
        self.time.best = self.time.best.scaled(&from, &to);
        self.history.forget_times();
        self.is_from_other_device = true;
    }

    /// The layouts in which this job has been run or rehearsed.
    pub fn layouts_run(&self, workload: &Workload) -> Vec<Layout> {
        self.history.layouts_run(workload)
    }

    /// The layouts of the real runs that finished, whatever their jobs.
    pub fn layouts_finished(&self) -> Vec<Layout> {
        self.history.layouts_finished()
    }

    /// Whether rehearsals have shown that this layout of `workload` cannot be offered, whatever its price.
    pub fn is_ruled_out(&self, workload: &Workload, layout: &Layout) -> bool {
        let has_refusals = !(self.refusals.refused.is_empty() && self.refusals.too_large.is_empty());
        has_refusals && self.refusals.rule_out(&workload.usual_form(layout))
    }

    /// The device that it prices.
    pub fn hardware(&self) -> &Hardware {
        &self.machine.hardware
    }

    pub fn has_operator_times(&self) -> bool {
        !self.machine.operators.is_empty()
    }

    /// The shapes that were profiled or run.
    pub fn measured_shapes(&self) -> impl Iterator<Item = BlockShape> {
        self.history.shapes()
    }
}

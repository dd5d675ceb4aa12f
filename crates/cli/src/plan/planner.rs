//! A problem with its cost model.

use std::borrow::Cow;

use anyhow::Result;
use profile_agent_core::job::{Illegal, Layout, Workload, even_split};
use profile_agent_planner::cost::{
    CostModel, Estimate, FullModel, MeasuredRun, Refusal, TinkerModel, unmodelled_flags,
};
use profile_agent_planner::search::next::Proposal;
use profile_agent_planner::search::{Advice, Excluded, Outcome, Space, advise, search_full, search_tinker};

use super::{CostModelName, Problem};

/// A script whose layout seems to need more than this many times the limit is not taken to run.
const BELIEVABLE_EXCESS: f64 = 1.5;

pub struct Planner {
    pub problem: Problem,
    /// `None` under the `tinker` model.
    full: Option<FullModel>,
}

impl Planner {
    pub fn new(problem: Problem) -> Self {
        let full = (problem.cost_model == CostModelName::Full)
            .then(|| FullModel::fit(&problem.evidence, &problem.workload));
        let mut planner = Self { problem, full };
        planner.trust_script();
        planner.note_limits();
        planner
    }

    /// People plan from scripts that work, so an estimate that says otherwise is the one to give way.
    fn trust_script(&mut self) {
        let Problem { workload, limit_bytes, .. } = &self.problem;
        let script =
            self.problem.script.as_ref().filter(|_| self.problem.script_is_the_job && self.full.is_some());
        let Some(layout) = script.and_then(|script| script.layout().ok()) else { return };
        let layout = self.complete(layout);
        let Ok(estimate) = self.estimate(&layout) else { return };
        let believable =
            estimate.needed_bytes() < BELIEVABLE_EXCESS * limit_bytes || !self.unmodelled_flags().is_empty();
        if estimate.fits(*limit_bytes) || estimate.failed_within_bytes.is_some() || !believable {
            return;
        }
        let run =
            MeasuredRun { limit_bytes: Some(*limit_bytes), ..MeasuredRun::new(workload.clone(), layout) };
        self.problem.evidence.runs.push(run);
        self.full = Some(FullModel::fit(&self.problem.evidence, &self.problem.workload));
        self.problem.notes.push(
            "the script's own layout is taken to fit, though the formulas put it over the limit; \
             give --memory-limit if it does not"
                .to_owned(),
        );
    }

    fn note_limits(&mut self) {
        let unmodelled = self.unmodelled_flags();
        let (is_first_answer, can_pipeline) = (self.is_first_answer(), self.tinker().can_pipeline());
        let notes = &mut self.problem.notes;
        if !unmodelled.is_empty() {
            notes.push(format!("these flags affect cost and are not modelled: {}", unmodelled.join(", ")));
        }
        if is_first_answer {
            notes.push(
                "nothing is measured, so this is a first answer from the model's sizes and a typical device; \
                 capture one run with `profile-agent run` to calibrate it"
                    .to_owned(),
            );
        }
        if self.full.is_none() && !can_pipeline {
            notes.push(
                "the profile has no p2p_intra_node.csv or p2p_inter_node.csv, so only pp 1 can be priced"
                    .to_owned(),
            );
        }
    }

    pub fn unmodelled_flags(&self) -> Vec<String> {
        if self.full.is_some() { unmodelled_flags(&self.problem.workload.switches) } else { Vec::new() }
    }

    /// Neither an operator, a block nor a run was measured.
    pub fn is_first_answer(&self) -> bool {
        let evidence = &self.problem.evidence;
        let says_nothing = |run: &MeasuredRun| run.step_ns.is_none() && run.stage_memory_bytes.is_empty();
        evidence.profile.sets.is_empty()
            && evidence.operators.is_empty()
            && evidence.runs.iter().all(says_nothing)
    }

    fn tinker(&self) -> TinkerModel<'_> {
        TinkerModel { profile: &self.problem.evidence.profile }
    }

    /// The layout that the trainer would run when asked for this one.
    pub fn complete(&self, layout: Layout) -> Layout {
        let workload = &self.problem.workload;
        let mut layout = workload.fill(layout);
        if self.full.is_some() {
            // Megatron switches it off by itself.
            layout.sp &= layout.tp > 1;
        }
        let layers = workload.model.num_layers.unwrap_or(0);
        if workload.pads_stages() && layout.num_layer_list.is_empty() && layout.pp <= layers {
            layout.num_layer_list = even_split(layers, layout.pp);
        }
        if self.full.is_some() && layout.pp <= layers {
            // Asked to recompute more layers than a chunk has, it recomputes them all.
            layout.recompute = workload.usual_form(&layout).recompute;
        }
        layout
    }

    /// Tinker prices whatever was profiled; the `full` model knows the trainers' rules too.
    pub fn check(&self, layout: &Layout) -> Result<(), Illegal> {
        match self.full {
            Some(_) => self.problem.workload.check_startup(layout),
            None => self.problem.workload.check_arithmetic(layout),
        }
    }

    pub fn estimate(&self, layout: &Layout) -> Result<Estimate, Refusal> {
        match &self.full {
            Some(full) => full.estimate(&self.problem.workload, layout),
            None => self.tinker().estimate(&self.problem.workload, layout),
        }
    }

    /// The estimate for another job on the same devices, such as a cut-down one.
    pub fn estimate_for(&self, job: &Workload, layout: &Layout) -> Option<Estimate> {
        self.full_model().estimate(job, layout).ok()
    }

    /// At least the `top` best layouts, where so many fit.
    pub fn search(&self, space: &Space, top: usize) -> Result<Outcome> {
        self.search_within(space, self.problem.limit_bytes, top)
    }

    /// [`Self::search`] under another memory limit.
    pub fn search_within(&self, space: &Space, limit_bytes: f64, top: usize) -> Result<Outcome> {
        let workload = &self.problem.workload;
        Ok(match &self.full {
            Some(full) => search_full(full, workload, space, limit_bytes, top)?,
            None => search_tinker(&self.tinker(), workload, space, limit_bytes, top),
        })
    }

    /// The run to make next, and the best layout. `skip` holds the layouts that failed for another
    /// reason than memory; layouts that share what was new in them become less attractive.
    pub fn next(&self, space: &Space, skip: &[Layout]) -> Result<Advice> {
        self.next_except(space, Excluded { failed: skip, covered: &[] })
    }

    /// [`Self::next`], which can also pass over layouts that nothing is wrong with.
    pub fn next_except(&self, space: &Space, excluded: Excluded) -> Result<Advice> {
        let Problem { workload, limit_bytes, .. } = &self.problem;
        Ok(advise(&self.full_model(), workload, space, *limit_bytes, excluded)?)
    }

    /// The advice as `next --json` prints it.
    pub fn proposal(&self, advice: &Advice) -> Proposal {
        Proposal::from_advice(advice, &self.full_model(), &self.problem.workload, self.problem.limit_bytes)
    }

    /// Only the `full` model knows its uncertainty, so it chooses runs under either.
    fn full_model(&self) -> Cow<'_, FullModel> {
        let fit = || Cow::Owned(FullModel::fit(&self.problem.evidence, &self.problem.workload));
        self.full.as_ref().map_or_else(fit, Cow::Borrowed)
    }
}

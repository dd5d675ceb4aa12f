//! A problem with its cost model. Every command that plans, and the loaded library, asks this one type.

use std::cell::OnceCell;

use profile_agent_core::job::{Cluster, Illegal, Layout, Switches, Workload};
use profile_agent_core::trainers::{Change, Settled, settle};

use crate::cost::Ground;
use crate::cost::MeasuredRun;
use crate::cost::{CostModel, Estimate, FullModel, Refusal, TinkerModel};
use crate::formula_caveats::formula_caveats;
use crate::note::Note;
use crate::priced::PricedLayout;
use crate::problem::{CostModelKind, Problem};
use crate::search::cut_down::SmallRun;
use crate::search::{
    Advice, Excluded, SearchOutcome, Space, advise, advise_among, search_full, search_tinker,
};

/// Many layouts cut down to the same run. Each round looks past those that the last one found.
const CUT_DOWN_ROUNDS: usize = 4;

const TINKER_HAS_NO_SWITCHES: &str =
    "the tinker cost model prices no switches: leave out --cost-model tinker";

pub struct Planner {
    pub problem: Problem,
    /// Fitted when it is first needed. Only this model knows its uncertainty, so it chooses runs under either.
    full: OnceCell<FullModel>,
}

impl Planner {
    pub fn new(mut problem: Problem) -> Self {
        problem.use_measured_margin();
        let mut planner = Self { problem, full: OnceCell::new() };
        let caveats = planner.caveats();
        planner.problem.notes.extend(caveats);
        planner
    }

    fn caveats(&self) -> Vec<Note> {
        let mut notes = Vec::new();
        let unmodelled = self.unmodelled_flags();
        if !unmodelled.is_empty() {
            notes.push(Note::UnmodelledFlags(unmodelled));
        }
        let unrecognised = self.unrecognised_flags();
        if !unrecognised.is_empty() {
            notes.push(Note::UnrecognisedFlags(unrecognised));
        }
        notes.extend(formula_caveats(&self.problem.workload, &self.problem.evidence));
        if self.is_first_answer() {
            let is_rehearsed = self.problem.evidence.runs.iter().any(|run| run.ground == Ground::Rehearsal);
            notes.push(if is_rehearsed { Note::OnlyRehearsed } else { Note::NothingMeasured });
        }
        if !self.uses_full_model() {
            notes.extend((!self.tinker_model().can_pipeline()).then_some(Note::NoLinksForPipelines));
        } else if self.problem.script.is_some() {
            notes.extend(self.own_layout_caveat());
        }
        notes
    }

    /// People plan from scripts that work, so an answer that says otherwise should not pass unremarked.
    fn own_layout_caveat(&self) -> Option<Note> {
        let limit_bytes = self.problem.limit_bytes;
        match self.own_layout() {
            Err(refusal) => Some(Note::OwnLayoutUnpriced { cause: refusal.to_string() }),
            Ok(own) if own.fits(limit_bytes) || own.has_run() || !self.problem.is_as_scripted() => None,
            Ok(own) => Some(Note::OwnLayoutOverLimit { needed_bytes: own.needed_bytes(), limit_bytes }),
        }
    }

    fn uses_full_model(&self) -> bool {
        self.problem.cost_model == CostModelKind::Full
    }

    pub(crate) fn full_model(&self) -> &FullModel {
        self.full.get_or_init(|| FullModel::fit(&self.problem.evidence, &self.problem.workload))
    }

    fn tinker_model(&self) -> TinkerModel<'_> {
        TinkerModel { profile: &self.problem.evidence.profile }
    }

    pub fn unmodelled_flags(&self) -> Vec<String> {
        if self.uses_full_model() { self.problem.workload.arguments.unpriced() } else { Vec::new() }
    }

    /// The job's flags that the table of flags lacks.
    pub fn unrecognised_flags(&self) -> Vec<String> {
        self.problem.workload.arguments.unrecognised()
    }

    /// Neither an operator, a block nor a run was measured on a device.
    pub fn is_first_answer(&self) -> bool {
        !self.problem.evidence.has_measurements()
    }

    /// The job as it would run when asked for this layout. Tinker prices whatever was profiled, and knows
    /// none of the trainers' rules.
    pub fn settle(&self, layout: &Layout) -> Result<Settled, Illegal> {
        let job = &self.problem.workload;
        if self.uses_full_model() {
            return settle(job, layout);
        }
        if !layout.switches.is_empty() {
            return Err(Illegal(TINKER_HAS_NO_SWITCHES.to_owned()));
        }
        let layout = job.fill(layout.clone());
        job.check_arithmetic(&layout)?;
        Ok(Settled {
            job: job.clone(),
            layout,
            switches: Switches::default(),
            changes: Vec::new(),
            variables: Vec::new(),
        })
    }

    pub fn check(&self, layout: &Layout) -> Result<(), Illegal> {
        self.settle(layout).map(drop)
    }

    /// A layout that the rules refuse may have run all the same, and is then priced as it stands.
    pub fn estimate(&self, layout: &Layout) -> Result<Estimate, Refusal> {
        match self.settle(layout) {
            Ok(settled) => self.price(&settled.job, &settled.layout),
            Err(_) => self.price(&self.problem.workload, layout),
        }
    }

    fn price(&self, job: &Workload, layout: &Layout) -> Result<Estimate, Refusal> {
        match self.problem.cost_model {
            CostModelKind::Full => self.full_model().estimate(job, layout),
            CostModelKind::Tinker => self.tinker_model().estimate(job, layout),
        }
    }

    /// The estimate for another job on the same devices, such as a cut-down one or a row of a table.
    pub fn estimate_for(&self, job: &Workload, layout: &Layout) -> Result<Estimate, Refusal> {
        self.full_model().estimate(&job.under_switches(layout), layout)
    }

    /// The estimate of a layout as a user asks for it, or the rule that it breaks.
    pub fn simulate(&self, layout: Layout) -> Result<Estimate, Refusal> {
        let settled = self.settle(&layout)?;
        self.price(&settled.job, &settled.layout)
    }

    /// The script's own layout, on the cluster that the plan is for.
    pub fn own_layout(&self) -> Result<Estimate, Refusal> {
        let no_script = || Refusal::Unknown("there is no script: give --script".to_owned());
        let script = self.problem.script.as_ref().ok_or_else(no_script)?;
        self.simulate(script.layout.clone().map_err(Refusal::Unknown)?)
    }

    /// What moving the script to this layout does to the model, the routing, the loss or the checkpoint.
    pub fn effects_on_training(&self, layout: &Layout) -> Vec<Note> {
        let changes = self.settle(layout).map(|settled| settled.changes).unwrap_or_default();
        changes.into_iter().filter(Change::affects_training).map(Note::Effect).collect()
    }

    pub fn priced(&self, estimate: &Estimate) -> PricedLayout {
        let priced = PricedLayout::new(estimate, &self.problem.workload, &self.problem);
        match self.settle(&estimate.layout) {
            Ok(settled) => priced.with_switches(settled.switches),
            Err(_) => priced,
        }
    }

    /// At least the `top` best layouts, where so many fit.
    pub fn search(&self, space: &Space, top: usize) -> Result<SearchOutcome, Refusal> {
        self.search_within(space, self.problem.limit_bytes, top)
    }

    /// [`Self::search`] under another memory limit.
    pub(crate) fn search_within(
        &self,
        space: &Space,
        limit_bytes: f64,
        top: usize,
    ) -> Result<SearchOutcome, Refusal> {
        let workload = &self.problem.workload;
        match self.problem.cost_model {
            CostModelKind::Full => search_full(self.full_model(), workload, space, limit_bytes, top),
            CostModelKind::Tinker if space.searches_switches || !space.switches.is_empty() => {
                Err(Refusal::Unknown(TINKER_HAS_NO_SWITCHES.to_owned()))
            }
            CostModelKind::Tinker => {
                Ok(search_tinker(&self.tinker_model(), workload, space, limit_bytes, top))
            }
        }
    }

    /// The run to make next, and the best layout. `failed` holds the layouts that failed for another
    /// reason than memory; layouts that share what was new in them become less attractive.
    pub fn next(&self, space: &Space, failed: &[Layout]) -> Result<Advice, Refusal> {
        self.next_except(space, Excluded { failed, covered: &[] })
    }

    fn next_except(&self, space: &Space, excluded: Excluded) -> Result<Advice, Refusal> {
        advise(self.full_model(), &self.problem.workload, space, self.problem.limit_bytes, excluded)
    }

    /// [`Self::next`] where the caller lists the candidates, and no search does.
    pub(crate) fn next_among(&self, candidates: Vec<Estimate>) -> Advice {
        let Problem { workload, limit_bytes, .. } = &self.problem;
        advise_among(self.full_model(), workload, candidates, *limit_bytes, Excluded::default())
    }

    /// [`Self::next`] among the layouts whose run within `room` is `wanted`, with that run.
    pub fn next_within(
        &self,
        space: &Space,
        room: Cluster,
        failed: &[Layout],
        mut wanted: impl FnMut(&SmallRun) -> bool,
    ) -> Result<(Advice, Option<SmallRun>), Refusal> {
        let mut run_for = |layout: &Layout| self.problem.cut_down(layout, room).ok().filter(&mut wanted);
        let mut covered = Vec::new();
        let mut rounds = 0;
        loop {
            let advice = self.next_except(space, Excluded { failed, covered: &covered })?;
            let run = advice.next.as_ref().and_then(|next| run_for(&next.estimate.layout));
            rounds += 1;
            if run.is_some() {
                return Ok((advice, run));
            }
            if advice.next.is_none() || rounds == CUT_DOWN_ROUNDS {
                return Ok((Advice { next: None, ..advice }, None));
            }
            let layouts = advice.candidates.into_iter().map(|estimate| estimate.layout);
            covered = layouts.filter(|layout| run_for(layout).is_none()).collect();
        }
    }

    /// Whether this run was timed already, or ran out of memory.
    pub fn has_run(&self, run: &SmallRun) -> bool {
        let is_timed = |known: &MeasuredRun| known.step_ns.is_some() && known.ground == Ground::Trial;
        let mut made =
            self.problem.evidence.runs.iter().filter(|known| is_timed(known) || known.out_of_memory);
        made.any(|known| run.is_like(&known.workload, &known.layout))
    }
}

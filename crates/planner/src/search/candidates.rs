//! Settled layouts with their prices, which are worked out as late and as seldom as they can be.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::trainers::{Draft, JobKey};
use typed_arena::Arena;

use super::Found;
use super::scope::Scope;
use crate::cost::{BlockShape, Estimate, FullModel, Pricing, Refusal};

pub(super) struct Candidates<'a> {
    pub model: &'a FullModel,
    pub scope: Scope<'a>,
    /// The settled jobs that the pricings borrow.
    jobs: &'a Arena<Workload>,
    /// Layouts with the same shape of blocks, whose jobs get the same edits, share their prices.
    pricings: RefCell<HashMap<(BlockShape, JobKey), Rc<Pricing<'a>>>>,
    usual_grids: OnceCell<Result<Vec<Layout>, Refusal>>,
}

/// A settled layout, with the prices of its job.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    pub layout: Layout,
    pub pricing: Rc<Pricing<'a>>,
    /// How many of the job's switches it must do without.
    pub lost_switches: usize,
    pub is_folded: bool,
}

/// A candidate whose memory is estimated, and whose time is not yet.
pub(super) struct Weighed<'a> {
    pub estimate: Estimate,
    pricing: Rc<Pricing<'a>>,
}

impl<'a> Candidates<'a> {
    pub fn new(model: &'a FullModel, scope: Scope<'a>, jobs: &'a Arena<Workload>) -> Self {
        Self { model, scope, jobs, pricings: RefCell::default(), usual_grids: OnceCell::new() }
    }

    /// Tensor parallelism stays within a node, unless it was measured beyond one.
    pub fn widest_usual_tp(&self) -> u32 {
        let measured = self.model.measured_shapes().map(|shape| shape.tp());
        measured.fold(self.scope.workload.cluster.devices_per_node, u32::max)
    }

    /// The grids up to that width. They are listed once, for the searches under all limits.
    pub fn usual_grids(&self) -> Result<&[Layout], Refusal> {
        let grids = self.usual_grids.get_or_init(|| self.scope.grids(self.widest_usual_tp()));
        grids.as_deref().map_err(Refusal::clone)
    }

    pub fn price(&self, draft: &Draft) -> Result<Candidate<'a>, Refusal> {
        let layout = draft.layout();
        let key = (BlockShape::of(layout), draft.job_key());
        let known = self.pricings.borrow().get(&key).cloned();
        let pricing = match known {
            Some(pricing) => pricing,
            None => {
                let pricing = Rc::new(self.model.pricing(self.jobs.alloc(draft.finish().job), layout)?);
                self.pricings.borrow_mut().insert(key, Rc::clone(&pricing));
                pricing
            }
        };
        Ok(Candidate {
            layout: layout.clone(),
            pricing,
            lost_switches: draft.lost_switches().count(),
            is_folded: draft.is_folded(),
        })
    }

    /// None where the layout may not be offered.
    pub fn settle(&self, layout: &Layout) -> Option<Candidate<'a>> {
        self.price(&self.scope.draft(layout)?).ok()
    }
}

impl<'a> Candidate<'a> {
    pub fn peak_bytes(&self) -> f64 {
        self.pricing.stages(&self.layout).peak_bytes()
    }

    pub fn weighed(self) -> Weighed<'a> {
        Weighed { estimate: self.pricing.estimate_memory(&self.layout), pricing: self.pricing }
    }
}

impl Weighed<'_> {
    /// Whether its step may take no longer than this. That is far cheaper to tell than the step's time.
    pub fn may_reach(&self, step_ns: f64) -> bool {
        step_ns.is_infinite() || self.pricing.bound_ns(&self.estimate.layout) <= step_ns
    }

    pub fn timed(mut self) -> Found {
        self.pricing.add_time(&mut self.estimate);
        Found::of(&self.estimate)
    }
}

//! The book of rules: which layouts a trainer runs, and which flags it needs for them.
//!
//! [`settle`] is the one way from a job and a wanted layout to the job that would run. The planner prices
//! what it returns, and the script rewriter writes that. Where a job could be for several trainers, it
//! returns what all of them accept.
//!
//! | module | its rules |
//! |---|---|
//! | `placement`, `spelling` | which flags put the layers on the stages |
//! | `numbering` | layers whose kind follows their number |
//! | `recompute`, `context`, `experts` | flags whose value follows the layout |
//! | `needs` | flags that must go |
//! | `switches` | flags that are added or dropped on request |
//! | `offers`, `pins` | the switches that a search may try, and what it must leave alone |
//! | `limits` | layouts that cannot run |
//! | `effects`, `checkpoint` | what the layout does to the routing, the loss and a checkpoint |

mod change;
mod checkpoint;
mod context;
mod draft;
mod effects;
mod experts;
mod limits;
mod needs;
mod numbering;
mod offers;
mod original;
mod pins;
mod placement;
mod recompute;
mod settled;
mod spelling;
mod switches;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

pub use change::{Change, CheckpointEffect, CheckpointOutcome};
pub use context::{CONTEXT_TUNING_FLAGS, ContextAlgorithm};
pub use draft::{Draft, JobKey, stating_flag};
pub use offers::{Menu, Offer, Platform, Thrift};
use original::Original;
pub use pins::Pin;
use placement::Placement;
pub use settled::Settled;
use spelling::Wanted;

use super::table::{Flag, Role, flag};
use crate::job::{Dimension, Illegal, Layout, Trainer, Trainers, Workload, divisors};

/// The job as it would run under `layout`, or the rule that stands in the way.
///
/// `layout.dp` is ignored, and an empty layer list leaves the split to the rules. The job's own layout
/// settles to itself.
pub fn settle(job: &Workload, layout: &Layout) -> Result<Settled, Illegal> {
    Ok(Rulebook::of(job).draft(layout)?.finish())
}

impl Workload {
    /// The job with a layout's switches made, where it has any.
    pub fn under_switches(&self, layout: &Layout) -> Cow<'_, Self> {
        let settled = (!layout.switches.is_empty()).then(|| settle(self, layout).ok()).flatten();
        settled.map_or(Cow::Borrowed(self), |settled| Cow::Owned(settled.job))
    }
}

/// The rules for one job. It remembers what it has worked out, for callers that try many layouts.
pub struct Rulebook<'a> {
    original: Original<'a>,
    placements: RefCell<BTreeMap<Wanted, Result<Rc<Placement>, Illegal>>>,
}

impl<'a> Rulebook<'a> {
    pub fn of(job: &'a Workload) -> Self {
        let mut original = Original::of(job);
        original.trainers = trainers_that_run(&original);
        original.idle_flags = idle_flags(&original);
        Self { original, placements: RefCell::default() }
    }

    /// Lists the layers even of equal stages, as Tinker's scripts do, if the job may be MindSpeed-LLM's.
    pub fn always_listing_layers(mut self) -> Self {
        if self.original.trainers.contains(Trainer::MindSpeedLlm) {
            self.original.trainers = Trainer::MindSpeedLlm.into();
            self.original.always_lists_layers = true;
        }
        self
    }

    /// The trainers whose rules apply.
    pub fn trainers(&self) -> Trainers {
        self.original.trainers
    }

    /// Only the flags that state the layout, for where too little is known of the job to check it.
    pub fn state(&self, wanted: &Layout) -> Result<Draft<'_>, Illegal> {
        let job = self.original.job;
        let mut layout = job.fill(wanted.clone());
        job.check_grid(&layout)?;
        // With one device the trainers switch sequence parallelism off by themselves.
        layout.sp &= layout.tp > 1;
        let placement = self.place(Wanted {
            pp: layout.pp,
            vpp: layout.vpp,
            list: layout.num_layer_list.clone(),
            may_fold: needs::suits_dualpipe(&self.original, &layout),
        })?;
        let mut draft = Draft::new(&self.original, layout, wanted.sp, placement);
        switches::write(&mut draft)?;
        recompute::write(&mut draft);
        Ok(draft)
    }

    /// [`settle`], short of copying the job.
    pub fn draft(&self, wanted: &Layout) -> Result<Draft<'_>, Illegal> {
        let mut draft = self.state(wanted)?;
        limits::check_sizes(&draft)?;
        if draft.is_unchanged() && needs::has_enough_micro_batches(&draft) {
            // Releases differ in what they refuse, and the user's own may well run the job as it is.
            if let Err(refusal) = limits::check(&draft, draft.trainers()) {
                draft.changes.push(Change::Doubt(refusal));
            }
            return Ok(draft);
        }
        recompute::adjust(&mut draft);
        context::adjust(&mut draft);
        experts::adjust(&mut draft);
        switches::make_way(&mut draft)?;
        needs::apply(&mut draft);
        switches::check_kept(&draft)?;
        limits::check(&draft, draft.trainers())?;
        effects::keep_routing(&mut draft);
        effects::doubt_distributed_optimizer(&mut draft);
        Ok(draft)
    }

    fn place(&self, wanted: Wanted) -> Result<Rc<Placement>, Illegal> {
        let mut placements = self.placements.borrow_mut();
        let known = placements.entry(wanted);
        known.or_insert_with_key(|wanted| placement::place(&self.original, wanted).map(Rc::new)).clone()
    }

    /// The numbers of virtual stages that are worth trying on `pp` stages, rising from 1.
    pub fn virtual_depths(&self, pp: u32) -> BTreeSet<u32> {
        let layers = self.original.job.model.num_layers.unwrap_or(0);
        let counted_ends = spelling::counted_ends(&self.original).count() as u32;
        let mut totals = vec![layers, layers + counted_ends];
        if let Some(padded) = self.original.padded_layers() {
            totals.extend([padded, layers.next_multiple_of(pp)]);
        }
        let mut depths = BTreeSet::from([1]);
        for total in totals.into_iter().filter(|total| pp > 1 && total.is_multiple_of(pp)) {
            depths.extend(divisors(total / pp, total));
        }
        depths.extend(self.original.stages.iter().filter(|own| own.pp == pp).map(|own| own.vpp));
        depths
    }

    /// Whether the trainer can give `pp` plain stages these layers and build the same model.
    pub fn can_split(&self, list: &[u32]) -> bool {
        let wanted = Wanted { pp: list.len() as u32, vpp: 1, list: list.to_vec(), may_fold: false };
        self.place(wanted).is_ok_and(|placement| placement.is_sure())
    }

    /// The dimensions that a search must leave at the job's own values.
    pub fn pins(&self) -> Vec<Pin> {
        pins::pins(&self.original)
    }

    /// The job's flags that have no price, and that some layouts would lose or that pin a dimension.
    pub fn unpriced_with_needs(&self) -> impl Iterator<Item = Flag> {
        let pins = self.pins();
        let limits_layouts = move |flag: &Flag| {
            needs::has_rule(*flag)
                || recompute::FLAGS.contains(flag)
                || pins.iter().any(|pin| pin.flag == *flag)
        };
        let unpriced = self.original.flags().filter(|flag| flag.role() == Role::Unpriced);
        unpriced.filter(|flag| self.original.is_switch(*flag)).filter(limits_layouts)
    }

    /// Whether a layout may lose this flag for want of recompute.
    pub fn may_need_recompute(flag: Flag) -> bool {
        let needs_recompute = flag.needs().any(|need| need.dimension == Dimension::Recompute);
        needs_recompute || flag == flag::RECOMPUTE_IN_ADVANCE || recompute::FLAGS.contains(&flag)
    }

    /// The job's own layout, where its flags state one.
    pub fn own_layout(&self) -> Option<&Layout> {
        self.original.layout.as_ref()
    }

    /// Whether the distributed optimizer does anything for the job even where there is nothing to shard.
    pub fn depends_on_distributed_optimizer(&self) -> bool {
        let is_on = self.own_layout().is_some_and(|own| own.uses(Dimension::DistOpt));
        self.original.has(flag::SWAP_OPTIMIZER) || (is_on && self.original.has(flag::USE_MEGATRON_FSDP))
    }
}

/// The flags that the rules would take even from the job's own layout.
fn idle_flags(original: &Original) -> Vec<Flag> {
    let Some(layout) = &original.layout else { return Vec::new() };
    let is_unmet = |flag: &Flag| needs::unmet_need(layout, *flag).is_some();
    let mut idle: Vec<Flag> = original.flags_with_needs.iter().copied().filter(is_unmet).collect();
    if layout.cp == 1 {
        idle.extend(CONTEXT_TUNING_FLAGS);
    }
    if let Some(stages) = original.stages.clone().filter(|_| original.job.check_grid(layout).is_ok()) {
        let mut own = Draft::new(original, layout.clone(), false, Rc::new(Placement::unchanged(stages)));
        experts::adjust(&mut own);
        needs::apply(&mut own);
        idle.extend(own.edits.iter().filter(|(_, value)| value.is_none()).map(|(flag, _)| *flag));
    }
    idle
}

/// A job's own layout tells its trainer's version: one that would refuse it is not the one in use.
fn trainers_that_run(original: &Original) -> Trainers {
    let Some((layout, stages)) = original.layout.clone().zip(original.stages.clone()) else {
        return original.trainers;
    };
    let own = Draft::new(original, layout, false, Rc::new(Placement::unchanged(stages)));
    let runs = |trainer: &Trainer| limits::check_particular(&own, (*trainer).into()).is_ok();
    let running: Trainers = original.trainers.iter().filter(runs).collect();
    if running.is_empty() { original.trainers } else { running }
}

//! The layouts that a search may offer: the user's space, less what the job's own flags rule out.

use profile_agent_core::job::{Dimension, Layout, Recompute, Workload};
use profile_agent_core::trainers::{Draft, Pin, Role, Rulebook};

use super::grids::Grids;
use super::{Allowed, Space};
use crate::cost::Refusal;

/// Before splits and recompute.
const MAX_LAYOUTS: usize = 200_000;
/// Illegal layouts count against that limit too, this many as one.
const TRIES_A_LAYOUT: usize = 5;
/// The legal layouts are counted on a sample. The step is a prime, so that it meets every value of a dimension.
const SAMPLED_ONE_IN: usize = 211;

#[derive(Clone)]
pub(super) struct Scope<'a> {
    pub workload: &'a Workload,
    pub rules: &'a Rulebook<'a>,
    /// The user's, with the pins that hold.
    pub space: Space,
    pub pins: Vec<Pin>,
    /// A layout may get switches beyond those of the space.
    pub tries_switches: bool,
    /// A layout may do without the job's switches that have a price.
    pub may_lose_priced: bool,
    /// How many other switches it may lose. That is none, unless every layout of the space loses some.
    allowed_losses: usize,
}

impl<'a> Scope<'a> {
    /// A pin gives way to a bound of the user's, and where it would leave no layout.
    pub fn new(workload: &'a Workload, rules: &'a Rulebook<'a>, space: &Space) -> Result<Self, Refusal> {
        let mut pins = rules.pins();
        pins.retain(|pin| space[pin.dimension].is_any() && !space.switches.drops(pin.flag.name()));
        let mut choices = vec![pins.clone()];
        if !pins.is_empty() {
            for released in Dimension::ALL.iter().filter(|own| pins.iter().any(|pin| pin.dimension == **own))
            {
                choices.push(pins.iter().copied().filter(|pin| pin.dimension != *released).collect());
            }
            choices.push(Vec::new());
            choices.dedup();
        }
        let mut best: Option<Self> = None;
        for pins in choices {
            let scope = Self::pinned(workload, rules, space, pins);
            match scope.fewest_losses()? {
                Some(0) => return Ok(scope),
                Some(losses) if best.as_ref().is_none_or(|best| losses < best.allowed_losses) => {
                    best = Some(Self { allowed_losses: losses, ..scope });
                }
                _ => {}
            }
        }
        Ok(best.unwrap_or_else(|| Self::pinned(workload, rules, space, Vec::new())))
    }

    pub fn pinned(workload: &'a Workload, rules: &'a Rulebook<'a>, space: &Space, pins: Vec<Pin>) -> Self {
        let mut space = space.clone();
        for pin in &pins {
            space = space.with(pin.dimension, Allowed::only(pin.value));
        }
        Self {
            workload,
            rules,
            tries_switches: space.searches_switches,
            may_lose_priced: space.searches_switches,
            space,
            pins,
            allowed_losses: 0,
        }
    }

    /// None where no layout is legal.
    fn fewest_losses(&self) -> Result<Option<usize>, Refusal> {
        if let Some(own) = self.rules.own_layout() {
            let own = Layout { switches: self.space.switches.clone(), ..self.workload.fill(own.clone()) };
            if self.space.contains(&own) && self.legal(&own).is_some_and(|draft| self.losses(&draft) == 0) {
                return Ok(Some(0));
            }
        }
        let mut fewest = None;
        for widest in [self.workload.cluster.devices_per_node, self.workload.cluster.devices] {
            for grid in self.grids(widest)? {
                let Some(draft) = self.least_lossy(&grid) else { continue };
                match self.losses(&draft) {
                    0 => return Ok(Some(0)),
                    losses => fewest = Some(losses.min(fewest.unwrap_or(losses))),
                }
            }
            if fewest.is_some() {
                break;
            }
        }
        Ok(fewest)
    }

    /// The layouts before their layers are split or recomputed, and before the rules have seen them.
    pub fn grids(&self, widest: u32) -> Result<Vec<Layout>, Refusal> {
        let too_many = || {
            Refusal::Unknown(format!(
                "this search has over {MAX_LAYOUTS} layouts, which is the limit: bound some dimensions, \
                 as with --vpp 1-4 or --micro-batch-size 1-4"
            ))
        };
        let grids = Grids {
            workload: self.workload,
            rules: self.rules,
            space: &self.space,
            widest,
            tries_switches: self.tries_switches,
        };
        let grids = grids.all(MAX_LAYOUTS * TRIES_A_LAYOUT).ok_or_else(too_many)?;
        let legal = grids.iter().step_by(SAMPLED_ONE_IN).filter(|grid| self.legal(grid).is_some());
        if grids.len() > MAX_LAYOUTS && legal.count() * SAMPLED_ONE_IN > MAX_LAYOUTS {
            return Err(too_many());
        }
        Ok(grids)
    }

    fn legal(&self, layout: &Layout) -> Option<Draft<'a>> {
        let draft = self.rules.draft(layout).ok().filter(Draft::may_be_offered)?;
        (!self.space.even_stages || !draft.layout().has_uneven_stages()).then_some(draft)
    }

    fn losses(&self, draft: &Draft) -> usize {
        draft.lost_switches().filter(|flag| !self.may_lose_priced || flag.role() != Role::Priced).count()
    }

    pub fn keeps_switches(&self, draft: &Draft) -> bool {
        self.losses(draft) <= self.allowed_losses
    }

    /// The layout as the rules settle it, if it may be offered.
    pub fn draft(&self, layout: &Layout) -> Option<Draft<'a>> {
        self.legal(layout).filter(|draft| self.keeps_switches(draft))
    }

    /// A grid with the least recompute that may be offered.
    pub fn base(&self, grid: &Layout) -> Option<Draft<'a>> {
        self.least_lossy(grid).filter(|draft| self.keeps_switches(draft))
    }

    /// Some switches need recompute, and some need the very recompute that the job has.
    fn least_lossy(&self, grid: &Layout) -> Option<Draft<'a>> {
        let own = self.rules.own_layout().map(|own| own.recompute).filter(|own| *own != Recompute::Off);
        let recomputing = |recompute| Layout { recompute, ..grid.clone() };
        let mut usual = [Recompute::Off, Recompute::Full, Recompute::Selective].into_iter().map(recomputing);
        let lightest = self.legal(&usual.find(|layout| self.space.bounds_hold(layout))?)?;
        let losses = self.losses(&lightest);
        let needs_own =
            own.filter(|_| losses > 0 && lightest.lost_switches().any(Rulebook::may_need_recompute));
        let as_own = needs_own.map(recomputing).filter(|layout| self.space.bounds_hold(layout));
        let better =
            as_own.and_then(|layout| self.legal(&layout)).filter(|draft| self.losses(draft) < losses);
        Some(better.unwrap_or(lightest))
    }
}

//! What a search leaves out for the sake of the job's own switches, and what it would gain without them.

use profile_agent_core::job::Workload;
use profile_agent_core::trainers::{Menu, Pin, Rulebook};
use typed_arena::Arena;

use super::candidates::Candidates;
use super::full::{Search, Wanted, platform};
use super::scope::Scope;
use super::{Found, Space};
use crate::cost::{FullModel, Refusal};

/// Other switches are worth a note if they are this many times as fast.
const MUCH_FASTER: f64 = 1.1;
/// Improving a layout's switches one by one may gain this much over the usual ones.
const GAIN_FROM_IMPROVING: f64 = 1.05;

/// The pins that hold in a search of `space`.
pub fn pins_in(workload: &Workload, space: &Space) -> Result<Vec<Pin>, Refusal> {
    Ok(Scope::new(workload, &Rulebook::of(workload), space)?.pins)
}

/// A layout that other switches make much faster than `best_ns`, where there is one.
pub fn much_faster(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    best_ns: f64,
) -> Result<Option<Found>, Refusal> {
    let rules = Rulebook::of(workload);
    let menu = Menu::new(&rules, platform(model), &space.switches);
    let mut scope = Scope::new(workload, &rules, space)?;
    scope.may_lose_priced = true;
    fastest(model, scope, &menu, limit_bytes, best_ns / MUCH_FASTER)
}

/// Where nothing in `space` fits: the fastest layout that one other switch lets fit; else one with any
/// switches; else one that the pins rule out.
pub fn smallest_change(
    model: &FullModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
) -> Result<Option<Found>, Refusal> {
    let rules = Rulebook::of(workload);
    let mut scope = Scope::new(workload, &rules, space)?;
    let whole_menu = Menu::new(&rules, platform(model), &space.switches);
    let search = |scope: &Scope, menu: &Menu| fastest(model, scope.clone(), menu, limit_bytes, f64::INFINITY);
    if !space.searches_switches {
        let mut singles = Vec::new();
        for menu in Menu::single_savings(&rules, platform(model), &space.switches) {
            singles.extend(search(&scope, &menu)?);
        }
        if let Some(best) = singles.into_iter().min_by(|a, b| a.step_ns.total_cmp(&b.step_ns)) {
            return Ok(Some(best));
        }
        scope.may_lose_priced = true;
        if let Some(found) = search(&scope, &whole_menu)? {
            return Ok(Some(found));
        }
    }
    if scope.pins.is_empty() {
        return Ok(None);
    }
    let mut unpinned = Scope::pinned(workload, &rules, space, Vec::new());
    unpinned.may_lose_priced = true;
    search(&unpinned, &whole_menu)
}

fn fastest(
    model: &FullModel,
    mut scope: Scope,
    menu: &Menu,
    limit_bytes: f64,
    slowest_ns: f64,
) -> Result<Option<Found>, Refusal> {
    scope.tries_switches = true;
    let jobs = Arena::new();
    let candidates = Candidates::new(model, scope, &jobs);
    let wanted = Wanted { top: 1, finalists: 1, slowest_ns: GAIN_FROM_IMPROVING * slowest_ns };
    let results = Search::new(&candidates, Some(menu), limit_bytes).fastest(wanted)?;
    let fast_enough = results.into_iter().filter(|found| found.step_ns <= slowest_ns);
    Ok(fast_enough.min_by(|a, b| a.step_ns.total_cmp(&b.step_ns)))
}

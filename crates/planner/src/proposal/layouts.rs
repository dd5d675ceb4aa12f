//! The proposal for a job that states its model, and so can be given any layout.

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::Run;
use profile_agent_core::trainers::Relation;
use profile_agent_core::units::MIB;

use super::document::{Candidate, CutDown, Price, PricedBlock, Proposal};
use crate::cost::{Estimate, Refusal};
use crate::planner::Planner;
use crate::problem::{Problem, Sources};
use crate::search::{Advice, ReProfile, Space};

pub(super) fn propose(
    sources: &Sources,
    space: &Space,
    devices_at_hand: Option<u32>,
) -> Result<Proposal, Refusal> {
    let planner = Planner::new(Problem::new(sources)?);
    let problem = &planner.problem;
    let (advice, small_run) =
        match devices_at_hand.filter(|devices| *devices < problem.workload.cluster.devices) {
            Some(devices) => {
                planner.next_within(space, problem.room(devices), &[], |run| !planner.has_run(run))?
            }
            None => (planner.next(space, &[])?, None),
        };
    let mut proposal = document(&planner, &advice, sources.captures);
    proposal.notes.extend(planner.remarks(space, advice.best.as_ref())?);
    // Without a script there is nothing that a layout would change.
    if let Some(best) = advice.best.as_ref().filter(|_| problem.script.is_some()) {
        proposal.notes.extend(planner.effects_on_training(&best.layout));
    }
    if let Some(next) = &mut proposal.next {
        next.cut_down = small_run.map(CutDown::from);
    }
    Ok(proposal.summarized())
}

/// The proposal among the rows of a table, which must all be of one job.
pub fn propose_among_rows(sources: &Sources, rows: &[(Workload, Layout)]) -> Result<Proposal, Refusal> {
    let newest_known = sources.table.last().map(|run| &run.workload);
    let Some(job) = rows.first().map(|(job, _)| job).or(newest_known) else {
        return Err(Refusal::Unknown("it has no rows, and no run is known".to_owned()));
    };
    if let Some(row) = rows.iter().position(|(other, _)| !does_same_work(other, job)) {
        return Err(Refusal::Unknown(format!(
            "candidate {row} differs from candidate 0 in its model, devices or global batch size, \
             so their times cannot be compared"
        )));
    }
    let planner = Planner::new(Problem::of_job(sources, job.clone())?);
    let mut estimates = Vec::with_capacity(rows.len());
    for (job, layout) in rows {
        estimates.push(planner.estimate_for(job, layout)?);
    }
    // The runs that were timed are what a candidate has to beat. They come last, so a place is still a row.
    let runs = planner.problem.evidence.runs.iter();
    for run in runs.filter(|run| run.step_ns.is_some() && does_same_work(&run.workload, job)) {
        let timed = planner.estimate_for(&run.workload, &run.layout)?;
        if !estimates.contains(&timed) {
            estimates.push(timed);
        }
    }
    let advice = planner.next_among(estimates);
    let row = advice.next.as_ref().map(|next| next.place);
    let mut proposal = Proposal { candidate: Some(row), ..document(&planner, &advice, sources.captures) };
    if let Some(next) = &mut proposal.next {
        next.row = row;
    }
    Ok(proposal.summarized())
}

/// Step times compare only between runs that do the same work on as many devices.
fn does_same_work(a: &Workload, b: &Workload) -> bool {
    a.relation_to(b, None) >= Relation::SameWork
}

fn document(planner: &Planner, advice: &Advice, captures: &[Run]) -> Proposal {
    let baseline = planner.baseline();
    let compared = |estimate: &Estimate| Price::Layout(Box::new(baseline.priced(estimate)));
    let chosen =
        |estimate: &Estimate| Candidate { blocks: blocks(planner, estimate), ..compared(estimate).into() };
    let next = advice.next.as_ref().map(|next| Candidate {
        reason: Some(next.reason.clone()),
        chance_to_fit: Some(next.chance_to_fit),
        ..chosen(&next.estimate)
    });
    let weighed = advice.candidates.iter().chain(&advice.closest);
    let mut proposal = Proposal {
        next,
        best: advice.best.as_ref().map(chosen),
        original: baseline.own().map(|own| baseline.priced(own)),
        first_answer: planner.is_first_answer(),
        memory_limit_mib: planner.problem.limit_bytes / MIB,
        partial: captures.last().is_some_and(|run| run.stages().len() < run.layout().pp as usize),
        runs: captures.iter().map(|run| run.id.clone()).collect(),
        unrecognised_flags: planner.unrecognised_flags(),
        notes: planner.problem.notes.clone(),
        re_profile: advice.re_profile.iter().filter_map(|run| to_re_profile(planner, advice, run)).collect(),
        candidates: weighed.map(|estimate| candidate(planner, estimate)).collect(),
        job: Some(planner.problem.workload.clone()),
        ..Proposal::default()
    };
    // A comparison costs two further prices, so only the layouts that people read get one.
    for place in proposal.shortlist() {
        if let Some(estimate) = advice.candidates.get(place) {
            proposal.candidates[place].price = compared(estimate);
        }
    }
    proposal
}

fn candidate(planner: &Planner, estimate: &Estimate) -> Candidate {
    Price::Layout(Box::new(planner.priced(estimate))).into()
}

fn blocks(planner: &Planner, estimate: &Estimate) -> Vec<PricedBlock> {
    let job = planner.problem.workload.under_switches(&estimate.layout);
    let pricing = planner.full_model().pricing(&job, &estimate.layout);
    let blocks = pricing.map(|pricing| pricing.blocks()).unwrap_or_default();
    blocks.into_iter().map(PricedBlock::from).collect()
}

fn to_re_profile(planner: &Planner, advice: &Advice, run: &ReProfile) -> Option<Candidate> {
    let estimate = advice.candidates.iter().find(|estimate| estimate.layout == run.layout)?;
    let reason = format!(
        "it may win, and {} operators with {:.0}% of its time are only estimated",
        run.missing,
        100.0 * run.share.min(1.0)
    );
    Some(Candidate { reason: Some(reason), ..candidate(planner, estimate) })
}

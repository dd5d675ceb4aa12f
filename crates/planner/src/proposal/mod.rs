//! What to profile next, and what to train with: `next.json`, `next` and `next --candidates`.
//!
//! A job that states its model may take any layout. For a plain loop, only the micro-batch size and
//! recompute vary, and under FSDP also its sharding.

mod document;
mod layouts;
mod loop_job;
mod loop_model;
mod plain_loop;
mod retreat;
mod shardings;

use profile_agent_core::job::Dimension;
use profile_agent_core::profile::Run;

use crate::cost::Refusal;
use crate::note::Note;
use crate::problem::Sources;
use crate::search::Space;
pub use document::{Candidate, CutDown, MissingOperator, Price, PricedBlock, PricedSetting, Proposal};
pub use layouts::propose_among_rows;

/// `devices_at_hand` are those to profile on. Where they are fewer than the job's, the run is cut down.
pub fn propose(sources: &Sources, space: &Space, devices_at_hand: Option<u32>) -> Result<Proposal, Refusal> {
    // FSDP is none of Megatron's layouts, whatever sizes the job states.
    if sources.captures.last().is_some_and(|run| run.sharding().is_some()) {
        return plain_loop::propose(sources, space);
    }
    let may_be_a_loop = devices_at_hand.is_none() && !asks_for_layouts(sources, space);
    let Some(newest) = sources.captures.last().filter(|_| may_be_a_loop) else {
        return layouts::propose(sources, space, devices_at_hand);
    };
    if !states_its_model(newest) {
        return plain_loop::propose(sources, space);
    }
    layouts::propose(sources, space, None).or_else(|refusal| {
        let mut proposal = plain_loop::propose(sources, space).map_err(|_| refusal.clone())?;
        proposal.notes.push(Note::LayoutsUnsearched { cause: refusal.to_string() });
        Ok(proposal)
    })
}

/// Whether the user gave anything that has no meaning for a plain loop.
fn asks_for_layouts(sources: &Sources, space: &Space) -> bool {
    let stated = &sources.stated;
    let bounds_only_mbs = *space == Space::default().with(Dimension::Mbs, space[Dimension::Mbs].clone());
    sources.script.is_some()
        || !sources.table.is_empty()
        || sources.operators.is_some()
        || stated.nodes.or(stated.devices_per_node).or(stated.num_layers).or(stated.seq_length).is_some()
        || !bounds_only_mbs
}

/// Megatron jobs do, and the C++ trainers that describe themselves in full.
fn states_its_model(run: &Run) -> bool {
    let (job, model) = (&run.representative_rank().job, run.model());
    let sizes = [model.num_layers, model.hidden_size, model.seq_length, job.global_batch_size];
    sizes.iter().all(|size| size.is_some_and(|size| size > 0)) && run.layout().known_mbs().is_some()
}

/// The change that should let a run fit after it ran out of memory, as a sentence.
pub fn remedy(run: &Run) -> Option<String> {
    run.out_of_memory()?;
    let sources = Sources { captures: std::slice::from_ref(run), ..Sources::default() };
    match propose(&sources, &Space::default(), None) {
        Ok(proposal) => Some(match proposal.next.or(proposal.best).filter(Candidate::fits) {
            Some(candidate) => format!("{} should fit", candidate.describe()),
            None => proposal.summary,
        }),
        Err(refusal) => run.layout().known_mbs().map(|_| refusal.to_string()),
    }
}

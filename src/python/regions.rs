//! Recompute that calls no measured module, as when a layer checkpoints its own `forward` or a part of it.
//!
//! Every kind of checkpointing switches gradients on during the backward pass, for as long as it recomputes.

use profile_agent_core::capture::{ModuleKind, Pass};

use crate::agent::Session;
use crate::recorder::{Entry, Outcome};

/// Opens a recompute scope of the module whose backward is running. Returns whether it did.
pub fn begin(session: &mut Session) -> Outcome<bool> {
    let Some(recorder) = session.recorder() else { return Ok(false) };
    let entries = || recorder.scopes().iter().map(|scope| scope.entry);
    if entries().any(|entry| entry.pass != Pass::Backward) {
        return Ok(false);
    }
    let Some(Entry { module, .. }) = entries().max_by_key(|entry| entry.forward_tick) else {
        return Ok(false);
    };
    if session.module(module)?.kind == Some(ModuleKind::Root) {
        return Ok(false);
    }
    session.begin(Entry { module, pass: Pass::Recompute, is_region: true, ..Entry::default() })?;
    Ok(true)
}

pub fn end(session: &mut Session) -> Outcome {
    let Some((place, module)) = open_region(session) else { return Ok(()) };
    session.end_at(place)?;
    if session.module(module)?.recomputes_inside {
        return Ok(());
    }
    session.describe_module(module, |module| module.recomputes_inside = true)
}

/// A measured module is called again, and its own scope tells more than the region.
pub fn give_way(session: &mut Session) {
    if let Some(((place, _), recorder)) = open_region(session).zip(session.recorder()) {
        recorder.discard_at(place);
    }
}

/// Its place among the scopes, and its module.
fn open_region(session: &mut Session) -> Option<(usize, u32)> {
    let scopes = session.recorder()?.scopes();
    let place = scopes.iter().position(|scope| scope.entry.is_region)?;
    Some((place, scopes[place].entry.module))
}

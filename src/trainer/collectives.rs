//! Collectives between their begin and their end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use profile_agent_core::capture::{Collective, Record, Timing};

use super::open_step::{recorder, scopes_matter};
use super::{Reply, in_session, require_started};
use crate::recorder::Fault;

/// The ticket of a collective that is not being recorded.
const UNRECORDED: u64 = 0;
const MAX_OPEN: usize = 1 << 16;

static OPEN: Mutex<BTreeMap<u64, Collective>> = Mutex::new(BTreeMap::new());
static NEXT_TICKET: AtomicU64 = AtomicU64::new(1);

pub(super) fn forget_open() {
    OPEN.lock().clear();
}

pub fn collective_begin(describe: impl FnOnce() -> Reply<Collective>) -> Reply<u64> {
    if !scopes_matter() {
        return require_started().map(|()| UNRECORDED);
    }
    let mut collective = describe()?;
    in_session(|session| {
        let timing = session.settings().timing;
        let Some(recorder) = recorder(session)? else { return Ok(Ok(UNRECORDED)) };
        let mut open = OPEN.lock();
        if open.len() >= MAX_OPEN {
            return Err(Fault::Misuse("65536 collectives are open: a begin lacks its end"));
        }
        if timing == Timing::Sync {
            recorder.synchronize()?;
        }
        let innermost = recorder.scopes().last().map(|scope| (scope.entry.module, scope.entry.pass));
        (collective.module, collective.pass) = innermost.unzip();
        collective.start_ns = recorder.now_ns();
        let ticket = NEXT_TICKET.fetch_add(1, Ordering::Relaxed);
        open.insert(ticket, collective);
        Ok(Ok(ticket))
    })
}

pub fn collective_end(ticket: u64) -> Reply {
    if ticket == UNRECORDED {
        return require_started();
    }
    in_session(|session| {
        let timing = session.settings().timing;
        let mut collective =
            OPEN.lock().remove(&ticket).ok_or(Fault::Misuse("that collective is not open"))?;
        let Some(recorder) = recorder(session)? else { return Ok(Ok(())) };
        // Timing by events is chosen to avoid waiting, and a collective runs on a stream of its own.
        if timing == Timing::Sync {
            recorder.synchronize()?;
            collective.duration_ns = Some(recorder.now_ns() - collective.start_ns);
        }
        recorder.record(Record::Collective(&collective)).map(Ok)
    })
}

//! The hot path: the open scopes of one window, and records out.

mod pace;
mod scope;
mod step;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use profile_agent_core::capture::{Call, Module, ModuleKind, Pass, Record, Step, Timing, Writer};

use crate::device::{Device, DeviceError, EventId, Memory, erased};
use crate::system::{monotonic_ns, this_thread};
use pace::Pace;
pub use scope::{Entry, Scope};
use step::OpenStep;

/// Far above any real nesting; reached only by begins without ends.
const MAX_OPEN_SCOPES: usize = 1024;
/// Calls timed by events wait for the end of their step, or until there are this many.
const MAX_UNRESOLVED: usize = 16384;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The caller's mistake. The agent goes on.
    #[error("{0}")]
    Misuse(&'static str),
    /// The device cannot be asked just now, so this sample is skipped.
    #[error("the device is not ready")]
    NotReady,
    /// The agent cannot go on.
    #[error("{0}")]
    Fatal(String),
}

impl From<DeviceError> for Fault {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::NotReady => Self::NotReady,
            DeviceError::Failed(cause) => Self::Fatal(cause),
        }
    }
}

pub type Outcome<T = ()> = Result<T, Fault>;

/// A call whose duration the device has yet to report.
struct Unresolved {
    call: Call,
    serial: u64,
    events: (EventId, EventId),
    /// The backward scopes whose time includes this recomputation.
    within: Vec<u64>,
}

pub struct Recorder {
    device: Box<dyn Device>,
    writer: Writer,
    timing: Timing,
    epoch_ns: u64,
    scopes: Vec<Scope>,
    serial: u64,
    unresolved: Vec<Unresolved>,
    step: Option<OpenStep>,
    last_step: Option<Step>,
    /// `None` where the host does the work itself, or modules are not synchronized.
    pace: Option<Pace>,
}

impl Recorder {
    pub fn new(device: Box<dyn Device>, writer: Writer, timing: Timing) -> Self {
        Self {
            pace: (device.has_queue() && timing == Timing::Sync).then(Pace::default),
            device,
            writer,
            timing,
            epoch_ns: monotonic_ns(),
            scopes: Vec::new(),
            serial: 0,
            unresolved: Vec::new(),
            step: None,
            last_step: None,
        }
    }

    /// Nanoseconds since the window opened.
    #[inline]
    pub fn now_ns(&self) -> u64 {
        monotonic_ns() - self.epoch_ns
    }

    /// Outermost first.
    pub fn scopes(&self) -> &[Scope] {
        &self.scopes
    }

    pub fn device(&mut self) -> &mut dyn Device {
        self.device.as_mut()
    }

    /// Waits for the device, and learns from the wait whether it was ahead of the host.
    #[inline(always)]
    pub fn synchronize(&mut self) -> Outcome {
        let Some(pace) = &mut self.pace else { return Ok(self.device.synchronize()?) };
        let call_ns = monotonic_ns();
        self.device.synchronize()?;
        pace.note_synchronize(call_ns, monotonic_ns());
        Ok(())
    }

    #[inline]
    pub fn begin(&mut self, entry: Entry) -> Outcome {
        if self.scopes.len() >= MAX_OPEN_SCOPES {
            return Err(Fault::Misuse("1024 scopes are open: a begin lacks its end"));
        }
        if self.timing == Timing::Sync {
            self.synchronize()?;
        }
        let memory = self.restart_peak()?;
        if entry.pass == Pass::Backward {
            self.scopes
                .iter_mut()
                .filter(|s| s.entry.pass == Pass::Forward)
                .for_each(|s| s.overlapped = true);
        }
        let event = self.stamp()?;
        self.serial += 1;
        // The clock comes last here and first in `end_at`, to keep the agent's own work out of the call.
        self.scopes.push(Scope::new(entry, self.serial, memory, event, self.now_ns()));
        Ok(())
    }

    /// The innermost open scope of a module, in backward or not: this thread's, else any thread's.
    #[inline]
    pub fn find(&self, module: u32, backward: bool) -> Option<usize> {
        let thread = this_thread();
        let matches = |s: &Scope| s.entry.module == module && (s.entry.pass == Pass::Backward) == backward;
        let own = self.scopes.iter().rposition(|scope| matches(scope) && scope.thread == thread);
        own.or_else(|| self.scopes.iter().rposition(matches))
    }

    /// Ends the scope at a place in [`Self::scopes`].
    #[inline]
    pub fn end_at(&mut self, place: usize, modules: &[Module]) -> Outcome {
        let (end_ns, event, memory) = self.read_at_end().inspect_err(|_| self.discard_at(place))?;
        let scope = &self.scopes[place];
        let (call, serial, events) = (scope.finish(end_ns, memory), scope.serial, scope.event.zip(event));
        self.discard_at(place);
        let within = if call.pass == Pass::Recompute {
            self.backward_around(call.module, modules)
        } else {
            Vec::new()
        };
        let Some(events) = events else {
            for scope in self.scopes.iter_mut().filter(|scope| within.contains(&scope.serial)) {
                scope.recompute_ns += call.duration_ns;
            }
            return self.writer.call(&call).map_err(|error| self.unwritable(&error));
        };
        self.unresolved.push(Unresolved { call, serial, events, within });
        if self.unresolved.len() >= MAX_UNRESOLVED && self.scopes.is_empty() {
            self.synchronize()?;
            self.resolve_events()?;
        }
        Ok(())
    }

    /// Forgets a scope that will not end, as after an exception.
    #[inline]
    pub fn discard_at(&mut self, place: usize) {
        // `remove` calls memmove even for the last one, which it nearly always is.
        if place + 1 == self.scopes.len() {
            self.scopes.pop();
        } else {
            self.scopes.remove(place);
        }
    }

    pub fn record(&mut self, record: Record<'_>) -> Outcome {
        self.writer.record(record).map_err(|error| self.unwritable(&error))
    }

    pub fn flush(&mut self) -> Outcome {
        self.writer.flush().map_err(|error| self.unwritable(&error))
    }

    #[inline(always)]
    fn read_at_end(&mut self) -> Outcome<(u64, Option<EventId>, Memory)> {
        if self.timing == Timing::Sync {
            self.synchronize()?;
        }
        Ok((self.now_ns(), self.stamp()?, self.read_memory()?))
    }

    #[inline(always)]
    fn stamp(&mut self) -> Outcome<Option<EventId>> {
        if self.timing == Timing::Sync {
            return Ok(None);
        }
        Ok(self.device.events().map(|events| events.record()).transpose()?)
    }

    /// Reads the counters and folds their peaks into everything open, since the device has only one.
    #[inline(always)]
    pub fn read_memory(&mut self) -> Outcome<Memory> {
        let memory = self.device.memory()?;
        self.scopes.iter_mut().for_each(|scope| scope.peaks.fold(memory));
        if let Some(step) = &mut self.step {
            step.fold(memory);
        }
        Ok(memory)
    }

    #[inline(always)]
    fn restart_peak(&mut self) -> Outcome<Memory> {
        let memory = self.read_memory()?;
        erased::note(memory);
        self.device.reset_peak()?;
        Ok(memory)
    }

    /// The open backward scopes that a recomputation is no part of. It is part of the modules that
    /// contain it, and has been charged already where it is nested in another recomputation.
    fn backward_around(&self, module: u32, modules: &[Module]) -> Vec<u64> {
        let contains = |outer: u32| match (modules.get(outer as usize), modules.get(module as usize)) {
            (Some(outer), Some(inner)) => {
                let below = inner.path.strip_prefix(&outer.path).is_some_and(|rest| rest.starts_with('.'));
                below || outer.kind == Some(ModuleKind::Root)
            }
            _ => false,
        };
        let inner_first = self.scopes.iter().rev().take_while(|scope| scope.entry.pass != Pass::Recompute);
        inner_first
            .filter(|s| s.entry.pass == Pass::Backward && !contains(s.entry.module))
            .map(|s| s.serial)
            .collect()
    }

    /// Writes the calls that waited for their events. The device is synchronized and no scope is open.
    fn resolve_events(&mut self) -> Outcome {
        let mut recomputed: HashMap<u64, u64> = HashMap::new();
        for Unresolved { mut call, serial, events: (start, end), within } in
            std::mem::take(&mut self.unresolved)
        {
            if let Some(events) = self.device.events() {
                call.duration_ns = events.elapsed_ns(start, end)?;
            }
            within.iter().for_each(|outer| *recomputed.entry(*outer).or_default() += call.duration_ns);
            call.recompute_ns = recomputed.remove(&serial).unwrap_or(0);
            self.writer.call(&call).map_err(|error| self.unwritable(&error))?;
        }
        if let Some(events) = self.device.events() {
            events.recycle();
        }
        Ok(())
    }

    #[cold]
    fn unwritable(&self, error: &std::io::Error) -> Fault {
        Fault::Fatal(format!("cannot write {}: {error}", self.writer.path().display()))
    }
}

//! A job's steps and modules, and the windows that open and close over them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use profile_agent_core::capture::EvidenceKind;
use profile_agent_core::capture::{
    DeviceInfo, Header, Job, Module, OutOfMemory, Record, StepKind, Timing, Trigger, Writer,
};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::settings::Settings;

use super::proposal::PendingProposal;
use super::{Phase, launch};
use crate::device::select::Choice;
use crate::recorder::{Entry, Fault, Outcome, Recorder};
use crate::system::largest_file;

/// Between windows, the trigger file is looked at no more often than this.
const TRIGGER_INTERVAL: Duration = Duration::from_millis(200);
const MAX_MODULES: usize = 1 << 20;
/// A thread's stack, and the captures that it reads.
const ADDRESS_ROOM_FOR_PROPOSAL: u64 = 16 << 20;

/// A window that is to open.
struct Request {
    trigger_id: String,
    start_step: u64,
    module_steps: u64,
    timed_steps: u64,
}

struct Window {
    recorder: Recorder,
    capture: PathBuf,
    first_timed_step: u64,
    end_step: u64,
    /// There is something to base a proposal on, and room to make it.
    may_propose: bool,
}

pub struct Session {
    settings: Settings,
    folder: PathBuf,
    identity: Header,
    /// The step in progress, from 0.
    step: u64,
    job: Job,
    modules: Vec<Module>,
    ids: HashMap<String, u32>,
    request: Option<Request>,
    window: Option<Window>,
    last_trigger: Option<Trigger>,
    last_poll: Instant,
    last_capture: Option<PathBuf>,
    proposal: Option<PendingProposal>,
}

impl Session {
    pub(super) fn new(settings: Settings) -> Result<Self, String> {
        // The job may change its working directory.
        let folder = std::path::absolute(settings.output.clone().unwrap_or_default());
        let folder = folder.map_err(|error| format!("cannot resolve the output folder: {error}"))?;
        let mut session = Self {
            identity: launch::identify(&settings),
            step: 0,
            job: Job::default(),
            modules: Vec::new(),
            ids: HashMap::new(),
            request: None,
            window: None,
            // A request that is there already was meant for an earlier job.
            last_trigger: Trigger::read(&folder),
            last_poll: Instant::now(),
            last_capture: None,
            proposal: None,
            folder,
            settings,
        };
        session.ask(Trigger { start_step: Some(session.settings.start_step), ..Trigger::default() });
        Ok(session)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        match (&self.window, &self.request) {
            (Some(window), _) if self.step < window.first_timed_step => Phase::Module,
            (Some(_), _) => Phase::Timed,
            (None, Some(request)) if self.step >= request.start_step => Phase::Due,
            (None, _) => Phase::Idle,
        }
    }

    /// Whether `--stop` ends the job now. Ranks that do not measure stop at the same step.
    pub fn should_stop(&self) -> bool {
        let Settings { stop, start_step, module_steps, timed_steps, operators, .. } = self.settings;
        let end =
            [module_steps, timed_steps, operators.into()].into_iter().fold(start_step, u64::saturating_add);
        stop && self.window.is_none() && self.step >= end
    }

    /// Where this rank records operators. The first and the last rank between them run every kind, and a solo
    /// run plays only the ranks that are wanted.
    pub fn operators_folder(&self) -> Option<&Path> {
        let Header { rank, world_size, evidence, .. } = self.identity;
        let is_wanted = rank == 0 || rank + 1 == world_size || evidence == EvidenceKind::Solo;
        (self.settings.operators && is_wanted).then_some(&self.folder)
    }

    /// Opens the window that is [`Phase::Due`].
    pub fn open_window(&mut self, Choice { mut device, reason }: Choice) -> Outcome {
        let request = self.request.take().ok_or(Fault::Misuse("no window is due"))?;
        let timing = if device.events().is_some() { self.settings.timing } else { Timing::Sync };
        let header = Header {
            trigger_id: request.trigger_id,
            started_unix_ns: launch::unix_ns(),
            device: DeviceInfo { reason, ..device.info() },
            timing,
            module_steps: request.module_steps,
            timed_steps: request.timed_steps,
            ..self.identity.clone()
        };
        let writer =
            Writer::create(&self.folder, &header, largest_file().min(self.settings.max_capture_bytes))
                .map_err(|error| {
                    Fault::Fatal(format!("cannot write to {}: {error}", self.folder.display()))
                })?;
        let capture = writer.path().to_owned();
        tracing::info!(
            "window opens at step {} on {}: {}",
            self.step,
            header.device.backend,
            capture.display()
        );
        let mut recorder = Recorder::new(device, writer, timing);
        recorder.record(Record::Job(&self.job))?;
        self.modules.iter().try_for_each(|module| recorder.record(Record::Module(module)))?;
        recorder.flush()?;
        let first_timed_step = self.step.saturating_add(request.module_steps);
        let end_step = first_timed_step.saturating_add(request.timed_steps);
        self.window = Some(Window { recorder, capture, first_timed_step, end_step, may_propose: false });
        Ok(())
    }

    /// The open window's recorder.
    #[inline]
    pub fn recorder(&mut self) -> Option<&mut Recorder> {
        self.window.as_mut().map(|window| &mut window.recorder)
    }

    /// The id of the module at `path`, which is new unless the path is known.
    pub fn register(&mut self, path: &str) -> Outcome<u32> {
        if let Some(id) = self.ids.get(path) {
            return Ok(*id);
        }
        if self.modules.len() >= MAX_MODULES {
            return Err(Fault::Misuse("too many modules are registered"));
        }
        let id = self.modules.len() as u32;
        self.ids.insert(path.to_owned(), id);
        self.modules.push(Module { id, path: path.to_owned(), ..Module::default() });
        self.describe_module(id, |_| {})?;
        Ok(id)
    }

    #[inline]
    pub fn module(&self, id: u32) -> Outcome<&Module> {
        self.modules.get(id as usize).ok_or(Fault::Misuse("no such module is registered"))
    }

    pub fn describe_module(&mut self, id: u32, change: impl FnOnce(&mut Module)) -> Outcome {
        self.module(id)?;
        let module = &mut self.modules[id as usize];
        change(module);
        self.window.as_mut().map_or(Ok(()), |window| window.recorder.record(Record::Module(module)))
    }

    pub fn describe_job(&mut self, change: impl FnOnce(&mut Job)) -> Outcome {
        let before = self.job.clone();
        change(&mut self.job);
        match &mut self.window {
            Some(window) if self.job != before => {
                window.recorder.record(Record::Job(&self.job))?;
                // A rank killed in its first step should still say what it was running.
                window.recorder.flush()
            }
            _ => Ok(()),
        }
    }

    /// Opens a scope, in a module step.
    #[inline]
    pub fn begin(&mut self, entry: Entry) -> Outcome {
        self.module(entry.module)?;
        match &mut self.window {
            Some(window) if self.step < window.first_timed_step => window.recorder.begin(entry),
            _ => Ok(()),
        }
    }

    /// Ends the scope at a place in [`Recorder::scopes`].
    #[inline]
    pub fn end_at(&mut self, place: usize) -> Outcome {
        self.window.as_mut().map_or(Ok(()), |window| window.recorder.end_at(place, &self.modules))
    }

    /// Counts a step, records it in a window, and moves the window along.
    pub fn step_end(&mut self, skipped: bool) -> Outcome {
        let kind = if self.phase() == Phase::Module { StepKind::Module } else { StepKind::Timed };
        let index = self.step;
        let recorded = self.recorder().map_or(Ok(()), |recorder| recorder.step_end(index, kind, skipped));
        if matches!(recorded, Err(Fault::Misuse(_) | Fault::Fatal(_))) {
            return recorded;
        }
        self.step += 1;
        if let Some(window) = &mut self.window {
            window.may_propose |= recorded.is_ok();
            if self.step >= window.end_step {
                window.recorder.record(Record::Closed)?;
                self.close_window()?;
            }
        } else if self.last_poll.elapsed() >= TRIGGER_INTERVAL {
            self.poll_trigger();
        }
        recorded
    }

    /// Records that the job ran out of memory, in the innermost open scope.
    /// `address_room` is what the process may still map, where that is limited.
    pub fn out_of_memory(&mut self, message: &str, address_room: Option<u64>) -> Outcome {
        let Some(window) = &mut self.window else { return Ok(()) };
        let innermost = window.recorder.scopes().last().map(|scope| scope.entry);
        let module = innermost.and_then(|entry| Some(self.modules.get(entry.module as usize)?.path.clone()));
        let device = window.recorder.device();
        let memory = device.memory().unwrap_or_default();
        let free =
            device.usage().ok().flatten().map(|usage| usage.total_bytes.saturating_sub(usage.used_bytes));
        let room = match device.info().kind() {
            Some(DeviceKind::Cpu) => [free, address_room].into_iter().flatten().min(),
            _ => free,
        };
        let within_reach = memory.reserved.or(memory.allocated).zip(room).map(|(held, room)| held + room);
        let failure = OutOfMemory {
            capacity_bytes: within_reach.into_iter().chain(OutOfMemory::allowed_bytes(message)).min(),
            step: self.step,
            module: module.or_else(|| window.recorder.in_optimizer().then(|| "<optimizer>".into())),
            pass: innermost.map(|entry| entry.pass),
            allocated_bytes: memory.allocated,
            message: message.chars().take(500).collect(),
        };
        // An allocation that fails in the agent aborts the job, so the proposal is then left to `next`.
        window.may_propose = address_room.is_none_or(|room| room >= ADDRESS_ROOM_FOR_PROPOSAL);
        window.recorder.record(Record::OutOfMemory(&failure))?;
        window.recorder.flush()
    }

    /// The proposal as JSON, from the last window that closed. Any rank may ask.
    pub fn next_config(&mut self) -> Option<Result<String, String>> {
        let capture = self.last_capture.clone()?;
        Some(
            self.proposal
                .get_or_insert_with(|| PendingProposal::start(self.folder.clone(), capture, false))
                .wait(),
        )
    }

    pub(super) fn finish(mut self) -> Outcome {
        self.close_window()?;
        if let Some(proposal) = &self.proposal {
            // It has logged its own failure.
            let _ = proposal.wait();
        }
        Ok(())
    }

    pub(super) fn abandon(mut self) {
        // The failure may be this very file's, and has had its one line.
        let _ = self.recorder().map(Recorder::flush);
    }

    fn close_window(&mut self) -> Outcome {
        let Some(Window { mut recorder, capture, may_propose, .. }) = self.window.take() else {
            return Ok(());
        };
        recorder.flush()?;
        drop(recorder);
        let first_measuring_rank = self.settings.ranks.iter().map(|range| *range.start()).min().unwrap_or(0);
        let is_trial = self.identity.evidence == EvidenceKind::Trial;
        let publishes = may_propose && self.identity.rank == first_measuring_rank && is_trial;
        self.proposal = publishes.then(|| PendingProposal::start(self.folder.clone(), capture.clone(), true));
        self.last_capture = Some(capture);
        Ok(())
    }

    fn poll_trigger(&mut self) {
        self.last_poll = Instant::now();
        if let Some(trigger) =
            Trigger::read(&self.folder).filter(|new| Some(new) != self.last_trigger.as_ref())
        {
            self.last_trigger = Some(trigger.clone());
            self.ask(trigger);
        }
    }

    fn ask(&mut self, trigger: Trigger) {
        self.request = self.settings.measures(self.identity.rank).then(|| Request {
            trigger_id: trigger.id,
            start_step: trigger.start_step.unwrap_or(0),
            module_steps: trigger.module_steps.unwrap_or(self.settings.module_steps),
            timed_steps: trigger.timed_steps.unwrap_or(self.settings.timed_steps),
        });
    }
}

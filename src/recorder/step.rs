//! Steps, and the optimizer's share of them.

use profile_agent_core::capture::{Record, Step, StepKind, Tokens};

use super::pace::Pace;
use super::scope::Peaks;
use super::{Fault, Outcome, Recorder};
use crate::device::Memory;

#[derive(Default)]
pub(super) struct OpenStep {
    start_ns: u64,
    peaks: Peaks,
    passes_peak: Option<u64>,
    optimizer_peak: Option<u64>,
    optimizer_ns: Option<u64>,
    optimizer_since_ns: Option<u64>,
    data_wait_ns: Option<u64>,
    tokens: Option<Tokens>,
}

impl OpenStep {
    #[inline]
    pub fn fold(&mut self, memory: Memory) {
        self.peaks.fold(memory);
        let part =
            if self.optimizer_since_ns.is_some() { &mut self.optimizer_peak } else { &mut self.passes_peak };
        *part = (*part).max(memory.peak_allocated);
    }
}

const NO_STEP: Fault = Fault::Misuse("no step is open");

impl Recorder {
    /// Begins a step, or begins the open one anew.
    pub fn step_begin(&mut self) -> Outcome {
        self.step = None;
        self.synchronize()?;
        self.restart_peak()?;
        // What the device did before belongs to no step.
        self.pace.as_mut().map(Pace::take_busy_ns);
        self.step = Some(OpenStep { start_ns: self.now_ns(), ..OpenStep::default() });
        Ok(())
    }

    /// Ends the step and writes it out, with the clock stopped.
    pub fn step_end(&mut self, index: u64, kind: StepKind, skipped: bool) -> Outcome {
        let mut step = Step { index, kind, skipped, ..self.measure_step()? };
        if kind == StepKind::Timed {
            // It has too few synchronizes to tell.
            step.device_busy_ns = None;
        }
        self.write_step(step)
    }

    /// Adds the open step to the one before it, which turned out not to be over.
    pub fn step_extend(&mut self) -> Outcome {
        let rest = self.measure_step()?;
        let Some(first) = self.last_step.take() else { return Ok(()) };
        self.write_step(Step {
            duration_ns: first.duration_ns + rest.duration_ns,
            optimizer_ns: [first.optimizer_ns, rest.optimizer_ns].into_iter().flatten().reduce(|a, b| a + b),
            data_wait_ns: [first.data_wait_ns, rest.data_wait_ns].into_iter().flatten().reduce(|a, b| a + b),
            device_busy_ns: first.device_busy_ns.zip(rest.device_busy_ns).map(|(a, b)| a + b),
            tokens: [first.tokens, rest.tokens].into_iter().flatten().reduce(Tokens::and),
            peak_bytes: first.peak_bytes.max(rest.peak_bytes),
            passes_peak_bytes: first.passes_peak_bytes.max(rest.passes_peak_bytes),
            optimizer_peak_bytes: first.optimizer_peak_bytes.max(rest.optimizer_peak_bytes),
            peak_reserved_bytes: first.peak_reserved_bytes.max(rest.peak_reserved_bytes),
            allocated_bytes: rest.allocated_bytes,
            reserved_bytes: rest.reserved_bytes,
            device: rest.device,
            ..first
        })
    }

    pub fn optimizer_begin(&mut self) -> Outcome {
        self.step.as_ref().ok_or(NO_STEP)?;
        self.synchronize()?;
        self.restart_peak()?;
        let now_ns = self.now_ns();
        self.step.as_mut().ok_or(NO_STEP)?.optimizer_since_ns = Some(now_ns);
        Ok(())
    }

    pub fn optimizer_end(&mut self) -> Outcome {
        let since_ns = self.step.as_ref().ok_or(NO_STEP)?.optimizer_since_ns;
        let since_ns = since_ns.ok_or(Fault::Misuse("the optimizer has not begun"))?;
        self.synchronize()?;
        let spent_ns = self.now_ns() - since_ns;
        self.restart_peak()?;
        let step = self.step.as_mut().ok_or(NO_STEP)?;
        step.optimizer_since_ns = None;
        *step.optimizer_ns.get_or_insert(0) += spent_ns;
        Ok(())
    }

    pub fn add_data_wait(&mut self, ns: u64) {
        if let Some(step) = &mut self.step {
            *step.data_wait_ns.get_or_insert(0) += ns;
        }
    }

    pub fn add_tokens(&mut self, tokens: Tokens) {
        if let Some(step) = &mut self.step {
            step.tokens = Some(step.tokens.map_or(tokens, |earlier| earlier.and(tokens)));
        }
    }

    pub fn in_optimizer(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.optimizer_since_ns.is_some())
    }

    fn measure_step(&mut self) -> Outcome<Step> {
        self.step.as_ref().ok_or(NO_STEP)?;
        self.synchronize()?;
        let end_ns = self.now_ns();
        let memory = self.read_memory()?;
        let step = self.step.take().ok_or(NO_STEP)?;
        // What is still open was interrupted by an exception.
        self.scopes.clear();
        self.resolve_events()?;
        Ok(Step {
            start_ns: step.start_ns,
            duration_ns: end_ns - step.start_ns,
            optimizer_ns: step.optimizer_ns,
            data_wait_ns: step.data_wait_ns,
            device_busy_ns: self.pace.as_mut().map(Pace::take_busy_ns),
            tokens: step.tokens,
            allocated_bytes: memory.allocated,
            peak_bytes: step.peaks.allocated,
            passes_peak_bytes: step.passes_peak,
            optimizer_peak_bytes: step.optimizer_peak,
            reserved_bytes: memory.reserved,
            peak_reserved_bytes: step.peaks.reserved,
            device: self.device.usage()?,
            ..Step::default()
        })
    }

    fn write_step(&mut self, step: Step) -> Outcome {
        self.record(Record::Step(&step))?;
        self.last_step = Some(step);
        self.flush()
    }
}

//! One capture as statistics.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;

use super::module::Sample;
use super::stats::median;
use super::stats::trend;
use super::timeline::{PassSpans, StepView, spans_of_passes};
use super::{Communication, ModuleProfile, Summary, communication, inner_loss};
use crate::capture::{
    Capture, Error, Header, Job, Module, ModuleKind, Need, OperatorCalls, OutOfMemory, Pass, Step, StepKind,
    Tokens,
};
use crate::job::{Dimension, Layout};

/// Below these changes over a window, a trend does not bear on planning.
const TIME_DRIFT: f64 = 0.10;
const MEMORY_DRIFT: f64 = 0.001;

#[derive(Clone, Debug, PartialEq)]
pub struct RankProfile {
    pub path: PathBuf,
    pub header: Header,
    pub job: Job,
    pub complete: bool,
    pub steps: Vec<Step>,
    /// In the order of their first calls; those never called come last.
    pub modules: Vec<ModuleProfile>,
    /// Micro-batches in a step.
    pub micro_batches: Option<u32>,
    /// The part of a module step before its first measured call and after its last, such as the optimizer's.
    pub outside_passes_ns: Option<f64>,
    /// What the steps spent waiting for samples.
    pub data_wait_ns: Option<Summary>,
    pub communication: Vec<Communication>,
    pub operators: Vec<OperatorCalls>,
    /// What a rehearsal found this rank to need of a device.
    pub need: Option<Need>,
    pub out_of_memory: Option<OutOfMemory>,
}

/// How much a figure that has not settled changed over the window, relative to its median.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Drift {
    pub step_time: Option<f64>,
    pub memory: Option<f64>,
}

impl RankProfile {
    pub fn new(mut capture: Capture) -> Self {
        inner_loss::add(&mut capture);
        // An unfinished step is as cold as the first unless one came before it.
        let is_warm = |step: usize| capture.steps.get(step).map_or(step > 0, |step| step.index > 0);
        let counted_steps: BTreeSet<_> = StepView::counted(&capture).iter().map(|view| view.place).collect();
        let mut samples: BTreeMap<u32, Vec<Sample<'_>>> = BTreeMap::new();
        for (step, call) in &capture.calls {
            let sample = Sample { call, is_warm: is_warm(*step), is_counted: counted_steps.contains(step) };
            samples.entry(call.module).or_default().push(sample);
        }
        let samples_of = |module: &Module| samples.get(&module.id).map_or(&[][..], Vec::as_slice);
        let mut modules: Vec<&Module> = capture.modules.values().collect();
        modules
            .sort_by_key(|module| samples_of(module).first().map_or(u64::MAX, |first| first.call.start_ns));
        let passes = spans_of_passes(&capture);
        let mut profile = Self {
            micro_batches: micro_batches(&capture, &modules),
            outside_passes_ns: outside_passes_ns(&capture, &passes),
            data_wait_ns: data_wait_ns(&capture),
            modules: modules
                .iter()
                .map(|&module| ModuleProfile::new(module.clone(), samples_of(module), counted_steps.len()))
                .collect(),
            communication: communication::summarize(&capture, &passes, &counted_steps, is_warm),
            path: capture.path,
            header: capture.header,
            job: capture.job,
            complete: capture.complete,
            steps: capture.steps,
            operators: capture.operators,
            need: capture.need,
            out_of_memory: capture.out_of_memory,
        };
        if !profile.header.is_timed() {
            profile.forget_times();
        }
        profile
    }

    /// Its capture anew. Statistics drop the single calls, since all ranks' at once could outgrow memory.
    pub fn calls(&self) -> Result<Capture, Error> {
        let mut capture = Capture::read(&self.path)?;
        inner_loss::add(&mut capture);
        Ok(capture)
    }

    /// The tokens of all its settled module steps, and the number of those steps.
    pub fn tokens(&self) -> Option<(Tokens, usize)> {
        let each: Vec<Tokens> =
            self.settled_steps(Some(StepKind::Module)).iter().filter_map(|step| step.tokens).collect();
        Some((each.iter().copied().reduce(Tokens::and)?, each.len()))
    }

    fn forget_times(&mut self) {
        self.outside_passes_ns = None;
        self.data_wait_ns = None;
        for module in &mut self.modules {
            module.forward.ns = None;
            module.backward.ns = None;
            module.recompute.ns = None;
        }
        for step in &mut self.steps {
            step.duration_ns = 0;
            step.optimizer_ns = None;
            step.data_wait_ns = None;
            step.device_busy_ns = None;
        }
    }

    /// The job's layout. A job that names none is data parallel over its ranks, and one whose layers
    /// were seen to run again recomputes.
    pub fn layout(&self) -> Layout {
        let unnamed = || Layout { dp: self.header.world_size.max(1), mbs: 0, ..Layout::default() };
        let mut layout = self.job.layout.clone().unwrap_or_else(unnamed);
        if self.modules.iter().any(|module| module.kind().is_layer() && module.is_recomputed_whole()) {
            layout.set(Dimension::Recompute, 1);
        }
        layout
    }

    pub fn blocks(&self) -> impl Iterator<Item = &ModuleProfile> {
        self.modules.iter().filter(|module| module.is_block())
    }

    pub fn of_kind(&self, kind: ModuleKind) -> impl Iterator<Item = &ModuleProfile> {
        self.modules.iter().filter(move |module| module.kind() == kind)
    }

    /// The steps of one kind, or of both, without the warm-up and skipped ones where there are others.
    pub fn settled_steps(&self, kind: Option<StepKind>) -> Vec<&Step> {
        let mut steps: Vec<&Step> =
            self.steps.iter().filter(|s| kind.is_none_or(|kind| s.kind == kind)).collect();
        let is_settled = |step: &&Step| step.index > 0 && !step.skipped;
        if steps.iter().any(is_settled) {
            steps.retain(is_settled);
        }
        steps
    }

    pub fn step_ns(&self, kind: StepKind) -> Option<Summary> {
        let steps = self.settled_steps(Some(kind));
        Summary::of(steps.iter().map(|step| step.duration_ns as f64)).filter(|_| self.header.is_timed())
    }

    /// The median timed step; without one, the median module step, which synchronizing lengthens.
    pub fn best_step_ns(&self) -> Option<f64> {
        self.step_ns(StepKind::Timed).or_else(|| self.step_ns(StepKind::Module)).map(|ns| ns.median)
    }

    /// An estimate of how long the device idles in a timed step because the host has not yet issued its work.
    /// Waiting for data is not in it.
    pub fn host_wait_ns(&self) -> Option<f64> {
        let module_steps = self.settled_steps(Some(StepKind::Module));
        let busy_ns = median(module_steps.iter().filter_map(|step| Some(step.device_busy_ns? as f64)))?;
        // With only the whole model hooked, one synchronize would stand for a whole pass.
        self.blocks().find(|block| block.forward.calls > 0)?;
        let data_ns = self.data_wait_ns.map_or(0.0, |ns| ns.median);
        Some((self.step_ns(StepKind::Timed)?.median - data_ns - busy_ns).max(0.0))
    }

    pub fn optimizer_ns(&self) -> Option<Summary> {
        Summary::of(self.settled_steps(None).iter().filter_map(|step| Some(step.optimizer_ns? as f64)))
    }

    /// The largest value of one of the steps' counters, once settled.
    pub fn highest(&self, counter: impl Fn(&Step) -> Option<u64>) -> Option<u64> {
        self.settled_steps(None).into_iter().filter_map(counter).max()
    }

    /// The highest allocation in any step, the first included.
    pub fn peak_bytes(&self) -> Option<u64> {
        self.steps.iter().filter_map(|step| step.peak_bytes).max()
    }

    pub fn drift(&self) -> Drift {
        let times = [StepKind::Timed, StepKind::Module].map(|kind| {
            self.settled_steps(Some(kind)).iter().map(|s| s.duration_ns as f64).collect::<Vec<_>>()
        });
        let memory: Vec<f64> =
            self.settled_steps(None).iter().filter_map(|step| Some(step.allocated_bytes? as f64)).collect();
        Drift {
            step_time: times
                .iter()
                .find(|series| !series.is_empty())
                .and_then(|series| trend(series))
                .filter(|change| change.abs() >= TIME_DRIFT),
            memory: trend(&memory).filter(|change| change.abs() >= MEMORY_DRIFT),
        }
    }
}

/// The usual number of calls in a step of the first root, or of the first module where none is a root.
fn micro_batches(capture: &Capture, modules: &[&Module]) -> Option<u32> {
    let first_root = modules.iter().find(|module| module.kind == Some(ModuleKind::Root));
    [first_root, modules.first()].into_iter().flatten().find_map(|counted| {
        let mut counts = vec![0_u32; capture.steps.len()];
        for (step, call) in &capture.calls {
            if let Some(count) =
                counts.get_mut(*step).filter(|_| (call.module, call.pass) == (counted.id, Pass::Forward))
            {
                *count += 1;
            }
        }
        counts.retain(|count| *count > 0);
        counts.sort_unstable();
        counts.get(counts.len().checked_sub(1)? / 2).copied()
    })
}

fn outside_passes_ns(capture: &Capture, passes: &PassSpans) -> Option<f64> {
    median(passes.iter().filter_map(|(&step, span)| {
        let step = capture.steps.get(step).filter(|step| step.index > 0)?;
        Some(step.duration_ns.saturating_sub(span.end - span.start) as f64)
    }))
}

/// In the timed steps where a loader was seen in them, else in the module steps.
fn data_wait_ns(capture: &Capture) -> Option<Summary> {
    let timed = capture.steps.iter().filter(|step| step.kind == StepKind::Timed && step.index > 0);
    let seen = Summary::of(timed.filter_map(|step| Some(step.data_wait_ns? as f64)));
    seen.or_else(|| {
        Summary::of(StepView::settled(capture).iter().filter_map(|view| Some(view.data_wait_ns()? as f64)))
    })
}

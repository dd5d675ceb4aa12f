//! One rank's steps, call by call.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use crate::capture::{Call, Capture, Collective, ModuleKind, Pass, Step, StepKind, Timing};
use serde::Serialize;

/// What happened in one step.
#[derive(Clone, Copy)]
pub struct StepView<'a> {
    pub capture: &'a Capture,
    /// `None` for the step in which the job ended.
    pub step: Option<&'a Step>,
    /// Among the capture's steps, as its records name it.
    pub(super) place: usize,
    calls: &'a [(usize, Call)],
    collectives: &'a [(usize, Collective)],
}

/// Where a step's time went, in nanoseconds. The parts do not overlap.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Breakdown {
    /// Waiting for samples.
    pub data: f64,
    pub forward: f64,
    pub backward: f64,
    pub recompute: f64,
    /// In collectives that no computing hides, waiting for peers included.
    pub communication: f64,
    /// In transfers between stages, which is mostly waiting for the pipeline.
    pub pipeline: f64,
    pub optimizer: f64,
    pub other: f64,
}

impl Breakdown {
    pub fn computing(&self) -> f64 {
        self.forward + self.backward + self.recompute
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().map(|(_, ns)| ns).sum()
    }

    /// With the names that they have in JSON.
    pub fn parts(&self) -> [(&'static str, f64); 8] {
        [
            ("data", self.data),
            ("forward", self.forward),
            ("backward", self.backward),
            ("recompute", self.recompute),
            ("communication", self.communication),
            ("pipeline", self.pipeline),
            ("optimizer", self.optimizer),
            ("other", self.other),
        ]
    }
}

pub fn end_ns(call: &Call) -> u64 {
    call.start_ns.saturating_add(call.duration_ns)
}

/// From the start of a step's first measured call to the end of its last, by the step's place in the capture.
pub(super) type PassSpans = BTreeMap<usize, Range<u64>>;

pub(super) fn spans_of_passes(capture: &Capture) -> PassSpans {
    let mut spans = PassSpans::new();
    for (step, call) in &capture.calls {
        let span = spans.entry(*step).or_insert(call.start_ns..end_ns(call));
        *span = span.start.min(call.start_ns)..span.end.max(end_ns(call));
    }
    spans
}

/// A module's path as people read it.
pub fn module_name(capture: &Capture, module: u32) -> &str {
    capture.modules.get(&module).map_or("<unknown>", |module| &module.path)
}

/// The measured modules that are neither a whole model nor inside another measured module.
pub fn outermost(capture: &Capture) -> HashSet<u32> {
    let called: HashSet<u32> = capture.calls.iter().map(|(_, call)| call.module).collect();
    let parts =
        || capture.modules.values().filter(|m| m.kind != Some(ModuleKind::Root) && called.contains(&m.id));
    let paths: HashSet<&str> = parts().map(|module| module.path.as_str()).collect();
    let is_inside = |path: &str| path.match_indices('.').any(|(dot, _)| paths.contains(&path[..dot]));
    parts().filter(|module| !is_inside(&module.path)).map(|module| module.id).collect()
}

impl<'a> StepView<'a> {
    /// Every step, and last the unfinished one if it has any record.
    pub fn all(capture: &'a Capture) -> impl Iterator<Item = Self> {
        fn of<T>(records: &[(usize, T)], place: usize) -> &[(usize, T)] {
            &records[records.partition_point(|r| r.0 < place)..records.partition_point(|r| r.0 <= place)]
        }
        let view = move |place| Self {
            capture,
            step: capture.steps.get(place),
            place,
            calls: of(&capture.calls, place),
            collectives: of(&capture.collectives, place),
        };
        (0..=capture.steps.len())
            .map(view)
            .filter(|view| view.step.is_some() || !view.calls.is_empty() || !view.collectives.is_empty())
    }

    /// The finished module steps, without the warm-up where there are others.
    pub fn settled(capture: &'a Capture) -> Vec<Self> {
        let mut views: Vec<_> =
            Self::all(capture).filter(|view| view.step.is_some_and(|s| s.kind == StepKind::Module)).collect();
        let is_settled = |view: &Self| view.step.is_some_and(|step| step.index > 0 && !step.skipped);
        if views.iter().any(is_settled) {
            views.retain(is_settled);
        }
        views
    }

    /// The steps over which calls are counted: the settled ones, or the unfinished one where none finished.
    pub(super) fn counted(capture: &'a Capture) -> Vec<Self> {
        let settled = Self::settled(capture);
        if settled.is_empty() {
            Self::all(capture).filter(|view| view.step.is_none()).collect()
        } else {
            settled
        }
    }

    /// The module step of median length. A rehearsal's steps have no length.
    pub fn typical(capture: &'a Capture) -> Option<Self> {
        if !capture.header.is_timed() {
            return None;
        }
        let mut views = Self::settled(capture);
        views.sort_by_key(|view| view.step.map(|step| step.duration_ns));
        views.get(views.len().checked_sub(1)? / 2).copied()
    }

    /// The step that ran out of memory, or else the module step with the highest peak.
    pub fn fullest(capture: &'a Capture) -> Option<Self> {
        let unfinished = Self::all(capture).last().filter(|view| view.step.is_none());
        let highest =
            || Self::settled(capture).into_iter().max_by_key(|view| view.step.map(|s| s.peak_bytes));
        unfinished.filter(|_| capture.out_of_memory.is_some()).or_else(highest).or(unfinished)
    }

    /// In the order in which they ended.
    pub fn calls(&self) -> impl Iterator<Item = &'a Call> + use<'a> {
        self.calls.iter().map(|(_, call)| call)
    }

    pub fn collectives(&self) -> impl Iterator<Item = &'a Collective> + use<'a> {
        self.collectives.iter().map(|(_, collective)| collective)
    }

    pub fn span_ns(&self) -> (u64, u64) {
        match self.step {
            Some(step) => (step.start_ns, step.start_ns.saturating_add(step.duration_ns)),
            None => (
                self.calls().map(|call| call.start_ns).min().unwrap_or(0),
                self.calls().map(end_ns).max().unwrap_or(0),
            ),
        }
    }

    /// The time in a `DataLoader`. For a plain loop without one, it is what passes just before each forward of the model.
    pub fn data_wait_ns(&self) -> Option<u64> {
        let step = self.step?;
        let job = &self.capture.job;
        let is_plain_loop =
            job.trainers.is_none() && job.layout.as_ref().is_some_and(|layout| layout.pp == 1);
        if step.data_wait_ns.is_some() || !is_plain_loop || self.capture.header.timing != Timing::Sync {
            return step.data_wait_ns;
        }
        let root = self.capture.modules.values().find(|module| module.kind == Some(ModuleKind::Root))?.id;
        let collectives =
            self.collectives().map(|one| one.start_ns.saturating_add(one.duration_ns.unwrap_or(0)));
        let mut ends: Vec<u64> = self.calls().map(end_ns).chain(collectives).collect();
        ends.sort_unstable();
        let gap = |call: &Call| {
            let earlier = &ends[..ends.partition_point(|end| *end <= call.start_ns)];
            call.start_ns.saturating_sub(earlier.last().copied().unwrap_or(step.start_ns))
        };
        let forwards = self.calls().filter(|call| call.module == root && call.pass == Pass::Forward);
        forwards.map(gap).reduce(u64::saturating_add)
    }

    pub fn breakdown(&self) -> Breakdown {
        let blocks = outermost(self.capture);
        let (start, end) = self.span_ns();
        let optimizer = self.step.and_then(|step| step.optimizer_ns).unwrap_or(0);
        let (mut passes, mut busy) = ([0.0; 3], Vec::new());
        for call in self.calls().filter(|call| blocks.contains(&call.module) && !call.overlapped) {
            passes[call.pass as usize] += call.duration_ns.saturating_sub(call.recompute_ns) as f64;
            busy.push((call.start_ns, end_ns(call)));
        }
        let in_blocks = covered_ns(&mut busy);
        let mut communication = 0.0;
        let mut transfers = Vec::new();
        for collective in self.collectives() {
            let Some(ns) = collective.duration_ns else { continue };
            let module = collective.module.and_then(|id| self.capture.modules.get(&id));
            match collective.pass.filter(|_| module.is_some_and(|m| m.kind != Some(ModuleKind::Root))) {
                Some(pass) if !collective.asynchronous => {
                    let blocked = (ns as f64).min(passes[pass as usize]);
                    passes[pass as usize] -= blocked;
                    communication += blocked;
                }
                // The optimizer ends the step, and its own collectives are in its time.
                _ => {
                    let until = collective.start_ns.saturating_add(ns).min(end.saturating_sub(optimizer));
                    let spans = if collective.peer.is_some() { &mut transfers } else { &mut busy };
                    spans.push((collective.start_ns, until));
                }
            }
        }
        let with_collectives = covered_ns(&mut busy);
        communication += (with_collectives - in_blocks) as f64;
        busy.extend(transfers);
        let pipeline = (covered_ns(&mut busy) - with_collectives) as f64;
        let [forward, backward, recompute] =
            [Pass::Forward, Pass::Backward, Pass::Recompute].map(|p| passes[p as usize]);
        let parts = Breakdown {
            forward,
            backward,
            recompute,
            communication,
            optimizer: optimizer as f64,
            pipeline,
            ..Breakdown::default()
        };
        let rest = ((end - start) as f64 - parts.total()).max(0.0);
        let data = (self.data_wait_ns().unwrap_or(0) as f64).min(rest);
        Breakdown { data, other: rest - data, ..parts }
    }
}

/// The length of the union of the spans.
fn covered_ns(spans: &mut [(u64, u64)]) -> u64 {
    spans.sort_unstable();
    let (mut total, mut reached) = (0, 0);
    for &(start, end) in spans.iter() {
        total += end.saturating_sub(start.max(reached));
        reached = reached.max(end);
    }
    total
}

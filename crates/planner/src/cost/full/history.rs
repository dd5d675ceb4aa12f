//! Which layouts have run, and what that settles without a formula.

use std::collections::HashMap;

use profile_agent_core::job::{Dimension, Layout, Workload};
use profile_agent_core::trainers::Relation;

use crate::cost::{Basis, BlockProfile, BlockSet, BlockShape, MeasuredRun};
use crate::cost::{Ground, RestsOn};

#[derive(Clone, Debug)]
pub(super) struct History {
    /// By the layout in its usual form.
    runs: HashMap<Layout, Vec<MeasuredRun>>,
    /// The real runs that finished.
    finished: Vec<FinishedRun>,
    /// The runs that ran out of memory, each with its layout in the usual form.
    failed: Vec<MeasuredRun>,
    /// The shapes whose blocks were timed, and those at which one block alone ran out of memory.
    profiled: Vec<BlockShape>,
    too_large: Vec<BlockShape>,
}

#[derive(Clone, Debug)]
struct FinishedRun {
    /// It tells the models of a table apart, and stays the same when one is cut down.
    hidden_size: Option<u32>,
    layout: Layout,
}

/// What the runs of one layout showed.
#[derive(Clone, Debug, Default)]
pub(super) struct LayoutRecord {
    pub step_ns: Option<f64>,
    stage_memory_bytes: Vec<(u32, f64)>,
    pub outside_bytes: Option<f64>,
    pub ran_within_bytes: Option<f64>,
    pub failed_within_bytes: Option<f64>,
    pub is_rehearsed: bool,
    pub rests_on: RestsOn,
}

impl LayoutRecord {
    /// The highest peak that any run had on a stage.
    pub fn peak_bytes(&self, stage: u32) -> Option<f64> {
        let peaks = self.stage_memory_bytes.iter().filter(|(own, _)| *own == stage);
        peaks.map(|(_, bytes)| *bytes).reduce(f64::max)
    }
}

fn is_run_of(run: &MeasuredRun, job: &Workload) -> bool {
    run.workload.relation_to(job, Some(&run.layout)) == Relation::SameJob
}

/// `layout` is `other`, but for larger micro-batches or fewer ways of saving memory.
fn needs_no_less(layout: &Layout, other: &Layout) -> bool {
    let is_no_leaner = |&dimension: &Dimension| match dimension {
        Dimension::Mbs => layout.mbs >= other.mbs,
        Dimension::Recompute => layout.recompute.layers_of(u32::MAX) <= other.recompute.layers_of(u32::MAX),
        _ if dimension.divides_the_job() => layout.get(dimension) == other.get(dimension),
        _ => layout.get(dimension) <= other.get(dimension),
    };
    layout.num_layer_list == other.num_layer_list && Dimension::ALL.iter().all(is_no_leaner)
}

/// The least memory that a finished run shows to be enough: its limit, or its need where every stage was measured.
fn enough_bytes(run: &MeasuredRun, usual_outside_bytes: f64) -> Option<f64> {
    let peak = run.stage_memory_bytes.iter().map(|(_, bytes)| *bytes).fold(0.0, f64::max);
    let has_every_stage = run.stage_memory_bytes.len() == run.layout.pp as usize;
    let needed = has_every_stage.then(|| peak + run.outside_bytes.unwrap_or(usual_outside_bytes));
    needed.into_iter().chain(run.limit_bytes.map(|limit| limit.max(peak))).reduce(f64::min)
}

impl History {
    pub fn new<'a>(all: impl Iterator<Item = &'a MeasuredRun>, profile: &BlockProfile) -> Self {
        let shapes = |wanted: fn(&BlockSet) -> bool| {
            profile.sets.iter().filter(|set| wanted(set)).map(|set| set.shape).collect()
        };
        let mut history = Self {
            runs: HashMap::new(),
            finished: Vec::new(),
            failed: Vec::new(),
            profiled: shapes(BlockSet::is_timed),
            too_large: shapes(|set| set.out_of_memory),
        };
        for run in all {
            // A run's switches are among its job's flags, and are compared there.
            let layout = run.workload.usual_form(&run.layout).without_switches();
            if run.out_of_memory {
                history.failed.push(MeasuredRun { layout: layout.clone(), ..run.clone() });
            }
            if run.has_measurements() {
                let hidden_size = run.workload.model.hidden_size;
                history.finished.push(FinishedRun { hidden_size, layout: run.layout.clone() });
            }
            history.runs.entry(layout).or_default().push(run.clone());
        }
        history
    }

    /// Keeps what the runs showed of memory alone, for a plan that is for another device than theirs.
    pub fn forget_times(&mut self) {
        self.finished.clear();
        self.profiled.clear();
        for run in self.runs.values_mut().flatten() {
            run.step_ns = None;
        }
    }

    pub fn shapes(&self) -> impl Iterator<Item = BlockShape> {
        self.profiled.iter().copied().chain(self.finished.iter().map(|run| BlockShape::of(&run.layout)))
    }

    pub fn layouts_finished(&self) -> Vec<Layout> {
        self.finished.iter().map(|run| run.layout.clone()).collect()
    }

    /// The runs of this job, whatever their layouts.
    pub fn layouts_run(&self, workload: &Workload) -> Vec<Layout> {
        let mut layouts = Vec::new();
        for (layout, runs) in &self.runs {
            for run in runs {
                let switches = run.layout.switches.clone();
                if !switches.is_empty() || is_run_of(run, workload) {
                    layouts.push(Layout { switches, ..layout.clone() });
                }
            }
        }
        layouts.sort();
        layouts.dedup();
        layouts
    }

    /// `usual_outside_bytes` counts for a run that did not measure its own.
    pub fn record(&self, workload: &Workload, layout: &Layout, usual_outside_bytes: f64) -> LayoutRecord {
        let shape = BlockShape::of(layout);
        let is_no_larger = |large: &BlockShape| {
            large.mbs() <= shape.mbs() && *large == shape.with(Dimension::Mbs, large.mbs())
        };
        let block_failed = self.too_large.iter().any(is_no_larger).then_some(f64::INFINITY);
        if self.runs.is_empty() {
            return LayoutRecord { failed_within_bytes: block_failed, ..LayoutRecord::default() };
        }
        let layout = &workload.usual_form(layout).without_switches();
        let is_of_job = |run: &&MeasuredRun| is_run_of(run, workload);
        let failed = self.failed.iter().filter(|run| needs_no_less(layout, &run.layout)).filter(is_of_job);
        let failed_limits = failed.map(|run| run.limit_bytes.unwrap_or(f64::INFINITY));

        let own =
            self.runs.get(layout).into_iter().flatten().filter(|run| !run.out_of_memory).filter(is_of_job);
        let own: Vec<&MeasuredRun> = own.collect();
        let on = |ground: Ground| own.iter().copied().filter(move |run| run.ground == ground);
        let best_ground = |shows: &dyn Fn(&MeasuredRun) -> bool| {
            own.iter().filter(|run| shows(run)).map(|run| run.ground).max().unwrap_or_default()
        };

        // A trial's figures overrule a solo run's, and those a rehearsal's.
        let mut stage_memory_bytes = Vec::new();
        let mut memory_ground = Ground::Trial;
        for stage in 0..layout.pp {
            let ground = best_ground(&|run| run.stage_memory_bytes.iter().any(|(own, _)| *own == stage));
            let peaks = on(ground).flat_map(|run| &run.stage_memory_bytes);
            stage_memory_bytes.extend(peaks.filter(|(own, _)| *own == stage));
            memory_ground = memory_ground.min(ground);
        }
        let with_peaks = on(best_ground(&|run| !run.stage_memory_bytes.is_empty()));
        let time_ground = best_ground(&|run| run.step_ns.is_some());
        let mut times: Vec<f64> = on(time_ground).filter_map(|run| run.step_ns).collect();
        times.sort_by(f64::total_cmp);
        LayoutRecord {
            // It is the lower median, since disturbances slow a run and never speed it up.
            step_ns: times.get(times.len().saturating_sub(1) / 2).copied(),
            stage_memory_bytes,
            outside_bytes: with_peaks.filter_map(|run| run.outside_bytes).reduce(f64::max),
            // Only a trial is known to fit, so its failure overrules any rehearsal.
            ran_within_bytes: on(Ground::Trial)
                .filter_map(|run| enough_bytes(run, usual_outside_bytes))
                .reduce(f64::min),
            failed_within_bytes: failed_limits.chain(block_failed).reduce(f64::max),
            is_rehearsed: own.iter().any(|run| run.ground != Ground::Trial),
            rests_on: RestsOn { starts: best_ground(&|_| true), memory: memory_ground, time: time_ground },
        }
    }

    /// For a layout that has not been timed.
    pub fn basis(&self, workload: &Workload, layout: &Layout) -> Basis {
        let of_this_model = self.finished.iter().filter(|run| run.hidden_size == workload.model.hidden_size);
        let runs: Vec<&Layout> = of_this_model.map(|run| &run.layout).collect();
        for &dimension in Dimension::ALL {
            let mut measured: Vec<u32> = runs.iter().map(|run| run.get(dimension)).collect();
            if BlockShape::has(dimension) {
                measured.extend(self.profiled.iter().map(|shape| shape.get(dimension)));
            } else if runs.is_empty() {
                // A profile of blocks alone serves any arrangement of them.
                continue;
            }
            let value = layout.get(dimension);
            if !(measured.iter().any(|low| *low <= value) && measured.iter().any(|high| *high >= value)) {
                return Basis::Extrapolated;
            }
        }
        Basis::Interpolated
    }
}

//! Which layouts have run, and what that settles without a formula.

use std::collections::HashMap;

use profile_agent_core::job::{Dimension, Layout, ModelSizes, Workload};

use super::architecture::Options;
use crate::cost::{Basis, BlockProfile, BlockShape, MeasuredRun};

#[derive(Clone, Debug)]
pub(super) struct History {
    /// By the layout in its usual form.
    runs: HashMap<Layout, Vec<MeasuredRun>>,
    /// The runs that finished.
    finished: Vec<(Option<u32>, Layout)>,
    /// The runs that ran out of memory, each with its layout in the usual form.
    failed: Vec<MeasuredRun>,
    profiled: Vec<BlockShape>,
    too_large: Vec<BlockShape>,
}

/// What the runs of one layout showed.
#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    pub step_ns: Option<f64>,
    pub stage_memory_bytes: Vec<(u32, f64)>,
    pub ran_within_bytes: Option<f64>,
    pub failed_within_bytes: Option<f64>,
    pub is_rehearsed: bool,
}

/// The same model, batch and options. The vocabulary may be padded differently.
fn same_job(a: &Workload, b: &Workload) -> bool {
    let model = |workload: &Workload| ModelSizes { name: None, vocab_size: None, ..workload.model.clone() };
    let vocabulary = |workload: &Workload| f64::from(workload.model.vocab_size.unwrap_or(0));
    let node = |workload: &Workload| workload.cluster.devices_per_node.min(workload.cluster.devices);
    (a.global_batch_size, node(a), model(a)) == (b.global_batch_size, node(b), model(b))
        && (vocabulary(a) - vocabulary(b)).abs() <= 2048.0
        && Options::of(a) == Options::of(b)
}

/// `layout` is `other`, but for larger micro-batches or fewer ways of saving memory.
fn needs_no_less(layout: &Layout, other: &Layout) -> bool {
    let recomputed = |layout: &Layout| layout.recompute.layers_of(u32::MAX);
    layout.divides_like(other)
        && layout.mbs >= other.mbs
        && layout.dist_opt <= other.dist_opt
        && layout.recompute.is_selective() <= other.recompute.is_selective()
        && recomputed(layout) <= recomputed(other)
        && layout.num_layer_list == other.num_layer_list
}

impl History {
    pub fn new<'a>(all: impl Iterator<Item = &'a MeasuredRun>, profile: &BlockProfile) -> Self {
        let shapes = |failed| {
            profile.sets.iter().filter(|set| set.out_of_memory == failed).map(|set| set.shape).collect()
        };
        let mut history = Self {
            runs: HashMap::new(),
            finished: Vec::new(),
            failed: Vec::new(),
            profiled: shapes(false),
            too_large: shapes(true),
        };
        for run in all {
            history.runs.entry(run.workload.usual_form(&run.layout)).or_default().push(run.clone());
            if run.out_of_memory {
                history
                    .failed
                    .push(MeasuredRun { layout: run.workload.usual_form(&run.layout), ..run.clone() });
            }
            if run.step_ns.is_some() || !run.stage_memory_bytes.is_empty() {
                history.finished.push((run.workload.model.hidden_size, run.layout.clone()));
            }
        }
        history
    }

    pub fn shapes(&self) -> impl Iterator<Item = BlockShape> {
        self.profiled.iter().copied().chain(self.finished.iter().map(|(_, layout)| BlockShape::of(layout)))
    }

    pub fn layouts_finished(&self) -> Vec<Layout> {
        self.finished.iter().map(|(_, layout)| layout.clone()).collect()
    }

    /// The runs of this job, whatever their layouts.
    pub fn layouts_run(&self, workload: &Workload) -> Vec<Layout> {
        let ran = |run: &MeasuredRun| {
            run.workload.cluster.devices == workload.cluster.devices && same_job(&run.workload, workload)
        };
        let mut layouts: Vec<_> = self
            .runs
            .iter()
            .filter(|(_, runs)| runs.iter().any(ran))
            .map(|(layout, _)| layout.clone())
            .collect();
        layouts.sort();
        layouts
    }

    pub fn record(&self, workload: &Workload, layout: &Layout, outside_bytes: f64) -> Record {
        let shape = BlockShape::of(layout);
        let block_failed = self
            .too_large
            .iter()
            .any(|&large| large.mbs() <= shape.mbs() && large == shape.with(Dimension::Mbs, large.mbs()));
        let mut record =
            Record { failed_within_bytes: block_failed.then_some(f64::INFINITY), ..Record::default() };
        if self.runs.is_empty() {
            return record;
        }
        let layout = &workload.usual_form(layout);
        let failed = self.failed.iter().filter(|run| needs_no_less(layout, &run.layout));
        let limits = failed
            .filter(|run| same_job(&run.workload, workload))
            .map(|run| run.limit_bytes.unwrap_or(f64::INFINITY));
        record.failed_within_bytes = limits.chain(record.failed_within_bytes).reduce(f64::max);
        let runs = self.runs.get(layout).into_iter().flatten();
        let mut times = Vec::new();
        for run in runs.filter(|run| !run.out_of_memory && same_job(&run.workload, workload)) {
            times.extend(run.step_ns);
            record.is_rehearsed |= run.is_rehearsal;
            record.stage_memory_bytes.extend(&run.stage_memory_bytes);
            // A run that was measured on every stage shows what it needs, and any run what is enough.
            let peak = run.stage_memory_bytes.iter().map(|peak| peak.1).fold(0.0, f64::max);
            let needed = (run.stage_memory_bytes.len() == layout.pp as usize)
                .then(|| peak + run.outside_bytes.unwrap_or(outside_bytes));
            let enough = [needed, run.limit_bytes.map(|limit| limit.max(peak)), record.ran_within_bytes];
            record.ran_within_bytes = enough.into_iter().flatten().reduce(f64::min);
        }
        // The lower median: disturbances slow a run, and never speed it up.
        times.sort_by(f64::total_cmp);
        record.step_ns = times.get(times.len().saturating_sub(1) / 2).copied();
        record
    }

    /// For a layout that has not been timed.
    pub fn basis(&self, workload: &Workload, layout: &Layout) -> Basis {
        let of_this_model = self.finished.iter().filter(|(hidden, _)| *hidden == workload.model.hidden_size);
        let runs: Vec<&Layout> = of_this_model.map(|(_, run)| run).collect();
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

//! One planning problem: the job, the evidence about it, and the memory that it may use.

mod job;
mod limit;
mod measured;
mod rehearsed;
mod sources;

use profile_agent_core::job::{Cluster, Illegal, Layout, ModelSizes, Switches, Workload};
use profile_agent_core::trainers::Relation;

use crate::cost::{self, Evidence, MeasuredRun, Refusal};
use crate::note::Note;
use crate::search::cut_down::{SmallRun, cut_down};
use measured::Measured;
pub use sources::{CostModelKind, FoundOperators, JobOrigin, OperatorSource, ScriptJob, Sources, Stated};

#[derive(Clone, Debug)]
pub struct Problem {
    pub workload: Workload,
    pub evidence: Evidence,
    pub limit_bytes: f64,
    /// Neither the user nor a run has told the device's memory.
    pub assumes_limit: bool,
    pub cost_model: CostModelKind,
    /// Only a launch script, and not a job made from a configuration.
    pub script: Option<ScriptJob>,
    /// The length of the whole training, where the user states it.
    pub train_tokens: Option<f64>,
    /// Names the model in titles and file names.
    pub label: String,
    pub notes: Vec<Note>,
}

impl Problem {
    pub fn new(sources: &Sources) -> Result<Self, Refusal> {
        let measured = Measured::of(sources)?;
        if sources.stated.cost_model == CostModelKind::Tinker && !measured.evidence.profile.has_times() {
            return Err(Refusal::Unknown(
                "the tinker cost model needs a timed profile with an embedding, layers and an output layer, \
                 from the first and the last stage"
                    .to_owned(),
            ));
        }
        let mut notes = sources.notes.clone();
        let workload = job::planned_job(sources, &measured, &mut notes)?;
        Self::assemble(sources, workload, measured, notes)
    }

    /// The problem of a job that is known whole, as a row of a table is.
    pub fn of_job(sources: &Sources, workload: Workload) -> Result<Self, Refusal> {
        Self::assemble(sources, workload, Measured::of(sources)?, sources.notes.clone())
    }

    fn assemble(
        sources: &Sources,
        workload: Workload,
        measured: Measured,
        mut notes: Vec<Note>,
    ) -> Result<Self, Refusal> {
        let profiled = job::profiled_job(&workload, &measured);
        let mut evidence = measured.evidence;
        evidence.profiled.get_or_insert(profiled);
        if sources.stated.cost_model == CostModelKind::Tinker {
            // That model has no formula for a time, and would take a rehearsed block to cost none.
            evidence.profile.sets.retain(|set| set.is_timed() || set.out_of_memory);
        }
        if let Some(script) = &sources.script {
            measured::merge_script_flags(&mut evidence, script);
        }
        evidence.runs.extend(sources.table_with_limits());
        evidence.hccl_buffer_bytes = measured::hccl_buffer_bytes(sources);
        if let Some(database) = &sources.operators {
            notes.push(look_up_operators(database.as_ref(), sources, &workload, &mut evidence)?);
        }
        notes.extend(measured::choose_hardware(sources, &mut evidence));
        if sources.captures.iter().any(|run| run.sharding().is_some()) {
            notes.push(Note::FsdpUnpriced);
        }
        rehearsed::time_solo_runs(&mut evidence);
        notes.extend(evidence.assumed_links(workload.cluster).into_iter().map(Note::LinksAssumed));
        let script_name = sources.script.as_ref().and_then(|script| script.name.clone());
        Ok(Self {
            label: workload.model.name.clone().or(script_name).unwrap_or_default(),
            workload,
            evidence,
            limit_bytes: sources.memory_limit_bytes(),
            assumes_limit: sources.known_limit_bytes().is_none(),
            cost_model: sources.stated.cost_model,
            script: sources.script.clone().filter(|job| job.origin == JobOrigin::Script),
            train_tokens: sources.stated.train_tokens,
            notes,
        })
    }

    /// Whether the plan keeps the script's devices and sequence length, with which its own layout presumably runs.
    pub fn is_as_scripted(&self) -> bool {
        self.script.as_ref().is_some_and(|script| {
            script.devices().is_none_or(|devices| devices == self.workload.cluster.devices)
                && script.model.seq_length.is_none_or(|length| Some(length) == self.workload.model.seq_length)
        })
    }

    /// Records that a job, whole or cut down, ran out of memory in this layout, where no capture says so.
    pub fn add_out_of_memory(&mut self, job: Workload, layout: Layout) {
        let run = MeasuredRun::new(job.under_switches(&layout).into_owned(), layout);
        self.evidence.runs.push(MeasuredRun {
            out_of_memory: true,
            limit_bytes: Some(self.limit_bytes),
            ..run
        });
    }

    /// Says that the captures ran this very script, on the devices that the plan is for. Where they and
    /// the script's flags differ, the trainer has its own defaults, so the captures are right.
    /// `trials` are the layouts that the script was run in, with their switches.
    pub fn adopt_captured_sizes(&mut self, trials: &[Layout]) {
        let Self { workload, evidence, notes, .. } = self;
        evidence.planned_device = None;
        notes.retain(|note| !matches!(note, Note::TimesScaled { .. }));
        if let Some(profiled) = &evidence.profiled
            && profiled.model.relation_to(&workload.model) != Relation::Scaled
        {
            workload.model =
                ModelSizes { num_layers: workload.model.num_layers, ..profiled.model.or(&workload.model) };
            notes.retain(|note| !matches!(note, Note::SizeDiffers { .. }));
        }
        let size = |job: &Workload| (job.cluster.devices, job.global_batch_size, job.model.num_layers);
        for run in &mut evidence.runs {
            let has_same_blocks = run.workload.model.relation_to(&workload.model) >= Relation::SameBlocks;
            if has_same_blocks && size(&run.workload) == size(workload) {
                run.layout.switches = switches_of(run, workload, trials);
                run.workload = workload.under_switches(&run.layout).into_owned();
            }
        }
    }

    /// `devices` of this job's cluster, in whole nodes where they are more than one.
    pub fn room(&self, devices: u32) -> Cluster {
        let width = self.workload.cluster.devices_per_node.min(devices);
        Cluster { devices: devices / width * width, devices_per_node: width }
    }

    /// The run within `room` that stands for `layout`.
    pub fn cut_down(&self, layout: &Layout, room: Cluster) -> Result<SmallRun, Illegal> {
        let least_tp = self.script.as_ref().and_then(|script| script.least_tp_to_cut_vocabulary);
        cut_down(&self.workload, layout, room, |tp| least_tp.is_some_and(|least| tp >= least))
    }
}

/// A capture has its flags, and not what was changed. Of the trials with its sizes, it is the one most like it.
fn switches_of(run: &MeasuredRun, job: &Workload, trials: &[Layout]) -> Switches {
    let sizes = job.usual_form(&run.layout);
    let alike = trials.iter().filter(|trial| job.usual_form(trial).without_switches() == sizes);
    let differences =
        |trial: &&Layout| job.under_switches(trial).arguments.differences(&run.workload.arguments).len();
    alike.min_by_key(differences).map(|trial| trial.switches.clone()).unwrap_or_default()
}

/// Gives the evidence the times that any layout of `workload` needs.
fn look_up_operators(
    database: &dyn OperatorSource,
    sources: &Sources,
    workload: &Workload,
    evidence: &mut Evidence,
) -> Result<Note, Refusal> {
    if sources.stated.cost_model == CostModelKind::Tinker {
        return Err(Refusal::Unknown("the tinker cost model takes no --db".to_owned()));
    }
    // A script's hints are too weak to pass over a database that the user names.
    let captured = cost::captured_hardware(sources.captures).map(|hardware| hardware.kind());
    let kind = captured.or(sources.stated.device.as_ref().map(|device| device.kind));
    let kernels = cost::kernels_needed(workload, evidence);
    let found = database.look_up(kernels, workload.model.dtype.as_deref(), kind).map_err(Refusal::Unknown)?;
    evidence.operators = found.times;
    if evidence.operators.is_empty() {
        return Ok(Note::OperatorsUnused { database: database.name() });
    }
    let measured = evidence.operators.values().filter(|time| time.is_measured).count();
    Ok(Note::OperatorsUsed { database: database.name(), device: found.device, measured })
}

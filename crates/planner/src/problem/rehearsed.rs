//! What rehearsals and solo runs of a job's own script add to its problem.

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::Run;
use profile_agent_core::trainers::Relation;

use super::Problem;
use crate::cost::{self, Evidence, Ground, MeasuredRun};
use crate::note::Note;

impl Problem {
    /// Adds the run of a script that was written for `job` in `layout`. A capture has only its flags, so the
    /// caller's word on what was asked for goes first.
    pub fn add_rehearsal(&mut self, run: &Run, job: &Workload, layout: &Layout) {
        let shown = cost::evidence(std::slice::from_ref(run));
        if shown.runs.iter().any(|run| run.ground == Ground::Solo) && !self.evidence.has_times() {
            self.adopt_device(&shown);
        }
        let model = self.workload.model.clone();
        let job = Workload { model, ..job.clone() }.under_switches(layout).into_owned();
        let as_asked =
            |run: MeasuredRun| MeasuredRun { workload: job.clone(), layout: layout.clone(), ..run };
        self.evidence.runs.extend(shown.runs.into_iter().map(as_asked));
        time_solo_runs(&mut self.evidence);

        // Blocks are set against the formulas of one job, which has the script's own switches.
        let profile = &mut self.evidence.profile;
        let is_of_profiled_job = self.evidence.profiled.as_ref().is_none_or(|profiled| {
            profile.sets.is_empty() || profiled.model.relation_to(&job.model) >= Relation::SameBlocks
        });
        let mut sets = shown.profile.sets;
        sets.retain(|set| profile.find(set.shape).is_none());
        if layout.switches.is_empty() && is_of_profiled_job && !sets.is_empty() {
            if profile.sets.is_empty() {
                self.evidence.profiled = Some(self.workload.clone());
            }
            profile.sets.extend(sets);
        }
    }

    /// Takes the vocabulary from a run of the script, where it was only assumed.
    pub fn adopt_vocabulary(&mut self, run: &Run) {
        let sizes = run.representative_rank().job.sizes();
        if self.assumes_vocabulary() && sizes.vocab_size.is_some() {
            self.workload.model.vocab_size = sizes.vocab_size;
            self.workload.model.vocab_multiple = sizes.vocab_multiple;
            self.notes.retain(|note| !matches!(note, Note::VocabularyAssumed(_)));
        }
    }

    pub fn assumes_vocabulary(&self) -> bool {
        self.notes.iter().any(|note| matches!(note, Note::VocabularyAssumed(_)))
    }

    /// A solo run's times are those of the device that it ran on.
    fn adopt_device(&mut self, shown: &Evidence) {
        if self.evidence.hardware.kind() != shown.hardware.kind() || self.evidence.device().is_none() {
            self.evidence.hardware = shown.hardware.clone();
            self.notes.retain(|note| !matches!(note, Note::DeviceAssumed(_)));
        }
    }

    /// Where a layout was both rehearsed and run, what the run needed beyond the rehearsal's peak replaces what
    /// every rehearsal assumed for that.
    pub(crate) fn use_measured_margin(&mut self) {
        if self.evidence.hardware.kind() != DeviceKind::Npu {
            return;
        }
        let runs = &mut self.evidence.runs;
        let on = |ground: Ground| runs.iter().filter(move |run| run.ground == ground && !run.out_of_memory);
        let pairs = on(Ground::Rehearsal).flat_map(|rehearsal| {
            on(Ground::Trial).filter_map(move |trial| MarginCheck::of(rehearsal, trial))
        });
        let Some(check) = pairs.max_by(|a, b| a.shift_bytes().total_cmp(&b.shift_bytes())) else { return };
        for run in runs.iter_mut().filter(|run| run.ground == Ground::Rehearsal) {
            run.outside_bytes = run.outside_bytes.map(|bytes| (bytes + check.shift_bytes()).max(0.0));
        }
        self.notes.push(Note::RehearsalChecked {
            rehearsed_bytes: check.rehearsed_bytes,
            measured_bytes: check.measured_bytes,
            assumed_margin_bytes: check.assumed_margin_bytes,
            measured_margin_bytes: check.measured_margin_bytes,
            layout: check.layout,
        });
    }
}

/// One layout's rehearsal beside its trial, on the fullest stage that both have.
struct MarginCheck {
    layout: Layout,
    rehearsed_bytes: f64,
    measured_bytes: f64,
    /// What is needed beyond the rehearsed peak.
    assumed_margin_bytes: f64,
    /// `None` where the trial did not show what lay outside its allocator.
    measured_margin_bytes: Option<f64>,
}

impl MarginCheck {
    fn of(rehearsal: &MeasuredRun, trial: &MeasuredRun) -> Option<Self> {
        let layout = trial.workload.usual_form(&trial.layout).without_switches();
        let is_same_layout = layout == rehearsal.workload.usual_form(&rehearsal.layout).without_switches();
        if !is_same_layout
            || trial.workload.relation_to(&rehearsal.workload, Some(&layout)) != Relation::SameJob
        {
            return None;
        }
        let on_both = trial.stage_memory_bytes.iter().filter_map(|(stage, measured)| {
            let (_, rehearsed) = rehearsal.stage_memory_bytes.iter().find(|(own, _)| own == stage)?;
            Some((*rehearsed, *measured))
        });
        let (rehearsed_bytes, measured_bytes) = on_both.max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Self {
            layout,
            rehearsed_bytes,
            measured_bytes,
            assumed_margin_bytes: rehearsal.outside_bytes?,
            measured_margin_bytes: trial
                .outside_bytes
                .map(|outside| measured_bytes + outside - rehearsed_bytes),
        })
    }

    fn shift_bytes(&self) -> f64 {
        let at_least = (self.measured_bytes - self.rehearsed_bytes).max(0.0);
        self.measured_margin_bytes.map_or(at_least, |measured| measured - self.assumed_margin_bytes)
    }
}

/// Gives each solo run the whole job's step. Its exchanges can be priced only once the links are known.
pub(super) fn time_solo_runs(evidence: &mut Evidence) {
    for run in &mut evidence.runs {
        if let Some(solo) = &run.solo {
            run.step_ns = Some(cost::solo_step_ns(solo, &evidence.profile.links, &evidence.hardware));
        }
    }
}

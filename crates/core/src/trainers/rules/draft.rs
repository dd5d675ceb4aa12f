//! A job on its way to a new layout: the original's flags, with the rules' edits laid over them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::change::Change;
use super::original::Original;
use super::placement::Placement;
use crate::job::{Dimension, Layout, Trainers, Workload};
use crate::trainers::stages::Stages;
use crate::trainers::table::{Flag, flag};

pub struct Draft<'a> {
    pub(super) original: &'a Original<'a>,
    pub(super) layout: Layout,
    /// The tensor-parallel size of the experts.
    pub(super) expert_tp: u32,
    pub(super) is_expert_tp_asked_for: bool,
    pub(super) placement: Rc<Placement>,
    pub(super) changes: Vec<Change>,
    /// The flag is harmless without tensor parallelism, and stays for a user who asks for it.
    pub(super) passes_sequence_parallel: bool,
    /// A flag's new value, or None where it goes. The flags of [`stating_flag`] and of the stages are not here.
    pub(super) edits: BTreeMap<Flag, Option<String>>,
    /// The flags that the layout's switches add.
    pub(super) added: Vec<Flag>,
}

/// What a draft's job has that its layout does not tell. Drafts with the same key can be priced as one job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobKey {
    edits: Vec<(Flag, Option<String>)>,
    /// The stages, the chunks' lengths and the no-op layers, unless the chunks are plain.
    stages: Option<(u32, Vec<u32>, Vec<u32>)>,
}

/// The flag that states a dimension by itself.
pub fn stating_flag(dimension: Dimension) -> Option<Flag> {
    match dimension {
        Dimension::Tp => Some(flag::TENSOR_MODEL_PARALLEL_SIZE),
        Dimension::Sp => Some(flag::SEQUENCE_PARALLEL),
        Dimension::Cp => Some(flag::CONTEXT_PARALLEL_SIZE),
        Dimension::Ep => Some(flag::EXPERT_MODEL_PARALLEL_SIZE),
        Dimension::Pp => Some(flag::PIPELINE_MODEL_PARALLEL_SIZE),
        Dimension::Mbs => Some(flag::MICRO_BATCH_SIZE),
        Dimension::DistOpt => Some(flag::USE_DISTRIBUTED_OPTIMIZER),
        // The experts' size follows tp where its flag is left out, so the rules decide when to write it.
        Dimension::Etp => None,
        Dimension::Vpp | Dimension::Dp | Dimension::Recompute | Dimension::SelectiveRecompute => None,
    }
}

impl<'a> Draft<'a> {
    pub(super) fn new(
        original: &'a Original<'a>,
        mut layout: Layout,
        passes_sequence_parallel: bool,
        placement: Rc<Placement>,
    ) -> Self {
        if placement.stages.layers.is_some() {
            layout.num_layer_list = placement.stages.real_layers_by_stage();
        }
        // A dense model has no experts to shard, whatever is asked.
        let has_experts = original.job.model.num_experts.is_some() || layout.ep > 1;
        layout.etp = layout.etp.filter(|_| has_experts);
        let mut draft = Self {
            original,
            expert_tp: original.job.expert_tp(&layout),
            is_expert_tp_asked_for: layout.etp.is_some(),
            layout,
            changes: Vec::new(),
            placement,
            passes_sequence_parallel,
            edits: BTreeMap::new(),
            added: Vec::new(),
        };
        if has_experts {
            draft.state_expert_tp();
        }
        draft
    }

    /// The layout states the experts' size unless it only follows `tp`, so that it settles to itself.
    fn state_expert_tp(&mut self) {
        if self.expert_tp != self.own_expert_tp() {
            self.state(flag::EXPERT_TENSOR_PARALLEL_SIZE, self.expert_tp);
        }
        let follows_tp = self.expert_tp == self.layout.tp && !self.has(flag::EXPERT_TENSOR_PARALLEL_SIZE);
        self.layout.etp = (!follows_tp).then_some(self.expert_tp);
    }

    /// The size that the job's own flags give the experts under this layout's `tp`.
    pub(super) fn own_expert_tp(&self) -> u32 {
        self.job().arguments.expert_tp().unwrap_or(self.layout.tp)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether a search may offer the layout: it surely starts, and trains the same model with the same routing.
    pub fn may_be_offered(&self) -> bool {
        !self.all_changes().any(Change::needs_consent)
    }

    /// Whether the layout trains the same model with the same routing, if it starts.
    pub fn keeps_the_training(&self) -> bool {
        !self.all_changes().any(|change| matches!(change, Change::Model(_) | Change::Routing(_)))
    }

    /// Whether the stages are those of DualPipeV.
    pub fn is_folded(&self) -> bool {
        self.stages().is_folded
    }

    /// The no-op layers among the stages.
    pub fn noop_layers(&self) -> u32 {
        self.stages().noop.len() as u32
    }

    pub fn job_key(&self) -> JobKey {
        let is_told =
            |flag: Flag| flag == flag::RECOMPUTE_NUM_LAYERS && self.is(flag::RECOMPUTE_METHOD, "block");
        let edits = self.edits.iter().filter(|(flag, _)| !is_told(**flag));
        let Stages { pp, vpp, chunks, noop, is_folded, .. } = self.stages();
        let has_uneven_chunks = *vpp > 1 && chunks.windows(2).any(|pair| pair[0] != pair[1]);
        let is_irregular = *is_folded || !noop.is_empty() || has_uneven_chunks;
        JobKey {
            edits: edits.map(|(flag, value)| (*flag, value.clone())).collect(),
            stages: is_irregular.then(|| (*pp, chunks.clone(), noop.iter().copied().collect())),
        }
    }

    pub(super) fn all_changes(&self) -> impl Iterator<Item = &Change> {
        self.placement.changes.iter().chain(&self.changes)
    }

    pub(super) fn job(&self) -> &'a Workload {
        self.original.job
    }

    pub(super) fn trainers(&self) -> Trainers {
        self.original.trainers
    }

    pub(super) fn stages(&self) -> &Stages {
        &self.placement.stages
    }

    pub(super) fn micro_batches(&self) -> u32 {
        self.job().micro_batches(&self.layout)
    }

    /// Whether this is the job's own layout, with no flag edited so far.
    pub(super) fn is_unchanged(&self) -> bool {
        let is_kept = |own: &Layout| {
            let mut stated = Dimension::ALL.iter().filter(|dimension| stating_flag(**dimension).is_some());
            stated.all(|&dimension| own.get(dimension) == self.layout.get(dimension))
        };
        self.original.layout.as_ref().is_some_and(is_kept)
            && self.placement.flags.is_none()
            && self.edits.is_empty()
    }

    pub(super) fn value(&self, flag: Flag) -> Option<&str> {
        if let Some(edited) = self.edits.get(&flag) {
            return edited.as_deref();
        }
        match &self.placement.flags {
            Some(flags) if Stages::FLAGS.contains(&flag) => flags.get(&flag).map(String::as_str),
            _ => self.original.value(flag),
        }
    }

    pub(super) fn has(&self, flag: Flag) -> bool {
        self.value(flag).is_some()
    }

    pub(super) fn has_none(&self, flags: &[Flag]) -> bool {
        !flags.iter().any(|flag| self.has(*flag))
    }

    pub(super) fn is(&self, flag: Flag, value: &str) -> bool {
        self.value(flag) == Some(value)
    }

    pub(super) fn count(&self, flag: Flag) -> Option<u32> {
        self.value(flag)?.parse().ok()
    }

    /// Sets a flag that states what the user asked for, and so needs no note.
    pub(super) fn state(&mut self, flag: Flag, value: impl ToString) {
        self.edits.insert(flag, Some(value.to_string()));
    }

    pub(super) fn set(&mut self, flag: Flag, value: impl ToString, reason: impl Into<Cow<'static, str>>) {
        let value = value.to_string();
        if !self.is(flag, &value) {
            self.state(flag, &value);
            self.changes.push(Change::Set { flag, value, reason: reason.into() });
        }
    }

    pub(super) fn drop(&mut self, flag: Flag, reason: impl Into<Cow<'static, str>>) {
        if self.has(flag) {
            self.edits.insert(flag, None);
            self.changes.push(Change::Dropped { flag, reason: reason.into() });
        }
    }
}

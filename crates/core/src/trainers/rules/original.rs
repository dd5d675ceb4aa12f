//! A job as the user wrote it, read once for all the rules.

use std::collections::BTreeMap;

use crate::job::{Layout, Trainer, Trainers, Workload};
use crate::trainers::stages::Stages;
use crate::trainers::table::{Flag, Role, flag};

pub(super) const LLM: Trainers = Trainers::of(&[Trainer::MindSpeedLlm]);
pub(super) const MINDSPEED_ALONE: Trainers = Trainers::of(&[Trainer::MindSpeed]);
pub(super) const NEWEST_MEGATRON: Trainers = Trainers::of(&[Trainer::Megatron]);
/// MindSpeed and MindSpeed-LLM run Megatron-LM 0.12's checks before their own.
pub(super) const ON_MEGATRON_012: Trainers =
    Trainers::of(&[Trainer::Megatron012, Trainer::MindSpeed, Trainer::MindSpeedLlm]);

pub(super) struct Original<'a> {
    pub job: &'a Workload,
    pub trainers: Trainers,
    /// None where the flags state no layout, as for a table of runs or a plain PyTorch loop.
    pub layout: Option<Layout>,
    /// None too where the flags are those of a model with another number of layers.
    pub stages: Option<Stages>,
    pub always_lists_layers: bool,
    /// The flags for which the table of flags names a need.
    pub flags_with_needs: Vec<Flag>,
    /// The flags that even the job's own layout has no use for, so that no other loses by dropping them.
    pub idle_flags: Vec<Flag>,
    values: BTreeMap<Flag, &'a str>,
}

impl<'a> Original<'a> {
    pub fn of(job: &'a Workload) -> Self {
        let arguments = &job.arguments;
        let values: BTreeMap<Flag, &str> = arguments.flags().collect();
        let states_a_size = |(flag, value): (&Flag, &&str)| {
            (flag.role() == Role::Layout || *flag == flag::NUM_LAYERS) && !value.is_empty()
        };
        let layout = arguments.layout(Some(job.cluster.devices)).ok();
        let layout = layout.filter(|_| values.iter().any(states_a_size));
        let stages = arguments.stages().ok().filter(|stages| stages.layers == job.model.num_layers);
        Self {
            job,
            trainers: arguments.trainers(),
            stages: stages.filter(|_| layout.is_some()),
            layout: layout.map(|layout| Layout { sp: layout.sp && layout.tp > 1, ..layout }),
            always_lists_layers: false,
            flags_with_needs: values.keys().copied().filter(|flag| flag.needs().next().is_some()).collect(),
            idle_flags: Vec::new(),
            values,
        }
    }

    pub fn value(&self, flag: Flag) -> Option<&'a str> {
        self.values.get(&flag).copied()
    }

    pub fn flags(&self) -> impl Iterator<Item = Flag> {
        self.values.keys().copied()
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.values.contains_key(&flag)
    }

    pub fn count(&self, flag: Flag) -> Option<u32> {
        self.value(flag)?.parse().ok()
    }

    /// Whether the module that `--spec` names has this in its path.
    pub fn has_spec(&self, name: &str) -> bool {
        self.value(flag::SPEC).is_some_and(|spec| spec.contains(name))
    }

    pub fn is_mamba(&self) -> bool {
        let patterns =
            [flag::HYBRID_OVERRIDE_PATTERN, flag::HYBRID_LAYER_PATTERN, flag::HYBRID_ATTENTION_RATIO];
        self.has_spec("mamba") || patterns.into_iter().any(|flag| self.has(flag))
    }

    /// The layers with the no-op ones, where the job has any.
    pub fn padded_layers(&self) -> Option<u32> {
        self.stages.as_ref().filter(|stages| !stages.noop.is_empty())?.padded_layers()
    }

    /// Whether nothing tells even the family of the trainer.
    pub fn is_of_unknown_trainer(&self) -> bool {
        self.trainers.overlaps(Trainers::MINDSPEED) && self.trainers.overlaps(Trainers::MEGATRON)
    }
}

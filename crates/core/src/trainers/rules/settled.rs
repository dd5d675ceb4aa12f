//! The last step: a draft's edits are made in a copy of the job.

use super::change::Change;
use super::draft::{Draft, stating_flag};
use super::switches::KERNEL_FLAGS;
use super::{checkpoint, effects, offers};
use crate::job::{Arguments, Dimension, Layout, Switches, Trainers, Workload};
use crate::trainers::stages::Stages;
use crate::trainers::table::{Flag, Role, flag};

/// A job as it would run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settled {
    /// Its flags state the layout.
    pub job: Workload,
    /// With `dp` and the layer list filled in, and in the one spelling of [`Workload::usual_form`].
    pub layout: Layout,
    /// Those of the layout's switches that change anything, and the job's own that the layout cannot have.
    pub switches: Switches,
    pub changes: Vec<Change>,
    /// Environment variables that this layout needs and the job's own did not, with their values.
    pub variables: Vec<(&'static str, &'static str)>,
}

impl Settled {
    /// The layout with every switch spelled out, also those that its sizes alone would bring about.
    pub fn layout_with_switches(&self) -> Layout {
        Layout { switches: self.switches.clone(), ..self.layout.clone() }
    }
}

impl Draft<'_> {
    pub fn finish(&self) -> Settled {
        let mut job = self.job().clone();
        let mut changes = Vec::new();
        job.arguments.set_trainers(self.trainers());
        self.write_dimensions(&mut job.arguments, &mut changes);
        self.write_stages(&mut job.arguments, &mut changes);
        for (&flag, value) in &self.edits {
            match value {
                Some(value) => job.arguments.set(flag, value),
                None => drop(job.arguments.remove(flag)),
            }
        }
        job.arguments.set_trainers(self.trainers_that_parse());
        // These are the dropped flags that the table lacks.
        job.arguments.retain(|name, _| !self.layout.switches.drops(name));
        if KERNEL_FLAGS.iter().any(|flag| self.edits.contains_key(flag)) {
            job.model.flash_attention = job.arguments.model().flash_attention;
        }
        changes.extend(self.remarks_on_switches());
        changes.extend(self.all_changes().cloned());
        changes.extend(effects::on_loss(self));
        changes.extend(checkpoint::effect(self).map(Change::Checkpoint));
        Settled {
            job,
            layout: self.layout.clone(),
            switches: self.switches_made(),
            changes,
            variables: self.variables(),
        }
    }

    fn switches_made(&self) -> Switches {
        let mut made = self.layout.switches.clone();
        for flag in self.added.iter().filter(|flag| !self.edits.contains_key(flag)) {
            made.forget(flag.name());
        }
        made.drop.retain(|name| self.is_passed(name));
        for flag in self.lost_switches() {
            made.drop_flag(flag.name());
        }
        made
    }

    /// A flag that only some of the trainers have tells the written job's trainer, and so its price.
    fn trainers_that_parse(&self) -> Trainers {
        let is_assumed = !self.placement.is_sure() && self.has(flag::NUM_LAYER_LIST);
        let mut trainers = self.trainers();
        for flag in self.added.iter().copied().chain(is_assumed.then_some(flag::NUM_LAYER_LIST)) {
            if flag.spelling(trainers).is_none() && trainers.overlaps(flag.trainers()) {
                trainers = trainers & flag.trainers();
            }
        }
        trainers
    }

    fn is_passed(&self, name: &str) -> bool {
        let arguments = &self.job().arguments;
        arguments.has(name) || (Flag::named(name).is_none() && arguments.iter().any(|(own, _)| own == name))
    }

    fn remarks_on_switches(&self) -> Vec<Change> {
        let mut remarks = Vec::new();
        for name in self.layout.switches.drop.iter().filter(|name| !self.is_passed(name)) {
            remarks.push(format!("the job has no {name} to drop"));
        }
        for &flag in self.edits.keys().filter(|flag| self.layout.switches.mentions(flag.name())) {
            if flag.role() == Role::Unpriced {
                remarks.push(format!(
                    "{flag} has no price, so no predicted figure shows what it costs or saves"
                ));
            }
            if !offers::is_on_menu(flag) && !KERNEL_FLAGS.contains(&flag) {
                remarks.push(format!("whether {flag} changes what is trained has not been checked"));
            }
            if self.has(flag) && flag.spelling(self.trainers()).is_none() {
                remarks.push(format!("not every trainer that the job may be for has {flag}"));
            }
        }
        remarks.into_iter().map(Change::Remark).collect()
    }

    fn write_dimensions(&self, arguments: &mut Arguments, changes: &mut Vec<Change>) {
        let own = self.original.layout.clone().unwrap_or_default();
        for &dimension in Dimension::ALL {
            let (Some(flag), about) = (stating_flag(dimension), dimension.about()) else { continue };
            let value = self.layout.get(dimension);
            if !about.is_toggle {
                if value != own.get(dimension) {
                    arguments.set(flag, value);
                }
            } else if value > 0 || (dimension == Dimension::Sp && self.passes_sequence_parallel) {
                arguments.set(flag, "");
            } else if arguments.value(flag).is_some_and(|value| !value.is_empty()) {
                // A parser that takes `true` after a switch may have it on by default.
                arguments.push(arguments.name_of(flag).unwrap_or(flag).name(), "false");
            } else if arguments.remove(flag).is_some() {
                let reason = format!("the new layout runs without {}", about.technique.unwrap_or(about.key));
                changes.push(Change::Dropped { flag, reason: reason.into() });
            }
        }
    }

    fn write_stages(&self, arguments: &mut Arguments, changes: &mut Vec<Change>) {
        let Some(flags) = &self.placement.flags else { return };
        for flag in Stages::FLAGS {
            if let Some(value) = flags.get(&flag) {
                arguments.set(flag, value);
            } else if arguments.remove(flag).is_some() {
                changes.push(Change::Dropped { flag, reason: "it described the old pipeline stages".into() });
            }
        }
        if let Some(total) = self.stages().padded_layers().filter(|_| arguments.has(flag::NUM_LAYERS)) {
            arguments.set(flag::NUM_LAYERS, total);
        }
    }

    /// Megatron orders its collectives before the products that they overlap by having one queue only.
    fn variables(&self) -> Vec<(&'static str, &'static str)> {
        let needs_one_queue = |layout: &Layout| layout.tp > 1 || layout.cp > 1;
        // These want several queues, and the trainers let them off.
        let exempt = [flag::USE_TORCH_FSDP2, flag::USE_MEGATRON_FSDP, flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM];
        let was_needed = self.original.layout.as_ref().is_some_and(needs_one_queue)
            && !exempt.into_iter().any(|flag| self.original.has(flag));
        let is_needed = needs_one_queue(&self.layout) && !exempt.into_iter().any(|flag| self.has(flag));
        Vec::from_iter((is_needed && !was_needed).then_some(("CUDA_DEVICE_MAX_CONNECTIONS", "1")))
    }
}

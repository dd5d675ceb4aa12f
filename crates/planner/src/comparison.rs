//! A layout against the script's own: what it gains, which flags change, and what that does to the training.

use profile_agent_core::job::Arguments;
use profile_agent_core::trainers::{Change, CheckpointEffect, Flag, Role, Settled, flag};
use serde::{Serialize, Serializer};

use crate::cost::{Estimate, Spread};
use crate::problem::ScriptJob;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Comparison {
    /// `None` where the script's own layout has no price, or either layout does not fit.
    pub gain: Option<Gain>,
    pub flag_changes: Vec<FlagChange>,
    pub checkpoint: CheckpointEffect,
    /// What else changes in the training: the model, the routing or the weighting of the loss.
    #[serde(serialize_with = "as_sentences")]
    pub effects: Vec<Change>,
}

/// A layout's speed, as a multiple of that of the script's own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Gain {
    pub ratio: f64,
    /// It covers 90%. Tinker's model has none.
    pub interval: Option<[f64; 2]>,
    pub basis: GainBasis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GainBasis {
    /// Both layouts were timed at full size.
    Measured,
    Predicted,
}

impl Gain {
    /// `spread` is that of the ratio, in which the errors that both times share have cancelled.
    pub(crate) fn new(estimate: &Estimate, own: &Estimate, spread: Option<Spread>) -> Self {
        let ratio = own.step_ns() / estimate.step_ns();
        let are_timed = estimate.is_timed() && own.is_timed();
        Self {
            ratio,
            interval: spread.map(|spread| spread.interval(ratio)),
            basis: if are_timed { GainBasis::Measured } else { GainBasis::Predicted },
        }
    }
}

/// One of the trainer's flags, or a variable of its environment, under the name that the script has for it.
/// A value is `None` where it is not passed, and empty for a bare switch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FlagChange {
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Comparison {
    pub(crate) fn new(script: &ScriptJob, settled: Settled, gain: Option<Gain>) -> Self {
        let flag_changes = flag_changes(script, &settled);
        let mut checkpoint = CheckpointEffect::unaffected(&script.arguments);
        let mut effects = Vec::new();
        for change in settled.changes {
            match change {
                Change::Checkpoint(effect) => checkpoint = effect,
                _ if change.affects_training() => effects.push(change),
                _ => {}
            }
        }
        Self { gain, flag_changes, checkpoint, effects }
    }
}

fn flag_changes(script: &ScriptJob, settled: &Settled) -> Vec<FlagChange> {
    let (old, mut new) = (&script.arguments, settled.job.arguments.clone());
    if !keeps_global_batch(script, settled) {
        new.set(flag::GLOBAL_BATCH_SIZE, settled.job.global_batch_size);
    }
    let value = |arguments: &Arguments, name: &str| {
        arguments.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_owned())
    };
    let added = new.iter().filter(|(name, _)| value(old, name).is_none());
    let mut changes = Vec::new();
    for (name, _) in old.iter().chain(added) {
        changes.push(FlagChange { name: name.to_owned(), from: value(old, name), to: value(&new, name) });
    }
    for (name, needed) in &settled.variables {
        let exported = script.exported.iter().find(|(own, _)| own == name).map(|(_, value)| value.clone());
        changes.push(FlagChange { name: (*name).to_owned(), from: exported, to: Some((*needed).to_owned()) });
    }
    changes.retain(|change| change.from != change.to);
    // The layout's own flags come first, and then what follows from them.
    changes.sort_by_key(|change| {
        Flag::named(&change.name).is_none_or(|flag| flag.usual().role() != Role::Layout)
    });
    changes
}

/// Left out, the global batch is one micro-batch for each replica, and so follows the layout.
fn keeps_global_batch(script: &ScriptJob, settled: &Settled) -> bool {
    let planned = settled.job.global_batch_size;
    match script.arguments.global_batch_size() {
        Some(stated) => stated == planned,
        None => settled.layout.dp * settled.layout.mbs == planned,
    }
}

fn as_sentences<S: Serializer>(changes: &[Change], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(changes.iter().map(ToString::to_string))
}

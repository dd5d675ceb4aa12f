//! When two jobs are the same: the one relation behind planning, tuning and comparing runs.

use super::arguments::are_equal;
use super::table::{Flag, Kind, Role, flag};
use crate::job::{Arguments, Layout, ModelSizes, Recompute, Size, SizeDifference, Workload, even_split};

/// How a job that was run stands to another, from the farthest to the nearest. Each includes what those
/// before it allow, so compare with `>=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relation {
    Unrelated,
    /// The other's model, cut down in width or in sequence length. It tells how far the formulas are off.
    Scaled,
    /// Its layers have the other's shapes, so its blocks can price the other's.
    SameBlocks,
    /// With another batch or length of unpadded samples, or on another number of devices.
    SameModel,
    /// Their step times compare, though the nodes or the flags that bear on cost differ.
    SameWork,
    /// Only the layout may differ.
    SameJob,
}

/// A flag that bears on cost, and that two jobs do not pass alike. None is for a flag left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlagDifference<'a> {
    pub flag: Flag,
    pub own: Option<&'a str>,
    pub other: Option<&'a str>,
}

impl ModelSizes {
    /// How this model stands to the `whole` one. Sizes alone tell no more than [`Relation::SameModel`].
    pub fn relation_to(&self, whole: &Self) -> Relation {
        let may_be_cut_down = self.num_layers <= whole.num_layers;
        let allows = |difference: &SizeDifference| match difference.size {
            // A layer keeps its shapes whatever these are, and a script is not all that sets them.
            Size::Layers | Size::Vocabulary | Size::FlashAttention | Size::Dropout | Size::Untied => {
                Relation::SameBlocks
            }
            Size::Sequence if may_be_cut_down => Relation::Scaled,
            Size::Heads
            | Size::QueryGroups
            | Size::FeedForward
            | Size::Experts
            | Size::ChosenExperts
            | Size::ExpertWidth
            | Size::SharedExpertWidth
                if may_be_cut_down && difference.is_narrower() =>
            {
                Relation::Scaled
            }
            _ => Relation::Unrelated,
        };
        self.differences(whole).iter().map(allows).min().unwrap_or(Relation::SameModel)
    }
}

impl Workload {
    /// One spelling for layouts that are the same.
    pub fn usual_form(&self, layout: &Layout) -> Layout {
        let mut layout = layout.clone();
        if layout.num_layer_list.is_empty() {
            layout.num_layer_list = even_split(self.model.num_layers.unwrap_or(0), layout.pp);
        }
        if self.model.num_experts.is_some() {
            layout.etp = layout.etp.or(self.arguments.expert_tp());
        }
        let chunk = layout.num_layer_list.iter().max().map_or(0, |most| most.div_ceil(layout.vpp));
        if layout.recompute.count().is_some_and(|count| count >= chunk) {
            layout.recompute = Recompute::Full;
        }
        layout
    }

    /// How this job stands to `other`, where it runs in `layout`. A flag that the layout rules out is
    /// dropped from any script for that layout, so it is no difference.
    pub fn relation_to(&self, other: &Self, layout: Option<&Layout>) -> Relation {
        let of_models = self.model.relation_to(&other.model);
        if of_models < Relation::SameModel {
            return of_models;
        }
        let node_width = |job: &Self| job.cluster.devices_per_node.min(job.cluster.devices);
        let matters = |difference: &FlagDifference| {
            let is_allowed = |layout: &Layout| {
                difference.flag.needs().all(|need| layout.uses(need.dimension) == need.is_used)
            };
            // Gradients are in fp32 anyway, unless the weights are in fp16.
            let is_idle = difference.flag == flag::ACCUMULATE_ALLREDUCE_GRADS_IN_FP32
                && self.model.dtype.as_deref() != Some("fp16");
            layout.is_none_or(is_allowed) && !is_idle
        };
        let lengths = self.sample_tokens().zip(other.sample_tokens());
        if self.global_batch_size != other.global_batch_size
            || self.cluster.devices != other.cluster.devices
            || lengths.is_some_and(|(own, theirs)| own != theirs)
        {
            Relation::SameModel
        } else if node_width(self) != node_width(other)
            || self.arguments.differences(&other.arguments).iter().any(matters)
        {
            Relation::SameWork
        } else {
            Relation::SameJob
        }
    }
}

impl Arguments {
    /// The priced and unpriced flags in which two jobs differ, in the order of their names.
    ///
    /// Only a whole command line shows that a flag was left out. Of any other list, such as a table's or
    /// an early capture's, that is believed of the priced switches alone, and no unpriced flag is compared.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<FlagDifference<'a>> {
        let mut flags: Vec<Flag> = self.flags().chain(other.flags()).map(|(flag, _)| flag).collect();
        let are_whole = self.is_whole() && other.is_whole();
        flags.retain(|&flag| match flag.role() {
            // Without a command line, the expert layers are listed as they were seen, in another form.
            Role::Priced => are_whole || flag != flag::MOE_LAYER_FREQ,
            Role::Unpriced => are_whole,
            _ => false,
        });
        flags.sort();
        flags.dedup();
        let differs = |&flag: &Flag| match (self.value(flag), other.value(flag)) {
            (Some(own), Some(theirs)) => flag.kind().has_public_value() && !are_equal(own, theirs),
            (Some(value), None) => other.is_known_to_lack(flag, value),
            (None, Some(value)) => self.is_known_to_lack(flag, value),
            (None, None) => false,
        };
        let difference = |flag| FlagDifference { flag, own: self.value(flag), other: other.value(flag) };
        flags.into_iter().filter(differs).map(difference).collect()
    }

    /// Whether this job, which does not pass the flag, surely runs without this value of it.
    fn is_known_to_lack(&self, flag: Flag, value: &str) -> bool {
        let is_default = self.value_or_default(flag).is_some_and(|default| are_equal(default, value));
        let is_always_listed = flag.role() == Role::Priced && flag.kind() == Kind::Switch;
        !is_default && (self.is_whole() || is_always_listed)
    }
}

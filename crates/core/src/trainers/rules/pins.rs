//! What a search must leave alone, for the sake of the job's own flags.
//!
//! A flag with no price costs nothing in the formulas. A search would drop it for free, or claim to save
//! what the flag already saves. So such a flag stays, and the dimensions that it works on keep their values.

use super::context::CONTEXT_TUNING_FLAGS;
use super::draft::Draft;
use super::original::Original;
use super::recompute;
use crate::job::Dimension::{self, Cp, Ep, Mbs, Pp, Recompute, Tp, Vpp};
use crate::trainers::table::{Flag, Role, flag};

/// A dimension that keeps the job's own value because of a flag with no price.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin {
    pub flag: Flag,
    pub dimension: Dimension,
    pub value: u32,
}

/// The dimensions whose cost a flag changes, beside those that the table of flags says it needs.
const WORKS_ON: &[(&[Flag], &[Dimension])] = &[
    (
        &[
            flag::ENABLE_ZBH1_PIPELINE,
            flag::USE_NANOPIPE,
            flag::OPTIMIZE_SEND_RECV_COMM,
            flag::MICROBATCH_GROUP_SIZE_PER_VIRTUAL_PIPELINE_STAGE,
        ],
        &[Pp, Vpp],
    ),
    (&[flag::RECOMPUTE_IN_ADVANCE, flag::RECOMPUTE_IN_BUBBLE], &[Pp, Vpp, Recompute]),
    (&[flag::TP_2D, flag::USE_ND_MATMUL, flag::USE_MC2], &[Tp]),
    (&[flag::MOE_BMM_MC2], &[Tp, Ep]),
    (
        &[
            flag::MOE_ALLTOALL_MC2,
            flag::MOE_ENABLE_DEEPEP,
            flag::MOE_FLEX_DISPATCHER_BACKEND,
            flag::MOE_SHARED_EXPERT_OVERLAP,
            flag::BALANCED_MOE_EXPERTS,
            flag::USE_PIPE_EXPERTS,
        ],
        &[Ep],
    ),
    (&[flag::CP_WINDOW_SIZE, flag::HYBRID_CONTEXT_PARALLEL, flag::DS_SEQUENCE_PARALLEL_FPDT], &[Cp]),
    // A batch is padded to its longest sample, and graphs hide the launches that larger batches would save.
    (
        &[
            flag::NO_PAD_TO_SEQ_LENGTHS,
            flag::ENABLE_CUDA_GRAPH,
            flag::EXTERNAL_CUDA_GRAPH,
            flag::CUDA_GRAPH_IMPL,
        ],
        &[Mbs],
    ),
];

pub(super) fn pins(original: &Original) -> Vec<Pin> {
    let Some(own) = &original.layout else { return Vec::new() };
    let mut pins = Vec::new();
    // Unpadded samples have a price at one length, but none for how a batch's longest grows with its size.
    let lacks_price = |flag: Flag| flag.role() == Role::Unpriced || flag == flag::NO_PAD_TO_SEQ_LENGTHS;
    for flag in original.flags().filter(|flag| lacks_price(*flag) && original.is_switch(*flag)) {
        let listed = WORKS_ON.iter().filter(|(flags, _)| flags.contains(&flag));
        let mut dimensions: Vec<Dimension> = listed.flat_map(|(_, listed)| listed.iter().copied()).collect();
        dimensions.extend(flag.needs().map(|need| need.dimension));
        dimensions.sort();
        dimensions.dedup();
        pins.extend(dimensions.into_iter().map(|dimension| Pin {
            flag,
            dimension,
            value: own.get(dimension),
        }));
    }
    pins
}

impl Original<'_> {
    /// Whether the job passes this flag, and would cost otherwise without it.
    pub(super) fn is_switch(&self, flag: Flag) -> bool {
        let Some(value) = self.value(flag).filter(|_| !self.idle_flags.contains(&flag)) else { return false };
        let bears_on_cost = match flag.role() {
            Role::Unpriced => true,
            // These only say how the layout's recompute and context parallelism are done.
            Role::Priced => !recompute::FLAGS.contains(&flag) && !CONTEXT_TUNING_FLAGS.contains(&flag),
            _ => false,
        };
        bears_on_cost && !self.job.arguments.is_default(flag, value)
    }
}

impl Draft<'_> {
    /// The job's switches that the layout cannot have, and that nobody asked to drop.
    pub fn lost_switches(&self) -> impl Iterator<Item = Flag> {
        let dropped = self.edits.iter().filter(|(_, value)| value.is_none()).map(|(flag, _)| *flag);
        dropped.filter(|flag| self.original.is_switch(*flag) && !self.layout.switches.drops(flag.name()))
    }
}

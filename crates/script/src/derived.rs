//! Values that a script works out from its layout, such as `--pad-to-multiple-of $((TP*CP))`.

use profile_agent_core::job::{Dimension, Layout};
use profile_agent_core::trainers::{Flag, flag, stating_flag};
use profile_agent_shell::extent;

use super::{Script, edits};

/// These only tune how the layout runs, so they take the value that the script's formula gives. Any other
/// flag keeps its value, since the batch, a size of the model or a checkpoint's path must not move.
const FOLLOWERS: [Flag; 12] = [
    flag::PAD_TO_MULTIPLE_OF,
    flag::MAKE_VOCAB_SIZE_DIVISIBLE_BY,
    flag::EXPERT_TENSOR_PARALLEL_SIZE,
    flag::TP_X,
    flag::TP_Y,
    flag::ULYSSES_DEGREE_IN_CP,
    flag::CP_WINDOW_SIZE,
    flag::RECOMPUTE_NORM_NUM_LAYERS,
    flag::RECOMPUTE_ACTIVATION_FUNCTION_NUM_LAYERS,
    flag::MOE_ZERO_MEMORY_NUM_LAYERS,
    flag::MICROBATCH_GROUP_SIZE_PER_VIRTUAL_PIPELINE_STAGE,
    flag::NUM_DISTRIBUTED_OPTIMIZER_INSTANCES,
];

impl Script {
    /// The followers that come out differently once the script's variables hold `layout`, with their new values.
    pub(super) fn derived_values(&self, layout: &Layout) -> Vec<(Flag, u32)> {
        if FOLLOWERS.iter().all(|follower| self.last_use(*follower).is_none()) {
            return Vec::new();
        }
        let mut changed = self.clone();
        for dimension in Dimension::sizes() {
            let Some(used) = stating_flag(dimension).and_then(|flag| changed.last_use(flag)) else {
                continue;
            };
            let edit = edits::at_variable(used, &layout.get(dimension).to_string(), changed.trace.document());
            if let Some(after) = edit.and_then(|edit| changed.reread(&edit)) {
                changed = after;
            }
        }
        let value = |script: &Self, flag| script.last_use(flag)?.value().parse::<u32>().ok();
        let moved = FOLLOWERS.into_iter().filter_map(|flag| {
            let (old, new) = (value(self, flag)?, value(&changed, flag)?);
            (new > 0 && new != old).then_some((flag, new))
        });
        moved.collect()
    }

    /// Whether the experts' tensor-parallel size is the very variable that holds tp. It then says no more
    /// than leaving the flag out would.
    pub(super) fn experts_follow_tp(&self) -> bool {
        let source = |flag| extent(self.last_use(flag)?.values.first()?);
        let of_experts = source(flag::EXPERT_TENSOR_PARALLEL_SIZE);
        of_experts.is_some() && of_experts == source(flag::TENSOR_MODEL_PARALLEL_SIZE)
    }
}

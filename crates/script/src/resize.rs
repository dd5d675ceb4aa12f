//! Gives a script the sizes of a cut-down model.

use profile_agent_core::job::{ModelSizes, Workload};
use profile_agent_core::trainers::{Arguments, Flag, Stages, flag};

use super::Script;
use super::flags::Values;

/// Routing over groups of experts counts the experts.
const EXPERT_GROUPS: [Flag; 2] = [flag::MOE_ROUTER_NUM_GROUPS, flag::MOE_ROUTER_GROUP_TOPK];
/// Cutting a job down changes these along with its sizes.
const CUT_WITH_THE_JOB: [Flag; 3] =
    [flag::EXPERT_TENSOR_PARALLEL_SIZE, flag::FIRST_K_DENSE_REPLACE, flag::MOE_LAYER_FREQ];

impl Script {
    /// Whether a smaller vocabulary would still hold every token. With tensor parallelism, ids past
    /// the end are masked.
    pub fn can_cut_vocabulary(&self, tp: u32) -> bool {
        match self.last_use(flag::PADDED_VOCAB_SIZE) {
            Some(_) => tp > 1,
            None => self.arguments().fixes_vocabulary(),
        }
    }
}

/// The flags with the sizes in which `job` differs from the `whole` model, and without those that
/// describe the old stages.
pub(super) fn resized(values: Values, whole: &ModelSizes, job: &Workload) -> Values {
    let mut arguments = Arguments::from_pairs(&values);
    let model = &job.model;
    set_sizes(&mut arguments, whole, model);
    if let Some(length) = model.seq_length.filter(|_| model.seq_length != whole.seq_length) {
        arguments.set_seq_length(length);
    }
    if model.num_experts != whole.num_experts {
        for flag in EXPERT_GROUPS {
            arguments.remove(flag);
        }
    }
    for flag in CUT_WITH_THE_JOB {
        if let Some(value) = job.arguments.value(flag).filter(|_| arguments.has(flag)) {
            arguments.set(flag, value);
        }
    }
    for flag in Stages::FLAGS {
        arguments.remove(flag);
    }
    if let Some(layers) = model.num_layers {
        arguments.set(flag::NUM_LAYERS, layers);
    }
    arguments.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn set_sizes(arguments: &mut Arguments, old: &ModelSizes, new: &ModelSizes) {
    // Left to the trainer, the head width would follow the number of heads.
    let old_head_width = old.kv_channels.filter(|_| old.num_attention_heads == new.num_attention_heads);
    let vocabulary =
        if arguments.has(flag::PADDED_VOCAB_SIZE) { flag::PADDED_VOCAB_SIZE } else { flag::VOCAB_SIZE };
    let always = [
        (flag::NUM_ATTENTION_HEADS, old.num_attention_heads, new.num_attention_heads),
        (flag::KV_CHANNELS, old_head_width, new.kv_channels),
        (flag::FFN_HIDDEN_SIZE, old.ffn_hidden_size, new.ffn_hidden_size),
        (flag::NUM_EXPERTS, old.num_experts, new.num_experts),
        (flag::MOE_ROUTER_TOPK, old.moe_router_topk, new.moe_router_topk),
        (vocabulary, old.vocab_size, new.vocab_size),
    ];
    // Where these are not passed, the trainer works them out from the sizes above.
    let where_passed = [
        (flag::NUM_QUERY_GROUPS, old.num_query_groups, new.num_query_groups),
        (flag::MOE_FFN_HIDDEN_SIZE, old.moe_ffn_hidden_size, new.moe_ffn_hidden_size),
        (
            flag::MOE_SHARED_EXPERT_INTERMEDIATE_SIZE,
            old.moe_shared_ffn_hidden_size,
            new.moe_shared_ffn_hidden_size,
        ),
    ];
    let passed: Vec<_> = where_passed.into_iter().filter(|(flag, ..)| arguments.has(*flag)).collect();
    for (flag, old, new) in always.into_iter().chain(passed) {
        if let Some(size) = new.filter(|_| new != old) {
            arguments.set(flag, size);
        }
    }
}

/// The flags that cut the `whole` model down to `job`'s, each with its value.
pub fn size_flags(script: Option<&Script>, whole: &ModelSizes, job: &Workload) -> Vec<String> {
    let own = script.map_or_else(|| likely_flags(whole), |script| script.flags.values());
    let changed =
        resized(own.clone(), whole, job).into_iter().filter(|(name, value)| own.get(name) != Some(value));
    changed.map(|(name, value)| format!("{name} {value}")).collect()
}

/// The optional sizes that a script for this model would pass.
fn likely_flags(model: &ModelSizes) -> Values {
    let sizes = [
        (
            flag::NUM_QUERY_GROUPS,
            model.num_query_groups.filter(|&groups| Some(groups) != model.num_attention_heads),
        ),
        (flag::MOE_FFN_HIDDEN_SIZE, model.moe_ffn_hidden_size),
        (flag::MOE_SHARED_EXPERT_INTERMEDIATE_SIZE, model.moe_shared_ffn_hidden_size),
    ];
    sizes.into_iter().filter_map(|(flag, size)| Some((flag.to_string(), size?.to_string()))).collect()
}

//! Gives a script the sizes of a cut-down model.

use profile_agent_core::job::{ModelSizes, Workload};
use profile_agent_core::trainers::Stages;

use super::Script;
use super::flags::Values;
use super::settings::{ETP, LAYERS, number};

/// Routing over groups of experts counts the experts.
const EXPERT_GROUPS: [&str; 4] =
    ["--moe-router-num-groups", "--moe-router-group-topk", "--n-group", "--topk-group"];

impl Script {
    /// Whether a smaller vocabulary would still hold every token. With tensor parallelism, ids past
    /// the end are masked.
    pub fn can_cut_vocabulary(&self, tp: u32) -> bool {
        let values = self.flags.values();
        let makes_up_tokens = values.get("--tokenizer-type").is_none_or(|kind| kind == "NullTokenizer");
        match values.contains_key("--padded-vocab-size") {
            true => tp > 1,
            false => makes_up_tokens && values.contains_key("--vocab-size"),
        }
    }
}

/// The flags with the sizes in which `job` differs from the `whole` model, and without those that describe the old stages.
pub(super) fn resized(mut values: Values, whole: &ModelSizes, job: &Workload) -> Values {
    let (mut old, new) = (whole.clone(), &job.model);
    // Left to the trainer, the head width would follow the number of heads.
    old.kv_channels.take_if(|_| whole.num_attention_heads != new.num_attention_heads);
    let first = |names: &[&'static str]| names.iter().copied().find(|name| values.contains_key(*name));
    let vocabulary = first(&["--padded-vocab-size"]).unwrap_or("--vocab-size");
    let expert_width = first(&["--moe-ffn-hidden-size", "--moe-intermediate-size"]);
    let shared_width = first(&["--moe-shared-expert-intermediate-size"]);
    let sizes = [
        (Some("--num-attention-heads"), old.num_attention_heads, new.num_attention_heads),
        (first(&["--num-query-groups"]), old.num_query_groups, new.num_query_groups),
        (Some("--kv-channels"), old.kv_channels, new.kv_channels),
        (Some("--ffn-hidden-size"), old.ffn_hidden_size, new.ffn_hidden_size),
        (Some("--seq-length"), old.seq_length, new.seq_length),
        (Some("--num-experts"), old.num_experts, new.num_experts),
        (Some("--moe-router-topk"), old.moe_router_topk, new.moe_router_topk),
        (Some(vocabulary), old.vocab_size, new.vocab_size),
        (expert_width, old.moe_ffn_hidden_size, new.moe_ffn_hidden_size),
        (shared_width, old.moe_shared_ffn_hidden_size, new.moe_shared_ffn_hidden_size),
    ];
    for (name, old, new) in sizes {
        if let Some((name, size)) = name.zip(new).filter(|_| new != old) {
            values.insert(name.to_owned(), size.to_string());
        }
    }
    if number(&values, "--max-position-embeddings").zip(new.seq_length).is_some_and(|(most, n)| most < n) {
        values.insert("--max-position-embeddings".into(), values["--seq-length"].clone());
    }
    if new.num_experts != old.num_experts {
        values.retain(|name, _| !EXPERT_GROUPS.contains(&name.as_str()));
    }
    for name in [ETP, "--first-k-dense-replace", "--moe-layer-freq"] {
        if let Some((own, wanted)) = values.get_mut(name).zip(job.switches.value(name)) {
            wanted.clone_into(own);
        }
    }
    values.retain(|name, _| Stages::FLAGS.iter().all(|flag| flag.name() != name));
    values.extend(new.num_layers.map(|layers| (LAYERS.to_owned(), layers.to_string())));
    values
}

/// The flags that cut the `whole` model down to `job`'s, each with its value.
pub fn size_flags(script: Option<&Script>, whole: &ModelSizes, job: &Workload) -> Vec<String> {
    let usual = [
        (
            "--num-query-groups",
            whole.num_query_groups.filter(|_| whole.num_query_groups != whole.num_attention_heads),
        ),
        ("--moe-ffn-hidden-size", whole.moe_ffn_hidden_size),
        ("--moe-shared-expert-intermediate-size", whole.moe_shared_ffn_hidden_size),
    ];
    let usual = usual.into_iter().filter_map(|(name, size)| Some((name.to_owned(), size?.to_string())));
    let own: Values = script.map_or_else(|| usual.collect(), |script| script.flags.values());
    let changed =
        resized(own.clone(), whole, job).into_iter().filter(|(name, value)| own.get(name) != Some(value));
    changed.map(|(name, value)| format!("{name} {value}")).collect()
}

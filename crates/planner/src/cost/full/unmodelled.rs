//! The flags that change time or memory, and that no formula here follows.

use profile_agent_core::job::Switches;

/// Trainers keep adding flags, so any with one of these in its name is taken to bear on cost.
const COST_WORDS: &[&str] = &[
    "compress",
    "cuda-graph",
    "fp4",
    "fp8",
    "fsdp",
    "lora",
    "offload",
    "overlap",
    "recompute",
    "swap",
    "zero",
];
/// Flags that do, without such a word.
const OTHERS: &[&str] = &[
    "--deepspeed",
    "--defer-embedding-wgrad-compute",
    "--delay-wgrad-compute",
    "--distribute-saved-activations",
    "--expert-model-parallel-placement",
    "--hybrid-override-pattern",
    "--memory-fragmentation",
    "--moe-enable-deepep",
    "--moe-permutation-async-comm",
    "--moe-tp-extend-ep",
    "--moe-zerc",
    "--mtp-mem-efficient-logits",
    "--no-pad-to-seq-lengths",
    "--num-distributed-optimizer-instances",
    "--optimize-send-recv-comm",
    "--reset-attention-mask",
    "--reset-position-ids",
    "--schedules-method",
    "--sliding-window",
    "--tp-2d",
    "--use-multiparameter-pipeline-model-parallel",
    "--use-nanopipe",
    "--use-precision-aware-optimizer",
    "--variable-seq-lengths",
    "--virtual-optimizer",
    "--window-size",
];
const MODELLED: &[&str] = &[
    "--kv-lora-rank",
    "--no-overlap-p2p-communication",
    "--overlap-grad-reduce",
    "--overlap-p2p-comm",
    "--overlap-param-gather",
    "--q-lora-rank",
    "--recompute-activation-function",
    "--recompute-activations",
    "--recompute-granularity",
    "--recompute-method",
    "--recompute-norm",
    "--recompute-num-layers",
    "--swap-attention",
    "--swap-optimizer",
    "--swap-optimizer-times",
    "--tp-comm-overlap",
    "--use-cp-send-recv-overlap",
];
/// These have such a word and cost nothing, or are on by default and act only under another flag.
const HARMLESS: &[&str] = &[
    "--cpu-offloading-activations",
    "--cpu-offloading-weights",
    "--cuda-graph-use-single-mempool",
    "--fp8-wgrad",
    "--layernorm-zero-centered-gamma",
    "--log-num-zeros-in-grad",
];

/// The job's flags that affect its cost and that the `full` model leaves out, each with its value.
pub fn unmodelled_flags(switches: &Switches) -> Vec<String> {
    let is_unmodelled = |&(name, value): &(&str, &str)| {
        let is_detail = name.starts_with("--tp-comm-") || HARMLESS.contains(&name);
        let has_word = COST_WORDS.iter().any(|word| name.contains(word));
        (has_word && !is_detail && !MODELLED.contains(&name))
            || OTHERS.contains(&name)
            || (name == "--optimizer" && !value.contains("adam"))
    };
    let flags = switches
        .iter()
        .filter(is_unmodelled)
        .map(|(name, value)| format!("{name} {value}").trim_end().to_owned());
    let mut flags: Vec<_> = flags.collect();
    flags.sort();
    flags.dedup();
    flags
}

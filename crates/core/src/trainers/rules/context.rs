//! The flags that follow the context-parallel size, and the length that samples are padded to.

use super::draft::Draft;
use crate::job::{Arguments, Trainers};
use crate::trainers::table::{Flag, flag};

pub(super) const RING: &str = "megatron_cp_algo";
pub(super) const ULYSSES: &str = "ulysses_cp_algo";
pub(super) const KV_ALL_GATHER: &str = "kvallgather_cp_algo";
const MAMBA: &str = "mamba_cp_algo";

/// How a job with context parallelism shares attention between devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextAlgorithm {
    /// Keys and values travel round a ring.
    Ring,
    /// Heads are exchanged for sequence parts, all to all.
    Ulysses,
    /// Ulysses over this many devices, inside a ring.
    Hybrid(u32),
}

impl ContextAlgorithm {
    pub fn of(arguments: &Arguments) -> Self {
        Self::from_values(arguments.trainers(), |flag| arguments.value(flag))
    }

    pub(super) fn of_draft(draft: &Draft) -> Self {
        Self::from_values(draft.trainers(), |flag| draft.value(flag))
    }

    fn from_values<'a>(trainers: Trainers, value: impl Fn(Flag) -> Option<&'a str>) -> Self {
        match value(flag::CONTEXT_PARALLEL_ALGO).or(value(flag::CP_COMM_TYPE)) {
            Some(ULYSSES | MAMBA | "a2a") => Self::Ulysses,
            Some("hybrid_cp_algo" | "hybrid_adaptive_cp_algo" | "a2a+p2p") => {
                let sizes =
                    value(flag::ULYSSES_DEGREE_IN_CP).or(value(flag::HIERARCHICAL_CONTEXT_PARALLEL_SIZES));
                let inner = sizes.and_then(|sizes| sizes.split_whitespace().next()?.parse().ok());
                Self::Hybrid(inner.unwrap_or(2).max(1))
            }
            None if trainers == Trainers::DEEPSPEED => Self::Ulysses,
            _ => Self::Ring,
        }
    }

    /// How many of `cp` devices exchange heads.
    pub fn ulysses_size(self, cp: u32) -> u32 {
        match self {
            Self::Ring => 1,
            Self::Ulysses => cp,
            Self::Hybrid(size) => size.min(cp),
        }
    }
}

pub(super) fn adjust(draft: &mut Draft) {
    if draft.layout.cp > 1 {
        choose_mindspeeds_algorithm(draft);
        fit_window(draft);
        fit_megatrons_algorithm(draft);
    } else if draft.original.layout.as_ref().is_some_and(|own| own.cp > 1) {
        for flag in CONTEXT_TUNING_FLAGS {
            draft.drop(flag, "it needs context parallelism");
        }
    }
    pad_samples(draft);
}

/// Flags that mean nothing without context parallelism, and that the trainers then ignore.
pub const CONTEXT_TUNING_FLAGS: [Flag; 6] = [
    flag::CONTEXT_PARALLEL_ALGO,
    flag::ULYSSES_DEGREE_IN_CP,
    flag::CP_WINDOW_SIZE,
    flag::USE_CP_SEND_RECV_OVERLAP,
    flag::CP_COMM_TYPE,
    flag::HIERARCHICAL_CONTEXT_PARALLEL_SIZES,
];

/// MindSpeed's algorithms that can run this model, most usual first. Empty where any can.
pub(super) fn algorithms_for_model(draft: &Draft) -> &'static [&'static str] {
    let fused_indexer = [
        flag::USE_FUSED_LIGHTNING_INDEXER,
        flag::USE_FUSED_SPARSE_FLASH_ATTENTION,
        flag::USE_FUSED_LIGHTNING_INDEXER_KL_LOSS,
    ];
    if draft.original.has_spec("deepseek4_spec") {
        &[KV_ALL_GATHER]
    } else if draft.has(flag::ENABLE_DSA_INDEXER) || draft.has(flag::ENABLE_MHC) {
        &[ULYSSES, KV_ALL_GATHER]
    } else if fused_indexer.into_iter().any(|flag| draft.has(flag)) {
        &[KV_ALL_GATHER]
    } else if draft.original.is_mamba() {
        // The others do not pass the state from one part of the sequence to the next.
        &[MAMBA]
    } else if draft.has(flag::TP_2D) {
        &[RING, ULYSSES]
    } else {
        &[]
    }
}

pub(super) fn shares_heads(draft: &Draft, devices: u32) -> bool {
    let heads = draft.job().model.num_attention_heads;
    heads.is_none_or(|heads| heads.is_multiple_of(devices.saturating_mul(draft.layout.tp)))
}

/// Whether the algorithm's own sizes suit tp and cp.
pub(super) fn fits_sizes(draft: &Draft) -> bool {
    let cp = draft.layout.cp;
    match ContextAlgorithm::of_draft(draft) {
        ContextAlgorithm::Ring => true,
        ContextAlgorithm::Ulysses => shares_heads(draft, cp),
        ContextAlgorithm::Hybrid(inner) => {
            inner < cp && cp.is_multiple_of(inner) && shares_heads(draft, inner)
        }
    }
}

fn choose_mindspeeds_algorithm(draft: &mut Draft) {
    if !draft.trainers().is_within(Trainers::MINDSPEED) {
        return;
    }
    let (tp, cp) = (draft.layout.tp, draft.layout.cp);
    let present = draft.value(flag::CONTEXT_PARALLEL_ALGO).unwrap_or(RING).to_owned();
    let possible = algorithms_for_model(draft);
    if let Some(usual) = possible.first().filter(|_| !possible.contains(&present.as_str())) {
        draft.set(flag::CONTEXT_PARALLEL_ALGO, usual, format!("this model cannot run under {present}"));
    } else if draft.has(flag::CONTEXT_PARALLEL_ALGO)
        && !fits_sizes(draft)
        && (possible.is_empty() || possible.contains(&RING))
    {
        draft.set(flag::CONTEXT_PARALLEL_ALGO, RING, format!("{present} does not fit tp {tp} and cp {cp}"));
    } else {
        return;
    }
    draft.drop(flag::ULYSSES_DEGREE_IN_CP, "it needs a hybrid algorithm");
}

fn fit_window(draft: &mut Draft) {
    let ring = draft.layout.cp / ContextAlgorithm::of_draft(draft).ulysses_size(draft.layout.cp);
    let fits = |window: u32| window == 1 || (window < ring && ring.is_multiple_of(window));
    if !draft.count(flag::CP_WINDOW_SIZE).is_none_or(fits) {
        draft.drop(flag::CP_WINDOW_SIZE, "it needs to divide the ring and be smaller");
    }
}

fn fit_megatrons_algorithm(draft: &mut Draft) {
    let (tp, cp) = (draft.layout.tp, draft.layout.cp);
    let levels = draft.value(flag::HIERARCHICAL_CONTEXT_PARALLEL_SIZES).map(|sizes| {
        sizes.split_whitespace().map(|size| size.parse().unwrap_or(0)).fold(1u32, u32::saturating_mul)
    });
    // Transformer Engine exchanges the heads of keys and values too, and does not repeat them.
    let exchanging = ContextAlgorithm::of_draft(draft).ulysses_size(cp);
    let groups = draft.job().model.num_query_groups;
    let shares_groups = exchanging == 1 || groups.is_none_or(|groups| groups.is_multiple_of(tp * exchanging));
    let is_hierarchical = draft.value(flag::CP_COMM_TYPE).is_some_and(|kinds| kinds.contains("a2a+p2p"));
    if !shares_groups || !shares_heads(draft, exchanging) || (is_hierarchical && levels != Some(cp)) {
        draft.drop(flag::CP_COMM_TYPE, "it needs other sizes of tp and cp");
    }
    if levels != Some(cp) {
        draft.drop(flag::HIERARCHICAL_CONTEXT_PARALLEL_SIZES, "it needs its sizes to multiply to cp");
    }
}

/// What MindSpeed-LLM pads a batch to a multiple of, when it does not pad to `--seq-length`.
const USUAL_MULTIPLE: u32 = 8;

fn pad_samples(draft: &mut Draft) {
    if !draft.has(flag::NO_PAD_TO_SEQ_LENGTHS) {
        return;
    }
    let layout = &draft.layout;
    let parts = layout.cp * if layout.sp { layout.tp } else { 1 };
    // A ring gives each device an early and a late part, to level the work of a causal mask.
    let is_ring = layout.cp > 1 && ContextAlgorithm::of_draft(draft) != ContextAlgorithm::Ulysses;
    let needed = least_common_multiple(parts, if is_ring { 2 * layout.cp } else { 1 });
    let present = draft.count(flag::PAD_TO_MULTIPLE_OF).unwrap_or(USUAL_MULTIPLE).max(1);
    if !present.is_multiple_of(needed) {
        let reason = format!("each batch is cut into {needed} equal parts");
        draft.set(flag::PAD_TO_MULTIPLE_OF, least_common_multiple(present, needed), reason);
    }
}

fn least_common_multiple(first: u32, second: u32) -> u32 {
    let (mut divisor, mut rest) = (first, second);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (first / divisor).saturating_mul(second)
}

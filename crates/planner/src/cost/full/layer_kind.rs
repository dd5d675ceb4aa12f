//! What each of a model's layers is made of.

use profile_agent_core::job::Arguments;
use profile_agent_core::trainers::{Flag, LayerPlan, MixerKind, flag};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LayerKind {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

/// The half of a layer in which tokens meet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mixer {
    /// A layer of a hybrid model may be an MLP alone.
    None,
    /// Softmax attention, over the whole sequence or a window of so many tokens.
    Attention {
        window: Option<f64>,
    },
    /// Softmax attention over the keys that an indexer picks.
    Sparse(Indexer),
    DeltaNet(DeltaNet),
    Mamba(Mamba),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FeedForward {
    None,
    Dense,
    Experts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Indexer {
    pub heads: f64,
    pub head_width: f64,
    /// The keys that it picks for each query.
    pub keys: f64,
}

/// Linear attention by the gated delta rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct DeltaNet {
    pub key_heads: f64,
    pub key_width: f64,
    pub value_heads: f64,
    pub value_width: f64,
}

/// A Mamba-2 mixer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mamba {
    /// The width of all heads together.
    pub inner: f64,
    pub head_width: f64,
    pub groups: f64,
    pub state: f64,
    /// The tokens that the scan takes at once.
    pub chunk: f64,
}

impl LayerKind {
    pub fn of(plan: LayerPlan, arguments: &Arguments, hidden: f64) -> Self {
        // The last figure is Megatron's default, for where the job's trainers have different ones.
        let size = |flags: &[Flag], usual: f64| {
            let passed = flags.iter().find_map(|&flag| arguments.number(flag));
            let by_default = || arguments.value_or_default(flags[0])?.parse().ok();
            passed.or_else(by_default).filter(|&size| size >= 1.0).unwrap_or(usual)
        };
        let mixer = match plan.mixer {
            MixerKind::None => Mixer::None,
            MixerKind::Attention { window } => Mixer::Attention { window: window.map(f64::from) },
            MixerKind::Sparse => Mixer::Sparse(Indexer {
                heads: size(&[flag::INDEX_N_HEADS, flag::DSA_INDEXER_N_HEADS], 64.0),
                head_width: size(&[flag::INDEX_HEAD_DIM, flag::DSA_INDEXER_HEAD_DIM], 128.0),
                keys: size(&[flag::INDEX_TOPK, flag::DSA_INDEXER_TOPK], 2048.0),
            }),
            MixerKind::Linear => Mixer::DeltaNet(DeltaNet {
                key_heads: size(&[flag::LINEAR_NUM_KEY_HEADS], 16.0),
                key_width: size(&[flag::LINEAR_KEY_HEAD_DIM], 128.0),
                value_heads: size(&[flag::LINEAR_NUM_VALUE_HEADS], 32.0),
                value_width: size(&[flag::LINEAR_VALUE_HEAD_DIM], 128.0),
            }),
            MixerKind::Mamba => {
                let head_width = size(&[flag::MAMBA_HEAD_DIM], 64.0);
                // Only MindSpeed-LLM has a flag for the expansion, and Megatron's is two.
                let expansion = arguments.number(flag::MAMBA_EXPAND).unwrap_or(2.0);
                let by_heads = arguments.number(flag::MAMBA_NUM_HEADS).map(|heads| heads * head_width);
                Mixer::Mamba(Mamba {
                    inner: by_heads.unwrap_or(expansion * hidden),
                    head_width,
                    groups: size(&[flag::MAMBA_NUM_GROUPS], 8.0),
                    state: size(&[flag::MAMBA_STATE_DIM], 128.0),
                    chunk: size(&[flag::MAMBA_CHUNK_SIZE], 128.0),
                })
            }
        };
        let feed_forward = match (plan.has_mlp, plan.has_experts) {
            (false, _) => FeedForward::None,
            (true, false) => FeedForward::Dense,
            (true, true) => FeedForward::Experts,
        };
        Self { mixer, feed_forward }
    }
}

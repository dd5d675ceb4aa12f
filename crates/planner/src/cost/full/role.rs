//! What a linear layer is for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// To the queries, keys and values; in latent attention, down to their latent widths.
    AttentionIn,
    LatentUp,
    AttentionOut,
    Indexer,
    /// Those of Mamba and of linear attention.
    MixerIn,
    MixerOut,
    MlpIn,
    MlpOut,
    Router,
    /// Those of the routed experts.
    ExpertIn,
    ExpertOut,
}

impl Role {
    pub const ALL: [Self; 11] = [
        Self::AttentionIn,
        Self::LatentUp,
        Self::AttentionOut,
        Self::Indexer,
        Self::MixerIn,
        Self::MixerOut,
        Self::MlpIn,
        Self::MlpOut,
        Self::Router,
        Self::ExpertIn,
        Self::ExpertOut,
    ];

    /// Whether a word of `--lora-target-modules` names such layers.
    pub fn is_named(self, module: &str) -> bool {
        let names: &[&str] = match self {
            Self::AttentionIn => &["linear_qkv", "query_key_value"],
            Self::LatentUp => &["linear_q_up_proj", "linear_kv_up_proj", "linear_qb", "linear_kvb"],
            Self::AttentionOut => &["linear_proj", "dense"],
            Self::MixerIn => &["in_proj", "in_proj_qkvz"],
            Self::MixerOut => &["out_proj"],
            Self::MlpIn | Self::ExpertIn => &["linear_fc1", "dense_h_to_4h"],
            Self::MlpOut | Self::ExpertOut => &["linear_fc2", "dense_4h_to_h"],
            Self::Indexer | Self::Router => &[],
        };
        names.contains(&module)
    }

    /// The router decides the shapes of these anew in every step, and they are spread over other ranks.
    pub fn is_routed(self) -> bool {
        matches!(self, Self::ExpertIn | Self::ExpertOut)
    }
}

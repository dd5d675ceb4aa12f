//! A model's sizes one by one, and those in which two descriptions of a model disagree.

use std::fmt;

use super::ModelSizes;

/// One field of [`ModelSizes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Layers,
    Hidden,
    FeedForward,
    Heads,
    QueryGroups,
    HeadWidth,
    Vocabulary,
    Sequence,
    Gated,
    Untied,
    FlashAttention,
    Dropout,
    ParameterType,
    Experts,
    ChosenExperts,
    ExpertWidth,
    SharedExpertWidth,
    QueryRank,
    KeyValueRank,
    PlainKeyWidth,
    RotaryKeyWidth,
    ValueWidth,
    PredictionLayers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeValue<'a> {
    /// 0 for a part that the model does not have.
    Count(u32),
    Switch(bool),
    Name(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeDifference<'a> {
    pub size: Size,
    /// The field's key in JSON.
    pub key: &'static str,
    pub own: SizeValue<'a>,
    pub other: SizeValue<'a>,
}

impl SizeDifference<'_> {
    /// Whether this model has the part too, and less of it than the other.
    pub fn is_narrower(&self) -> bool {
        matches!((self.own, self.other), (SizeValue::Count(own), SizeValue::Count(other)) if 0 < own && own < other)
    }

    /// Whether one of the two lacks the part altogether.
    pub fn is_of_missing_part(&self) -> bool {
        self.own == SizeValue::Count(0) || self.other == SizeValue::Count(0)
    }
}

impl ModelSizes {
    /// Each size with its key, and with its value where that is known.
    fn sizes(&self) -> [(Size, &'static str, Option<SizeValue<'_>>); 23] {
        let count = |count: Option<u32>| count.map(SizeValue::Count);
        let switch = |is_on: Option<bool>| is_on.map(SizeValue::Switch);
        // Only a trainer's arguments and a table of runs tell whether the MLP is gated. They also name
        // every optional part, so a part that they leave out is absent and not merely unknown.
        let names_all_parts = self.swiglu.is_some() && self.hidden_size.is_some();
        let part = |size: Option<u32>| count(size.or(names_all_parts.then_some(0)));
        let query_groups = self.num_query_groups.or(self.num_attention_heads.filter(|_| names_all_parts));
        [
            (Size::Layers, "num_layers", count(self.num_layers)),
            (Size::Hidden, "hidden_size", count(self.hidden_size)),
            (Size::FeedForward, "ffn_hidden_size", count(self.ffn_hidden_size)),
            (Size::Heads, "num_attention_heads", count(self.num_attention_heads)),
            (Size::QueryGroups, "num_query_groups", count(query_groups)),
            (Size::HeadWidth, "kv_channels", count(self.kv_channels)),
            (Size::Vocabulary, "vocab_size", count(self.vocab_size)),
            (Size::Sequence, "seq_length", count(self.seq_length)),
            (Size::Gated, "swiglu", switch(self.swiglu)),
            (Size::Untied, "untied_embeddings", switch(self.untied_embeddings)),
            (Size::FlashAttention, "flash_attention", switch(self.flash_attention)),
            (Size::Dropout, "dropout", switch(self.dropout)),
            (Size::ParameterType, "dtype", self.dtype.as_deref().map(SizeValue::Name)),
            (Size::Experts, "num_experts", part(self.num_experts)),
            (Size::ChosenExperts, "moe_router_topk", count(self.moe_router_topk)),
            (Size::ExpertWidth, "moe_ffn_hidden_size", count(self.moe_ffn_hidden_size)),
            (Size::SharedExpertWidth, "moe_shared_ffn_hidden_size", part(self.moe_shared_ffn_hidden_size)),
            (Size::QueryRank, "q_lora_rank", part(self.q_lora_rank)),
            (Size::KeyValueRank, "kv_lora_rank", part(self.kv_lora_rank)),
            (Size::PlainKeyWidth, "qk_head_dim", count(self.qk_head_dim)),
            (Size::RotaryKeyWidth, "qk_pos_emb_head_dim", count(self.qk_pos_emb_head_dim)),
            (Size::ValueWidth, "v_head_dim", count(self.v_head_dim)),
            (Size::PredictionLayers, "mtp_num_layers", part(self.mtp_num_layers)),
        ]
    }

    /// The sizes that both know and differ in. A label is no size, and padding is no difference.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<SizeDifference<'a>> {
        let mut differences = Vec::new();
        for ((size, key, own), (_, _, theirs)) in self.sizes().into_iter().zip(other.sizes()) {
            let is_padding = size == Size::Vocabulary && self.may_share_vocabulary(other);
            if let Some((own, theirs)) = own.zip(theirs).filter(|(own, theirs)| own != theirs && !is_padding)
            {
                differences.push(SizeDifference { size, key, own, other: theirs });
            }
        }
        differences
    }

    /// Whether one tokenizer can be behind both vocabularies. Megatron pads it to a multiple that grows
    /// with the tensor-parallel size, so two runs of one job show different numbers.
    fn may_share_vocabulary(&self, other: &Self) -> bool {
        let unpadded = |model: &Self| {
            let size = model.vocab_size?;
            Some(match model.vocab_multiple {
                Some(multiple) => size.saturating_sub(multiple.saturating_sub(1))..=size,
                // Some tokenizers add a token for the end of a text to the size that they are given.
                None => size..=size.saturating_add(1),
            })
        };
        let Some((own, theirs)) = unpadded(self).zip(unpadded(other)) else { return true };
        own.start() <= theirs.end() && theirs.start() <= own.end()
    }
}

impl fmt::Display for SizeValue<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(formatter),
            Self::Switch(is_on) => is_on.fmt(formatter),
            Self::Name(name) => write!(formatter, "{name:?}"),
        }
    }
}

//! The model that a job's arguments describe.

use super::table::{Flag, flag};
use super::traits::AttentionBackend;
use crate::job::usual_mlp_width;
use crate::job::{Arguments, ModelSizes, Trainers};

impl Arguments {
    /// The model's sizes, with those that the trainer works out from the others. `num_layers` leaves out
    /// the no-op layers, and the vocabulary is padded only if a flag gives it so.
    pub fn model(&self) -> ModelSizes {
        let hidden_size = self.size(flag::HIDDEN_SIZE);
        let heads = self.size(flag::NUM_ATTENTION_HEADS);
        let mut model = ModelSizes {
            num_layers: self.stages().ok().and_then(|stages| stages.layers),
            hidden_size,
            ffn_hidden_size: self.feed_forward_width(),
            num_attention_heads: heads,
            num_query_groups: self.query_groups().or(heads),
            kv_channels: self.size(flag::KV_CHANNELS).or_else(|| hidden_size?.checked_div(heads?)),
            vocab_size: self.size(flag::PADDED_VOCAB_SIZE).or(self.size(flag::VOCAB_SIZE)),
            seq_length: self.size(flag::SEQ_LENGTH).or(self.size(flag::ENCODER_SEQ_LENGTH)),
            swiglu: Some(self.activation().is_gated()),
            untied_embeddings: Some(self.has(flag::UNTIE_EMBEDDINGS_AND_OUTPUT_WEIGHTS)),
            flash_attention: self.fuses_attention(),
            dropout: Some(self.drops_out()),
            dtype: Some(self.parameter_type().to_owned()),
            mtp_num_layers: self.size(flag::MTP_NUM_LAYERS),
            ..ModelSizes::default()
        };
        self.add_experts(&mut model);
        self.add_latent_attention(&mut model);
        model
    }

    /// Gives the job this sequence length, and enough positions for it.
    pub fn set_seq_length(&mut self, length: u32) {
        let is_of_encoder = self.has(flag::ENCODER_SEQ_LENGTH) && !self.has(flag::SEQ_LENGTH);
        self.set(if is_of_encoder { flag::ENCODER_SEQ_LENGTH } else { flag::SEQ_LENGTH }, length);
        if self.count(flag::MAX_POSITION_EMBEDDINGS).is_some_and(|most| most < length) {
            self.set(flag::MAX_POSITION_EMBEDDINGS, length);
        }
    }

    /// Whether the flags fix the vocabulary. A real tokenizer has its own, whatever `--vocab-size` says.
    pub fn fixes_vocabulary(&self) -> bool {
        self.has(flag::PADDED_VOCAB_SIZE) || (self.has(flag::VOCAB_SIZE) && self.makes_up_tokens())
    }

    pub fn makes_up_tokens(&self) -> bool {
        self.value(flag::TOKENIZER_TYPE).is_none_or(|kind| kind == "NullTokenizer")
    }

    /// The multiple that the trainer pads the vocabulary to under this tensor-parallel size.
    pub fn vocabulary_multiple(&self, tp: u32) -> Option<u32> {
        self.size(flag::MAKE_VOCAB_SIZE_DIVISIBLE_BY)?.checked_mul(tp)
    }

    fn size(&self, flag: Flag) -> Option<u32> {
        self.value_or_default(flag)?.parse().ok().filter(|&size| size > 0)
    }

    fn feed_forward_width(&self) -> Option<u32> {
        let usual = || usual_mlp_width(self.size(flag::HIDDEN_SIZE)?, self.has(flag::SWIGLU));
        self.size(flag::FFN_HIDDEN_SIZE).or_else(usual)
    }

    /// Without `--group-query-attention`, Megatron ignores the number of groups, whose default is 1.
    /// Megatron-DeepSpeed has no such switch.
    fn query_groups(&self) -> Option<u32> {
        if self.has(flag::GROUP_QUERY_ATTENTION) {
            return self.size(flag::NUM_QUERY_GROUPS);
        }
        let needs_no_switch = self.iter().any(|(name, _)| name == flag::NUM_KEY_VALUE_HEADS.name());
        self.count(flag::NUM_QUERY_GROUPS).filter(|&groups| needs_no_switch && groups > 0)
    }

    fn drops_out(&self) -> bool {
        [flag::ATTENTION_DROPOUT, flag::HIDDEN_DROPOUT].into_iter().any(|flag| self.number(flag) != Some(0.0))
    }

    fn parameter_type(&self) -> &'static str {
        match (self.has(flag::BF16), self.has(flag::FP16)) {
            (true, _) => "bf16",
            (false, true) => "fp16",
            (false, false) => "fp32",
        }
    }

    fn fuses_attention(&self) -> Option<bool> {
        match self.attention_backend() {
            AttentionBackend::Fused => Some(true),
            AttentionBackend::Unfused => Some(false),
            AttentionBackend::Automatic => None,
        }
    }

    fn add_experts(&self, model: &mut ModelSizes) {
        // Megatron-DeepSpeed takes a count for each expert layer, and calls a dense model one of 1 expert.
        let fewest = if self.trainers() == Trainers::DEEPSPEED { 2 } else { 1 };
        let counts = self.value(flag::NUM_EXPERTS).unwrap_or_default().split_whitespace();
        let most = counts.filter_map(|count| count.parse::<u32>().ok()).max();
        model.num_experts = most.filter(|&count| count >= fewest);
        if model.num_experts.is_none() {
            return;
        }
        model.moe_router_topk = self.size(flag::MOE_ROUTER_TOPK);
        model.moe_ffn_hidden_size = self.size(flag::MOE_FFN_HIDDEN_SIZE).or(model.ffn_hidden_size);
        let by_count = || self.size(flag::N_SHARED_EXPERTS)?.checked_mul(model.moe_ffn_hidden_size?);
        model.moe_shared_ffn_hidden_size =
            self.size(flag::MOE_SHARED_EXPERT_INTERMEDIATE_SIZE).or_else(by_count);
    }

    /// The ranks have defaults, and mean nothing without the switch.
    fn add_latent_attention(&self, model: &mut ModelSizes) {
        if self.has(flag::MULTI_LATENT_ATTENTION) {
            model.q_lora_rank = self.size(flag::Q_LORA_RANK);
            model.kv_lora_rank = self.size(flag::KV_LORA_RANK);
            model.qk_head_dim = self.size(flag::QK_HEAD_DIM);
            model.qk_pos_emb_head_dim = self.size(flag::QK_POS_EMB_HEAD_DIM);
            model.v_head_dim = self.size(flag::V_HEAD_DIM);
        }
    }
}

//! From a configuration's keys to a trainer's flags.

use profile_agent_core::io::InputError;
use profile_agent_core::job::{Arguments, MAX_LAYERS, Trainer};
use profile_agent_core::trainers::{Flag, flag};

use super::family::{Activation, Family};
use super::keys::Keys;

/// What recipes pass whatever the model. Each goes to the trainers that have it.
const USUAL_SWITCHES: [Flag; 5] = [
    flag::BF16,
    flag::USE_FLASH_ATTN,
    flag::USE_DISTRIBUTED_OPTIMIZER,
    flag::OVERLAP_GRAD_REDUCE,
    flag::OVERLAP_PARAM_GATHER,
];

pub(super) struct Translation<'a> {
    keys: &'a Keys<'a>,
    family: &'a Family,
    trainer: Trainer,
    layers: u32,
    flags: Vec<(&'static str, String)>,
    notes: Vec<String>,
}

impl<'a> Translation<'a> {
    /// The arguments, and a note on each thing that they only approximate.
    pub fn of(
        keys: &'a Keys,
        family: &'a Family,
        trainer: Trainer,
    ) -> Result<(Arguments, Vec<String>), InputError> {
        let layers = keys.required("num_hidden_layers")?;
        if layers > MAX_LAYERS {
            return Err(
                keys.error("num_hidden_layers", format_args!("is {layers}, and the limit is {MAX_LAYERS}"))
            );
        }
        for key in &family.needs {
            keys.required(key)?;
        }
        let mut translation = Self { keys, family, trainer, layers, flags: Vec::new(), notes: Vec::new() };
        translation.add_sizes()?;
        translation.add_attention()?;
        translation.add_window()?;
        translation.add_linear_attention()?;
        translation.add_sparse_attention()?;
        translation.add_experts()?;
        translation.add_layer_parts()?;
        let mut arguments = Arguments::from_pairs(translation.flags);
        arguments.set_trainers(trainer.into());
        Ok((arguments, translation.notes))
    }

    fn is_for_ascend(&self) -> bool {
        self.trainer == Trainer::MindSpeedLlm
    }

    /// Passes the flag if the trainer has it.
    fn set(&mut self, flag: Flag, value: impl ToString) {
        if flag.trainers().contains(self.trainer) {
            self.flags.push((flag.name(), value.to_string()));
        }
    }

    fn switch_on(&mut self, flag: Flag) {
        self.set(flag, "");
    }

    /// Passes the key's value, where the model has one.
    fn copy(&mut self, key: &str, flag: Flag) -> Result<(), InputError> {
        if let Some(size) = self.keys.size(key)? {
            self.set(flag, size);
        }
        Ok(())
    }

    fn add_sizes(&mut self) -> Result<(), InputError> {
        let keys = self.keys;
        self.set(flag::NUM_LAYERS, self.layers);
        self.set(flag::HIDDEN_SIZE, keys.required("hidden_size")?);
        // GPT-2 leaves it at four times the hidden size, as Megatron does, and a mixture may have no dense layer.
        if self.family.learned_positions || keys.size("moe_intermediate_size")?.is_some() {
            self.copy("intermediate_size", flag::FFN_HIDDEN_SIZE)?;
        } else {
            self.set(flag::FFN_HIDDEN_SIZE, keys.required("intermediate_size")?);
        }
        self.set(flag::VOCAB_SIZE, keys.required("vocab_size")?);
        if keys.switch("tie_word_embeddings")? != Some(true) {
            self.switch_on(flag::UNTIE_EMBEDDINGS_AND_OUTPUT_WEIGHTS);
        }
        self.copy("max_position_embeddings", flag::MAX_POSITION_EMBEDDINGS)?;
        self.copy("num_nextn_predict_layers", flag::MTP_NUM_LAYERS)
    }

    fn add_attention(&mut self) -> Result<(), InputError> {
        let keys = self.keys;
        let heads = keys.required("num_attention_heads")?;
        self.set(flag::NUM_ATTENTION_HEADS, heads);
        if let Some(rank) = keys.size("kv_lora_rank")? {
            self.switch_on(flag::MULTI_LATENT_ATTENTION);
            self.copy("q_lora_rank", flag::Q_LORA_RANK)?;
            self.set(flag::KV_LORA_RANK, rank);
            self.set(flag::QK_HEAD_DIM, keys.required("qk_nope_head_dim")?);
            self.set(flag::QK_POS_EMB_HEAD_DIM, keys.required("qk_rope_head_dim")?);
            self.set(flag::V_HEAD_DIM, keys.required("v_head_dim")?);
            self.switch_on(flag::MLA_FA_WITHOUT_PAD);
            return Ok(());
        }
        let groups = keys.size("num_key_value_heads")?.unwrap_or(heads);
        if !heads.is_multiple_of(groups) {
            let cause = format!("is {groups}, which does not divide the {heads} attention heads");
            return Err(keys.error("num_key_value_heads", cause));
        }
        if groups < heads {
            self.switch_on(flag::GROUP_QUERY_ATTENTION);
            self.set(flag::NUM_QUERY_GROUPS, groups);
        }
        if keys.size("head_dim")?.is_none() && !keys.required("hidden_size")?.is_multiple_of(heads) {
            let cause = format!("is {heads}, which does not divide hidden_size, and head_dim is missing");
            return Err(keys.error("num_attention_heads", cause));
        }
        self.copy("head_dim", flag::KV_CHANNELS)
    }

    fn each_layer(&self, holds: impl Fn(u32) -> bool) -> Vec<bool> {
        (0..self.layers).map(holds).collect()
    }

    fn windowed_layers(&self) -> Result<Vec<bool>, InputError> {
        if let Some(listed) = self.keys.layers_of_kind("layer_types", "sliding_attention", self.layers)? {
            return Ok(listed);
        }
        // Every so many layers one sees the whole sequence, or else the first ones do.
        Ok(match self.keys.size("sliding_window_pattern")? {
            Some(period) => self.each_layer(|layer| !(layer + 1).is_multiple_of(period)),
            None => {
                let first = self.keys.count("max_window_layers")?.unwrap_or(0);
                self.each_layer(|layer| layer >= first)
            }
        })
    }

    fn add_window(&mut self) -> Result<(), InputError> {
        let is_used = self.keys.switch("use_sliding_window")? != Some(false);
        let Some(window) = self.keys.size("sliding_window")?.filter(|_| is_used) else { return Ok(()) };
        let windowed = self.windowed_layers()?;
        let count = windowed.iter().filter(|is_windowed| **is_windowed).count();
        if count == 0 {
            return Ok(());
        }
        if !self.is_for_ascend() {
            self.set(flag::WINDOW_SIZE, format_args!("{window},0"));
            if count < windowed.len() {
                self.set(flag::WINDOW_ATTN_SKIP_FREQ, python_list(&windowed));
            }
        } else if count == windowed.len() {
            self.set(flag::SLIDING_WINDOW, window);
        } else {
            self.set(flag::INTERLEAVE_SLIDING_WINDOW, window);
            if windowed != self.each_layer(|layer| layer.is_multiple_of(2)) {
                self.notes.push(format!(
                    "{count} of the {} layers have a sliding window, and the plan gives it to every other one, \
                     which is the only mix that MindSpeed-LLM has",
                    self.layers
                ));
            }
        }
        Ok(())
    }

    fn add_linear_attention(&mut self) -> Result<(), InputError> {
        let Some(mut period) = self.keys.size("full_attention_interval")? else { return Ok(()) };
        if let Some(linear) = self.keys.layers_of_kind("layer_types", "linear_attention", self.layers)? {
            period = linear.iter().take_while(|is_linear| **is_linear).count() as u32 + 1;
            if linear != self.each_layer(|layer| !(layer + 1).is_multiple_of(period)) {
                return Err(self
                    .keys
                    .error("layer_types", "has no fixed interval between its full attention layers"));
            }
        }
        if self.is_for_ascend() {
            self.set(flag::FULL_ATTENTION_INTERVAL, period);
        } else {
            self.set(flag::EXPERIMENTAL_ATTENTION_VARIANT, "gated_delta_net");
            self.set(flag::LINEAR_ATTENTION_FREQ, period);
            self.switch_on(flag::ATTENTION_OUTPUT_GATE);
        }
        self.copy("linear_key_head_dim", flag::LINEAR_KEY_HEAD_DIM)?;
        self.copy("linear_value_head_dim", flag::LINEAR_VALUE_HEAD_DIM)?;
        self.copy("linear_num_key_heads", flag::LINEAR_NUM_KEY_HEADS)?;
        self.copy("linear_num_value_heads", flag::LINEAR_NUM_VALUE_HEADS)
    }

    fn add_sparse_attention(&mut self) -> Result<(), InputError> {
        if self.keys.size("index_topk")?.is_none() {
            return Ok(());
        }
        if self.is_for_ascend() {
            self.switch_on(flag::ENABLE_DSA_INDEXER);
        } else {
            self.set(flag::EXPERIMENTAL_ATTENTION_VARIANT, "dsa");
        }
        for (key, on_ascend, elsewhere) in [
            ("index_topk", flag::INDEX_TOPK, flag::DSA_INDEXER_TOPK),
            ("index_n_heads", flag::INDEX_N_HEADS, flag::DSA_INDEXER_N_HEADS),
            ("index_head_dim", flag::INDEX_HEAD_DIM, flag::DSA_INDEXER_HEAD_DIM),
        ] {
            self.copy(key, if self.is_for_ascend() { on_ascend } else { elsewhere })?;
        }
        Ok(())
    }

    fn expert_layers(&self) -> Result<Vec<bool>, InputError> {
        let keys = self.keys;
        if let Some(listed) = keys.layers_of_kind("mlp_layer_types", "sparse", self.layers)? {
            return Ok(listed);
        }
        // DeepSeek counts its period from the first layer, and Qwen from the one before.
        let first = keys.count("first_k_dense_replace")?.unwrap_or(0);
        let period = keys.size("moe_layer_freq")?.unwrap_or(1);
        let step = keys.size("decoder_sparse_step")?.unwrap_or(1);
        let dense = keys.counts("mlp_only_layers")?;
        Ok(self.each_layer(|layer| {
            layer >= first
                && layer.is_multiple_of(period)
                && (layer + 1).is_multiple_of(step)
                && !dense.contains(&layer)
        }))
    }

    fn add_experts(&mut self) -> Result<(), InputError> {
        let keys = self.keys;
        let Some(experts) = keys.size("num_experts")? else { return Ok(()) };
        let chosen = keys.required("num_experts_per_tok")?;
        if chosen > experts {
            return Err(
                keys.error("num_experts_per_tok", format_args!("is {chosen}, of only {experts} experts"))
            );
        }
        let width =
            keys.size("moe_intermediate_size")?.map_or_else(|| keys.required("intermediate_size"), Ok)?;
        self.set(flag::NUM_EXPERTS, experts);
        self.set(flag::MOE_ROUTER_TOPK, chosen);
        self.set(flag::MOE_FFN_HIDDEN_SIZE, width);
        let by_count = keys.size("n_shared_experts")?.map(|count| count.saturating_mul(width));
        if let Some(shared_width) = keys.size("shared_expert_intermediate_size")?.or(by_count) {
            self.set(flag::MOE_SHARED_EXPERT_INTERMEDIATE_SIZE, shared_width);
        }
        if let Some(groups) = keys.size("n_group")?.filter(|groups| *groups > 1) {
            self.set(flag::MOE_ROUTER_NUM_GROUPS, groups);
            self.copy("topk_group", flag::MOE_ROUTER_GROUP_TOPK)?;
        }
        self.set(flag::MOE_TOKEN_DISPATCHER_TYPE, "alltoall");
        self.set(flag::EXPERT_TENSOR_PARALLEL_SIZE, 1);
        self.switch_on(flag::MOE_GROUPED_GEMM);
        self.switch_on(flag::MOE_PERMUTE_FUSION);

        let has_experts = self.expert_layers()?;
        let leading_dense = has_experts.iter().take_while(|has| !**has).count();
        if !has_experts.contains(&false) {
            return Ok(());
        }
        keys.required("intermediate_size")?;
        if self.is_for_ascend() && !has_experts[leading_dense..].contains(&false) {
            self.set(flag::FIRST_K_DENSE_REPLACE, leading_dense);
            self.set(flag::MOE_LAYER_FREQ, 1);
        } else {
            self.set(flag::MOE_LAYER_FREQ, python_list(&has_experts));
        }
        Ok(())
    }

    fn add_layer_parts(&mut self) -> Result<(), InputError> {
        let (keys, family) = (self.keys, self.family);
        match family.activation.unwrap_or_default() {
            Activation::SwiGlu => {
                [flag::SWIGLU, flag::USE_FUSED_SWIGLU].into_iter().for_each(|on| self.switch_on(on))
            }
            Activation::GeGlu => {
                self.switch_on(if self.is_for_ascend() { flag::GELU_TANH } else { flag::QUICK_GEGLU })
            }
            Activation::Gelu => {}
        }
        if !family.classic {
            self.set(flag::NORMALIZATION, "RMSNorm");
            self.switch_on(flag::USE_FUSED_RMSNORM);
            self.switch_on(flag::DISABLE_BIAS_LINEAR);
            if keys.switch("attention_bias")? == Some(true) {
                self.switch_on(flag::ADD_QKV_BIAS);
            }
        }
        if !family.learned_positions {
            self.set(flag::POSITION_EMBEDDING_TYPE, "rope");
            self.switch_on(flag::USE_FUSED_ROTARY_POS_EMB);
        }
        self.set(flag::ATTENTION_DROPOUT, keys.share("attention_dropout")?);
        self.set(flag::HIDDEN_DROPOUT, keys.share("hidden_dropout")?);
        if keys.switch("use_qk_norm")? == Some(true) {
            self.switch_on(flag::QK_LAYERNORM);
        }
        for switch in family.flags.iter().filter_map(|name| Flag::named(name)).chain(USUAL_SWITCHES) {
            self.switch_on(switch);
        }
        if self.is_for_ascend() {
            self.set(flag::TRANSFORMER_IMPL, "local");
            if let Some(spec) = &family.spec {
                self.set(flag::SPEC, format_args!("mindspeed_llm.tasks.models.spec.{spec} layer_spec"));
            }
        }
        Ok(())
    }
}

/// As Megatron takes a pattern of layers, such as `[0]*3+[1]*58`.
fn python_list(pattern: &[bool]) -> String {
    let runs = pattern.chunk_by(|a, b| a == b).map(|run| format!("[{}]*{}", u8::from(run[0]), run.len()));
    format!("({})", runs.collect::<Vec<_>>().join("+"))
}

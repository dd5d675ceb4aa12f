//! The job that a script starts. The flags' meaning comes from `trainers`; this adds what is unknown, and where.

use anyhow::{Error, Result, anyhow, bail};
use profile_agent_core::job::{Layout, ModelSizes};
use profile_agent_core::trainers::{Arguments, Flag, Role, Trainers, flag};

use super::flags::FlagUse;
use super::{Script, dialect};

impl Script {
    /// The flags whose value is known. [`Script::report`] has them as they are spelled.
    pub fn arguments(&self) -> Arguments {
        let named = self.flags.uses.iter().filter(|used| !used.name.is_empty());
        // A flag whose value is unknown still tells the trainer by its name.
        let mut arguments = Arguments::from_pairs(named.map(|used| (&used.name, used.value())));
        arguments.narrow_to(dialect::hinted_trainers(&self.text()));
        arguments.retain(|name, _| match Flag::named(name) {
            // That a checkpoint is loaded matters, wherever it lies.
            Some(flag::LOAD) => true,
            Some(flag) => !self.is_unknown(flag),
            None => true,
        });
        if self.experts_follow_tp() {
            arguments.remove(flag::EXPERT_TENSOR_PARALLEL_SIZE);
        }
        arguments
    }

    /// The trainers that the script may be written for.
    pub fn trainers(&self) -> Trainers {
        self.arguments().trainers()
    }

    /// The sizes that are known. `num_layers` leaves out `--noop-layers`.
    pub fn model(&self) -> ModelSizes {
        let mut model = self.arguments().model();
        // A size whose flag has an unknown value must not fall back to the trainer's default.
        let is_feed_forward_unknown = self.is_unknown(flag::FFN_HIDDEN_SIZE);
        let is_expert_unknown = self.is_unknown(flag::MOE_FFN_HIDDEN_SIZE)
            || (is_feed_forward_unknown && self.last_use(flag::MOE_FFN_HIDDEN_SIZE).is_none());
        let are_groups_unknown =
            self.is_unknown(flag::NUM_QUERY_GROUPS) || self.is_unknown(flag::GROUP_QUERY_ATTENTION);
        let is_shared_by_count = self.last_use(flag::MOE_SHARED_EXPERT_INTERMEDIATE_SIZE).is_none();
        for (size, is_unknown) in [
            (&mut model.num_layers, self.is_unknown(flag::NOOP_LAYERS)),
            (&mut model.ffn_hidden_size, is_feed_forward_unknown),
            (&mut model.num_query_groups, are_groups_unknown),
            (&mut model.kv_channels, self.is_unknown(flag::KV_CHANNELS)),
            (&mut model.moe_router_topk, self.is_unknown(flag::MOE_ROUTER_TOPK)),
            (&mut model.moe_ffn_hidden_size, is_expert_unknown),
            (&mut model.moe_shared_ffn_hidden_size, is_expert_unknown && is_shared_by_count),
            (&mut model.kv_lora_rank, self.is_unknown(flag::KV_LORA_RANK)),
            (&mut model.qk_head_dim, self.is_unknown(flag::QK_HEAD_DIM)),
            (&mut model.qk_pos_emb_head_dim, self.is_unknown(flag::QK_POS_EMB_HEAD_DIM)),
            (&mut model.v_head_dim, self.is_unknown(flag::V_HEAD_DIM)),
        ] {
            size.take_if(|_| is_unknown);
        }
        model
    }

    pub fn global_batch_size(&self) -> Option<u32> {
        self.arguments().global_batch_size()
    }

    /// The script's own layout, flag for flag, so `sp` may be on with `tp` 1. `dp` is 1 when the devices
    /// are unknown. Fails with the line when a part of it is unknown.
    pub fn layout(&self) -> Result<Layout> {
        if let Some(stray) = self.flags.strays.first() {
            bail!(self.describe_stray(stray).refusal());
        }
        let layout_flags = Flag::all().filter(|flag| flag.role() == Role::Layout && *flag == flag.usual());
        for flag in layout_flags.chain([flag::NUM_LAYERS]).filter(|&flag| flag != flag::GLOBAL_BATCH_SIZE) {
            if let Some(unknown) = self.last_use(flag).and_then(|used| self.describe_unknown(used)) {
                bail!(unknown.refusal());
            }
        }
        self.arguments().layout(self.devices()).map_err(|flag| self.malformed(flag))
    }

    fn malformed(&self, flag: Flag) -> Error {
        let used = self.last_use(flag);
        let place = self.trace.name(used.and_then(FlagUse::place).unwrap_or(self.launch.place));
        let name = used.map_or(flag.name(), |used| &used.name);
        match used.map(FlagUse::value).filter(|value| !value.is_empty()) {
            Some(value) => anyhow!("{place}: {value:?} is no valid value for {name}"),
            None => anyhow!(
                "{place}: {name} gets no value. If it comes from the environment, give it with --set NAME=VALUE"
            ),
        }
    }

    /// The use that counts, under any of the flag's names.
    pub(super) fn last_use(&self, flag: Flag) -> Option<&FlagUse> {
        self.flags.uses.iter().rfind(|used| used.meaning == Some(flag.usual()))
    }

    fn is_unknown(&self, flag: Flag) -> bool {
        self.last_use(flag).is_some_and(|used| used.unknown().is_some())
    }

    pub(super) fn text(&self) -> String {
        let files: Vec<String> = self.trace.files.iter().map(|(_, document)| document.whole()).collect();
        files.join("\n")
    }
}

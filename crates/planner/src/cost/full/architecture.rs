//! A model's sizes with the gaps filled.

use profile_agent_core::job::{Arguments, Workload};
use profile_agent_core::trainers::{Flag, SampleLengths, Stages, flag};

use super::layer_kind::LayerKind;
use super::options::Options;
use super::saving::{LatentPadding, Saving};
use crate::cost::{BlockProfile, Layers, Refusal};

/// Megatron's default.
const USUAL_VOCABULARY_MULTIPLE: f64 = 128.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Experts {
    pub count: f64,
    pub chosen: f64,
    /// The router picks groups before it picks experts, so a group's loads rise together. Else there is one an expert.
    pub groups: f64,
    pub width: f64,
    pub shared_width: f64,
    /// Every expert gets as many tokens, by padding or by a fixed router.
    pub balanced: bool,
    /// Under `--moe-tp-extend-ep` the tensor-parallel ranks have different experts, and split none.
    pub are_whole: bool,
}

/// The low-rank projections of latent attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Latent {
    pub query_rank: Option<f64>,
    pub key_value_rank: f64,
    pub rotary_width: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Architecture {
    pub layers: u32,
    pub kinds: Layers<LayerKind>,
    /// Where the job's own flags put its layers.
    pub stated_stages: Option<Stages>,
    pub hidden: f64,
    pub ffn: f64,
    pub heads: f64,
    pub kv_heads: f64,
    pub key_width: f64,
    pub value_width: f64,
    pub vocabulary: f64,
    /// Each device's share of it is padded to a multiple of this.
    pub vocabulary_multiple: f64,
    /// The tokens of a sequence. Unpadded samples are all taken to be as long as the longest.
    pub sequence: f64,
    /// The tokens that can attend to each other: those of a document, where a sequence is packed from several.
    pub document: f64,
    pub gated: bool,
    /// The attention's output is multiplied by a gate, which has a projection beside the queries'.
    pub gates_attention: bool,
    /// `--tp-2d` splits the hidden state between layers, as sequence parallelism does.
    pub splits_hidden_state: bool,
    /// It has parts that the formulas do not follow.
    pub is_unfamiliar: bool,
    pub tied: bool,
    pub flash: bool,
    pub dropout: bool,
    pub experts: Option<Experts>,
    pub latent: Option<Latent>,
    pub prediction_layers: f64,
    /// Bytes of one activation or weight.
    pub element: f64,
    pub options: Options,
    pub saving: Saving,
}

impl Architecture {
    /// The one width that latent attention's keys and values are padded to for the fused kernel, if they are.
    pub fn padded_head_width(&self) -> Option<f64> {
        let LatentPadding::ToMultiple(multiple) = self.saving.latent_padding else { return None };
        let differ = self.latent.is_some() && self.key_width != self.value_width;
        differ.then(|| (self.key_width.max(self.value_width) / multiple).ceil() * multiple)
    }

    /// Sizes that the workload leaves out come from the profile's tensors, or are Megatron's defaults.
    pub fn of(workload: &Workload, profile: &BlockProfile) -> Result<Self, Refusal> {
        let (model, arguments) = (&workload.model, &workload.arguments);
        let unknown = |what: &str| Refusal::Unknown(format!("the model's {what} is unknown"));
        let size = |size: Option<u32>| size.filter(|&size| size > 0).map(f64::from);
        let layers = model.num_layers.ok_or_else(|| unknown("number of layers"))?;
        let sequence = size(workload.sample_tokens()).ok_or_else(|| unknown("sequence length"))?;
        let dtype = model.dtype.as_deref().unwrap_or("bf16");
        let element = if dtype == "fp32" { 4.0 } else { 2.0 };
        let seen = profile.sets.iter().find(|set| !set.out_of_memory);
        let seen_hidden = seen.map(|set| {
            let parts =
                f64::from(set.shape.cp()) * f64::from(if set.shape.sp() { set.shape.tp() } else { 1 });
            set.layers.get(0).input_bytes * parts / (element * sequence * f64::from(set.shape.mbs()))
        });
        let hidden = size(model.hidden_size)
            .or(seen_hidden.filter(|&size| size >= 1.0))
            .ok_or_else(|| unknown("hidden size"))?;
        let seen_vocabulary =
            seen.map(|set| set.head.weight_bytes * f64::from(set.shape.tp()) / (element * hidden));
        let vocabulary = size(model.vocab_size).or(seen_vocabulary.filter(|&size| size >= 1.0));
        let heads = size(model.num_attention_heads).unwrap_or((hidden / 128.0).max(1.0));
        let gated =
            model.swiglu.unwrap_or(size(model.ffn_hidden_size).is_some_and(|ffn| ffn != 4.0 * hidden));
        let ffn = size(model.ffn_hidden_size).unwrap_or(hidden * if gated { 8.0 / 3.0 } else { 4.0 });
        // A table of runs has no column for the head sizes of latent attention, but may list their flags.
        let head_size = |stated: Option<u32>, flag: Flag| {
            size(stated).or_else(|| arguments.value_or_default(flag)?.parse().ok()).unwrap_or_default()
        };
        let latent = size(model.kv_lora_rank).map(|key_value_rank| Latent {
            query_rank: size(model.q_lora_rank),
            key_value_rank,
            rotary_width: head_size(model.qk_pos_emb_head_dim, flag::QK_POS_EMB_HEAD_DIM),
        });
        let head_width = size(model.kv_channels).unwrap_or(hidden / heads);
        let (key_width, value_width) = latent.map_or((head_width, head_width), |latent| {
            let plain = head_size(model.qk_head_dim, flag::QK_HEAD_DIM);
            (plain + latent.rotary_width, head_size(model.v_head_dim, flag::V_HEAD_DIM))
        });
        let experts = size(model.num_experts).map(|count| Experts {
            count,
            chosen: size(model.moe_router_topk).unwrap_or(2.0).min(count),
            groups: routing_groups(arguments).unwrap_or(count).min(count),
            width: size(model.moe_ffn_hidden_size).unwrap_or(ffn),
            shared_width: size(model.moe_shared_ffn_hidden_size).unwrap_or(0.0),
            balanced: [
                flag::MOE_PAD_EXPERT_INPUT_TO_CAPACITY,
                flag::MOE_ROUTER_FORCE_LOAD_BALANCING,
                flag::FIX_ROUTER,
            ]
            .into_iter()
            .any(|name| arguments.has(name)),
            are_whole: arguments.has(flag::MOE_TP_EXTEND_EP),
        });
        let plans = Layers::from_each(arguments.layer_plans(layers, experts.is_some()));
        let kinds = plans.map(|plans| plans.map(|_, &plan| LayerKind::of(plan, arguments, hidden)));
        let is_packed = arguments.sample_lengths() == SampleLengths::Packed;
        Ok(Self {
            layers,
            kinds: kinds.ok_or_else(|| unknown("number of layers"))?,
            stated_stages: arguments.stages().ok().filter(|stages| stages.layers == Some(layers)),
            hidden,
            ffn,
            heads,
            kv_heads: size(model.num_query_groups).filter(|_| latent.is_none()).unwrap_or(heads),
            key_width,
            value_width,
            vocabulary: vocabulary.ok_or_else(|| unknown("vocabulary size"))?,
            sequence,
            document: size(model.sample_length).filter(|_| is_packed).unwrap_or(sequence).min(sequence),
            vocabulary_multiple: match arguments.has(flag::PADDED_VOCAB_SIZE) {
                true => 1.0,
                false => size(arguments.vocabulary_multiple(1)).unwrap_or(USUAL_VOCABULARY_MULTIPLE),
            },
            gated,
            gates_attention: arguments.has(flag::ATTENTION_OUTPUT_GATE)
                || arguments.count(flag::FULL_ATTENTION_INTERVAL).is_some_and(|period| period > 0),
            splits_hidden_state: arguments.has(flag::TP_2D),
            is_unfamiliar: !arguments.unfamiliar_parts().is_empty(),
            tied: !model.untied_embeddings.unwrap_or(gated),
            flash: model.flash_attention.unwrap_or(true),
            dropout: model.dropout.unwrap_or(!gated),
            experts,
            latent,
            prediction_layers: size(model.mtp_num_layers).unwrap_or(0.0),
            element,
            options: Options::of(workload),
            saving: Saving::of(arguments),
        })
    }
}

/// Where a token goes to only some groups of experts. MindSpeed-LLM has a group for each rank, unless a flag says.
fn routing_groups(arguments: &Arguments) -> Option<f64> {
    let chosen = arguments.number(flag::MOE_ROUTER_GROUP_TOPK)?;
    let groups = arguments
        .number(flag::MOE_ROUTER_NUM_GROUPS)
        .or(arguments.number(flag::EXPERT_MODEL_PARALLEL_SIZE))?;
    (chosen < groups).then_some(groups)
}

//! How the trainer does the work: the switches that change a step's time alone. Those that also change
//! what a layer keeps are in `saving`.

use profile_agent_core::job::{Arguments, Trainers};
use profile_agent_core::trainers::{Flag, flag};

/// How a tensor-parallel exchange runs beside the product that depends on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TensorOverlap {
    None,
    /// CoC cuts both into so many parts.
    InParts(f64),
    /// MC2, CoC's fused kernel, or Transformer Engine's user buffers.
    Fused,
}

/// How tokens reach their experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dispatcher {
    /// Every rank gathers all tokens, and picks its own.
    AllGather,
    AllToAll,
    /// The same, after an all-to-all that trades each rank's tokens for a slice of all tokens' features.
    SequenceAllToAll,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Implementation {
    /// `None` for a model without rotary positions.
    pub fuses_rotary: Option<bool>,
    /// Unfused attention can still scale, mask and take the softmax in one kernel.
    pub fuses_softmax: bool,
    /// A product adds a weight's gradient straight to the sum: in plain layers, and in grouped experts.
    pub fuses_accumulation: bool,
    pub fuses_expert_accumulation: bool,
    pub fuses_ring_update: bool,
    /// Mamba's scan.
    pub fuses_scan: bool,
    /// Without such a kernel, sparse attention computes every score and masks most.
    pub skips_unpicked_keys: bool,
    pub groups_experts: bool,

    pub has_position_bias: bool,
    /// Hyper-connections keep so many copies of the hidden state.
    pub residual_streams: Option<f64>,
    pub output_slices: f64,
    pub recomputes_prediction_layers: bool,
    /// Selective recompute repeats attention itself, unless it lists other modules alone.
    pub selects_attention: bool,
    /// `--mla-swap-core-attn-out`.
    pub swaps_attention_output: bool,
    /// `--reuse-fp32-param` takes the fp32 weights apart and joins them again in each step.
    pub rejoins_weights: bool,

    pub tensor_overlap: TensorOverlap,
    /// The two sizes of `--tp-2d`.
    pub tensor_grid: Option<[u32; 2]>,
    pub dispatcher: Dispatcher,
    pub overlaps_shared_expert: bool,
    /// One micro-batch's forward pass runs beside another's backward pass, and each hides the other's dispatch.
    pub pairs_passes: bool,
    /// The all-gather dispatcher sends the router's choices beside the tokens.
    pub overlaps_routing: bool,
    /// A ring that is not told that the mask is causal computes every block.
    pub has_general_mask: bool,
    /// Each rank gathers all keys and values, in place of a ring.
    pub gathers_keys: bool,
    /// MindSpeed's ring sends and receives in turn, unless it has a second group for that.
    pub ring_takes_turns: bool,
    pub overlaps_gradients: bool,
    pub overlaps_gather: bool,
    pub overlaps_transfers: bool,
    pub defers_last_weight_gradients: bool,
}

impl Implementation {
    pub fn of(arguments: &Arguments) -> Self {
        let has = |flag| arguments.has(flag);
        let has_any = |flags: &[Flag]| flags.iter().any(|&flag| arguments.has(flag));
        let count = |flag| arguments.value_or_default(flag)?.parse::<u32>().ok().filter(|&count| count > 0);
        // MindSpeed fuses a kernel where it is asked to, and Megatron unless it is asked not to. Flags that are
        // only part of a command line cannot show that a switch is missing.
        let must_ask = arguments.is_whole() && arguments.trainers().is_within(Trainers::MINDSPEED);
        let fuses_rotary = match must_ask {
            true => has_any(&[flag::USE_FUSED_ROTARY_POS_EMB, flag::USE_FUSED_ROTARY_POS_EMB_NEW]),
            false => !has(flag::NO_ROPE_FUSION),
        };
        let positions = arguments.value(flag::POSITION_EMBEDDING_TYPE);
        let has_rotary = has(flag::USE_ROTARY_POSITION_EMBEDDINGS)
            || positions.is_some_and(|kind| !["learned_absolute", "alibi", "none"].contains(&kind));
        let algorithm = arguments.value(flag::CONTEXT_PARALLEL_ALGO).or(arguments.value(flag::CP_COMM_TYPE));
        let is_adaptive = algorithm.is_some_and(|name| name.ends_with("adaptive_cp_algo"));
        let fuses_accumulation = !has(flag::NO_GRADIENT_ACCUMULATION_FUSION);
        Self {
            fuses_rotary: has_rotary.then_some(fuses_rotary),
            fuses_softmax: !has(flag::NO_MASKED_SOFTMAX_FUSION),
            fuses_accumulation,
            fuses_expert_accumulation: match must_ask {
                true => has(flag::GEMM_GRADIENT_ACCUMULATION_FUSION),
                false => fuses_accumulation,
            },
            fuses_ring_update: !must_ask || has(flag::USE_FUSED_RING_ATTENTION_UPDATE),
            fuses_scan: !must_ask,
            skips_unpicked_keys: has_any(&[
                flag::USE_SPARSE_FLASH_ATTN,
                flag::USE_FUSED_SPARSE_FLASH_ATTENTION,
            ]),
            groups_experts: has(flag::MOE_GROUPED_GEMM) || !arguments.is_whole(),

            has_position_bias: positions == Some("alibi"),
            residual_streams: count(flag::HC_MULT).filter(|_| has(flag::ENABLE_MHC)).map(f64::from),
            output_slices: count(flag::OUTPUT_LAYER_SLICE_NUM).map_or(1.0, f64::from),
            recomputes_prediction_layers: has(flag::RECOMPUTE_MTP_LAYER),
            selects_attention: arguments
                .value(flag::RECOMPUTE_MODULES)
                .is_none_or(|all| all.contains("core_attn")),
            swaps_attention_output: has(flag::MLA_SWAP_CORE_ATTN_OUT),
            rejoins_weights: has(flag::REUSE_FP32_PARAM),

            tensor_overlap: tensor_overlap(arguments),
            tensor_grid: count(flag::TP_X)
                .zip(count(flag::TP_Y))
                .filter(|_| has(flag::TP_2D))
                .map(<[_; 2]>::from),
            dispatcher: match arguments.value(flag::MOE_TOKEN_DISPATCHER_TYPE) {
                Some("allgather") => Dispatcher::AllGather,
                None if arguments.is_whole() && arguments.trainers() != Trainers::DEEPSPEED => {
                    Dispatcher::AllGather
                }
                Some("alltoall_seq") => Dispatcher::SequenceAllToAll,
                _ => Dispatcher::AllToAll,
            },
            overlaps_shared_expert: has(flag::MOE_SHARED_EXPERT_OVERLAP),
            pairs_passes: has_any(&[flag::MOE_FB_OVERLAP, flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM]),
            overlaps_routing: has(flag::MOE_PERMUTATION_ASYNC_COMM),
            has_general_mask: arguments.is(flag::ATTENTION_MASK_TYPE, "general") && !is_adaptive,
            gathers_keys: matches!(algorithm, Some("kvallgather_cp_algo" | "allgather" | "all_gather")),
            ring_takes_turns: must_ask && !has(flag::USE_CP_SEND_RECV_OVERLAP),
            overlaps_gradients: has(flag::OVERLAP_GRAD_REDUCE),
            overlaps_gather: has(flag::OVERLAP_PARAM_GATHER),
            overlaps_transfers: !has(flag::NO_OVERLAP_P2P_COMMUNICATION),
            defers_last_weight_gradients: has(flag::DUALPIPEV_DW_DETACH),
        }
    }
}

fn tensor_overlap(arguments: &Arguments) -> TensorOverlap {
    let is_fused =
        [flag::TP_COMM_OVERLAP, flag::USE_ASCEND_MC2, flag::USE_MC2].iter().any(|flag| arguments.has(flag));
    let has_coc = arguments.has(flag::USE_ASCEND_COC);
    if is_fused || (has_coc && arguments.has(flag::COC_FUSED_KERNEL)) {
        return TensorOverlap::Fused;
    }
    // CoC's default is one part, which overlaps nothing.
    let parts = arguments.number(flag::COC_PARALLEL_NUM).filter(|&parts| has_coc && parts > 1.0);
    parts.map_or(TensorOverlap::None, TensorOverlap::InParts)
}

//! What a job's flags change in the formulas, beside the model's sizes.

use profile_agent_core::job::{Arguments, Workload};
use profile_agent_core::trainers::{ContextAlgorithm, Flag, Objective, RecomputeMethod, SampleLengths, flag};

use super::implementation::Implementation;
use super::role::Role;

const FP32_BYTES: f64 = 4.0;

/// LoRA's adapters. Where there are some, every other weight is frozen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LowRank {
    pub rank: f64,
    /// A bit for each [`Role`] whose linear layers get an adapter.
    targets: u32,
    /// The frozen weights of the layers are held in four bits, and unpacked for each product (QLoRA).
    pub quantizes_base: bool,
}

impl LowRank {
    pub fn adapts(&self, role: Role) -> bool {
        self.targets & 1 << role as u32 != 0
    }
}

/// Which of a chunk's layers a switch applies to. They follow the layers that are recomputed whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LayerCount {
    None,
    First(u32),
    All,
}

impl LayerCount {
    fn of(arguments: &Arguments, switch: Flag, count: Flag) -> Self {
        if arguments.has(switch) { arguments.count(count).map_or(Self::All, Self::First) } else { Self::None }
    }
}

/// The parts of a layer whose saved tensors `--swap-attention` moves to the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SwappedModules {
    pub attention: bool,
    pub mlp: bool,
}

/// How much of an expert layer MindSpeed's `--moe-zero-memory` computes again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ZeroMemory {
    Off,
    /// The dispatch of the tokens, with its all-to-all, and the activation function.
    Dispatch,
    /// Those and the experts' first product, in so many layers of a chunk. The others are as under `Dispatch`.
    FirstProduct(LayerCount),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Options {
    /// Bytes a trained parameter.
    pub gradient: f64,
    pub optimizer: f64,
    /// The part of `optimizer` that is a copy in fp32 of a 16-bit gradient.
    pub gradient_copy: f64,
    /// `--o2-optimizer` keeps Adam's moments in bf16.
    pub has_narrow_moments: bool,
    /// The distributed optimizer has so many copies of its state among the replicas.
    pub optimizer_instances: f64,
    /// The optimizer's state lives on the host, and visits the device in this many parts.
    pub swapped_optimizer_parts: Option<f64>,
    pub adapters: Option<LowRank>,
    /// A sample is a chosen and a rejected sequence.
    pub has_pairs: bool,
    /// DPO: a frozen copy of the model runs forward on both.
    pub has_reference_model: bool,
    pub sample_lengths: SampleLengths,
    /// The tokens of a sequence whose logits exist at once, under `--loss-compute-mode chunk`.
    pub loss_chunk: Option<f64>,
    pub recompute_method: RecomputeMethod,
    /// Counts of layers are of a stage and not of a chunk, under `--enable-recompute-layers-per-pp-rank`.
    pub counts_by_stage: bool,
    /// `--recompute-num-layers` without a granularity. No layer is recomputed whole, but other switches skip so many.
    pub marked_layers: u32,
    pub swap_attention: Option<SwappedModules>,
    pub recompute_activation_function: LayerCount,
    pub recompute_norm: LayerCount,
    pub zero_memory: ZeroMemory,
    /// `--moe-alltoall-overlap-comm` or `--moe-allgather-overlap-comm`.
    pub overlap_experts: bool,
    /// `--moe-fb-overlap`: one micro-batch's forward pass runs beside another's backward pass.
    pub overlap_passes: bool,
    /// `--schedules-method dualpipev`.
    pub dual_pipe: bool,
    pub implementation: Implementation,
    pub context: ContextAlgorithm,
}

impl Options {
    pub fn of(workload: &Workload) -> Self {
        let arguments = &workload.arguments;
        let has = |flag| arguments.has(flag);
        let traits = arguments.traits();
        let (gradient, optimizer) = state_bytes(arguments, workload.model.dtype.as_deref().unwrap_or("bf16"));
        let number = |flag| arguments.value_or_default(flag)?.parse::<f64>().ok().filter(|&size| size >= 1.0);
        Self {
            gradient,
            optimizer,
            gradient_copy: if gradient < FP32_BYTES { FP32_BYTES } else { 0.0 },
            has_narrow_moments: has(flag::O2_OPTIMIZER),
            optimizer_instances: number(flag::NUM_DISTRIBUTED_OPTIMIZER_INSTANCES).unwrap_or(1.0),
            swapped_optimizer_parts: has(flag::SWAP_OPTIMIZER)
                .then(|| number(flag::SWAP_OPTIMIZER_TIMES).unwrap_or(1.0)),
            adapters: traits.adapters.map(|adapters| LowRank {
                rank: f64::from(adapters.rank),
                targets: Role::ALL
                    .iter()
                    .filter(|role| adapters.targets.iter().any(|target| role.is_named(target)))
                    // Grouped experts are no linear modules, so no name reaches them.
                    .filter(|role| !(role.is_routed() && has(flag::MOE_GROUPED_GEMM)))
                    .fold(0, |bits, &role| bits | 1 << role as u32),
                quantizes_base: adapters.quantizes_base,
            }),
            has_pairs: traits.objective == Objective::Dpo || has(flag::IS_PAIRWISE_DATASET),
            has_reference_model: traits.objective == Objective::Dpo,
            sample_lengths: traits.sample_lengths,
            loss_chunk: number(flag::LOSS_CHUNK_SIZE)
                .filter(|_| arguments.is(flag::LOSS_COMPUTE_MODE, "chunk")),
            recompute_method: traits.recompute_method,
            counts_by_stage: has(flag::ENABLE_RECOMPUTE_LAYERS_PER_PP_RANK),
            marked_layers: arguments
                .count(flag::RECOMPUTE_NUM_LAYERS)
                .filter(|_| !has(flag::RECOMPUTE_GRANULARITY))
                .unwrap_or(0),
            swap_attention: has(flag::SWAP_ATTENTION).then(|| swapped_modules(arguments)),
            recompute_activation_function: LayerCount::of(
                arguments,
                flag::RECOMPUTE_ACTIVATION_FUNCTION,
                flag::RECOMPUTE_ACTIVATION_FUNCTION_NUM_LAYERS,
            ),
            recompute_norm: LayerCount::of(arguments, flag::RECOMPUTE_NORM, flag::RECOMPUTE_NORM_NUM_LAYERS),
            zero_memory: match arguments.value(flag::MOE_ZERO_MEMORY) {
                Some("level0") => ZeroMemory::Dispatch,
                Some("level1") => ZeroMemory::FirstProduct(LayerCount::of(
                    arguments,
                    flag::MOE_ZERO_MEMORY,
                    flag::MOE_ZERO_MEMORY_NUM_LAYERS,
                )),
                _ => ZeroMemory::Off,
            },
            overlap_experts: has(flag::MOE_ALLTOALL_OVERLAP_COMM) || has(flag::MOE_ALLGATHER_OVERLAP_COMM),
            overlap_passes: has(flag::MOE_FB_OVERLAP),
            dual_pipe: arguments.is(flag::SCHEDULES_METHOD, "dualpipev"),
            implementation: Implementation::of(arguments),
            context: ContextAlgorithm::of(arguments),
        }
    }

    /// The sequences that one sample of a micro-batch has.
    pub fn sequences_a_sample(&self) -> f64 {
        if self.has_pairs { 2.0 } else { 1.0 }
    }
}

/// The bytes of a trained parameter's gradient, and of its optimizer state.
fn state_bytes(arguments: &Arguments, dtype: &str) -> (f64, f64) {
    let has = |flag| arguments.has(flag);
    let (gradient, optimizer) = match dtype {
        "fp32" => (4.0, 8.0),
        "fp16" if has(flag::ACCUMULATE_ALLREDUCE_GRADS_IN_FP32) => (4.0, 12.0),
        "fp16" => (2.0, 16.0),
        _ if has(flag::GRAD_REDUCE_IN_BF16) => (2.0, 16.0),
        _ => (4.0, 12.0),
    };
    // The bf16 weight is the upper half of its fp32 copy.
    let reused = if has(flag::REUSE_FP32_PARAM) && dtype == "bf16" { 2.0 } else { 0.0 };
    let is_narrow =
        |moment| has(flag::O2_OPTIMIZER) || arguments.value(moment).is_some_and(|kind| kind != "fp32");
    let narrow_moments =
        [flag::EXP_AVG_DTYPE, flag::EXP_AVG_SQ_DTYPE].into_iter().filter(|&moment| is_narrow(moment));
    (gradient, optimizer - reused - 2.0 * narrow_moments.count() as f64)
}

fn swapped_modules(arguments: &Arguments) -> SwappedModules {
    let listed = arguments.value_or_default(flag::SWAP_MODULES).unwrap_or_default();
    let lists = |name| listed.split(',').any(|module| module.trim() == name);
    SwappedModules { attention: lists("self_attention"), mlp: lists("mlp") }
}

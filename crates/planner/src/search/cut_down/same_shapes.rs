//! The small run whose devices see the same tensors as those of the whole job.

use profile_agent_core::job::{Cluster, Illegal, Layout, ModelSizes, Workload};
use profile_agent_core::trainers::{ContextAlgorithm, flag, settle};

use super::small_run::{LAYERS, SmallRun};

/// Enough for gradients to accumulate.
const MICRO_BATCHES: u32 = 2;
/// Megatron's default of `--moe-router-topk`.
const USUAL_TOP_K: u32 = 2;

/// The run within `room` whose devices see the tensor shapes that `layout` gives `job`'s.
///
/// The pipeline and most layers go. Where that is not enough, `cp` shrinks with the sequence, `tp` with
/// all that it shards, and `ep` with the experts. The hidden size and the head width stay.
/// `cuts_vocabulary` says whether the job's tokens allow a smaller one under a given `tp`.
pub fn cut_down(
    job: &Workload,
    layout: &Layout,
    room: Cluster,
    cuts_vocabulary: impl Fn(u32) -> bool,
) -> Result<SmallRun, Illegal> {
    let mut run = SmallRun { job: job.clone(), layout: layout.clone() };
    if job.cluster.devices <= room.devices {
        return Ok(run);
    }

    while run.layout.tp * run.layout.cp > room.devices {
        if context_shrinks_first(&run.layout) {
            shrink_context(&mut run);
        } else {
            shrink_tensor(&mut run);
        }
    }
    if cuts_vocabulary(run.layout.tp) {
        divide(&mut run.job.model.vocab_size, layout.tp / run.layout.tp);
    }

    let stage_layers = job.model.num_layers.unwrap_or(LAYERS) / layout.pp;
    let layers = stage_layers.min(LAYERS).max(run.kinds_of_layer());
    run.keep_layers(layers, 1);
    run.fill(room);

    while run.layout.ep > 1 && !holds_whole_expert_groups(&run) {
        let factor = smallest_factor(run.layout.ep);
        run.layout.ep /= factor;
        drop_experts(&mut run.job.model, factor);
    }

    let micro_batches = job.micro_batches(layout).clamp(1, MICRO_BATCHES);
    run.job.global_batch_size = run.layout.dp * run.layout.mbs * micro_batches;
    settle(&run.job, &run.layout)?;
    Ok(run)
}

/// Each of `tp` and `cp` keeps two devices for as long as it can, so that its collectives stay in the run.
fn context_shrinks_first(layout: &Layout) -> bool {
    let Layout { tp, cp, .. } = *layout;
    cp >= 4 || tp == 1 || (tp == 2 && cp > 2)
}

fn holds_whole_expert_groups(run: &SmallRun) -> bool {
    let group = run.job.expert_tp(&run.layout) * run.layout.ep;
    run.job.cluster.devices.is_multiple_of(group)
}

fn shrink_context(run: &mut SmallRun) {
    let factor = smallest_factor(run.layout.cp);
    run.layout.cp /= factor;
    divide(&mut run.job.model.seq_length, factor);

    // The hybrid algorithm needs a ring around its Ulysses groups.
    let algorithm = ContextAlgorithm::of(&run.job.arguments);
    if matches!(algorithm, ContextAlgorithm::Hybrid(ulysses) if ulysses >= run.layout.cp) {
        run.replace_value(flag::CONTEXT_PARALLEL_ALGO, "megatron_cp_algo");
        run.replace_value(flag::CP_COMM_TYPE, "p2p");
    }
}

fn shrink_tensor(run: &mut SmallRun) {
    let factor = smallest_factor(run.layout.tp);
    let experts_are_sharded = run.job.expert_tp(&run.layout) == run.layout.tp;
    run.layout.tp /= factor;
    run.layout.sp &= run.layout.tp > 1;
    if experts_are_sharded && run.layout.etp.is_some() {
        run.layout.etp = Some(run.layout.tp);
    }

    let model = &mut run.job.model;
    // The trainer would derive these two from sizes that are about to change.
    model.kv_channels = model.kv_channels.or(usual_head_width(model));
    model.ffn_hidden_size = model.ffn_hidden_size.or(model.usual_mlp_width());
    divide(&mut model.num_attention_heads, factor);
    divide(&mut model.num_query_groups, factor);
    divide(&mut model.ffn_hidden_size, factor);
    divide(&mut model.moe_shared_ffn_hidden_size, factor);

    if run.job.arguments.has(flag::MOE_TP_EXTEND_EP) {
        drop_experts(model, factor);
    } else if experts_are_sharded {
        divide(&mut model.moe_ffn_hidden_size, factor);
        run.replace_value(flag::EXPERT_TENSOR_PARALLEL_SIZE, run.layout.tp);
    }
}

fn drop_experts(model: &mut ModelSizes, factor: u32) {
    divide(&mut model.num_experts, factor);
    let chosen = model.moe_router_topk.unwrap_or(USUAL_TOP_K);
    if model.num_experts.is_some_and(|experts| experts < chosen) {
        model.moe_router_topk = model.num_experts;
    }
}

/// Megatron's default of `--kv-channels`.
fn usual_head_width(model: &ModelSizes) -> Option<u32> {
    Some(model.hidden_size? / model.num_attention_heads?.max(1))
}

fn divide(size: &mut Option<u32>, factor: u32) {
    *size = size.map(|size| size.div_ceil(factor));
}

fn smallest_factor(number: u32) -> u32 {
    (2..number).find(|factor| number.is_multiple_of(*factor)).unwrap_or(number)
}

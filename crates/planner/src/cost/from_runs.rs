//! Captured runs as a block profile, and as evidence for the `full` model.

use std::collections::BTreeMap;

use profile_agent_core::capture::{ModuleKind, StepKind, TensorShape};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Cluster, MAX_LAYERS, ModelSizes, Workload};
use profile_agent_core::profile::{ModuleProfile, PassProfile, RankProfile, Run, median};
use profile_agent_core::trainers::{SampleLengths, flag};

use super::{Block, BlockProfile, BlockSet, BlockShape, Evidence, Layers, Links, MeasuredRun};
use super::{Ground, SoloStep};
use crate::device::Hardware;

/// One set of blocks for each shape among `runs`, which are oldest first and of one model.
///
/// A block is the median over ranks, and over the layers of its kind, in the newest run that measured
/// it. A shape gets no set until its first and last stages have both been captured. Runs under
/// selective recompute are left out, since their layers never keep the attention scores.
pub fn block_profile(runs: &[Run]) -> BlockProfile {
    let model = runs.last().map(sizes).unwrap_or_default();
    BlockProfile { model, sets: block_sets(runs.iter()), links: Links::default() }
}

fn block_sets<'a>(runs: impl Iterator<Item = &'a Run>) -> Vec<BlockSet> {
    let mut by_shape: BTreeMap<BlockShape, Vec<&Run>> = BTreeMap::new();
    for run in runs {
        let layout = run.layout();
        if layout.known_mbs().is_some() && !layout.recompute.is_selective() {
            by_shape.entry(BlockShape::of(&layout)).or_default().push(run);
        }
    }
    by_shape.into_iter().filter_map(|(shape, runs)| block_set(shape, &runs)).collect()
}

/// The blocks, whole steps, peaks and failures of `runs`, which are oldest first and of one model.
pub fn evidence(runs: &[Run]) -> Evidence {
    Evidence {
        profile: profile_with_rehearsals(runs),
        profiled: runs.last().map(workload_of),
        runs: runs.iter().filter_map(measured_run).collect(),
        hardware: captured_hardware(runs).unwrap_or_default(),
        ..Evidence::default()
    }
}

/// The blocks of the trials, and at each shape that none of those has, the sizes of a rehearsal's or a solo run's.
/// A solo run's blocks lack their communication, so only its whole step counts as a time.
fn profile_with_rehearsals(runs: &[Run]) -> BlockProfile {
    let mut sets = block_sets(runs.iter().filter(|run| ground_of(run) == Ground::Trial));
    let without_times = |block: &Block| Block { forward_ns: 0.0, backward_ns: 0.0, ..*block };
    for set in block_sets(runs.iter().filter(|run| ground_of(run) != Ground::Trial)) {
        if sets.iter().all(|real| real.shape != set.shape) {
            sets.push(BlockSet {
                head: without_times(&set.head),
                layers: set.layers.map(|_, layer| without_times(layer)),
                norm: without_times(&set.norm),
                tail: without_times(&set.tail),
                ..set
            });
        }
    }
    BlockProfile { model: runs.last().map(sizes).unwrap_or_default(), sets, links: Links::default() }
}

pub fn ground_of(run: &Run) -> Ground {
    run.ranks.iter().map(|rank| Ground::from(rank.header.evidence)).min().unwrap_or_default()
}

/// The device of the newest of `runs` that tells one.
pub fn captured_hardware(runs: &[Run]) -> Option<Hardware> {
    runs.iter().rev().find_map(|run| Hardware::captured(&run.representative_rank().header.device))
}

/// The job that a run was of. Its global batch is 0 where neither the job nor its steps show it.
pub fn workload_of(run: &Run) -> Workload {
    let (representative, layout) = (run.representative_rank(), run.layout());
    let counted =
        representative.micro_batches.map(|count| count.saturating_mul(layout.dp).saturating_mul(layout.mbs));
    let mut arguments = representative.job.arguments();
    let kinds = layer_kinds(run);
    let is_mixed = kinds.contains(&ModuleKind::Layer) && kinds.contains(&ModuleKind::MoeLayer);
    if is_mixed && !arguments.is_whole() {
        let pattern: Vec<_> =
            kinds.iter().map(|&kind| if kind == ModuleKind::MoeLayer { "1" } else { "0" }).collect();
        arguments.set(flag::MOE_LAYER_FREQ, format!("[{}]", pattern.join(",")));
    }
    Workload {
        model: sizes(run),
        cluster: Cluster { devices: run.world_size(), devices_per_node: run.devices_per_node() },
        global_batch_size: representative.job.global_batch_size.or(counted).unwrap_or(0),
        arguments,
    }
}

/// What the job states, and else what its layers show.
fn sizes(run: &Run) -> ModelSizes {
    let mut sizes = run.representative_rank().job.sizes();
    let layers = layer_kinds(run).len() as u32;
    sizes.num_layers = sizes.num_layers.or((layers > 0).then_some(layers));
    let input = modules(run, is_layer).find_map(|layer| layer.info.input_shapes.as_ref()?.first());
    if let Some(TensorShape { shape, dtype }) = input.filter(|_| run.layout().tp == 1)
        && let [first, second, hidden] = shape[..]
    {
        let tokens = first.saturating_mul(second).checked_div(run.layout().mbs.into());
        sizes.hidden_size = sizes.hidden_size.or(hidden.try_into().ok());
        sizes.seq_length = sizes.seq_length.or(tokens.and_then(|tokens| tokens.try_into().ok()));
        sizes.dtype = sizes.dtype.or_else(|| dtype.ends_with("32").then(|| "fp32".to_owned()));
    }
    if run.representative_rank().job.arguments().sample_lengths() == SampleLengths::Varying {
        sizes.sample_length = captured_sample_length(run);
    }
    sizes
}

/// The length of the unpadded batch whose shapes were captured, from a layer's `[tokens, batch, hidden]`.
fn captured_sample_length(run: &Run) -> Option<u32> {
    let input = modules(run, is_layer).find_map(|layer| layer.info.input_shapes.as_ref()?.first())?;
    let layout = run.layout();
    let parts = layout.cp.saturating_mul(if layout.sp { layout.tp } else { 1 });
    u32::try_from(*input.shape.first()?).ok()?.checked_mul(parts)
}

fn is_layer(kind: ModuleKind) -> bool {
    matches!(kind, ModuleKind::Layer | ModuleKind::MoeLayer)
}

fn modules(run: &Run, wanted: impl Fn(ModuleKind) -> bool) -> impl Iterator<Item = &ModuleProfile> {
    run.ranks.iter().flat_map(|rank| &rank.modules).filter(move |module| wanted(module.kind()))
}

/// The kinds of the captured layers, in the model's order.
fn layer_kinds(run: &Run) -> Vec<ModuleKind> {
    let place = |path: &str| (path.rsplit('.').find_map(|part| part.parse::<u32>().ok()), path.to_owned());
    let layers: BTreeMap<_, _> =
        modules(run, is_layer).map(|layer| (place(&layer.info.path), layer.kind())).collect();
    layers.into_values().take(MAX_LAYERS as usize).collect()
}

fn block_set(shape: BlockShape, runs: &[&Run]) -> Option<BlockSet> {
    let newest = |kind| runs.iter().rev().find_map(|run| typical(run, kind));
    let kinds = runs.iter().map(|run| layer_kinds(run)).max_by_key(Vec::len)?;
    let (dense, experts) = (newest(ModuleKind::Layer), newest(ModuleKind::MoeLayer));
    let layers = kinds.into_iter().map(|kind| if kind == ModuleKind::Layer { dense } else { experts });
    let output = newest(ModuleKind::Tail)?;
    let tail = newest(ModuleKind::Loss).map_or(output, |loss| in_a_row(&output, &loss));
    Some(BlockSet {
        shape,
        head: newest(ModuleKind::Head)?,
        layers: Layers::from_each(layers.collect::<Option<Vec<_>>>()?)?,
        norm: newest(ModuleKind::Norm).unwrap_or_default(),
        tail,
        out_of_memory: false,
    })
}

/// Two blocks in a row, as one.
fn in_a_row(first: &Block, second: &Block) -> Block {
    Block {
        input_bytes: first.input_bytes,
        output_bytes: second.output_bytes,
        forward_reserve_bytes: second
            .forward_reserve_bytes
            .max(first.forward_reserve_bytes - second.activation_bytes),
        backward_reserve_bytes: second
            .backward_reserve_bytes
            .max(first.backward_reserve_bytes - second.activation_bytes),
        ..first.zip(second, |a, b| a + b)
    }
}

/// One layer of a kind, or all of a rank's other modules of a kind together.
fn typical(run: &Run, kind: ModuleKind) -> Option<Block> {
    let mut samples: Vec<Block> = Vec::new();
    // Of the stages that have a head, only the first has the embedding; the others have just its rotary tables.
    for rank in run.ranks.iter().filter(|rank| kind != ModuleKind::Head || rank.job.stage == 0) {
        let blocks = rank.of_kind(kind).filter_map(|module| block(module, rank));
        match is_layer(kind) {
            true => samples.extend(blocks),
            false => samples.extend(blocks.reduce(|first, second| in_a_row(&first, &second))),
        }
    }
    let middle = |of: fn(&Block) -> f64| median(samples.iter().map(of));
    Some(Block {
        forward_ns: middle(|block| block.forward_ns)?,
        backward_ns: middle(|block| block.backward_ns)?,
        input_bytes: middle(|block| block.input_bytes)?,
        output_bytes: middle(|block| block.output_bytes)?,
        weight_bytes: middle(|block| block.weight_bytes)?,
        activation_bytes: middle(|block| block.activation_bytes)?,
        forward_reserve_bytes: middle(|block| block.forward_reserve_bytes)?,
        backward_reserve_bytes: middle(|block| block.backward_reserve_bytes)?,
    })
}

fn block(module: &ModuleProfile, rank: &RankProfile) -> Option<Block> {
    let first =
        |shapes: &Option<Vec<TensorShape>>| shapes.iter().flatten().next().map_or(0.0, TensorShape::bytes);
    let kept = |pass: &PassProfile| pass.change_bytes.map_or(0.0, |bytes| bytes.median.max(0.0));
    let reserve = |pass: &PassProfile| {
        let peak = pass.peak_bytes.map_or(0.0, |bytes| bytes.median);
        (peak.max(pass.reserved_growth_bytes.unwrap_or(0) as f64) - kept(pass)).max(0.0)
    };
    let keeping = module.keeping_pass();
    // A rehearsed pass has no time, and neither has the backward pass of a frozen block in a finished step.
    let is_untimed = !rank.header.is_timed() && module.forward.change_bytes.is_some();
    let finished_a_step = !rank.steps.is_empty();
    Some(Block {
        forward_ns: module.forward.ns.map(|ns| ns.median).or(is_untimed.then_some(0.0))?,
        backward_ns: module.backward.ns.map(|ns| ns.median).or(finished_a_step.then_some(0.0))?,
        input_bytes: first(&module.info.input_shapes),
        output_bytes: first(&module.info.output_shapes),
        weight_bytes: module.info.parameter_bytes.unwrap_or(0) as f64,
        activation_bytes: kept(keeping),
        forward_reserve_bytes: reserve(keeping),
        backward_reserve_bytes: reserve(&module.backward),
    })
}

fn measured_run(run: &Run) -> Option<MeasuredRun> {
    let out_of_memory = run.out_of_memory().is_some();
    if !out_of_memory && run.representative_rank().steps.is_empty() {
        return None;
    }
    let header = &run.representative_rank().header;
    let ground = ground_of(run);
    // The CPU back end reports the machine's memory, which is no limit that the job ran under.
    let device_bytes = header.device.total_bytes.filter(|_| header.device.kind() != Some(DeviceKind::Cpu));
    let limit_bytes = match out_of_memory {
        true => device_bytes.or(header.memory_limit_bytes),
        // A rehearsal goes on past its device's memory, and a solo rank lacks the buffers for its peers.
        false => device_bytes.filter(|_| ground == Ground::Trial),
    };
    let mut stage_memory_bytes = Vec::new();
    let mut stage_state_bytes = Vec::new();
    for (stage, ranks) in run.stages() {
        let peak = ranks.iter().filter_map(|rank| allocator_peak_bytes(rank)).max();
        stage_memory_bytes.extend(peak.map(|bytes| (stage, bytes as f64)));
        let state = ranks.iter().filter_map(|rank| rank.highest(|step| step.allocated_bytes)).max();
        stage_state_bytes.extend(state.map(|bytes| (stage, bytes as f64)));
    }
    let timed_ranks = || run.ranks.iter().filter(|_| ground == Ground::Trial);
    let first_stage = timed_ranks().find(|rank| rank.job.stage == 0);
    Some(MeasuredRun {
        step_ns: median(timed_ranks().filter_map(|rank| Some(rank.step_ns(StepKind::Timed)?.median))),
        optimizer_ns: first_stage.and_then(|rank| Some(rank.optimizer_ns()?.median)),
        stage_memory_bytes,
        stage_state_bytes,
        outside_bytes: outside_bytes(run).map(|bytes| bytes as f64),
        out_of_memory,
        limit_bytes: limit_bytes.map(|bytes| bytes as f64),
        ground,
        solo: (ground == Ground::Solo).then(|| SoloStep::of(run)).flatten(),
        ..MeasuredRun::new(workload_of(run), run.layout())
    })
}

/// The most that a rank's allocator reserved.
pub(super) fn allocator_peak_bytes(rank: &RankProfile) -> Option<u64> {
    match rank.need {
        Some(need) => Some(need.total_bytes() - need.set_aside_bytes()),
        None => rank.highest(|step| step.peak_reserved_bytes).max(rank.peak_bytes()),
    }
}

/// The most that a rank's device held beside its allocator. Without a device, that is what a rehearsal set aside.
pub(super) fn rank_outside_bytes(rank: &RankProfile) -> Option<u64> {
    match rank.need {
        Some(need) => Some(need.set_aside_bytes()),
        None if !rank.header.is_timed() => None,
        None => rank.highest(|step| step.outside_bytes()),
    }
}

fn outside_bytes(run: &Run) -> Option<u64> {
    // A rehearsal's verdict is the highest need of any stage, and the highest peak with this must add up to it.
    if let Some(verdict) = run.ranks.iter().filter_map(|rank| Some(rank.need?.total_bytes())).max() {
        return verdict.checked_sub(run.ranks.iter().filter_map(allocator_peak_bytes).max()?);
    }
    run.ranks.iter().filter_map(rank_outside_bytes).max()
}

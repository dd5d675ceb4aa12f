//! Corrects what the first release recorded of a Megatron job, as far as the rest of the run tells.
//!
//! That release took some arguments at face value. Its captures are known by their lack of `trainers`.

use std::collections::BTreeSet;

use super::RankProfile;
use crate::capture::{Job, ModuleKind};
use crate::job::{Arguments, Layout, ModelSizes};
use crate::trainers::{Flag, Kind, flag, minor_version};

/// From this release of Megatron-Core on, `tp` may exceed the query groups.
const SPLITS_QUERY_GROUPS_FROM: u32 = 16;
/// How far a layer's parameters may be from a count that leaves out biases and norms, as a share of the
/// gap between the two counts that are to be told apart.
const PARAMETER_TOLERANCE: f64 = 0.25;

pub(super) fn correct(ranks: &mut [RankProfile]) {
    let is_early = |job: &Job| job.trainers.is_none() && job.versions.contains_key("megatron.core");
    let Some(first) = ranks.iter().find(|rank| is_early(&rank.job)) else { return };
    let layout = first.layout();
    let has_no_query_groups = has_no_query_groups(ranks, &first.job, &layout);
    let padding = no_op_layers(ranks, &first.job.model, &layout);
    let ulysses_size = ulysses_size(ranks, &layout);

    for job in ranks.iter_mut().map(|rank| &mut rank.job).filter(|job| is_early(job)) {
        let mut flags = passed_switches(&job.switches);
        if has_no_query_groups {
            job.model.num_query_groups = job.model.num_attention_heads;
        }
        if let (Some(padding), Some(layout)) = (&padding, &mut job.layout) {
            padding.apply(&mut job.model, layout, &mut flags);
        }
        match ulysses_size {
            Some(size) if size == layout.cp => flags.set(flag::CONTEXT_PARALLEL_ALGO, "ulysses_cp_algo"),
            Some(size) => {
                flags.set(flag::CONTEXT_PARALLEL_ALGO, "hybrid_cp_algo");
                flags.set(flag::ULYSSES_DEGREE_IN_CP, size);
            }
            None => {}
        }
        job.switches = flags.for_capture().words();
    }
}

/// Every argument that was true was written as a flag. Those that no flag switches on were defaults.
fn passed_switches(recorded: &[String]) -> Arguments {
    let mut passed = Arguments::default();
    for word in recorded {
        let argument = word.trim_start_matches('-').replace('-', "_");
        let switches_it_on = |flag: &Flag| {
            let is_positive = flag.kind() == Kind::Switch && !flag.switches_off();
            is_positive && !flag.is_derived() && flag.argument() == argument
        };
        if let Some((name, value)) = word.split_once('=') {
            passed.push(name, value);
        } else if word == flag::SCHEDULES_METHOD.name() {
            // MindSpeed has only this one.
            passed.push(word, "dualpipev");
        } else if let Some(flag) = Flag::all().find(switches_it_on) {
            passed.push(flag.name(), "");
        }
    }
    passed
}

/// Whether a recorded single query group is only the default of an argument that the job did not use.
fn has_no_query_groups(ranks: &[RankProfile], job: &Job, layout: &Layout) -> bool {
    let model = &job.model;
    if model.num_query_groups != Some(1) {
        return false;
    }
    let version = job.versions.get("megatron.core").and_then(|version| minor_version(version));
    let could_not_have_run = layout.tp > 1 && version.is_some_and(|minor| minor < SPLITS_QUERY_GROUPS_FROM);
    if could_not_have_run || model.kv_lora_rank.is_some() {
        return true;
    }
    let mut layers = ranks.iter().flat_map(|rank| &rank.modules);
    layers.any(|layer| {
        let bytes = layer.info.parameter_bytes;
        bytes.and_then(|bytes| has_keys_for_each_head(model, layout, layer.kind(), bytes)) == Some(true)
    })
}

/// Whether a layer with these parameters has a key and a value projection for each of its heads.
fn has_keys_for_each_head(model: &ModelSizes, layout: &Layout, kind: ModuleKind, bytes: u64) -> Option<bool> {
    let size = |size: Option<u32>| size.map(f64::from);
    let (hidden, heads) = (size(model.hidden_size)?, size(model.num_attention_heads)?);
    let width = match kind {
        ModuleKind::Layer => size(model.ffn_hidden_size)?,
        ModuleKind::MoeLayer => {
            let routed = size(model.num_experts)? / f64::from(layout.ep) * size(model.moe_ffn_hidden_size)?;
            routed + size(model.moe_shared_ffn_hidden_size).unwrap_or(0.0)
        }
        _ => return None,
    };
    let mlp = hidden * width * if model.swiglu? { 3.0 } else { 2.0 };
    let one_projection = hidden * size(model.kv_channels)?;
    let expected = mlp + 4.0 * heads * one_projection;
    let saved_by_one_group = 2.0 * (heads - 1.0) * one_projection;
    let element_bytes = if model.dtype.as_deref()? == "fp32" { 4.0 } else { 2.0 };
    let found = bytes as f64 / element_bytes * f64::from(layout.tp);
    Some((found - expected).abs() < PARAMETER_TOLERANCE * saved_by_one_group)
}

struct NoOpLayers {
    /// The real layers of each stage.
    stages: Vec<u32>,
    positions: BTreeSet<u32>,
}

impl NoOpLayers {
    fn apply(&self, model: &mut ModelSizes, layout: &mut Layout, flags: &mut Arguments) {
        let real: u32 = self.stages.iter().sum();
        let positions: Vec<String> = self.positions.iter().map(u32::to_string).collect();
        flags.set(flag::NUM_LAYERS, real + self.positions.len() as u32);
        flags.set(flag::NOOP_LAYERS, positions.join(","));
        model.num_layers = Some(real);
        layout.num_layer_list.clone_from(&self.stages);
    }
}

/// None where there are none, or where not every layer of every stage was captured.
fn no_op_layers(ranks: &[RankProfile], model: &ModelSizes, layout: &Layout) -> Option<NoOpLayers> {
    let (mut stages, mut positions) = (Vec::new(), BTreeSet::new());
    for stage in 0..layout.pp {
        let rank = ranks.iter().find(|rank| rank.job.stage == stage)?;
        let real = rank.of_kind(ModuleKind::Layer).chain(rank.of_kind(ModuleKind::MoeLayer));
        stages.push(real.count() as u32);
        for layer in rank.of_kind(ModuleKind::NoopLayer) {
            positions.insert(layer.info.path.rsplit('.').next()?.parse().ok()?);
        }
    }
    let counted = stages.iter().sum::<u32>() + positions.len() as u32;
    (!positions.is_empty() && model.num_layers == Some(counted)).then_some(NoOpLayers { stages, positions })
}

/// The devices that exchange heads. Within attention, only Ulysses sends all to all.
fn ulysses_size(ranks: &[RankProfile], layout: &Layout) -> Option<u32> {
    let calls = ranks.iter().flat_map(|rank| &rank.communication).map(|calls| &calls.example);
    let mut exchanges =
        calls.filter(|call| call.kind == "all_to_all" && call.part.as_deref() == Some("attention"));
    exchanges
        .find(|call| call.group_size > 1 && layout.cp.is_multiple_of(call.group_size))
        .map(|call| call.group_size)
}

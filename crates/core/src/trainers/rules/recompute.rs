//! The flags of recompute, and the counts of layers that must fit the new stages.

use super::draft::Draft;
use crate::job::{Recompute, Trainers};
use crate::trainers::table::{Flag, flag};

/// Every flag that says which layers are recomputed, or how its count is meant.
pub(super) const FLAGS: [Flag; 8] = [
    flag::RECOMPUTE_GRANULARITY,
    flag::RECOMPUTE_METHOD,
    flag::RECOMPUTE_NUM_LAYERS,
    flag::RECOMPUTE_ACTIVATIONS,
    flag::RECOMPUTE_MODULES,
    flag::CHECKPOINT_ACTIVATIONS,
    flag::CHECKPOINT_NUM_LAYERS,
    flag::ENABLE_RECOMPUTE_LAYERS_PER_PP_RANK,
];

/// States the wanted recompute, unless the job's flags already do, and gives the layout its usual form.
pub(super) fn write(draft: &mut Draft) {
    let wanted = draft.layout.recompute;
    let chunk = draft.stages().longest_chunk();
    let usual = |recompute| match recompute {
        Recompute::Layers(0) => Recompute::Off,
        Recompute::Layers(count) if chunk > 0 && count >= chunk => Recompute::Full,
        other => other,
    };
    draft.layout.recompute = usual(wanted);
    let own = draft.original.layout.as_ref().map(|own| (own.recompute, own.vpp));
    // A count over all of a stage's chunks means something else with another number of them.
    let is_by_stage = draft.has(flag::ENABLE_RECOMPUTE_LAYERS_PER_PP_RANK) && wanted.count().is_some();
    let is_stated = own
        .is_some_and(|(own, vpp)| usual(own) == usual(wanted) && (vpp == draft.layout.vpp || !is_by_stage));
    if is_stated {
        return;
    }
    let whole = |method: &str, count: u32| {
        vec![
            (flag::RECOMPUTE_GRANULARITY, "full".to_owned()),
            (flag::RECOMPUTE_METHOD, method.to_owned()),
            (flag::RECOMPUTE_NUM_LAYERS, count.to_string()),
        ]
    };
    let (flags, reason) = match wanted {
        Recompute::Off | Recompute::Layers(0) => (Vec::new(), "the new layout has no recompute"),
        Recompute::Selective => (
            vec![(flag::RECOMPUTE_GRANULARITY, "selective".to_owned())],
            "the new layout recomputes selectively",
        ),
        Recompute::Full => (whole("uniform", 1), "the new layout recomputes every layer"),
        Recompute::Layers(count) => {
            (whole("block", count), "the new layout recomputes some layers of each chunk")
        }
    };
    for flag in FLAGS {
        match flags.iter().find(|(written, _)| *written == flag) {
            Some((_, value)) => draft.state(flag, value),
            None => draft.drop(flag, reason),
        }
    }
}

pub(super) fn adjust(draft: &mut Draft) {
    let Some(total) = draft.stages().padded_layers() else { return };
    fit_groups(draft);
    for flag in [flag::RECOMPUTE_NORM_NUM_LAYERS, flag::RECOMPUTE_ACTIVATION_FUNCTION_NUM_LAYERS] {
        cap(draft, flag, total, "it cannot be above the layers");
    }
    cap(draft, flag::CONTEXT_PARALLEL_CACHE_INTERVAL, total - 1, "it must be below the layers");
    let stage = total / draft.layout.pp;
    // While MindSpeed checks this flag, MindSpeed-LLM has put the length of its list in place of the layers.
    let checked_stage = if draft.has(flag::NUM_LAYER_LIST) { 1 } else { stage };
    cap(draft, flag::MOE_ZERO_MEMORY_NUM_LAYERS, checked_stage, "the trainer takes no more for these stages");
}

fn cap(draft: &mut Draft, flag: Flag, most: u32, reason: &'static str) {
    if draft.count(flag).is_some_and(|count| count > most) {
        draft.set(flag, most, reason);
    }
}

/// The method `uniform` takes the layers in groups, and runs past the end of a chunk that is no whole number of them.
fn fit_groups(draft: &mut Draft) {
    let size_flag = match draft.trainers() == Trainers::DEEPSPEED && draft.has(flag::CHECKPOINT_ACTIVATIONS) {
        true => flag::CHECKPOINT_NUM_LAYERS,
        false if draft.is(flag::RECOMPUTE_METHOD, "uniform") => flag::RECOMPUTE_NUM_LAYERS,
        false => return,
    };
    let Some(size) = draft.count(size_flag).filter(|size| *size > 1) else { return };
    let divides_all = |size: &u32| draft.stages().chunks.iter().all(|chunk| chunk.is_multiple_of(*size));
    let fitting = (1..=size.min(draft.stages().longest_chunk())).rev().find(divides_all).unwrap_or(1);
    draft.set(size_flag, fitting, "layers are recomputed in groups, which must fill each chunk");
}

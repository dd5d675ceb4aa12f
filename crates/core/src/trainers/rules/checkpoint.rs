//! What a new layout means for the checkpoint that a job loads.
//!
//! No file is looked at. The checkpoint is taken to be one that the job loads as it is written.

use super::change::{CheckpointEffect, CheckpointOutcome};
use super::draft::Draft;
use super::original::{LLM, NEWEST_MEGATRON};
use crate::job::{Arguments, Layout, Trainers};
use crate::trainers::table::flag;

/// MindSpeed-LLM raises an error when it is asked to convert these as it starts.
const CONVERTED_ONLY_OFFLINE: [&str; 3] = ["deepseek3", "deepseek4", "longcat"];

impl CheckpointEffect {
    fn new(outcome: CheckpointOutcome, note: String) -> Self {
        Self { outcome, note }
    }

    /// For a layout that the rules have nothing to say about.
    pub fn unaffected(arguments: &Arguments) -> Self {
        match arguments.value(flag::LOAD).or(arguments.value(flag::PRETRAINED_CHECKPOINT)) {
            Some(path) => Self::new(CheckpointOutcome::Unchanged, format!("{} loads as it is", named(path))),
            None => Self::new(CheckpointOutcome::NotLoaded, "the script loads no checkpoint".to_owned()),
        }
    }
}

fn named(path: &str) -> String {
    match path {
        "" => "the checkpoint".to_owned(),
        _ if path.contains(char::is_whitespace) => format!("the checkpoint \"{path}\""),
        _ => format!("the checkpoint {path}"),
    }
}

/// `None` where the job loads no checkpoint, or loads it as before.
pub(super) fn effect(draft: &Draft) -> Option<CheckpointEffect> {
    let checkpoint = named(draft.value(flag::LOAD).or(draft.value(flag::PRETRAINED_CHECKPOINT))?);
    let own = draft.original.layout.as_ref()?;
    if !splits_weights_alike(draft, own) {
        return Some(of_other_split(draft, own, &checkpoint));
    }
    // The sharded state is gathered before it is saved, so the number of shards does not matter.
    (loads_optimizer(draft) && own.dist_opt != draft.layout.dist_opt).then(|| {
        let note = format!(
            "the weights in {checkpoint} load, but its optimizer state may not, since it was saved {} the \
             distributed optimizer; {} starts that state afresh",
            if own.dist_opt { "with" } else { "without" },
            flag::NO_LOAD_OPTIM
        );
        CheckpointEffect::new(CheckpointOutcome::WeightsOnly, note)
    })
}

fn splits_weights_alike(draft: &Draft, own: &Layout) -> bool {
    let has_same_stages = draft.original.stages.as_ref().is_some_and(|old| {
        let new = draft.stages();
        (&old.chunks, &old.noop, old.pp, old.is_folded)
            == (&new.chunks, &new.noop, new.pp, draft.has(flag::SCHEDULES_METHOD))
    });
    let (new, sharding) = (&draft.layout, [flag::TP_2D, flag::MOE_TP_EXTEND_EP]);
    has_same_stages
        && (own.tp, own.ep, draft.job().expert_tp(own)) == (new.tp, new.ep, draft.expert_tp)
        && sharding.into_iter().all(|flag| draft.has(flag) == draft.original.has(flag))
}

fn loads_optimizer(draft: &Draft) -> bool {
    let weights_only = [flag::NO_LOAD_OPTIM, flag::NO_SAVE_OPTIM, flag::FINETUNE, flag::ENABLE_HF2MG_CONVERT];
    draft.has(flag::LOAD) && !weights_only.into_iter().any(|flag| draft.has(flag))
}

fn of_other_split(draft: &Draft, own: &Layout, checkpoint: &str) -> CheckpointEffect {
    if draft.has(flag::ENABLE_HF2MG_CONVERT) {
        return of_hugging_face_weights(draft, checkpoint);
    }
    let format = draft.value(flag::CKPT_FORMAT).filter(|_| !draft.has(flag::AUTO_DETECT_CKPT_FORMAT));
    let is_distributed = match format {
        Some(format) => format != "torch",
        // MindSpeed has the same default, but its converter and its recipes write the `torch` format.
        None => draft.trainers().is_within(Trainers::MEGATRON) && !draft.is(flag::CKPT_FORMAT, "torch"),
    };
    if is_distributed {
        return of_distributed_format(draft, own, checkpoint);
    }
    let mut note = format!("{checkpoint} is split for the old layout, and must be converted for the new one");
    if format.is_none() && draft.trainers() != Trainers::DEEPSPEED {
        note += ", unless it is in a distributed format";
    } else if draft.trainers().is_within(LLM) && !draft.has(flag::LORA_TARGET_MODULES) {
        note += ", unless it holds Hugging Face weights, which the trainer converts as it starts";
    }
    CheckpointEffect::new(CheckpointOutcome::MustConvert, note)
}

/// With this flag the trainer refuses a folder that holds anything else.
fn of_hugging_face_weights(draft: &Draft, checkpoint: &str) -> CheckpointEffect {
    if let Some(model) = draft.value(flag::MODEL_TYPE_HF).filter(|name| CONVERTED_ONLY_OFFLINE.contains(name))
    {
        let note = format!(
            "the trainer refuses {} for {model} in any layout, so run its converter on {checkpoint} first, \
             with the new layout",
            flag::ENABLE_HF2MG_CONVERT
        );
        return CheckpointEffect::new(CheckpointOutcome::MustConvert, note);
    }
    let mut note = format!("the trainer converts {checkpoint} for the new layout as it starts");
    if draft.has(flag::LORA_LOAD) {
        note += &format!(", but not the adapters of {}, which are split for the old one", flag::LORA_LOAD);
        return CheckpointEffect::new(CheckpointOutcome::MustConvert, note);
    }
    CheckpointEffect::new(CheckpointOutcome::ConvertedAtStart, note)
}

fn of_distributed_format(draft: &Draft, own: &Layout, checkpoint: &str) -> CheckpointEffect {
    let is_sharded = own.dist_opt && loads_optimizer(draft);
    let may_be_tied_by_default =
        draft.trainers().overlaps(NEWEST_MEGATRON) && !draft.has(flag::DIST_CKPT_OPTIM_FULLY_RESHARDABLE);
    let obstacle = if is_sharded && may_be_tied_by_default {
        format!(
            "today's Megatron-LM reshards the optimizer state only if it was saved with {}",
            flag::DIST_CKPT_OPTIM_FULLY_RESHARDABLE
        )
    } else if is_sharded && draft.has(flag::NO_CKPT_FULLY_PARALLEL_SAVE) {
        format!("optimizer state that was saved with {} is not", flag::NO_CKPT_FULLY_PARALLEL_SAVE)
    } else if loads_optimizer(draft) && own.dist_opt != draft.layout.dist_opt {
        "the optimizer state may not load into the other kind of optimizer".to_owned()
    } else {
        let note =
            format!("{checkpoint} is resharded as it loads, if it is in the job's own, distributed format");
        return CheckpointEffect::new(CheckpointOutcome::Resharded, note);
    };
    let note = format!(
        "the weights in {checkpoint} are resharded as they load, but {obstacle}; {} starts that state afresh",
        flag::NO_LOAD_OPTIM
    );
    CheckpointEffect::new(CheckpointOutcome::WeightsOnly, note)
}

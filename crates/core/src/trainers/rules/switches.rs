//! Flags that are added or dropped on request, and what the trainers ask of the flags beside them.
//!
//! An added flag stays, or the layout is refused. One of the job's own that stands in its way goes.

use super::change::Change;
use super::draft::Draft;
use super::original::Original;
use crate::job::{Illegal, Layout, Recompute, Switches, Trainers, require};
use crate::trainers::arguments::are_equal;
use crate::trainers::table::{Flag, Kind, Role, flag};

/// The trainers refuse each flag beside any of those listed with it.
const CONFLICTS: &[(Flag, &[Flag])] = &[
    (flag::SWAP_OPTIMIZER, &[flag::REUSE_FP32_PARAM]),
    (flag::USE_ASCEND_MC2, &[flag::USE_ASCEND_COC, flag::MOE_ALLTOALL_MC2]),
    (flag::USE_ASCEND_MC2, &[flag::MOE_ALLTOALL_OVERLAP_COMM, flag::MOE_ALLGATHER_OVERLAP_COMM]),
    (flag::MOE_ALLTOALL_MC2, &[flag::MOE_ALLTOALL_OVERLAP_COMM, flag::MOE_ALLGATHER_OVERLAP_COMM]),
    (
        flag::MOE_FB_OVERLAP,
        &[
            flag::MOE_ALLTOALL_OVERLAP_COMM,
            flag::MOE_ALLTOALL_MC2,
            flag::MOE_ZERO_MEMORY_NUM_LAYERS,
            flag::OVERLAP_GRAD_REDUCE,
            flag::RECOMPUTE_IN_ADVANCE,
            flag::RECOMPUTE_IN_BUBBLE,
            flag::SWAP_ATTENTION,
            flag::USE_NANOPIPE,
        ],
    ),
    (flag::SCHEDULES_METHOD, &[flag::OVERLAP_GRAD_REDUCE, flag::SWAP_ATTENTION]),
    (flag::SWAP_ATTENTION, &[flag::RECOMPUTE_IN_BUBBLE, flag::ADAPTIVE_MEMORY_OPTIMIZATION]),
    (flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM, &[flag::MOE_SHARED_EXPERT_OVERLAP]),
];

/// The first flag is refused, or does nothing, without the second. A flag comes after the one that it needs.
const COMPANIONS: &[(Flag, Flag)] = &[
    (flag::OVERLAP_PARAM_GATHER, flag::OVERLAP_GRAD_REDUCE),
    (flag::OVERLAP_PARAM_GATHER_WITH_OPTIMIZER_STEP, flag::OVERLAP_PARAM_GATHER),
    (flag::RESET_BUCKET_GROUP_ORDER, flag::OVERLAP_PARAM_GATHER),
    (flag::SWAP_OPTIMIZER_TIMES, flag::SWAP_OPTIMIZER),
    (flag::SWAP_MODULES, flag::SWAP_ATTENTION),
    (flag::COC_PARALLEL_NUM, flag::USE_ASCEND_COC),
    (flag::COC_FUSED_KERNEL, flag::USE_ASCEND_COC),
    (flag::RECOMPUTE_NORM_NUM_LAYERS, flag::RECOMPUTE_NORM),
    (flag::RECOMPUTE_ACTIVATION_FUNCTION_NUM_LAYERS, flag::RECOMPUTE_ACTIVATION_FUNCTION),
    (flag::DUALPIPEV_DW_DETACH, flag::SCHEDULES_METHOD),
];

/// What must hold for a flag to be added. A job's own flags are not put to these, since releases differ.
struct Condition {
    flags: &'static [Flag],
    /// Ends the sentence "it needs …".
    need: &'static str,
    holds: fn(&Draft) -> bool,
}

const CONDITIONS: &[Condition] = &[
    Condition {
        flags: &[flag::REUSE_FP32_PARAM],
        need: "--bf16, and neither elastic training nor ZeRO 3",
        holds: |draft| {
            draft.has(flag::BF16) && draft.has_none(&[flag::ENABLE_ELASTIC_TRAINING, flag::ENABLE_ZERO3])
        },
    },
    Condition {
        flags: &[flag::REUSE_FP32_PARAM, flag::SWAP_OPTIMIZER],
        need: "another optimizer than fused_ema_adamw",
        holds: |draft| !draft.is(flag::OPTIMIZER_SELECTION, "fused_ema_adamw"),
    },
    Condition {
        flags: &[flag::SWAP_OPTIMIZER],
        need: "gradients and states that are not quantized",
        holds: |draft| draft.has_none(&[flag::QUANT_GRADS, flag::QUANT_STATES]),
    },
    Condition {
        flags: &[flag::SWAP_OPTIMIZER, flag::SWAP_ATTENTION],
        need: "a job without --enable-high-availability",
        holds: |draft| !draft.has(flag::ENABLE_HIGH_AVAILABILITY),
    },
    Condition {
        flags: &[flag::SWAP_ATTENTION, flag::USE_ASCEND_COC],
        need: "a job without LoRA",
        holds: |draft| !draft.has(flag::LORA_TARGET_MODULES),
    },
    Condition {
        flags: &[flag::RECOMPUTE_ACTIVATION_FUNCTION, flag::RECOMPUTE_NORM],
        need: "layers that are not recomputed whole",
        holds: |draft| draft.layout.recompute != Recompute::Full,
    },
    Condition {
        flags: &[flag::RECOMPUTE_ACTIVATION_FUNCTION, flag::RECOMPUTE_NORM, flag::SWAP_ATTENTION],
        need: "virtual stages to be stated by --num-layers-per-virtual-pipeline-stage",
        holds: |draft| draft.layout.vpp == 1 || draft.has(flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE),
    },
    Condition {
        flags: &[flag::RECOMPUTE_ACTIVATION_FUNCTION],
        need: "a job without --compress-dense",
        holds: |draft| draft.value(flag::COMPRESS_DENSE).is_none_or(|level| level == "disable"),
    },
    Condition {
        flags: &[flag::RECOMPUTE_NORM, flag::OVERLAP_PARAM_GATHER, flag::MOE_FB_OVERLAP],
        need: "Megatron-Core's models",
        holds: |draft| !draft.has(flag::USE_LEGACY_MODELS),
    },
    Condition {
        flags: &[flag::USE_ASCEND_MC2, flag::USE_ASCEND_COC],
        need: "a job without --unaligned-linear or --tp-2d",
        holds: |draft| draft.has_none(&[flag::UNALIGNED_LINEAR, flag::TP_2D]),
    },
    Condition {
        flags: &[flag::USE_ASCEND_MC2],
        need: "a model without grouped experts, and no fp8 but mxfp8",
        holds: |draft| {
            let has_grouped_experts = draft.has(flag::NUM_EXPERTS) && draft.has(flag::MOE_GROUPED_GEMM);
            !has_grouped_experts && (!draft.has(flag::FP8_FORMAT) || draft.is(flag::FP8_RECIPE, "mxfp8"))
        },
    },
    Condition {
        flags: &[flag::USE_ASCEND_COC],
        need: "--transformer-impl local",
        holds: |draft| draft.is(flag::TRANSFORMER_IMPL, "local"),
    },
    Condition {
        flags: &[flag::MOE_FB_OVERLAP, flag::MOE_ALLTOALL_OVERLAP_COMM],
        need: "--moe-grouped-gemm",
        holds: |draft| draft.has(flag::MOE_GROUPED_GEMM),
    },
    Condition {
        flags: &[flag::MOE_FB_OVERLAP],
        need: "the dispatcher alltoall, without --moe-tp-extend-ep or --quant-grads",
        holds: |draft| dispatches_all_to_all(draft) && !draft.has(flag::QUANT_GRADS),
    },
    Condition {
        flags: &[flag::MOE_ALLTOALL_OVERLAP_COMM],
        need: "the dispatcher alltoall without --moe-tp-extend-ep, or alltoall_seq with \
               --moe-permutation-async-comm",
        holds: |draft| {
            let is_by_sequence = draft.is(flag::MOE_TOKEN_DISPATCHER_TYPE, "alltoall_seq");
            dispatches_all_to_all(draft) || (is_by_sequence && draft.has(flag::MOE_PERMUTATION_ASYNC_COMM))
        },
    },
    Condition {
        flags: &[flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM],
        need: "the dispatcher alltoall or flex",
        holds: |draft| matches!(draft.value(flag::MOE_TOKEN_DISPATCHER_TYPE), Some("alltoall" | "flex")),
    },
    Condition {
        flags: &[flag::SCHEDULES_METHOD],
        need: "untied embeddings, without --tp-2d or Megatron's FSDP",
        holds: |draft| {
            draft.has(flag::UNTIE_EMBEDDINGS_AND_OUTPUT_WEIGHTS)
                && draft.has_none(&[flag::TP_2D, flag::USE_MEGATRON_FSDP])
        },
    },
    Condition {
        flags: &[flag::OVERLAP_GRAD_REDUCE, flag::SWAP_ATTENTION],
        need: "another schedule than DualPipeV",
        holds: |draft| !draft.stages().is_folded,
    },
];

/// These count among the model's sizes, but only choose the kernel of attention.
pub(super) const KERNEL_FLAGS: [Flag; 3] =
    [flag::USE_FLASH_ATTN, flag::ATTENTION_BACKEND, flag::TRANSFORMER_IMPL];

fn dispatches_all_to_all(draft: &Draft) -> bool {
    draft.is(flag::MOE_TOKEN_DISPATCHER_TYPE, "alltoall") && !draft.has(flag::MOE_TP_EXTEND_EP)
}

impl Switches {
    /// From a user's words. An added flag's value follows `=` or a space.
    pub fn asked(add: &[String], drop: &[String]) -> Result<Self, Illegal> {
        let mut switches = Self::default();
        for word in add {
            let (name, value) = word.trim().split_once(['=', ' ']).unwrap_or((word.trim(), ""));
            let value = value.split_whitespace().collect::<Vec<_>>().join(" ");
            let flag = switch_named(name)?.ok_or_else(|| {
                Illegal(format!("{name:?} is not in the table of flags: check it, or add it to the script"))
            })?;
            check_value(flag, &value)?;
            let word = if value.is_empty() { flag.to_string() } else { format!("{flag}={value}") };
            let is_repeated = switches.add.iter().any(|earlier| *earlier == word);
            require!(is_repeated || !switches.mentions(flag.name()), "{flag} is added with two values");
            switches.add_flag(word);
        }
        for word in drop {
            let name = word.trim();
            let is_of_name = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
            require!(
                name.starts_with("--") && name.chars().all(is_of_name),
                "{name:?} is no flag's name: drop one as in --drop-flag=--swap-optimizer, without its value"
            );
            let name = switch_named(name)?.map_or(name.replace('_', "-"), |flag| flag.to_string());
            require!(switches.drops(&name) || !switches.mentions(&name), "{name} is both added and dropped");
            switches.drop_flag(name);
        }
        Ok(switches)
    }
}

/// None where the table of flags lacks the name.
fn switch_named(name: &str) -> Result<Option<Flag>, Illegal> {
    let Some(flag) = Flag::named(name).map(Flag::usual) else { return Ok(None) };
    require!(flag.role() != Role::Layout, "{flag} states the layout, which has options of its own");
    require!(
        flag.role() != Role::Size || KERNEL_FLAGS.contains(&flag),
        "{flag} describes the model, and is no switch: change it in the script"
    );
    Ok(Some(flag))
}

fn check_value(flag: Flag, value: &str) -> Result<(), Illegal> {
    let is_plain = value.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-+.,: ".contains(letter));
    let is_text = is_plain && !value.is_empty() && !value.contains("--");
    let (is_valid, wanted) = match flag.kind() {
        Kind::Switch => (value.is_empty(), "no value"),
        Kind::Integer => (value.parse::<i64>().is_ok(), "a whole number"),
        Kind::Number => (value.parse::<f64>().is_ok_and(f64::is_finite), "a number"),
        Kind::Text => (is_text && !value.contains(' '), "one plain word"),
        Kind::List => (is_text, "plain words"),
        // Switches are printed, and stored with the results.
        Kind::Input | Kind::Inputs | Kind::Output | Kind::Secret => {
            return Err(Illegal(format!("{flag} takes a path or a secret: set it in the script")));
        }
    };
    require!(is_valid, "{flag} takes {wanted}, and is given {value:?}");
    Ok(())
}

/// A flag's value in the job under a layout's switches, before any rule has seen it.
pub(super) fn value_under<'a>(original: &Original<'a>, layout: &'a Layout, flag: Flag) -> Option<&'a str> {
    let added = layout.switches.added().find(|(name, _)| *name == flag.name()).map(|(_, value)| value);
    added.or(original.value(flag).filter(|_| !layout.switches.drops(flag.name())))
}

/// Makes the layout's switches in the draft.
pub(super) fn write(draft: &mut Draft) -> Result<(), Illegal> {
    let switches = std::mem::take(&mut draft.layout.switches);
    for (name, value) in switches.added() {
        let flag =
            switch_named(name)?.ok_or_else(|| Illegal(format!("{name} is not in the table of flags")))?;
        draft.added.push(flag);
        if draft.value(flag).is_none_or(|own| !are_equal(own, value)) {
            draft.state(flag, value);
        }
    }
    for name in &switches.drop {
        if let Some(flag) = switch_named(name)?.filter(|flag| draft.has(*flag)) {
            draft.edits.insert(flag, None);
        }
    }
    draft.layout.switches = switches;
    Ok(())
}

/// Drops the job's own flags that exclude an added one, or that need a dropped one.
pub(super) fn make_way(draft: &mut Draft) -> Result<(), Illegal> {
    if draft.layout.switches.is_empty() {
        return Ok(());
    }
    for added in draft.added.clone() {
        check_conditions(draft, added)?;
        for rival in rivals(added) {
            require!(!draft.added.contains(&rival), "{added} and {rival} exclude each other");
            if draft.has(rival) {
                draft.drop(rival, format!("the trainer refuses it beside {added}"));
            }
        }
    }
    for &(flag, needed) in COMPANIONS {
        let is_affected = draft.added.contains(&flag) || draft.original.has(needed);
        if is_affected && !draft.has(needed) && draft.has(flag) {
            draft.drop(flag, format!("it needs {needed}"));
        }
    }
    Ok(())
}

/// The flags that the trainers refuse beside this one.
pub(super) fn rivals(flag: Flag) -> impl Iterator<Item = Flag> {
    CONFLICTS.iter().flat_map(move |(first, others)| {
        let listed = if *first == flag { *others } else { &[] };
        listed.iter().copied().chain(others.contains(&flag).then_some(*first))
    })
}

/// Whether `flag` only sets how `switch` works.
pub(super) fn tunes(flag: Flag, switch: Option<Flag>) -> bool {
    // Gathering the parameters needs the other overlap, and is a switch in its own right.
    flag != flag::OVERLAP_PARAM_GATHER && switch.is_some_and(|switch| COMPANIONS.contains(&(flag, switch)))
}

/// The first condition for adding a flag that the draft does not meet.
pub(super) fn unmet_condition(draft: &Draft, flag: Flag) -> Option<&'static str> {
    // MindSpeed ignores its own features below this level.
    let is_level_too_low = draft.count(flag::OPTIMIZATION_LEVEL).is_some_and(|level| level < 2);
    if is_level_too_low && flag.trainers().is_within(Trainers::MINDSPEED) {
        return Some("--optimization-level 2");
    }
    let mut conditions = CONDITIONS.iter().filter(|condition| condition.flags.contains(&flag));
    conditions.find(|condition| !(condition.holds)(draft)).map(|condition| condition.need)
}

fn check_conditions(draft: &Draft, flag: Flag) -> Result<(), Illegal> {
    let is_parsed = |name: Flag| name.trainers().overlaps(draft.trainers());
    require!(
        draft.original.has(flag) || is_parsed(flag) || flag.names().any(is_parsed),
        "{flag} cannot be added: this trainer does not have it"
    );
    match unmet_condition(draft, flag).filter(|_| !draft.original.has(flag)) {
        Some(need) => Err(Illegal(format!("{flag} cannot be added: it needs {need}"))),
        None => Ok(()),
    }
}

/// Refuses a draft in which a rule has undone a switch.
pub(super) fn check_kept(draft: &Draft) -> Result<(), Illegal> {
    for change in &draft.changes {
        let (Change::Dropped { flag, reason } | Change::Set { flag, reason, .. }) = change else { continue };
        require!(!draft.added.contains(flag), "{flag} cannot be added: {reason}");
        require!(!draft.layout.switches.drops(flag.name()), "{flag} cannot be dropped: {reason}");
    }
    Ok(())
}

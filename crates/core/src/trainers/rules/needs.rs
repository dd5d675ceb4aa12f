//! Flags that only make a job faster or smaller, and that the trainer refuses under some layouts. They go.
//!
//! A flag that needs no more than a dimension in use, or out of use, says so in the table of flags.

use super::context::ULYSSES;
use super::draft::Draft;
use super::original::{NEWEST_MEGATRON, Original};
use super::switches::value_under;
use crate::job::{Layout, Recompute};
use crate::trainers::table::{Flag, Need, flag};

struct Rule {
    flags: &'static [Flag],
    /// Ends the sentence "it needs …".
    need: &'static str,
    holds: fn(&Draft) -> bool,
}

/// In order: a rule sees the flags that those before it have left.
const RULES: &[Rule] = &[
    Rule {
        flags: &[
            flag::TP_2D,
            flag::TP_X,
            flag::TP_Y,
            flag::ENABLE_OVERLAP_AG_WITH_MATMUL,
            flag::ENABLE_OVERLAP_MATMUL_WITH_RS,
            flag::ENABLE_BACKWARD_OVERLAP_AG_WITH_MATMUL,
        ],
        need: "--tp-x times --tp-y to be tp, without sp or ep",
        holds: |draft| {
            let grid = [flag::TP_X, flag::TP_Y].map(|flag| draft.count(flag).unwrap_or(1));
            let layout = &draft.layout;
            !draft.has(flag::TP_2D)
                || (grid[0].checked_mul(grid[1]) == Some(layout.tp) && !layout.sp && layout.ep == 1)
        },
    },
    Rule {
        flags: &[flag::RECOMPUTE_MLA_UP_PROJ],
        need: "tp 1 or --mla-up-proj-tp-overlap",
        holds: |draft| draft.layout.tp == 1 || draft.has(flag::MLA_UP_PROJ_TP_OVERLAP),
    },
    Rule {
        flags: &[flag::USE_ULYSSES_ALLGATHER_KV],
        need: "ulysses_cp_algo",
        holds: |draft| draft.is(flag::CONTEXT_PARALLEL_ALGO, ULYSSES),
    },
    Rule {
        flags: &[flag::SCHEDULES_METHOD, flag::DUALPIPEV_DW_DETACH],
        need: "pp above 1, two equal chunks on each stage, 2·pp − 1 micro-batches, and neither cp nor vpp",
        holds: |draft| {
            let is_in_use = draft.is(flag::SCHEDULES_METHOD, "dualpipev");
            !is_in_use || (draft.stages().is_folded && suits_dualpipe(draft.original, &draft.layout))
        },
    },
    Rule {
        flags: &[flag::MICROBATCH_GROUP_SIZE_PER_VIRTUAL_PIPELINE_STAGE],
        need: "a size from pp to the micro-batches, and a last group of pp or more",
        holds: groups_fit,
    },
    Rule {
        flags: &[flag::RECOMPUTE_IN_ADVANCE],
        need: "virtual stages, and a block of recomputed layers",
        holds: |draft| has_chunk_length(draft) && draft.is(flag::RECOMPUTE_METHOD, "block"),
    },
    Rule {
        flags: &[flag::RECOMPUTE_IN_BUBBLE],
        need: "virtual stages, and no other recompute",
        holds: |draft| {
            let chunks =
                if draft.has(flag::ENABLE_RECOMPUTE_LAYERS_PER_PP_RANK) { draft.layout.vpp } else { 1 };
            let all = draft.stages().longest_chunk() * chunks;
            let count = draft.count(flag::RECOMPUTE_NUM_LAYERS);
            has_chunk_length(draft)
                && !draft.layout.recompute.is_selective()
                && count.is_none_or(|count| {
                    count == 0 || (count == all && draft.is(flag::RECOMPUTE_METHOD, "block"))
                })
        },
    },
    Rule {
        flags: &[flag::OPTIMIZE_SEND_RECV_COMM],
        need: "stages that are not interleaved by a layout string",
        holds: |draft| draft.layout.vpp == 1 || !draft.has(flag::PIPELINE_MODEL_PARALLEL_LAYOUT),
    },
    Rule {
        flags: &[
            flag::ENABLE_CUDA_GRAPH,
            flag::EXTERNAL_CUDA_GRAPH,
            flag::CUDA_GRAPH_IMPL,
            flag::CUDA_GRAPH_SCOPE,
        ],
        need: "no recompute",
        holds: |draft| match draft.layout.recompute {
            Recompute::Off => true,
            Recompute::Selective => draft.trainers() == NEWEST_MEGATRON,
            Recompute::Full | Recompute::Layers(_) => {
                matches!(draft.original.value(flag::CUDA_GRAPH_IMPL), Some("full_iteration" | "none"))
            }
        },
    },
    Rule {
        flags: &[flag::MOE_ALLTOALL_OVERLAP_COMM],
        need: "--moe-tp-extend-ep when tp is above 1",
        holds: |draft| {
            draft.layout.tp == 1 || !dispatches_by_sequence(draft) || draft.has(flag::MOE_TP_EXTEND_EP)
        },
    },
    Rule {
        flags: &[flag::MOE_FB_OVERLAP, flag::MOE_ALLTOALL_MC2],
        need: "experts without tensor parallelism",
        holds: |draft| draft.expert_tp == 1,
    },
    Rule {
        flags: &[flag::MOE_FB_OVERLAP],
        need: "pp 1, DualPipeV, or virtual stages with 2·pp micro-batches",
        holds: |draft| {
            draft.layout.pp == 1
                || draft.has(flag::SCHEDULES_METHOD)
                || (draft.layout.vpp > 1 && has_two_rounds(draft))
        },
    },
    Rule {
        flags: &[flag::MOE_FB_OVERLAP],
        need: "all no-op layers in the last chunk of virtual stages",
        holds: |draft| {
            let stages = draft.stages();
            let last_start = stages.chunk_ranges().last().map_or(0, |chunk| chunk.start);
            let is_in_last = |first: &u32| has_chunk_length(draft) && *first >= last_start;
            draft.has(flag::SCHEDULES_METHOD) || stages.noop.first().is_none_or(is_in_last)
        },
    },
    Rule {
        flags: &[flag::MOE_UNPERM2_MEM_OPTIM_SWAP, flag::BALANCED_MOE_EXPERTS, flag::MLA_SWAP_CORE_ATTN_OUT],
        need: "--moe-fb-overlap",
        holds: |draft| draft.has(flag::MOE_FB_OVERLAP),
    },
    Rule {
        flags: &[flag::MLA_SWAP_CORE_ATTN_OUT],
        need: "DualPipeV",
        holds: |draft| draft.has(flag::SCHEDULES_METHOD),
    },
    Rule {
        flags: &[flag::BALANCED_MOE_EXPERTS],
        need: "no more hot experts than a device holds",
        holds: |draft| {
            let held = draft.job().model.num_experts.unwrap_or(0) / draft.layout.ep;
            let hot = draft.job().arguments.value_or_default(flag::BALANCED_MOE_HOT_EXPERT_NUM);
            hot.and_then(|hot| hot.parse::<u32>().ok()).is_none_or(|hot| hot <= held)
        },
    },
    Rule {
        flags: &[flag::MOE_ZERO_MEMORY_NUM_LAYERS, flag::MOE_ZERO_MEMORY],
        need: "overlapped expert communication",
        holds: |draft| {
            draft.has(flag::MOE_FB_OVERLAP)
                || draft.has(flag::MOE_ALLTOALL_OVERLAP_COMM)
                || draft.is(flag::MOE_ZERO_MEMORY, "disable")
        },
    },
    Rule {
        flags: &[flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM],
        need: "pp 1 or virtual stages",
        holds: |draft| draft.layout.pp == 1 || draft.layout.vpp > 1,
    },
    Rule {
        flags: &[flag::DELAY_WGRAD_COMPUTE, flag::EP_OVERLAP_EARLY_ATTN_MEMORY_RELEASE],
        need: "--overlap-moe-expert-parallel-comm",
        holds: |draft| draft.has(flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM),
    },
    Rule {
        flags: &[flag::NUM_DISTRIBUTED_OPTIMIZER_INSTANCES],
        need: "to divide the replicas",
        holds: |draft| {
            let replicas = draft.layout.dp * draft.layout.cp;
            draft
                .count(flag::NUM_DISTRIBUTED_OPTIMIZER_INSTANCES)
                .is_none_or(|count| replicas.is_multiple_of(count))
        },
    },
    Rule {
        flags: &[flag::DISABLE_GLOO_PROCESS_GROUPS],
        need: "a distributed checkpoint format, or no distributed optimizer",
        holds: |draft| !draft.layout.dist_opt || !draft.is(flag::CKPT_FORMAT, "torch"),
    },
];

pub(super) fn apply(draft: &mut Draft) {
    for flag in draft.original.flags_with_needs.iter().copied().chain(draft.added.clone()) {
        if let Some(unmet) = unmet_need(&draft.layout, flag) {
            draft.drop(flag, describe(unmet));
        }
    }
    for rule in RULES {
        if rule.flags.iter().any(|flag| draft.has(*flag)) && !(rule.holds)(draft) {
            for &flag in rule.flags {
                draft.drop(flag, format!("it needs {}", rule.need));
            }
        }
    }
}

/// Whether the draft's layout would let a flag stay.
pub(super) fn allows(draft: &Draft, flag: Flag) -> bool {
    // This one needs another switch, which may come with it.
    let asks_of_layout = |rule: &&Rule| rule.flags.contains(&flag) && flag != flag::MOE_ZERO_MEMORY;
    unmet_need(&draft.layout, flag).is_none()
        && RULES.iter().filter(asks_of_layout).all(|rule| (rule.holds)(draft))
}

pub(super) fn has_rule(flag: Flag) -> bool {
    RULES.iter().any(|rule| rule.flags.contains(&flag))
}

pub(super) fn unmet_need(layout: &Layout, flag: Flag) -> Option<Need> {
    flag.needs().find(|need| layout.uses(need.dimension) != need.is_used)
}

fn describe(need: Need) -> String {
    let about = need.dimension.about();
    let technique = about.technique.unwrap_or(about.key);
    match need.is_used {
        true => format!("it needs {technique}"),
        false => format!("it needs a layout without {technique}"),
    }
}

/// Whether the job runs under DualPipeV, and all but its layers let it go on doing so.
pub(super) fn suits_dualpipe(original: &Original, layout: &Layout) -> bool {
    value_under(original, layout, flag::SCHEDULES_METHOD) == Some("dualpipev")
        && layout.pp > 1
        && layout.vpp == 1
        && layout.cp == 1
        && original.job.micro_batches(layout) >= 2 * layout.pp - 1
}

/// The needs that another cluster or global batch can break under an unchanged layout.
pub(super) fn has_enough_micro_batches(draft: &Draft) -> bool {
    let starves_dualpipe = draft.stages().is_folded && draft.micro_batches() < 2 * draft.layout.pp - 1;
    let is_interleaved = draft.layout.vpp > 1;
    let starves_overlap = draft.has(flag::MOE_FB_OVERLAP) && !has_two_rounds(draft);
    !starves_dualpipe && !(is_interleaved && (starves_overlap || !groups_fit(draft)))
}

/// Whether the interleaved schedule can take the micro-batches in groups of the job's size, else of pp.
pub(super) fn groups_fit(draft: &Draft) -> bool {
    let (pp, micro_batches) = (draft.layout.pp, draft.micro_batches());
    let size = draft.count(flag::MICROBATCH_GROUP_SIZE_PER_VIRTUAL_PIPELINE_STAGE).unwrap_or(pp);
    (pp..=micro_batches).contains(&size) && !(1..pp).contains(&(micro_batches % size))
}

fn has_two_rounds(draft: &Draft) -> bool {
    draft.micro_batches() >= 2 * draft.layout.pp
}

/// MindSpeed's schedules take this flag, and no other, as the sign of virtual stages.
fn has_chunk_length(draft: &Draft) -> bool {
    draft.layout.vpp > 1 && draft.has(flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE)
}

fn dispatches_by_sequence(draft: &Draft) -> bool {
    draft.is(flag::MOE_TOKEN_DISPATCHER_TYPE, "alltoall_seq")
}

//! Each case is a job's flags, a wanted layout, and what the trainers' source says must come of it.

use super::*;
use crate::job::{Arguments, Cluster, Recompute};

const MODEL: &str = "--hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 16 --seq-length 4096 \
                     --micro-batch-size 1 --global-batch-size 256 --use-flash-attn --disable-bias-linear";
const DEVICES: u32 = 16;
const LLM: Trainers = original::LLM;
const MINDSPEED: Trainers = Trainers::MINDSPEED;
const MEGATRON: Trainers = Trainers::MEGATRON;
const NEWEST: Trainers = original::NEWEST_MEGATRON;
const DEEPSPEED: Trainers = Trainers::DEEPSPEED;

/// `TP`, `PP`, `EP`, `CP`, `ETP` and `CHUNK` stand for the long names of those flags.
fn spelled(flags: &str) -> Arguments {
    let long = |word| match word {
        "TP" => "--tensor-model-parallel-size",
        "PP" => "--pipeline-model-parallel-size",
        "EP" => "--expert-model-parallel-size",
        "CP" => "--context-parallel-size",
        "ETP" => "--expert-tensor-parallel-size",
        "CHUNK" => "--num-layers-per-virtual-pipeline-stage",
        other => other,
    };
    Arguments::from_command_line(flags.split_whitespace().map(long))
}

fn job(trainers: Trainers, flags: &str) -> Workload {
    let mut arguments = spelled(&format!("--num-layers 24 {MODEL} {flags}"));
    arguments.set_trainers(trainers);
    Workload {
        model: arguments.model(),
        cluster: Cluster { devices: DEVICES, devices_per_node: 8 },
        global_batch_size: arguments.global_batch_size().unwrap(),
        arguments,
    }
}

/// As in `tp=2 sp=1 layers=3 list=10,14`, where `layers` counts the recomputed ones.
fn layout(text: &str) -> Layout {
    let mut layout = Layout::default();
    for (key, value) in text.split_whitespace().map(|word| word.split_once('=').unwrap()) {
        match key {
            "list" => layout.num_layer_list = value.split(',').map(|count| count.parse().unwrap()).collect(),
            "add" => layout.switches.add_flag(value.to_owned()),
            "drop" => layout.switches.drop_flag(value.to_owned()),
            "layers" => layout.recompute = Recompute::Layers(value.parse().unwrap()),
            _ => layout.set(Dimension::named(key).unwrap(), value.parse().unwrap()),
        }
    }
    layout
}

fn notes(settled: &Settled) -> String {
    settled.changes.iter().map(|change| format!("{change}\n")).collect()
}

/// Each case ends with the flags that the settled job must pass, and then those that it must not.
#[track_caller]
fn assert_writes(cases: &[(Trainers, &str, &str, &str, &str)]) {
    for &(trainers, flags, wanted, passed, absent) in cases {
        let (case, job) = (format!("{flags} to {wanted}"), job(trainers, flags));
        let settled = settle(&job, &layout(wanted)).unwrap_or_else(|rule| panic!("{case}: {rule}"));
        let written = &settled.job.arguments;
        for (name, value) in spelled(passed).iter() {
            assert!(
                written.iter().any(|own| own == (name, value)),
                "{case}: no {name} {value} in {written:?}"
            );
        }
        for (flag, _) in spelled(absent).flags() {
            assert!(!written.has(flag), "{case}: {flag} stays");
            assert!(
                !job.arguments.has(flag) || notes(&settled).contains(&format!("dropped {flag}:")),
                "{case}: {flag}"
            );
        }
        assert!(!settled.changes.iter().any(Change::needs_consent), "{case}: {}", notes(&settled));

        // What is written is a job whose own layout is the settled one.
        let own = written.layout(Some(DEVICES)).unwrap();
        let again = settle(&settled.job, &own).unwrap_or_else(|rule| panic!("{case}, again: {rule}"));
        assert_eq!(
            (&again.job, &again.layout),
            (&settled.job, &settled.layout.clone().without_switches()),
            "{case}"
        );
        assert_eq!(written.model(), job.model, "{case}");
    }
}

#[track_caller]
fn assert_refuses(cases: &[(Trainers, &str, &str, &str)]) {
    for &(trainers, flags, wanted, message) in cases {
        match settle(&job(trainers, flags), &layout(wanted)) {
            Ok(settled) => panic!("{flags} to {wanted} is accepted: {}", notes(&settled)),
            Err(rule) => assert!(rule.0.contains(message), "{flags} to {wanted}: {rule}"),
        }
    }
}

#[test]
fn a_broken_rule_is_named_with_its_numbers() {
    assert_refuses(&[
        (LLM, "", "tp=3", "tp 3 does not divide 16 devices"),
        (LLM, "", "tp=8 pp=4", "tp 8 × pp 4 does not divide 16 devices"),
        (LLM, "--num-attention-heads 12", "tp=8", "tp 8 does not divide 12 attention heads"),
        (LLM, "", "mbs=3", "dp 16 × mbs 3 does not divide the global batch size 256"),
        (LLM, "", "ep=2", "ep 2 needs a model with experts"),
        (LLM, "", "pp=2 vpp=5", "pp 2 × vpp 5 does not divide 24 layers"),
        (LLM, "", "pp=2 vpp=2 mbs=32", "with vpp, pp 2 must divide the 1 micro-batches"),
        (LLM, "", "pp=2 list=12,11", "the layer list sums to 23, not to the 24 layers"),
        (LLM, "--num-layers 4", "pp=8", "pp 8 is more than the 4 layers"),
        (LLM, "--num-experts 8", "tp=2", "experts with tp 2 need sp"),
    ]);
}

#[test]
fn uneven_stages_are_written_as_every_candidate_trainer_takes_them() {
    let ends = "--decoder-first-pipeline-num-layers 5 --decoder-last-pipeline-num-layers 5";
    let string = "--pipeline-model-parallel-layout";
    assert_writes(&[
        (LLM, "", "pp=4 list=5,7,7,5", "--num-layer-list 5,7,7,5", ends),
        (MINDSPEED, "", "pp=4 list=5,7,7,5", ends, "--num-layer-list"),
        (MINDSPEED, "", "pp=4 list=5,7,6,6", "--num-layers 28 --noop-layers 5,6,20,27", "--num-layer-list"),
        (MEGATRON, "", "pp=4 list=5,7,7,5", ends, string),
        (
            MEGATRON,
            "",
            "pp=2 list=13,11",
            "--decoder-first-pipeline-num-layers 13",
            "--decoder-last-pipeline-num-layers",
        ),
        (MEGATRON, "", "pp=2 vpp=2 list=14,10", "--num-virtual-stages-per-pipeline-rank 2", "CHUNK"),
        (MEGATRON, "--num-layers 61", "pp=8", "--decoder-last-pipeline-num-layers 6", string),
        (NEWEST, "", "pp=4 list=5,7,6,6", "--pipeline-model-parallel-layout Et*5|t*7|t*6|t*6L", ends),
        (NEWEST, "--mtp-num-layers 1", "pp=2 list=24,0", "--pipeline-model-parallel-layout Et*24|mL", ends),
        (LLM, "PP 4 --num-layer-list 5,7,7,5", "pp=4", "", "--num-layer-list"),
        (
            MINDSPEED,
            "PP 2 --pipeline-num-transformer-layers [[11],[13]]",
            "pp=4",
            "",
            "--pipeline-num-transformer-layers",
        ),
    ]);
    assert_refuses(&[
        (MEGATRON, "", "pp=4 list=5,7,6,6", "which Megatron-LM 0.12 lacks"),
        (DEEPSPEED, "--deepspeed", "pp=2 list=13,11", "no flag for uneven stages"),
        (LLM, "--hybrid-override-pattern M*M- --num-layers 4", "pp=2 list=3,1", "only equal stages"),
        (NEWEST, "PP 2 --hybrid-layer-pattern M-|M*", "pp=4", "fixes the pipeline stages"),
    ]);
    let unknown = settle(&job(MEGATRON | MINDSPEED, ""), &layout("pp=4 list=5,7,6,6")).unwrap();
    assert!(unknown.job.arguments.has(flag::NUM_LAYER_LIST));
    assert!(unknown.changes.iter().any(|change| matches!(change, Change::Assumption(_))));
}

#[test]
fn a_jobs_own_layout_tells_its_trainers_version() {
    let shares_groups = "--group-query-attention --num-query-groups 2";
    let both_ends = "PP 2 --decoder-first-pipeline-num-layers 13 --decoder-last-pipeline-num-layers 11";
    assert_refuses(&[(MEGATRON, shares_groups, "tp=4", "tp 4 does not divide 2 query groups")]);
    assert_writes(&[
        (NEWEST, shares_groups, "tp=4", "TP 4", ""),
        (MEGATRON, &format!("{shares_groups} TP 4"), "tp=8", "TP 8", ""),
        (MEGATRON, both_ends, "pp=4 list=5,7,6,6", "--pipeline-model-parallel-layout Et*5|t*7|t*6|t*6L", ""),
        (MINDSPEED, "--mtp-num-layers 1 CP 2", "cp=4", "CP 4", ""),
    ]);
    // No known release runs this, so it is priced as it is, with a doubt, and no search offers it.
    let job = job(LLM, "--num-experts 8 EP 2 --fp16");
    let rules = Rulebook::of(&job);
    let own = rules.draft(&layout("ep=2")).unwrap();
    assert!(!own.may_be_offered() && notes(&own.finish()).contains("--fp16 excludes"));
}

#[test]
fn no_layer_changes_its_kind() {
    let ratios =
        format!("--num-layers 12 --noop-layers 11 PP 2 --compress-ratios 0 0{} 4", " 4 128".repeat(4));
    let shared_index = "--index-topk-freq 4 --index-skip-topk-offset 3";
    assert_writes(&[
        // The last stage may take any number of layers, since no stage after it is misnumbered.
        (
            LLM,
            "--full-attention-interval 4 --num-layers 26",
            "pp=4 list=6,6,6,8",
            "--num-layer-list 6,6,6,8",
            "",
        ),
        (LLM, "--interleave-sliding-window 64", "pp=2 list=10,14", "--num-layer-list 10,14", ""),
        (
            LLM,
            "--interleave-sliding-window 64 --num-layers 46",
            "pp=4",
            "--num-layers 48 --noop-layers 46,47",
            "--num-layer-list",
        ),
        (LLM, &ratios, "pp=4", "--num-layers 12 --noop-layers 11", "--num-layer-list"),
        (LLM, &ratios, "pp=1", "--num-layers 11", "--noop-layers"),
        (
            LLM,
            "--num-experts 8 --first-k-dense-replace 3",
            "pp=4 list=3,7,7,7",
            "--num-layer-list 3,7,7,7",
            "",
        ),
        (LLM, shared_index, "pp=2 list=10,14", "--num-layer-list 10,14", ""),
        (
            MINDSPEED,
            "--num-experts 8 --moe-layer-freq 2",
            "pp=2 list=13,11",
            "--decoder-first-pipeline-num-layers 13",
            "",
        ),
    ]);
    let dense_first = "--num-experts 8 --first-k-dense-replace 3";
    assert_refuses(&[
        (LLM, &ratios, "pp=2 list=4,7", "--compress-ratios counts the layers"),
        (
            LLM,
            "--full-attention-interval 4",
            "pp=2 list=11,13",
            "--full-attention-interval counts the layers",
        ),
        (LLM, "--interleave-sliding-window 64", "pp=4 list=5,6,7,6", "--interleave-sliding-window counts"),
        (LLM, "--num-experts 8 --n-hash-layers 3", "pp=2 list=2,22", "--n-hash-layers counts"),
        (LLM, "--num-experts 8 --moe-layer-freq 2", "pp=4 list=5,6,7,6", "--moe-layer-freq counts"),
        (LLM, dense_first, "pp=2 list=2,22", "--first-k-dense-replace counts"),
        (LLM, dense_first, "pp=8", "must be below a stage's 3 layers"),
        (LLM, shared_index, "pp=2", "layer 12 must be in one chunk with the layer before it"),
        (LLM, "--cla-share-factor 2", "pp=8", "layer 3 must be in one chunk"),
        (LLM, "--scale-depth 1.4 --noop-layers 23 PP 2", "pp=2 list=10,13", "--scale-depth counts"),
        // One of these no-op layers stands among the dense ones, so that two of the three are real.
        (
            LLM,
            &format!("{dense_first} --noop-layers 1,23 PP 2"),
            "pp=2 list=9,13",
            "--first-k-dense-replace counts",
        ),
    ]);
}

#[test]
fn a_job_whose_own_layers_are_misnumbered_is_told_so() {
    let job = job(LLM, "--num-layers 46 PP 2 --num-layer-list 20,26 --interleave-sliding-window 64");
    let rules = Rulebook::of(&job);
    let own = rules.draft(&layout("pp=2 list=20,26")).unwrap();
    assert!(own.may_be_offered() && notes(&own.finish()).contains("26 of its 46 layers are not of the kind"));
    let mended = rules.draft(&layout("pp=1")).unwrap();
    assert!(!mended.may_be_offered() && notes(&mended.finish()).contains("this changes the model"));
}

#[test]
fn models_that_exclude_a_dimension_never_get_it() {
    let spec = |name: &str| format!("--spec mindspeed_llm.tasks.models.spec.{name}_spec layer_spec");
    let greedy = "--num-experts 16 EP 8 --moe-router-load-balancing-type group_limited_greedy --moe-router-group-topk 3";
    assert_refuses(&[
        (LLM, &spec("qwen3_next"), "tp=2", "needs tp 1 and cp 1"),
        (LLM, &spec("qwen3_next"), "cp=2", "needs tp 1 and cp 1"),
        (LLM, &spec("minimax"), "tp=2", "MiniMax needs tp 1"),
        (LLM, "--o-groups 4", "tp=8", "4 groups of the output projection"),
        (LLM, "--padded-vocab-size 1002", "tp=4", "1002 words"),
        (LLM, "--position-embedding-type alibi", "cp=2", "ALiBi"),
        (LLM, "--sliding-window 1024", "cp=2", "--sliding-window excludes"),
        (LLM, "--interleave-sliding-window 1024", "cp=2", "--interleave-sliding-window excludes"),
        (
            LLM,
            "--reset-attention-mask --context-parallel-algo ulysses_cp_algo",
            "cp=2",
            "--reset-attention-mask with cp",
        ),
        (MINDSPEED, "--reset-attention-mask", "cp=2", "needs --variable-seq-lengths"),
        (LLM, greedy, "ep=2", "needs ep above the 3 groups"),
        (LLM, "--num-experts 8 EP 2 --fix-router", "ep=1", "--fix-router needs ep above 1"),
        (LLM, "--num-experts 8 --use-global-aux-loss", "pp=2", "excludes a pipeline"),
        (LLM, "--lora-target-modules linear_qkv --noop-layers 22,23 PP 2", "pp=2 list=22,0", "with LoRA"),
        (MEGATRON, "--use-torch-fsdp2", "pp=2", "--use-torch-fsdp2 excludes"),
        (MEGATRON, "--use-torch-fsdp2", "dist_opt=1", "--use-torch-fsdp2 excludes"),
        (MEGATRON, "--use-torch-fsdp2 --num-experts 8", "ep=2", "--use-torch-fsdp2 excludes"),
        (MEGATRON, "--mtp-num-layers 1", "cp=2", "multi-token prediction excludes cp"),
        (MEGATRON, "--num-experts 8 --fp16", "ep=2", "--fp16 excludes"),
        (MEGATRON, "--no-overlap-p2p-communication", "pp=2 vpp=2", "needs pp above 2"),
        (MEGATRON, "--rampup-batch-size 16 16 1000", "mbs=2", "does not divide 16"),
        (NEWEST, "--linear-num-key-heads 4", "tp=4 cp=2", "--linear-num-key-heads 4"),
        (DEEPSPEED, "--deepspeed", "cp=2", "has no context parallelism"),
        (DEEPSPEED, "--deepspeed", "pp=4 vpp=2", "no virtual stages"),
        (DEEPSPEED, "--deepspeed", "layers=2", "every layer or none"),
        (DEEPSPEED, "--deepspeed --zero-stage 2", "pp=2", "ZeRO stages 2 and 3"),
    ]);
    assert_writes(&[
        (LLM, "--mtp-num-layers 1", "cp=2", "CP 2", ""),
        (LLM, "--sliding-window 4096", "cp=2", "CP 2", ""),
        (LLM, &spec("deepseek4"), "cp=2", "--context-parallel-algo kvallgather_cp_algo", ""),
        (LLM, "--enable-dsa-indexer", "cp=2", "--context-parallel-algo ulysses_cp_algo", ""),
        (LLM, &spec("mamba"), "cp=2", "--context-parallel-algo mamba_cp_algo", ""),
        (LLM, greedy, "ep=4", "EP 4 --moe-router-num-groups 8", ""),
        (NEWEST, "--num-experts 8 --fp16", "ep=2", "EP 2", ""),
        (DEEPSPEED, "--deepspeed --num-experts 8", "ep=4", "--moe-expert-parallel-size 4", ""),
    ]);
}

#[test]
fn the_experts_size_is_the_jobs_own_unless_it_is_asked_for() {
    let (following, whole) = ("--num-experts 8", "--num-experts 8 ETP 1");
    assert_writes(&[
        (LLM, following, "tp=4 sp=1", "", "ETP"),
        (LLM, following, "tp=4 sp=1 etp=4", "", "ETP"),
        (LLM, following, "tp=4 sp=1 etp=2", "ETP 2", ""),
        (LLM, whole, "tp=4 sp=1", "ETP 1", ""),
        (MEGATRON, whole, "tp=4 sp=1 etp=4", "ETP 4", ""),
        (LLM, "", "tp=4 etp=2", "", "ETP"),
    ]);
    assert_refuses(&[
        (LLM, "--num-experts 16", "ep=16 etp=2", "the experts' tp 2 × ep 16"),
        (LLM, "--num-experts 8 --enable-hf2mg-convert", "tp=4 sp=1 etp=2", "the checkpoint converter"),
        (Trainers::DEEPSPEED, following, "tp=2 etp=2", "this trainer has no --expert-tensor-parallel-size"),
    ]);
}

#[test]
fn values_follow_the_layout() {
    let unpadded = "--no-pad-to-seq-lengths";
    let sequential =
        "--num-experts 8 --moe-token-dispatcher-type alltoall_seq TP 2 --sequence-parallel ETP 2";
    let zero_memory = "--num-experts 8 EP 2 --moe-alltoall-overlap-comm --moe-zero-memory level1 --moe-zero-memory-num-layers 12";
    let groups = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 12";
    assert_writes(&[
        (LLM, unpadded, "cp=4", "", "--pad-to-multiple-of"),
        (LLM, unpadded, "cp=8", "--pad-to-multiple-of 16", ""),
        (LLM, unpadded, "tp=4 sp=1 cp=4", "--pad-to-multiple-of 16", ""),
        (LLM, &format!("{unpadded} --pad-to-multiple-of 3"), "tp=2 sp=1", "--pad-to-multiple-of 6", ""),
        (MEGATRON, sequential, "tp=4 sp=1", "ETP 4", ""),
        (LLM, "--num-experts 16 ETP 2", "ep=16", "ETP 1", ""),
        (LLM, "--num-experts 8 ETP 2 TP 2 --enable-hf2mg-convert", "tp=4 sp=1", "ETP 1", ""),
        (
            LLM,
            "--noop-layers 22,23 PP 4 --recompute-norm-num-layers 24",
            "pp=2",
            "--recompute-norm-num-layers 22",
            "",
        ),
        (LLM, zero_memory, "ep=2 pp=4", "--moe-zero-memory-num-layers 6", ""),
        (LLM, zero_memory, "ep=2 pp=2 list=11,13", "--moe-zero-memory-num-layers 1", ""),
        (MEGATRON, groups, "pp=2 recompute=1", "--recompute-num-layers 12", ""),
        (MEGATRON, groups, "pp=8 recompute=1", "--recompute-num-layers 3", ""),
        (
            LLM,
            "CP 2 --context-parallel-algo ulysses_cp_algo --num-attention-heads 4",
            "cp=8",
            "--context-parallel-algo megatron_cp_algo",
            "",
        ),
    ]);
}

#[test]
fn flags_go_with_what_they_need() {
    let dualpipe =
        "--num-experts 8 EP 2 PP 2 --schedules-method dualpipev --moe-fb-overlap --mla-swap-core-attn-out";
    let advance = "PP 2 CHUNK 1 --recompute-in-advance --recompute-granularity full --recompute-method block --recompute-num-layers 1";
    let overlap = "--num-experts 8 EP 2 PP 2 CHUNK 2 --moe-fb-overlap --moe-unperm2-mem-optim-swap";
    let grid = "TP 4 --tp-2d --tp-x 2 --tp-y 2";
    let megatron_overlap = "--num-experts 8 EP 2 --overlap-moe-expert-parallel-comm --delay-wgrad-compute";
    assert_writes(&[
        (
            LLM,
            dualpipe,
            "ep=2 pp=4",
            "--schedules-method dualpipev --moe-fb-overlap --mla-swap-core-attn-out",
            "",
        ),
        (LLM, dualpipe, "ep=2", "--moe-fb-overlap", "--schedules-method --mla-swap-core-attn-out"),
        (LLM, dualpipe, "ep=2 pp=8", "", "--schedules-method --moe-fb-overlap --mla-swap-core-attn-out"),
        (LLM, dualpipe, "ep=2 pp=2 mbs=16", "", "--schedules-method --moe-fb-overlap"),
        (
            LLM,
            &format!("{dualpipe} --noop-layers 23"),
            "ep=2 pp=8",
            "--schedules-method dualpipev --num-layers 32",
            "",
        ),
        (MINDSPEED, advance, "pp=4 vpp=6 layers=1", "--recompute-in-advance", ""),
        (MINDSPEED, advance, "pp=2 vpp=2 recompute=1", "", "--recompute-in-advance"),
        (MINDSPEED, advance, "pp=2 vpp=12", "", "--recompute-in-advance"),
        (MINDSPEED, "PP 2 CHUNK 4 --recompute-in-bubble", "pp=2 vpp=2", "--recompute-in-bubble", ""),
        (MINDSPEED, "PP 2 CHUNK 4 --recompute-in-bubble", "pp=2 vpp=3 layers=1", "", "--recompute-in-bubble"),
        (LLM, overlap, "ep=2 pp=2 vpp=2 mbs=8", "--moe-fb-overlap", ""),
        (LLM, overlap, "ep=2 pp=2 vpp=2 mbs=16", "", "--moe-fb-overlap --moe-unperm2-mem-optim-swap"),
        (MINDSPEED, grid, "tp=4 pp=2", "--tp-2d", ""),
        (MINDSPEED, grid, "tp=4 sp=1", "", "--tp-2d --tp-x --tp-y"),
        (MINDSPEED, &format!("{grid} --num-experts 8"), "ep=2", "", "--tp-2d"),
        (
            MINDSPEED,
            "CP 2 --context-parallel-kv-cache-policy full --context-parallel-cache-interval 1",
            "",
            "",
            "--context-parallel-kv-cache-policy --context-parallel-cache-interval",
        ),
        (LLM, "--recompute-mla-up-proj", "tp=2", "", "--recompute-mla-up-proj"),
        (
            MEGATRON,
            "--disable-gloo-process-groups --ckpt-format torch",
            "dist_opt=1",
            "",
            "--disable-gloo-process-groups",
        ),
        (MEGATRON, "--disable-gloo-process-groups", "dist_opt=1", "--disable-gloo-process-groups", ""),
        (MEGATRON, "--moe-layer-recompute --num-experts 8", "recompute=1", "", "--moe-layer-recompute"),
        (
            NEWEST,
            megatron_overlap,
            "ep=2 recompute=1",
            "",
            "--overlap-moe-expert-parallel-comm --delay-wgrad-compute",
        ),
        (
            MEGATRON,
            "CP 2 --cp-comm-type a2a --group-query-attention --num-query-groups 4",
            "cp=8",
            "",
            "--cp-comm-type",
        ),
    ]);
}

#[test]
fn layouts_that_run_are_accepted() {
    let counted =
        "--num-layers 22 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split";
    let grouped = "--global-batch-size 40 PP 4 CHUNK 3 --microbatch-group-size-per-virtual-pipeline-stage 5";
    assert_writes(&[
        (MINDSPEED, "--num-layers 8 --noop-layers 6,7 PP 4", "pp=4 list=2,2,2,0", "--noop-layers 6,7", ""),
        (MINDSPEED, "--num-layers 4 --noop-layers 2,3 PP 4", "pp=4 mbs=2", "--noop-layers 2,3", ""),
        (LLM, "--noop-layers 22,23 PP 2", "pp=4 vpp=3", "--noop-layers 22,23 CHUNK 2", ""),
        (LLM, "--noop-layers 22,23 PP 2", "pp=4 vpp=6", "--noop-layers 22,23 CHUNK 1", ""),
        (MEGATRON, &format!("{counted} PP 4 CHUNK 1"), "pp=4 vpp=6 list=5,6,6,5", counted, ""),
        (MEGATRON, &format!("{counted} PP 4"), "pp=8 vpp=3", &format!("{counted} CHUNK 1"), ""),
        (MEGATRON, &format!("{counted} PP 4"), "pp=1", "", "--account-for-loss-in-pipeline-split"),
        (MEGATRON, grouped, "pp=4 vpp=3", "--microbatch-group-size-per-virtual-pipeline-stage 5", ""),
        (LLM, "--no-overlap-p2p-communication", "pp=2 vpp=2", "CHUNK 6", ""),
        (
            MINDSPEED,
            "PP 4 --num-layers 7 CHUNK 1 --pipeline-num-transformer-layers [[0,1],[1,1]*3]",
            "pp=4 vpp=2 list=1,2,2,2",
            "CHUNK 1",
            "",
        ),
    ]);
    let padded = job(LLM, "--noop-layers 22,23 PP 2");
    assert_eq!(Vec::from_iter(Rulebook::of(&padded).virtual_depths(4)), [1, 2, 3, 6]);
    // DualPipeV's last chunk lies on the first stage.
    let folded = job(LLM, "--noop-layers 22,23 PP 4 --schedules-method dualpipev");
    assert_eq!(folded.arguments.stages().unwrap().list, [4, 6, 6, 6]);
}

#[test]
fn what_happens_to_the_routing_the_loss_and_a_checkpoint_is_said() {
    let capacity = "--num-experts 8 --moe-expert-capacity-factor 1.0";
    let sharded = "--load ckpt --use-distributed-optimizer";
    for (trainers, flags, wanted, said, is_offered) in [
        (MEGATRON, capacity, "mbs=2", "this changes the routing", false),
        (MEGATRON, capacity, "tp=2 sp=1", "this changes the routing", false),
        (MEGATRON, capacity, "ep=4 pp=2", "", true),
        (LLM, "--stage sft --is-instruction-dataset", "mbs=2", "this changes the loss", true),
        (LLM, "--stage sft --is-instruction-dataset --calculate-per-token-loss", "mbs=2", "", true),
        (LLM, "--stage sft --is-instruction-dataset", "tp=2", "", true),
        (LLM, "--num-experts 8 --moe-aux-loss-coeff 0.01", "mbs=2", "balancing loss", true),
        (LLM, "--load ckpt", "tp=2", "must be converted", true),
        (LLM, "--load ckpt", "mbs=2", "", true),
        (LLM, "--load ckpt --enable-hf2mg-convert", "tp=2", "the trainer converts the checkpoint ckpt", true),
        (MEGATRON, sharded, "tp=2 dist_opt=1", "only if it was saved with", true),
        (
            MEGATRON,
            &format!("{sharded} --no-load-optim"),
            "tp=2 dist_opt=1",
            "is resharded as it loads",
            true,
        ),
    ] {
        let job = job(trainers, flags);
        let rules = Rulebook::of(&job);
        let draft = rules.draft(&layout(wanted)).unwrap();
        let notes = notes(&draft.finish());
        assert!(notes.contains(said) && notes.is_empty() == said.is_empty(), "{flags} to {wanted}: {notes}");
        assert_eq!(draft.may_be_offered(), is_offered, "{flags} to {wanted}");
    }
}

#[test]
fn a_checkpoints_outcome_follows_its_format_and_the_trainer() {
    use crate::trainers::CheckpointOutcome::{ConvertedAtStart, MustConvert, Resharded, WeightsOnly};
    let old_megatron = Trainers::from(crate::job::Trainer::Megatron012);
    let sharded = "--load ckpt --use-distributed-optimizer";
    let converted = "--load hf --enable-hf2mg-convert";
    for (trainers, flags, more, wanted, outcome) in [
        (LLM, "--save ckpt", "", "tp=2", None),
        (LLM, sharded, "--ckpt-format torch", "cp=2 mbs=2 dist_opt=1", None),
        (LLM, sharded, "--ckpt-format torch", "mbs=2", Some(WeightsOnly)),
        (LLM, sharded, "--ckpt-format torch --no-load-optim", "mbs=2", None),
        (LLM, sharded, "--ckpt-format torch", "pp=2 dist_opt=1", Some(MustConvert)),
        (LLM, sharded, "--ckpt-format torch_dist", "pp=2 dist_opt=1", Some(Resharded)),
        (LLM, converted, "--use-distributed-optimizer", "mbs=2", None),
        (LLM, converted, "--model-type-hf qwen3", "tp=2", Some(ConvertedAtStart)),
        (LLM, converted, "--model-type-hf deepseek3", "tp=2", Some(MustConvert)),
        (LLM, converted, "--lora-load adapters", "tp=2", Some(MustConvert)),
        (old_megatron, sharded, "", "tp=2 dist_opt=1", Some(Resharded)),
        (old_megatron, sharded, "--no-ckpt-fully-parallel-save", "tp=2 dist_opt=1", Some(WeightsOnly)),
        (MEGATRON, sharded, "", "tp=2 dist_opt=1", Some(WeightsOnly)),
        (MEGATRON, sharded, "--dist-ckpt-optim-fully-reshardable", "tp=2 dist_opt=1", Some(Resharded)),
        (
            MEGATRON,
            "--pretrained-checkpoint ckpt",
            "--use-distributed-optimizer",
            "tp=2 dist_opt=1",
            Some(Resharded),
        ),
        (MEGATRON, sharded, "--ckpt-format torch", "tp=2 dist_opt=1", Some(MustConvert)),
    ] {
        let settled = settle(&job(trainers, &format!("{flags} {more}")), &layout(wanted)).unwrap();
        let found = settled.changes.iter().find_map(|change| match change {
            super::Change::Checkpoint(effect) => Some(effect.outcome),
            _ => None,
        });
        assert_eq!(found, outcome, "{flags} {more} to {wanted}");
    }
}

#[test]
fn tensor_and_context_parallelism_bring_the_variable_that_they_need() {
    for (flags, wanted, count) in [
        ("", "tp=2", 1),
        ("", "cp=2", 1),
        ("", "pp=2", 0),
        ("TP 2", "tp=4", 0),
        ("--use-torch-fsdp2", "tp=2", 0),
    ] {
        assert_eq!(
            settle(&job(MEGATRON, flags), &layout(wanted)).unwrap().variables.len(),
            count,
            "{flags} {wanted}"
        );
    }
}

#[test]
fn a_switch_takes_with_it_the_jobs_flags_that_it_rules_out() {
    let overlaps = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather";
    let experts = "--num-experts 8 EP 2 ETP 1 --moe-grouped-gemm --moe-token-dispatcher-type alltoall";
    let folded = "PP 2 --schedules-method dualpipev --dualpipev-dw-detach";
    assert_writes(&[
        (
            LLM,
            "--reuse-fp32-param",
            "dist_opt=1 add=--swap-optimizer",
            "--swap-optimizer",
            "--reuse-fp32-param",
        ),
        (
            LLM,
            "--use-ascend-coc --coc-fused-kernel",
            "tp=2 sp=1 add=--use-ascend-mc2",
            "",
            "--coc-fused-kernel",
        ),
        (MEGATRON, &format!("{overlaps} --bf16"), "dist_opt=1 add=--cp-comm-type=a2a cp=2", overlaps, ""),
        (
            LLM,
            &format!("{experts} {overlaps}"),
            "ep=2 dist_opt=1 add=--moe-fb-overlap",
            "",
            "--overlap-param-gather",
        ),
        (LLM, folded, "pp=2 drop=--schedules-method add=--overlap-grad-reduce", "", "--dualpipev-dw-detach"),
        (
            LLM,
            "PP 2 --untie-embeddings-and-output-weights --overlap-grad-reduce",
            "pp=2 add=--schedules-method=dualpipev",
            "--schedules-method dualpipev",
            "--overlap-grad-reduce",
        ),
    ]);
}

#[test]
fn a_switch_that_the_trainer_would_refuse_is_refused() {
    assert_refuses(&[
        (MEGATRON, "", "add=--swap-attention", "this trainer does not have it"),
        (LLM, "", "add=--reuse-fp32-param", "it needs --bf16"),
        (LLM, "--bf16", "dist_opt=1 add=--reuse-fp32-param add=--swap-optimizer", "exclude each other"),
        (LLM, "", "tp=2 add=--use-ascend-mc2", "it needs sequence parallelism"),
        (LLM, "", "tp=2 add=--use-ascend-coc", "it needs --transformer-impl local"),
        (LLM, "--lora-target-modules linear_qkv", "add=--swap-attention", "without LoRA"),
        (LLM, "", "dist_opt=1 add=--overlap-param-gather", "it needs --overlap-grad-reduce"),
        (LLM, "", "recompute=1 add=--recompute-norm", "not recomputed whole"),
        (LLM, "PP 2 --schedules-method dualpipev", "pp=2 add=--overlap-grad-reduce", "than DualPipeV"),
        (LLM, "--num-experts 8 --moe-grouped-gemm", "ep=2 add=--moe-fb-overlap", "the dispatcher alltoall"),
        (LLM, "--optimization-level 1", "add=--recompute-norm", "--optimization-level 2"),
        (LLM, "--num-attention-heads 4", "cp=8 add=--context-parallel-algo=ulysses_cp_algo", "does not fit"),
    ]);
}

#[test]
fn only_a_flag_that_the_own_layout_uses_is_lost_or_pins() {
    let lost = |flags: &str, wanted: &str| settle(&job(LLM, flags), &layout(wanted)).unwrap().switches.drop;
    assert_eq!(lost("TP 2 --sequence-parallel --use-ascend-mc2", "pp=2"), ["--use-ascend-mc2"]);
    assert!(lost("--use-ascend-mc2", "pp=2").is_empty());
    assert!(lost("CP 2 --context-parallel-algo ulysses_cp_algo", "pp=2").is_empty());

    let pins = |flags: &str| Rulebook::of(&job(MEGATRON, flags)).pins();
    let flag = flag::DEFER_EMBEDDING_WGRAD_COMPUTE;
    assert_eq!(pins(&format!("PP 4 {flag}")), [Pin { flag, dimension: Dimension::Pp, value: 4 }]);
    assert_eq!(pins(flag.name()), []);
}

#[test]
fn deepseek_v4s_prediction_layer_keeps_the_base_of_its_rotary_embedding() {
    let flags = "--num-layers 8 PP 2 --mtp-num-layers 1 --compress-ratios 0 0 4 128 4 128 4 128";
    assert_writes(&[(LLM, flags, "pp=4", "PP 4", ""), (LLM, flags, "pp=2 vpp=4", "CHUNK 1", "")]);
    let unpiped = settle(&job(LLM, flags), &layout("pp=1")).unwrap();
    assert!(notes(&unpiped).contains("this changes the model: the layer that predicts"));
}

//! What flags mean: under their old names, under each trainer, and where the table lacks them.

use std::process::Command;

use profile_agent_core::job::Recompute;
use profile_agent_core::trainers::{
    Activation, Adapters, Arguments, AttentionBackend, Objective, RecomputeMethod, SampleLengths, TokenMixer,
    Trainer, Trainers,
};
use profile_agent_script::Script;
use serde_json::{Value, json};

use crate::bash::Folder;

pub const MODEL: &str = "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048";

pub fn launch(flags: &str) -> String {
    format!("torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py {flags}\n")
}

fn read(text: &str) -> Script {
    Folder::new().read(text).unwrap()
}

fn arguments(flags: &str) -> Arguments {
    Arguments::from_command_line(flags.split_whitespace())
}

/// Asserts that `found` has every key of `expected`, with that value.
#[track_caller]
fn assert_has(found: &Value, expected: &Value, case: &str) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&found[key], value, "{key} of {case}");
    }
}

#[test]
fn a_layout_is_read_under_any_name_and_any_form_of_a_switch() {
    for (flags, expected) in [
        ("--model-parallel-size 4 --batch-size 2", json!({"tp": 4, "mbs": 2, "dp": 4})),
        ("--model-parallel-size 4 --tensor-model-parallel-size 2", json!({"tp": 2})),
        ("--deepspeed --num-experts 32 --moe-expert-parallel-size 16", json!({"ep": 16})),
        ("--deepspeed --ds-sequence-parallel-size 4", json!({"cp": 4, "dp": 4})),
        ("--deepspeed --checkpoint-activations", json!({"recompute": 1})),
        ("--sequence_parallel false --use_distributed_optimizer False", json!({"sp": 0, "dist_opt": 0})),
        ("--sequence_parallel true --use_distributed_optimizer=1", json!({"sp": 1, "dist_opt": 1})),
        ("--sequence-parallel --sequence_parallel=0", json!({"sp": 0})),
    ] {
        assert_has(&json!(read(&launch(flags)).layout().unwrap()), &expected, flags);
    }
    let error = read(&launch("--model-parallel-size four")).layout().unwrap_err().to_string();
    assert!(error.contains(".sh:1: \"four\" is no valid value for --model-parallel-size"), "{error}");
    let error = read(&launch("--moe-expert-parallel-size $(nproc)")).layout().unwrap_err().to_string();
    assert!(error.contains("--moe-expert-parallel-size cannot be known"), "{error}");
}

#[test]
fn sizes_are_those_that_the_trainer_would_build() {
    for (flags, expected) in [
        ("", json!({"ffn_hidden_size": 4096, "num_query_groups": 16, "kv_channels": 64, "dtype": "fp32"})),
        ("--swiglu", json!({"ffn_hidden_size": 2688, "swiglu": true})),
        ("--geglu", json!({"ffn_hidden_size": 4096, "swiglu": true})),
        ("--gelu-tanh --swiglu false --bf16 false --fp16 true", json!({"swiglu": true, "dtype": "fp16"})),
        ("--num-query-groups 4", json!({"num_query_groups": 16})),
        ("--group-query-attention", json!({"num_query_groups": 1})),
        ("--num-key-value-heads 4", json!({"num_query_groups": 4})),
        ("--noop-layers 0,7", json!({"num_layers": 6})),
        ("--deepspeed --num-experts 1 --topk 1", json!({"num_experts": null, "moe_router_topk": null})),
        ("--deepspeed --num-experts 16 32", json!({"num_experts": 32, "moe_router_topk": 1})),
        (
            "--num-experts 8 --moe-intermediate-size 256 --n-shared-experts 2 --num-nextn-predict-layers 1",
            json!({"moe_router_topk": 2, "moe_shared_ffn_hidden_size": 512, "mtp_num_layers": 1}),
        ),
        ("--kv-lora-rank 512", json!({"kv_lora_rank": null})),
        (
            "--multi-head-latent-attention --kv-lora-rank 512 --qk-rope-head-dim 32 --qk-nope-head-dim 96",
            json!({"kv_lora_rank": 512, "qk_pos_emb_head_dim": 32, "qk_head_dim": 96, "v_head_dim": 128}),
        ),
        (
            "--ffn-hidden-size $(nproc) --group-query-attention --num-query-groups $(nproc)",
            json!({"ffn_hidden_size": null, "num_query_groups": null}),
        ),
    ] {
        assert_has(&json!(read(&launch(&format!("{MODEL} {flags}"))).model()), &expected, flags);
    }
}

#[test]
fn the_trainer_is_told_by_flags_and_then_by_the_scripts_words() {
    let llm = Trainers::from(Trainer::MindSpeedLlm);
    for (before, flags, expected) in [
        ("", "--swiglu", Trainers::MEGATRON | Trainers::MINDSPEED),
        ("", "--noop-layers 3", Trainers::MINDSPEED),
        ("", "--num-layer-list 4,4", llm),
        ("", "--stage $(cat stage)", llm),
        ("", "--use-megatron-fsdp", Trainer::Megatron.into()),
        ("export NCCL_DEBUG=WARN", "--zero-stage 1", Trainers::DEEPSPEED),
        ("export NCCL_DEBUG=WARN", "--swiglu", Trainers::MEGATRON),
        ("export HCCL_CONNECT_TIMEOUT=1800", "--swiglu", Trainers::MINDSPEED),
        ("export NCCL_DEBUG=WARN", "--num-layer-list 4,4", llm),
    ] {
        assert_eq!(read(&format!("{before}\n{}", launch(flags))).trainers(), expected, "{before} {flags}");
    }
}

#[test]
fn the_kind_of_training_is_typed() {
    let lora =
        arguments("--stage dpo --lora-r 8 --lora-target-modules linear_qkv linear_fc1 --geglu").traits();
    let targets = vec!["linear_qkv".into(), "linear_fc1".into()];
    assert_eq!(lora.adapters, Some(Adapters { rank: 8, targets, quantizes_base: false }));
    assert_eq!((lora.objective, lora.activation), (Objective::Dpo, Activation::GeGlu));
    assert_eq!(arguments("--lora-r 8").traits().adapters, None);

    let grouped =
        arguments("--recompute-granularity full --recompute-method uniform --recompute-num-layers 12");
    assert_eq!(grouped.traits().recompute_method, RecomputeMethod::Uniform { group: 12 });
    assert_eq!(grouped.layout(None).unwrap().recompute, Recompute::Full);
    let by_stage = arguments("--recompute-method block --enable-recompute-layers-per-pp-rank");
    assert_eq!(by_stage.traits().recompute_method, RecomputeMethod::BlockByStage);

    let hybrid =
        arguments("--full-attention-interval 4 --window-size 512,0 --no-pad-to-seq-lengths").traits();
    assert_eq!((hybrid.token_mixer, hybrid.sliding_window), (Some(TokenMixer::LinearAttention), Some(512)));
    assert_eq!(hybrid.sample_lengths, SampleLengths::Varying);

    for (flags, backend) in [
        ("--swiglu", AttentionBackend::Automatic),
        ("--attention-backend unfused --use-flash-attn", AttentionBackend::Unfused),
        ("--transformer-impl local", AttentionBackend::Unfused),
        ("--transformer-impl local --use-flash-attn --use-fused-swiglu", AttentionBackend::Fused),
        ("--transformer-impl local --use-flash-attn --use-megatron-fsdp", AttentionBackend::Unfused),
        ("--deepspeed", AttentionBackend::Unfused),
        ("--deepspeed --use-flash-attn-v2", AttentionBackend::Fused),
    ] {
        assert_eq!(arguments(flags).traits().attention_backend, backend, "{flags}");
    }
}

#[test]
fn the_expert_layers_follow_each_way_of_naming_them() {
    for (flags, expected) in [
        ("--first-k-dense-replace 2 --moe-layer-freq 1", "001111"),
        ("--moe-layer-freq 2", "101010"),
        ("--moe-layer-freq ([0]*1+[1]*5)", "011111"),
        ("--moe-layer-freq ([1]*2+[0])*2", "110110"),
        ("--moe-layer-freq [0,1]*99999999999", "010101"),
        ("--num-layers 8 --noop-layers 0,7 --first-k-dense-replace 2", "011111"),
        ("--deepspeed", "010101"),
    ] {
        let layers = arguments(flags).layer_plans(6, true);
        let found: String = layers.iter().map(|layer| if layer.has_experts { '1' } else { '0' }).collect();
        assert_eq!(found, expected, "{flags}");
    }
    assert!(
        arguments(&format!("--moe-layer-freq {}", "(".repeat(100_000))).layer_plans(1, true)[0].has_experts
    );
}

#[test]
fn a_flag_is_named_for_its_row_and_never_for_the_words_in_its_name() {
    let folder = Folder::new();
    let flags = "--vocab-size 32000 --global-batch-size 64 --bf16 --swap-everything --my_plain_option 3 \
                 --log-num-zeros-in-grad --cp-window-size 1 --optimizer adam --smart-swap \
                 --fp8-format hybrid --fsdp2-config-path /home/me/fsdp.yaml";
    folder.file("a.sh", launch(&format!("{MODEL} {flags}")));
    let run = |words: &str| -> Value {
        let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
        let output = command.args(words.split_whitespace()).current_dir(folder.path("")).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    };
    assert_eq!(
        run("script show a.sh --json")["unrecognised_flags"],
        json!(["--my_plain_option", "--swap-everything"])
    );
    let priced = run("simulate --script a.sh --json");
    assert_eq!(priced["unrecognised_flags"], json!(["--my-plain-option", "--swap-everything"]));
    let unpriced = json!(["--fp8-format hybrid", "--fsdp2-config-path", "--smart-swap"]);
    assert_eq!(priced["unmodelled_flags"], unpriced);
    assert!(priced["notes"].to_string().contains("--swap-everything"));
}

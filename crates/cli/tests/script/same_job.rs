//! A script and a capture of one job give the same job, and two different jobs are told apart.
//!
//! The trainer here is a stand-in that changes its arguments as Megatron 0.12 and MindSpeed-LLM do.
//! `tests/test_arguments.py` makes the same comparison with Megatron's own parser and checks.

use profile_agent_core::capture::{Header, Job, Record, Writer};
use profile_agent_core::job::{Cluster, Layout, ModelSizes, Workload};
use profile_agent_core::profile::{self, Run};
use profile_agent_core::trainers::{Arguments, Relation, RunningTrainer, flag};
use profile_agent_planner::cost::workload_of;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::bash::Folder;
use crate::meanings::{MODEL, launch};

const DEVICES: u32 = 16;
const COMMON: &str = "--global-batch-size 64 --vocab-size 50257 --use-flash-attn --use-fused-rmsnorm \
                      --load /home/me/ckpt --data-path 1 /home/me/a 2 /home/me/b --api-token hunter2";

/// Flags, and what they make of the trainer's arguments by the time that it trains.
type Choice = (&'static str, Value);

fn defaults() -> Value {
    let text = r#"{
        "num_layers": 8, "encoder_num_layers": 8, "hidden_size": 1024, "ffn_hidden_size": 4096,
        "num_attention_heads": 16, "kv_channels": 64, "seq_length": 2048, "vocab_size": 50257,
        "group_query_attention": false, "num_query_groups": 1, "swiglu": false, "geglu": false,
        "attention_dropout": 0.1, "hidden_dropout": 0.1, "bf16": false, "fp16": false,
        "num_experts": null, "moe_router_topk": 2, "moe_ffn_hidden_size": 4096, "moe_layer_freq": 1,
        "multi_latent_attention": false, "kv_lora_rank": 32, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64,
        "v_head_dim": 128, "micro_batch_size": 1, "global_batch_size": 64, "sequence_parallel": false,
        "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "context_parallel_size": 1,
        "expert_model_parallel_size": 1, "use_flash_attn": true, "use_gmm_fp8": true, "fp8_wgrad": true,
        "overlap_p2p_comm": false, "context_parallel_algo": "megatron_cp_algo", "swap_optimizer_times": 16,
        "lora_target_modules": [], "lora_r": 16, "stage": null, "load": "/home/me/ckpt", "api_token": "hunter2"
    }"#;
    serde_json::from_str(text).unwrap()
}

/// A job takes one choice from each list.
fn choices() -> Vec<Vec<Choice>> {
    let nothing = || ("", json!({}));
    vec![
        vec![
            nothing(),
            (
                "--tensor-model-parallel-size 2 --sequence-parallel",
                json!({"tensor_model_parallel_size": 2, "sequence_parallel": true}),
            ),
            ("--tensor-model-parallel-size=4", json!({"tensor_model_parallel_size": 4})),
        ],
        vec![
            nothing(),
            (
                "--pipeline-model-parallel-size 2 --noop-layers 0,6,7",
                json!({"pipeline_model_parallel_size": 2, "noop_layers": [0, 6, 7]}),
            ),
            (
                "--pipeline-model-parallel-size 2 --num-layer-list 5,3",
                json!({"pipeline_model_parallel_size": 2, "num_layer_list": "5,3"}),
            ),
            (
                "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 --noop-layers 7",
                json!({"pipeline_model_parallel_size": 2, "num_layers_per_virtual_pipeline_stage": 2,
                       "virtual_pipeline_model_parallel_size": 2, "noop_layers": [7], "overlap_p2p_comm": true}),
            ),
        ],
        vec![
            nothing(),
            (
                "--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo",
                json!({"context_parallel_size": 2, "context_parallel_algo": "ulysses_cp_algo"}),
            ),
        ],
        vec![
            nothing(),
            ("--num-query-groups 4", json!({"num_query_groups": 4})),
            (
                "--group-query-attention --num-query-groups 8",
                json!({"group_query_attention": true, "num_query_groups": 8}),
            ),
            (
                "--multi-head-latent-attention --kv-lora-rank 256 --qk-rope-head-dim 32 --v-head-dim 64",
                json!({"deprecated_multi_head_latent_attention": true, "multi_latent_attention": true,
                       "kv_lora_rank": 256, "qk_pos_emb_head_dim": 32, "v_head_dim": 64}),
            ),
        ],
        vec![
            nothing(),
            ("--swiglu", json!({"swiglu": true, "ffn_hidden_size": 2688, "moe_ffn_hidden_size": 2688})),
            (
                "--geglu --ffn-hidden-size 2048",
                json!({"geglu": true, "ffn_hidden_size": 2048, "moe_ffn_hidden_size": 2048}),
            ),
        ],
        vec![
            nothing(),
            ("--num-experts 8 --fix-router", json!({"num_experts": 8, "fix_router": true})),
            (
                "--num-experts 16 --expert-model-parallel-size 4 --expert-tensor-parallel-size 1 \
                 --moe-intermediate-size 256 --n-shared-experts 2 --first-k-dense-replace 2 --moe-permute-fusion",
                json!({"num_experts": 16, "expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1,
                       "deprecated_moe_intermediate_size": 256, "moe_ffn_hidden_size": 256, "n_shared_experts": 2,
                       "moe_shared_expert_intermediate_size": 512, "first_k_dense_replace": 2,
                       "moe_layer_freq": [0, 0, 1, 1, 1, 1, 1, 1], "moe_permute_fusion": true}),
            ),
        ],
        vec![
            nothing(),
            (
                "--recompute-activations",
                json!({"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}),
            ),
            (
                "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
                json!({"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}),
            ),
            (
                "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
                json!({"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}),
            ),
        ],
        vec![
            ("--fp16 --micro-batch-size 2", json!({"fp16": true, "micro_batch_size": 2})),
            (
                "--bf16 --attention-dropout 0 --hidden-dropout 0.0 --use-distributed-optimizer --swap-optimizer",
                json!({"bf16": true, "accumulate_allreduce_grads_in_fp32": true, "attention_dropout": 0.0,
                       "hidden_dropout": 0.0, "use_distributed_optimizer": true, "swap_optimizer": true}),
            ),
        ],
        vec![
            nothing(),
            (
                "--stage dpo --no-pad-to-seq-lengths",
                json!({"stage": "dpo", "no_pad_to_seq_lengths": true, "variable_seq_lengths": true}),
            ),
            (
                "--lora-r 4 --lora-target-modules linear_qkv linear_proj",
                json!({"lora_r": 4, "lora_target_modules": ["linear_qkv", "linear_proj"]}),
            ),
        ],
    ]
}

fn any_job() -> impl Strategy<Value = Vec<Choice>> {
    choices().into_iter().map(prop::sample::select).collect::<Vec<_>>()
}

fn command_line(job: &[Choice]) -> String {
    let chosen: Vec<&str> = job.iter().map(|(flags, _)| *flags).collect();
    format!("{MODEL} {COMMON} {}", chosen.join(" "))
}

fn scripted(job: &[Choice]) -> (Workload, Layout) {
    let script = Folder::new().read(launch(&command_line(job))).unwrap();
    let workload = Workload {
        model: script.model(),
        cluster: Cluster { devices: DEVICES, devices_per_node: 8 },
        global_batch_size: script.global_batch_size().unwrap(),
        arguments: script.arguments(),
    };
    (workload, script.layout().unwrap())
}

fn running(job: &[Choice]) -> RunningTrainer {
    let mut arguments = defaults();
    for (_, changes) in job {
        arguments.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    }
    let size = |name: &str| arguments[format!("{name}_parallel_size")].as_u64().unwrap_or(1) as u32;
    let [tp, pp, cp, ep, vpp] =
        ["tensor_model", "pipeline_model", "context", "expert_model", "virtual_pipeline_model"].map(size);
    arguments["padded_vocab_size"] = 50257_u32.next_multiple_of(128 * tp).into();
    if arguments["expert_tensor_parallel_size"].is_null() {
        arguments["expert_tensor_parallel_size"] = tp.into();
    }
    let trainer = json!({
        "command_line": command_line(job).split_whitespace().collect::<Vec<_>>(),
        "arguments": arguments,
        "groups": {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "vpp": vpp, "dp": DEVICES / (tp * pp * cp)},
        "packages": {"megatron.core": "0.12.1", "mindspeed": "", "mindspeed_llm": ""},
    });
    serde_json::from_value(trainer).unwrap()
}

/// The run as it is read back, and the text of its file.
fn captured(trainer: &RunningTrainer) -> (Run, String) {
    let folder = tempfile::tempdir().unwrap();
    let header = Header { world_size: DEVICES, local_world_size: Some(8), ..Header::default() };
    let mut writer = Writer::create(folder.path(), &header, 1 << 16).unwrap();
    writer.record(Record::Job(&Job::from(trainer.job()))).unwrap();
    writer.flush().unwrap();
    let run = profile::load(&[folder.path().to_owned()]).unwrap().runs.remove(0);
    let text = String::from_utf8_lossy(&std::fs::read(&run.ranks[0].path).unwrap()).into_owned();
    (run, text)
}

fn without_vocabulary(model: &ModelSizes) -> ModelSizes {
    ModelSizes { vocab_size: None, vocab_multiple: None, ..model.clone() }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(14), ..ProptestConfig::default() })]

    #[test]
    fn a_script_and_its_capture_give_the_same_job(job in any_job()) {
        let (script, layout) = scripted(&job);
        let (run, text) = captured(&running(&job));
        let capture = workload_of(&run);
        prop_assert_eq!(without_vocabulary(&capture.model), without_vocabulary(&script.model));
        prop_assert_eq!(run.layout(), layout.clone());
        prop_assert_eq!(capture.arguments.words(), script.arguments.for_capture().words());
        prop_assert_eq!(capture.arguments.traits(), script.arguments.traits());
        prop_assert_eq!(capture.expert_tp(&layout), script.expert_tp(&layout));
        prop_assert_eq!(capture.relation_to(&script, None), Relation::SameJob);
        prop_assert_eq!(capture.arguments.unrecognised(), ["--api-token"]);
        prop_assert!(!text.contains("/home") && !text.contains("hunter2"), "{text}");
    }

    #[test]
    fn a_program_that_sets_the_arguments_itself_gives_that_job_too(job in any_job()) {
        let (script, layout) = scripted(&job);
        let command_line = vec!["--node-ip-address=127.0.0.1".into()];
        let (run, text) = captured(&RunningTrainer { command_line, ..running(&job) });
        let capture = workload_of(&run);
        prop_assert_eq!(without_vocabulary(&capture.model), without_vocabulary(&script.model));
        prop_assert_eq!(run.layout(), layout.clone());
        prop_assert_eq!(capture.arguments.traits(), script.arguments.traits());
        prop_assert_eq!(capture.expert_tp(&layout), script.expert_tp(&layout));
        prop_assert_eq!(capture.relation_to(&script, None), Relation::SameJob);
        prop_assert!(!capture.arguments.has(flag::NO_OVERLAP_P2P_COMMUNICATION));
        prop_assert!(!text.contains("/home") && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn jobs_are_as_near_as_their_differences_allow() {
    let job = |flags: &str| {
        let base = "--vocab-size 32000 --global-batch-size 64 --bf16 --overlap-param-gather";
        let arguments = Arguments::from_command_line(format!("{MODEL} {base} {flags}").split_whitespace());
        Workload {
            model: arguments.model(),
            cluster: Cluster { devices: DEVICES, devices_per_node: 8 },
            global_batch_size: arguments.global_batch_size().unwrap(),
            arguments,
        }
    };
    let whole = job("");
    for (flags, expected) in [
        ("--tensor-model-parallel-size 4 --lr 0.1 --save /elsewhere --optimizer adam", Relation::SameJob),
        ("--accumulate-allreduce-grads-in-fp32 --swap-optimizer-times 16", Relation::SameJob),
        ("--swap-attention", Relation::SameWork),
        ("--stage dpo", Relation::SameWork),
        ("--global-batch-size 32", Relation::SameModel),
        ("--num-layers 2", Relation::SameBlocks),
        ("--vocab-size 64000", Relation::SameBlocks),
        ("--num-attention-heads 8 --kv-channels 64", Relation::Scaled),
        ("--num-attention-heads 32 --kv-channels 64", Relation::Unrelated),
        ("--num-experts 8", Relation::Unrelated),
        ("--multi-latent-attention", Relation::Unrelated),
    ] {
        assert_eq!(job(flags).relation_to(&whole, None), expected, "{flags}");
    }

    // No script for a layout without the distributed optimizer can keep this flag.
    let mut plain = whole.clone();
    plain.arguments.remove(flag::OVERLAP_PARAM_GATHER);
    for (dist_opt, expected) in [(false, Relation::SameJob), (true, Relation::SameWork)] {
        assert_eq!(plain.relation_to(&whole, Some(&Layout { dist_opt, ..Layout::default() })), expected);
    }

    let padded = |size, multiple| ModelSizes {
        vocab_size: Some(size),
        vocab_multiple: Some(multiple),
        ..whole.model.clone()
    };
    for (own, other, is_same) in [
        (padded(32768, 1024), whole.model.clone(), true),
        (padded(32128, 128), whole.model.clone(), true),
        (padded(32768, 1024), padded(32000, 128), true),
        (padded(32768, 128), padded(32000, 128), false),
        (padded(32768, 128), whole.model.clone(), false),
    ] {
        assert_eq!(
            own.differences(&other).is_empty(),
            is_same,
            "{:?} {:?}",
            own.vocab_size,
            other.vocab_size
        );
    }
}

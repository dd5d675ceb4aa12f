//! `--model`: plans from a Hugging Face configuration.

use serde_json::json;

use super::*;

const SIMULATE: &str = "simulate --model config.json --nodes 1 --global-batch-size 64 --tp 1 --pp 1 --detail";

/// A small model of this type, with further or other keys.
fn config(model_type: &str, further: Value) -> Value {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3072,
        "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8192,
    });
    config.as_object_mut().unwrap().extend(further.as_object().unwrap().clone());
    config
}

fn without(mut config: Value, key: &str) -> Value {
    config.as_object_mut().unwrap().remove(key).unwrap();
    config
}

fn simulated(config: &Value, device: &str) -> Value {
    let desk = Desk::new();
    desk.write("config.json", config.to_string());
    desk.json(&format!("{SIMULATE} --device {device}"))
}

#[test]
fn each_kind_of_model_has_its_weights_under_either_trainer() {
    let (hidden, embedding) = (1024.0, 8192.0 * 1024.0);
    let attention = |head: f64| hidden * head * (2.0 * 8.0 + 2.0 * 2.0);
    let gated = |width: f64| 3.0 * hidden * width;
    let dense = 4.0 * (attention(128.0) + gated(3072.0));
    let latent = hidden * (256.0 + 128.0 + 32.0) + 8.0 * (256.0 * 96.0 + 128.0 * 192.0 + 128.0 * hidden);
    let experts = json!({"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512});
    let with_experts = |model_type: &str, key: &str, value: Value| {
        let mut config = config(model_type, experts.clone());
        config[key] = value;
        config
    };
    let deepseek = json!({
        "n_routed_experts": 16, "n_shared_experts": 2, "num_experts_per_tok": 4, "moe_intermediate_size": 512,
        "first_k_dense_replace": 1, "q_lora_rank": 256, "kv_lora_rank": 128, "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32, "v_head_dim": 128,
    });
    let gpt2 = json!({"model_type": "gpt2", "n_layer": 4, "n_embd": 1024, "n_head": 8, "n_inner": null, "vocab_size": 8192});
    let nested = json!({"model_type": "llava", "tie_word_embeddings": true, "text_config": config("llama", json!({}))});
    for (config, parameters) in [
        (
            config("llama", json!({"hidden_size": 1024.0, "vocab_size": "8192", "attention_dropout": "0"})),
            dense + 2.0 * embedding,
        ),
        (config("qwen2", json!({"tie_word_embeddings": true})), dense + embedding),
        (nested, dense + embedding),
        // Gemma ties its embeddings and has wider heads without saying so.
        (config("gemma2", json!({})), 4.0 * (attention(256.0) + gated(3072.0)) + embedding),
        (gpt2, 4.0 * 12.0 * hidden * hidden + embedding + 0.5 * 1024.0 * hidden),
        (
            config("mixtral", json!({"num_local_experts": 4, "num_experts_per_tok": 2})),
            dense + 4.0 * 3.0 * gated(3072.0) + 2.0 * embedding,
        ),
        (
            with_experts("qwen3_moe", "decoder_sparse_step", 2.into()),
            4.0 * attention(128.0) + 2.0 * gated(3072.0 + 16.0 * 512.0) + 2.0 * embedding,
        ),
        (
            with_experts("qwen2_moe", "shared_expert_intermediate_size", 2048.into()),
            4.0 * (attention(128.0) + gated(2048.0 + 16.0 * 512.0)) + 2.0 * embedding,
        ),
        (
            config("deepseek_v3", deepseek),
            4.0 * latent + gated(3072.0 + 3.0 * 18.0 * 512.0) + 2.0 * embedding,
        ),
    ] {
        for device in ["910b2", "h100"] {
            let document = simulated(&config, device);
            let weights = number(&document["results"][0]["stages"][0]["memory_mib"]["weights"]);
            let error = weights * 1024.0 * 1024.0 / 2.0 / parameters - 1.0;
            assert!(error.abs() < 0.012, "{error} on {device} for {config}");
            assert!(document.get("original").is_none() && document["unrecognised_flags"] == json!([]));
        }
    }
}

#[test]
fn windows_and_other_attention_become_the_trainers_flags() {
    let mixed = json!({"sliding_window": 512, "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"]});
    let unused = json!({"sliding_window": 512, "use_sliding_window": false, "max_window_layers": 0});
    for (config, on_ascend, elsewhere) in [
        (config("mistral", json!({})), "--sliding-window 4096", "--window-size 4096,0"),
        (config("mistral", json!({"sliding_window": null})), "", ""),
        (config("qwen2", unused), "", ""),
        (
            config("gemma3_text", mixed),
            "--interleave-sliding-window 512",
            "--window-attn-skip-freq '([1]*3+[0]*1)'",
        ),
        (config("qwen3_5_text", json!({})), "--full-attention-interval 4", "--linear-attention-freq 4"),
    ] {
        for (device, expected) in [("910b2", on_ascend), ("h100", elsewhere)] {
            let flags = simulated(&config, device)["trainer_flags"].to_string();
            let is_right =
                if expected.is_empty() { !flags.contains("window") } else { flags.contains(expected) };
            assert!(is_right, "{expected} in {flags}");
        }
    }
}

#[test]
fn the_printed_flags_make_a_script_of_the_same_job() {
    let desk = Desk::new();
    fs::create_dir(desk.path("tiny")).unwrap();
    let experts = json!({"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "mlp_only_layers": [2]});
    desk.write("tiny/config.json", config("qwen3_moe", experts).to_string());
    let found =
        desk.json("search --model tiny --device 910b2 --nodes 1 --gbs 64 --seq-length 8k --pp 2 --cp 1");
    let flags: Vec<_> =
        found["trainer_flags"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap()).collect();
    desk.write(
        "train.sh",
        format!("torchrun --nproc_per_node 8 --nnodes 1 pretrain_gpt.py {}\n", flags.join(" ")),
    );
    let own = &desk.results("simulate --script train.sh --device 910b2")[0];
    for key in ["flags", "time_ms", "needed_mib", "seq_length"] {
        assert_eq!(own[key], found["results"][0][key], "{key}");
    }
}

#[test]
fn beside_a_script_it_tells_the_vocabulary() {
    let desk = Desk::new();
    desk.write("train.sh", llama_script(""));
    let stated = desk.results("simulate --script train.sh");
    desk.edit("train.sh", "--vocab-size 32000", "--tokenizer-type PretrainedFromHF");
    let sizes =
        json!({"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 32000});
    desk.write("config.json", config("llama", sizes).to_string());
    assert_eq!(desk.results("simulate --script train.sh --model config.json"), stated);
    desk.write("config.json", config("llama", json!({})).to_string());
    desk.refuses("simulate --script train.sh --model config.json", "they are of two models");
}

#[test]
fn a_configuration_that_cannot_be_planned_says_why() {
    let desk = Desk::new();
    let llama = |further| config("llama", further);
    let nested = json!({"model_type": "x", "text_config": without(config("qwen2", json!({})), "vocab_size")});
    for (config, message) in [
        (config("t5", json!({})), "config.json: the architecture \"t5\" is not known"),
        (without(llama(json!({})), "model_type"), "model_type is missing"),
        (without(llama(json!({})), "hidden_size"), "config.json: hidden_size is missing"),
        (nested, "text_config.vocab_size is missing"),
        (config("mixtral", json!({})), "num_local_experts is missing"),
        (llama(json!({"hidden_size": -4})), "hidden_size is -4, and must be a whole number above 0"),
        (llama(json!({"tie_word_embeddings": "no"})), "must be true or false"),
        (llama(json!({"num_key_value_heads": 3})), "does not divide the 8 attention heads"),
        (llama(json!({"num_hidden_layers": 4_000_000_000_u32})), "the limit is 1024"),
        (json!([1]), "is not a JSON object"),
    ] {
        desk.write("config.json", config.to_string());
        desk.refuses(&format!("{SIMULATE} --device 910b2"), message);
    }
}

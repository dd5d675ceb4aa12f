//! The memory of jobs as they are really run, with nothing measured: against rehearsals, and flag by flag.

use std::fs;

use serde_json::Value;

use super::{Desk, fixtures, llama_script, number};

/// The allowance for libraries' workspaces, of which a rehearsal has next to none.
const WORKSPACES_MIB: f64 = 96.0;

fn simulate(desk: &Desk, script: &str, options: &str) -> Value {
    desk.write("train.sh", script);
    desk.json(&format!("simulate --script train.sh --detail {options}"))
}

fn sum_of(result: &Value, stage: usize, terms: &[&str]) -> f64 {
    terms.iter().map(|term| number(&result["stages"][stage]["memory_mib"][term])).sum()
}

fn allocated_mib(result: &Value, stage: usize) -> f64 {
    number(&result["stage_memory_mib"][stage]) - sum_of(result, stage, &["reserve"])
}

/// The Llama of 7B with these flags, on one stage unless the options say otherwise.
fn llama(flags: &str, options: &str) -> Value {
    let options = if options.contains("--pp") { options.to_owned() } else { format!("--pp 1 {options}") };
    let options = format!("--device 910b2 {options}");
    simulate(&Desk::new(), &llama_script(flags), &options)["results"][0].take()
}

fn notes_of(script: &str, options: &str) -> String {
    simulate(&Desk::new(), script, options)["notes"].to_string()
}

#[test]
fn the_formulas_agree_with_rehearsals_of_the_real_trainer() {
    let text = fs::read_to_string(fixtures().join("rehearsed_memory.json")).unwrap();
    let fixture: Value = serde_json::from_str(&text).unwrap();
    let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let desk = Desk::new();
    let mut faults = Vec::new();
    for case in fixture["cases"].as_array().unwrap() {
        let (program, common, flags) =
            (word(&case["program"]), word(&fixture["flags"]), word(&case["flags"]));
        // A rehearsal gives every expert as many tokens.
        let flags = flags.replace("--num-experts", "--fix-router --num-experts");
        let script = format!("torchrun --nproc_per_node 8 --nnodes 1 {program} {common} {flags}\n");
        let answer = simulate(&desk, &script, &format!("--device 910b2 {}", word(&case["options"])));
        for (stage, rehearsed) in case["stages"].as_array().unwrap().iter().enumerate() {
            let result = &answer["results"][0];
            let state = sum_of(result, stage, &["weights", "gradients", "optimizer", "masks"]);
            let peak = allocated_mib(result, stage) - WORKSPACES_MIB;
            // Between steps the trainer also holds a batch, rotary tables and tensors in transit.
            let small_buffers = number(&rehearsed["allocated_mib"]) - state;
            let error = peak / number(&rehearsed["peak_mib"]) - 1.0;
            if !(-1.0..70.0).contains(&small_buffers) || error.abs() > 0.05 {
                faults.push(format!(
                    "{} on stage {stage}: {state:.0} and {peak:.0}, for {rehearsed}",
                    case["name"]
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// What a rehearsal sets aside beside HCCL's buffers, at least.
const ALLOWANCES_MIB: f64 = 768.0;

fn hccl_mib(script: &str) -> f64 {
    number(&simulate(&Desk::new(), script, "--device 910b2")["results"][0]["outside_mib"]) - ALLOWANCES_MIB
}

#[test]
fn hccl_takes_what_rehearsals_show_and_at_most_one_group_more() {
    let text = fs::read_to_string(fixtures().join("rehearsed_hccl.json")).unwrap();
    let fixture: Value = serde_json::from_str(&text).unwrap();
    for case in fixture["cases"].as_array().unwrap() {
        let (common, flags) = (fixture["flags"].as_str().unwrap(), case["flags"].as_str().unwrap());
        let nodes = number(&case["devices"]) / 4.0;
        let script =
            format!("torchrun --nproc_per_node 4 --nnodes {nodes} pretrain_gpt.py {common} {flags}\n");
        let excess_mib = hccl_mib(&script) - number(&case["hccl_mib"]);
        assert!((0.0..=440.0).contains(&excess_mib), "{}: {excess_mib}", case["name"]);
    }
}

#[test]
fn hccl_takes_the_size_that_the_script_exports() {
    let script = llama_script("--tensor-model-parallel-size 8 --pipeline-model-parallel-size 1");
    assert_eq!(hccl_mib(&format!("export HCCL_BUFFSIZE=600\n{script}")), 3.0 * hccl_mib(&script));
}

#[test]
fn adapters_alone_have_gradients_and_optimizer_state() {
    let lora = "--stage sft --lora-r 8 --lora-target-modules linear_qkv linear_proj";
    let result = llama(lora, "--tp 1");
    let adapters_mib = 32.0 * 8.0 * (4.0 + 2.0) * 4096.0 / f64::from(1 << 20);
    assert_eq!(sum_of(&result, 0, &["gradients", "optimizer"]), 16.0 * adapters_mib);
    assert_eq!(result["fits"], true);

    // QLoRA packs the layers' weights into four bits, with a scale for every 64. The two tables stay whole.
    let packed = llama(&format!("{lora} --qlora"), "--tp 1");
    let layers_mib = 32.0 * 4096.0 * (4.0 * 4096.0 + 3.0 * 11008.0) / f64::from(1 << 20);
    let saved = sum_of(&result, 0, &["weights"]) - sum_of(&packed, 0, &["weights"]);
    assert_eq!(saved, layers_mib * (2.0 - 0.5 - 2.0 / 64.0));
}

#[test]
fn dpo_holds_a_second_model_and_runs_pairs() {
    let [sft, dpo] =
        ["--stage sft", "--stage dpo --is-pairwise-dataset"].map(|stage| llama(stage, "--tp 8 --sp 1"));
    assert_eq!(sum_of(&dpo, 0, &["weights"]), 2.0 * sum_of(&sft, 0, &["weights"]));
    assert_eq!(sum_of(&dpo, 0, &["optimizer"]), sum_of(&sft, 0, &["optimizer"]));
    assert!(sum_of(&dpo, 0, &["activations"]) > 1.9 * sum_of(&sft, 0, &["activations"]));
}

#[test]
fn a_group_of_recomputed_layers_is_live_at_once() {
    let in_groups_of = |layers: u32| {
        let flags = format!(
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers {layers}"
        );
        let result = llama(&flags, "--tp 8 --sp 1 --recompute 1");
        sum_of(&result, 0, &["recompute"])
    };
    let layer = in_groups_of(8) / 8.0;
    assert!(layer > 60.0, "{layer}");
    assert_eq!(in_groups_of(16), 16.0 * layer);
}

#[test]
fn unfused_attention_keeps_its_scores() {
    let activations = |flags: &str| {
        let script =
            llama_script(flags).replace("--use-flash-attn", "").replace("dropout 0.0", "dropout 0.1");
        let answer = simulate(&Desk::new(), &script, "--tp 8 --pp 1 --device a100");
        allocated_mib(&answer["results"][0], 0)
    };
    let extra = activations("--transformer-impl local") - activations("--attention-backend flash");
    let scores_mib = 5.0 * 4.0 * 16.0 * 32.0;
    assert!((scores_mib..1.05 * scores_mib).contains(&extra), "{extra}");
}

#[test]
fn a_sample_length_shortens_unpadded_samples_and_no_others() {
    let activations = |flags: &str, options: &str| sum_of(&llama(flags, options), 0, &["activations"]);
    let unpadded = "--stage sft --no-pad-to-seq-lengths --pad-to-multiple-of 512";
    let whole = activations(unpadded, "--tp 8");
    assert_eq!(activations(unpadded, "--tp 8 --sample-length 1537"), whole / 2.0);
    assert_eq!(activations(unpadded, "--tp 8 --sample-length 9000"), whole);
    assert_eq!(activations("--stage sft", "--tp 8 --sample-length 1537"), whole);

    assert!(notes_of(&llama_script(unpadded), "").contains("all are taken to have 4096 tokens"));
    assert!(!notes_of(&llama_script(unpadded), "--sample-length 900").contains("--sample-length"));
    assert!(notes_of(&llama_script(""), "--sample-length 900").contains("--sample-length changes nothing"));
}

#[test]
fn short_documents_make_a_packed_sequence_faster_and_no_smaller() {
    let [whole, short] =
        ["--tp 8", "--tp 8 --sample-length 256"].map(|options| llama("--reset-attention-mask", options));
    assert_eq!(whole["memory_mib"], short["memory_mib"]);
    assert!(number(&short["time_ms"]) < number(&whole["time_ms"]));
}

#[test]
fn an_architecture_with_no_formula_is_named_and_still_priced() {
    for (flags, part) in [("--enable-mhc", "hyper-connections"), ("--spec my_lab.layers spec", "of its own")]
    {
        let answer = simulate(&Desk::new(), &llama_script(flags), "--device 910b2");
        let notes = answer["notes"].to_string();
        assert!(notes.contains(part) && notes.contains("`profile-agent rehearse`"), "{notes}");
        assert!(number(&answer["results"][0]["time_ms"]) > 0.0);
    }
    assert!(!notes_of(&llama_script(""), "").contains("no formula"));
}

/// The capture is of two layers, and the same program took 21.28 MiB with six.
#[test]
fn the_state_that_a_capture_shows_overrules_the_formulas() {
    let capture = fixtures().join("frozen");
    let answer =
        Desk::new().json(&format!("simulate {} --tp 1 --pp 1 --num-layers 6 --detail", capture.display()));
    let result = &answer["results"][0];
    assert!((number(&result["memory_mib"]) / 21.28 - 1.0).abs() < 0.1, "{result}");
    assert!(
        sum_of(result, 0, &["gradients", "optimizer"]) < 0.1 * sum_of(result, 0, &["weights"]),
        "{result}"
    );
}

#[test]
fn uneven_routing_takes_more_memory_and_most_where_groups_are_chosen() {
    let experts =
        "--num-experts 64 --moe-router-topk 4 --moe-ffn-hidden-size 1024 --moe-permutation-async-comm";
    let routers = ["--fix-router", "", "--moe-router-num-groups 8 --moe-router-group-topk 2"];
    let [even, by_expert, by_group] =
        routers.map(|router| allocated_mib(&llama(&format!("{experts} {router}"), "--tp 1 --ep 8"), 0));
    assert!(even < by_expert && by_expert < by_group, "{even} {by_expert} {by_group}");
}

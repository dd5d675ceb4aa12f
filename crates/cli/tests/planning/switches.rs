//! The trainer's switches: kept by default, pinned where they have no price, and searched on request.

use std::fs;

use serde_json::{Value, json};

use super::{Desk, llama_script, number};

/// The flag tells that the script is MindSpeed's.
const MINDSPEED: &str = "--use-fused-rmsnorm --use-distributed-optimizer";
const SEARCH: &str = "search --script train.sh --cp 1 --vpp 1 --micro-batch-size 1";

fn desk_with(flags: &str) -> Desk {
    let desk = Desk::new();
    desk.write("train.sh", llama_script(flags));
    desk
}

#[track_caller]
fn assert_notes(document: &Value, expected: &str) {
    assert!(document["notes"].to_string().contains(expected), "{:#}", document["notes"]);
}

fn values(document: &Value, key: &str) -> Vec<u64> {
    let results = document["results"].as_array().unwrap();
    let mut values: Vec<u64> = results.iter().map(|result| result[key].as_u64().unwrap()).collect();
    values.sort_unstable();
    values.dedup();
    values
}

#[test]
fn by_default_no_result_loses_a_switch_unless_the_bounds_leave_no_choice() {
    let desk = desk_with(&format!(
        "{MINDSPEED} --tensor-model-parallel-size 2 --sequence-parallel --use-ascend-mc2"
    ));
    let kept = desk.json(&format!("{SEARCH} --device 910b2 --top all"));
    assert_eq!(values(&kept, "tp"), [2, 4, 8]);
    for result in kept["results"].as_array().unwrap() {
        assert_eq!(result["switches"], json!({"add": [], "drop": []}));
    }
    let forced = desk.json(&format!("{SEARCH} --device 910b2 --tp 1"));
    assert_eq!(forced["results"][0]["switches"], json!({"add": [], "drop": ["--use-ascend-mc2"]}));
    assert!(forced["results"][0]["flags"].as_str().unwrap().ends_with(" --drop-flag=--use-ascend-mc2"));
    assert_notes(&forced, "no layout within these bounds can keep --use-ascend-mc2");
}

#[test]
fn a_flag_with_no_price_pins_what_it_works_on() {
    let desk = desk_with("--defer-embedding-wgrad-compute --use-distributed-optimizer");
    let search = |options: &str| desk.json(&format!("{SEARCH} --device a100 --tp 1,2 {options}"));
    for options in ["", "--switches all"] {
        let pinned = search(options);
        assert_eq!(values(&pinned, "pp"), [2]);
        assert_notes(
            &pinned,
            "--defer-embedding-wgrad-compute has no price, so the search keeps it and pins pp 2",
        );
    }
    let bounded = search("--pp 1,4");
    assert_eq!(values(&bounded, "pp"), [4]);
    assert_notes(&bounded, "a gain from leaving pp 2 may not be real");
    assert_notes(&search("--pp 1"), "can keep --defer-embedding-wgrad-compute, and as it has no price");
    assert!(values(&search("--drop-flag=--defer-embedding-wgrad-compute --top all"), "pp").len() > 2);
    // Three devices have no layout of two stages.
    let moved = search("--devices-per-node 3 --global-batch-size 63");
    assert_eq!(values(&moved, "pp"), [3]);
}

#[test]
fn when_nothing_fits_one_switch_is_named_and_all_writes_it() {
    let desk = desk_with(MINDSPEED);
    let options = "--device 910b2 --memory-limit 16GiB";
    let none = desk.json(&format!("{SEARCH} {options}"));
    assert_eq!(none["results"], json!([]));
    assert_notes(&none, "with --swap-optimizer, this layout would fit: --tp");

    let all = desk.json(&format!("{SEARCH} {options} --switches all --top 1 -o out"));
    let (best, folder) = (&all["results"][0], desk.path(all["folder"].as_str().unwrap()));
    assert!(best["switches"]["add"].as_array().unwrap().contains(&json!("--swap-optimizer")));
    assert!(fs::read_to_string(folder.join("results.csv")).unwrap().contains("--swap-optimizer"));
    let mut scripts = fs::read_dir(folder.join("configs")).unwrap().map(|entry| entry.unwrap().path());
    let first = scripts.find(|path| path.to_string_lossy().contains("-rank1_")).unwrap();
    desk.text(&format!("script apply train.sh {} -o applied.sh", best["flags"].as_str().unwrap()));
    for script in [first, desk.path("applied.sh")] {
        let written = &desk.results(&format!("simulate --script {} {options}", script.display()))[0];
        assert_eq!((&written["time_ms"], &written["memory_mib"]), (&best["time_ms"], &best["memory_mib"]));
    }
}

#[test]
fn only_the_switches_of_this_trainer_and_device_are_offered() {
    let added = |flags: &str, device: &str| {
        let words = format!("{SEARCH} --device {device} --switches all --tp 8 --pp 1 --sp 1 --top all");
        let results = desk_with(flags).results(&words);
        results.iter().map(|result| result["switches"]["add"].to_string()).collect::<String>()
    };
    assert!(added(MINDSPEED, "910b2").contains("--use-ascend-mc2"));
    assert!(!added(MINDSPEED, "a3").contains("--use-ascend-mc2"));
    assert!(!added(&format!("{MINDSPEED} --lora-target-modules linear_qkv"), "910b2").contains("--"));
    let on_gpu = added("", "h100");
    assert!(on_gpu.contains("--tp-comm-overlap") && !on_gpu.contains("ascend"), "{on_gpu}");
}

#[test]
fn a_switch_alone_is_made_in_the_scripts_own_layout() {
    let desk = desk_with(&format!("{MINDSPEED} --reuse-fp32-param"));
    let document = desk.json("simulate --script train.sh --device 910b2 --add-flag=--swap-optimizer");
    let (swapped, own) = (&document["results"][0], &document["original"]);
    assert_eq!(swapped["switches"], json!({"add": ["--swap-optimizer"], "drop": ["--reuse-fp32-param"]}));
    assert_eq!((&swapped["pp"], &swapped["dist_opt"]), (&json!(2), &json!(1)));
    assert!(number(&swapped["memory_mib"]) < number(&own["memory_mib"]));
    assert!(number(&swapped["time_ms"]) > number(&own["time_ms"]));

    desk.text(
        "script apply train.sh --drop-flag --reuse_fp32_param --add-flag=--manual-gc-interval=50 -o new.sh",
    );
    let flags = &desk.json("script show new.sh")["flags"];
    assert_eq!((&flags["--manual-gc-interval"], &flags["--reuse-fp32-param"]), (&json!("50"), &Value::Null));
    assert_eq!(flags["--pipeline-model-parallel-size"], "2");
}

#[test]
fn a_switch_that_cannot_be_made_is_refused_with_its_cause() {
    let desk = desk_with(MINDSPEED);
    for (options, cause) in [
        ("--add-flag=--swap-optimiser", "not in the table of flags"),
        ("--add-flag=--swap-optimizer=1", "takes no value"),
        ("--add-flag=--swap-optimizer-times=many", "takes a whole number"),
        ("--add-flag=--moe-zero-memory=$(id)", "takes one plain word"),
        ("--add-flag=--load=here", "takes a path or a secret"),
        ("--add-flag=--hidden-size=8", "describes the model"),
        ("--drop-flag=--sequence-parallel", "states the layout"),
        ("--drop-flag=--swap-optimizer-times=8", "without its value"),
        ("--add-flag=--recompute-norm --drop-flag=--recompute-norm", "both added and dropped"),
        ("--tp 1 --pp 2 --add-flag=--swap-optimizer", "it needs the distributed optimizer"),
    ] {
        desk.refuses(&format!("script apply train.sh {options} -o new.sh"), cause);
    }
    assert!(!desk.path("new.sh").exists());
}

#[test]
fn a_search_too_large_to_try_whole_climbs_to_the_same_best_layouts() {
    let desk =
        desk_with(&format!("{MINDSPEED} --num-experts 32 --moe-ffn-hidden-size 2048 --moe-grouped-gemm"));
    let search = "search --script train.sh --device 910b2 --nodes 16 --global-batch-size 1920 --top 3";
    let flags = |words: &str| -> Vec<Value> {
        let document = desk.json(words);
        document["results"].as_array().unwrap().iter().map(|result| result["flags"].clone()).collect()
    };
    let climbed = flags(search);
    assert_eq!(climbed.len(), 3);
    assert_eq!(climbed, flags(&format!("{search} --exhaustive")));
}

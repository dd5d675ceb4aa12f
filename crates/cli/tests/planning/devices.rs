//! Named devices, users' own, and the memory limit.

use super::*;

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("train.sh", llama_script("--use-distributed-optimizer --train-iters 1000"));
    desk
}

fn first_stage_ms(desk: &Desk, flags: &str, term: &str) -> f64 {
    number(
        &desk.results(&format!("simulate --script train.sh --detail {flags}"))[0]["stages"][0]["time_ms"]
            [term],
    )
}

#[test]
fn a_device_sets_the_limit_and_stating_that_limit_changes_nothing() {
    let desk = desk();
    for (name, limit) in [("910B4", 30208.0), ("910c", 62740.0), ("Ascend910B3", 62423.0), ("h20", 97285.0)] {
        let simulate = format!("simulate --script train.sh --device {name}");
        let document = desk.json(&simulate);
        assert_eq!(document["memory_limit_mib"], limit);
        assert_eq!(document, desk.json(&format!("{simulate} --memory-limit {limit}")));
        let result = &document["results"][0];
        assert_eq!(result["fits"], number(&result["needed_mib"]) <= limit);
    }
    assert_eq!(
        desk.json("simulate --script train.sh --device h100 --memory-limit 9")["memory_limit_mib"],
        9.0
    );
}

#[test]
fn every_listed_device_reads_back_from_a_file() {
    let desk = desk();
    let listed = desk.json("devices");
    assert_eq!(listed["devices"].as_array().unwrap().len(), 12);
    for device in listed["devices"].as_array().unwrap() {
        let name = device["name"].as_str().unwrap();
        desk.write("own.json", device.to_string());
        let simulate = "simulate --script train.sh --nodes 2 --device";
        assert_eq!(desk.json(&format!("{simulate} own.json")), desk.json(&format!("{simulate} {name}")));
    }
    assert!(desk.text("devices").contains("Ascend910_9382"));
}

#[test]
fn a_scripts_hint_chooses_the_rates_and_never_the_limit() {
    let desk = desk();
    desk.edit("train.sh", "--nproc_per_node 8", "--nproc_per_node 16");
    let document = desk.json("simulate --script train.sh");
    assert_eq!((&document["device"], &document["memory_limit_mib"]), (&"a3".into(), &57000.0.into()));
    assert!(document["notes"].to_string().contains("the rates are those of a3"));
    let named = desk.results("simulate --script train.sh --device a3");
    assert_eq!(document["results"][0]["time_ms"], named[0]["time_ms"]);
}

#[test]
fn a_mesh_gives_a_pair_one_link_and_a_fabric_spares_the_network() {
    let desk = desk();
    let exchange_ms =
        |device: &str| first_stage_ms(&desk, &format!("--device {device} --tp 2 --pp 1"), "collectives");
    let ratio = exchange_ms("910b2") / exchange_ms("a3");
    // A pair has one of the seven links of the mesh.
    assert!((6.5..7.5).contains(&ratio), "{ratio}");

    desk.write("alone.json", r#"{"like": "a3", "fabric": null}"#);
    desk.write("pairs.json", r#"{"like": "a3", "fabric": {"devices": 32, "gb_per_s": 196}}"#);
    // With tp 16 every data-parallel peer is on another node.
    let sync_ms = |device: &str| {
        let flags = format!("--device {device} --nodes 4 --devices-per-node 16 --tp 16 --pp 1");
        first_stage_ms(&desk, &flags, "gradient_sync")
    };
    let [whole, pairs, alone] = ["a3", "pairs.json", "alone.json"].map(sync_ms);
    assert!(2.0 * whole < pairs && 1.5 * pairs < alone, "{whole} {pairs} {alone}");
}

#[test]
fn a_result_has_its_flops_and_its_days() {
    let result = &desk().results("simulate --script train.sh --device 910b2")[0];
    let step_s = number(&result["time_ms"]) / 1e3;
    // Six operations a token for each weight of a product, and the causal half of attention.
    let weights = 32.0 * (4.0 * 4096.0 + 3.0 * 11008.0) * 4096.0 + 32000.0 * 4096.0;
    let tflops = 64.0 * 4096.0 * 6.0 * (weights + 32.0 * 4096.0 * 4096.0) / 1e12 / 8.0 / step_s;
    assert_close(&result["tflops_per_device"], &tflops.into());
    assert_close(&result["mfu"], &(tflops / 354.0).into());
    assert_close(&result["days"], &(1000.0 * step_s / 86400.0).into());
}

#[test]
fn a_bad_device_is_named_with_its_cause() {
    let desk = desk();
    desk.refuses("search --script train.sh --device Ascend910B", "the names are 910b1, 910b2");
    for (text, expected) in [
        (r#"{"like": "910b9"}"#, "own.json: like is \"910b9\""),
        (r#"{"kind": "npu"}"#, "own.json: memory_mib is missing"),
        (r#"{"like": "a3", "tflops": 0}"#, "own.json: tflops must be from"),
        (r#"{"like": "a3", "speed_spread": 20}"#, "own.json: speed_spread must be from 0 to 1"),
        (r#"{"like": "a3", "tflop": 1}"#, "own.json, line 1, column 22: unknown field `tflop`"),
        (r#"{"like": "a3", "fabric": {"devices": 24, "gb_per_s": 1}}"#, "not a whole number of nodes of 16"),
    ] {
        desk.write("own.json", text);
        desk.refuses("simulate --script train.sh --device own.json", expected);
    }
}

#[test]
fn the_default_limit_is_a_limit_like_any_other_and_nothing_fits_above_it() {
    let desk = Desk::new();
    // This layout needs about twice the limit, and a flag with no price is no excuse for that.
    desk.write("train.sh", llama_script("--smart-swap --micro-batch-size 4"));
    for (device, limit) in [("", 57000.0), ("--device 910b4", 30208.0)] {
        for command in ["simulate", "search --top 20 --vpp 1", "next --vpp 1"] {
            let words = format!("{command} --script train.sh {device}");
            let document = desk.json(&words);
            assert_eq!(document, desk.json(&format!("{words} --memory-limit {limit}")));
            let results = document["results"].as_array().into_iter().flatten();
            let others =
                ["original", "best"].into_iter().map(|key| &document[key]).filter(|one| one.is_object());
            let shown: Vec<_> = results.chain(others).collect();
            assert!(!shown.is_empty() && document["original"]["fits"] != true, "{words}");
            for result in shown {
                assert_eq!(result["fits"], number(&result["needed_mib"]) <= limit);
                assert!(number(&result["memory_mib"]) < number(&result["needed_mib"]));
            }
        }
    }
}

#[test]
fn a_plan_says_which_device_and_links_it_assumed() {
    let desk = desk();
    let notes = |flags: &str| desk.json(&format!("simulate --script train.sh {flags}"))["notes"].to_string();
    assert!(notes("").contains("the rates are those of a typical"));
    assert!(notes("--nodes 2").contains("each device 25 GB/s, with no fabric"));
    assert!(notes("--nodes 2 --device a3").contains("joined by a3's fabric, 384 devices to each"));
    assert!(
        !notes("--nodes 2 --device 910b2").contains("taken to") && !notes("--device a3").contains("taken to")
    );
    assert!(notes("--devices-per-node 16 --device 910b2").contains("groups of 8"));
}

#[test]
fn a_server_of_sixteen_a2s_is_two_meshes() {
    let desk = desk();
    let exchange_ms = |cluster: &str| {
        first_stage_ms(&desk, &format!("--device 910b2 --tp 16 --pp 1 {cluster}"), "collectives")
    };
    assert_eq!(exchange_ms("--devices-per-node 16"), exchange_ms("--nodes 2"));
}

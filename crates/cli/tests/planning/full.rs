//! The `full` model on profiles and scripts.

use super::*;

#[test]
fn on_a_profiled_shape_it_adds_only_what_tinker_leaves_out() {
    let desk = Desk::with("dense-7b");
    let simulate = format!("simulate profile {ONE_NODE} --tp 2 --sp 1 --pp 2 --dist-opt 1");
    let (full, tinker) =
        (&desk.results(&simulate)[0], &desk.results(&format!("{simulate} --cost-model tinker"))[0]);
    let ratio = |key: &str| number(&full[key]) / number(&tinker[key]);
    assert!((0.98..1.06).contains(&ratio("time_ms")), "{}", ratio("time_ms"));
    assert!((0.98..1.15).contains(&ratio("memory_mib")), "{}", ratio("memory_mib"));
}

#[test]
fn a_shape_left_out_of_the_profile_is_estimated_from_the_others() {
    let (whole, part) = (Desk::with("dense-7b"), Desk::with("dense-7b"));
    let rows = fs::read_to_string(whole.path("profile/profiled_data.csv")).unwrap();
    let kept: Vec<_> = rows.lines().filter(|row| !row.contains("tp4") && !row.contains("mbs4")).collect();
    part.write("profile/profiled_data.csv", kept.join("\n"));
    for (layout, basis) in [("--tp 4 --sp 1 --mbs 2", "interpolated"), ("--tp 2 --mbs 4", "extrapolated")] {
        let simulate = format!("simulate profile {ONE_NODE} --pp 2 {layout}");
        let (measured, estimated) = (&whole.results(&simulate)[0], &part.results(&simulate)[0]);
        assert_eq!(estimated["basis"], basis);
        for key in ["time_ms", "memory_mib"] {
            let error = number(&estimated[key]) / number(&measured[key]) - 1.0;
            assert!(error.abs() < 0.08, "{layout}: {key} is off by {error}");
        }
    }
}

#[test]
fn a_script_alone_gives_a_first_answer_that_simulate_reproduces() {
    let desk = Desk::new();
    desk.write("train.sh", llama_script("--use-distributed-optimizer --optimizer sgd"));
    let document = desk.json("search --script train.sh --memory-limit 40000");
    assert_eq!(document["first_answer"], true);
    assert_eq!(document["unmodelled_flags"][0], "--optimizer sgd");
    let results = document["results"].as_array().unwrap();
    assert_eq!(results.len(), 10);
    // Llama 2 7B trains at about 3,000 to 4,500 tokens a second on a device of this class.
    assert!((2500.0..5000.0).contains(&number(&results[0]["tokens_per_device_per_s"])), "{}", results[0]);
    for result in results {
        assert_eq!((&result["basis"], &result["fits"]), (&"extrapolated".into(), &true.into()));
        let again = desk
            .results(&format!("simulate --script train.sh --memory-limit 40000 {}", layout_flags(result)));
        assert_eq!(again[0], *result);
    }
}

#[test]
fn a_scripts_own_layout_is_priced_and_never_assumed_to_fit() {
    let desk = Desk::new();
    desk.write(
        "train.sh",
        llama_script("--micro-batch-size 2 --use-distributed-optimizer --reset-position-ids"),
    );
    let document = desk.json("simulate --script train.sh");
    assert_eq!(document, desk.json("simulate --script train.sh --tp 1 --pp 2 --mbs 2 --dist-opt 1"));
    assert_eq!(document, desk.json("simulate --script train.sh --memory-limit 57000"));
    assert_eq!(document["original"], document["results"][0]);
    assert_eq!(document["original"]["fits"], false);
    assert!(document["notes"].to_string().contains("over the limit of 57000 MiB"));
    assert_eq!(desk.json("search --script train.sh --tp 2 --pp 1")["original"], document["original"]);
}

#[test]
fn memory_saving_flags_save_what_they_should() {
    let desk = Desk::new();
    let first_stage = |flags: &str| {
        desk.write("train.sh", llama_script(flags));
        let simulate = "simulate --script train.sh --memory-limit 900000 --tp 1 --pp 2 --dist-opt 1 --detail";
        desk.results(simulate)[0]["stages"][0].clone()
    };
    let plain = first_stage("");
    let ratio = |flags: &str, kind: &str, term: &str| {
        number(&first_stage(flags)[kind][term]) / number(&plain[kind][term])
    };
    assert!((ratio("--reuse-fp32-param", "memory_mib", "optimizer") - 10.0 / 12.0).abs() < 1e-9);
    assert_eq!(ratio("--swap-optimizer", "memory_mib", "optimizer"), 0.0);
    assert!(ratio("--swap-optimizer", "time_ms", "optimizer") > 5.0);
    assert!((0.65..0.75).contains(&ratio("--swap-attention", "memory_mib", "activations")));
    assert!(ratio("--overlap-grad-reduce --overlap-param-gather", "time_ms", "gradient_sync") < 0.5);
}

#[test]
fn bounds_hold_and_losers_are_explained() {
    let desk = Desk::with("dense-7b");
    let results =
        desk.results(&format!("search profile {ONE_NODE} --tp 2-4 --pp 2 --vpp 1,2 --mbs 2- --top all"));
    assert!(results.len() > 10);
    for result in &results {
        assert!([2.0, 4.0].contains(&number(&result["tp"])) && result["pp"] == 2);
        assert!(number(&result["vpp"]) <= 2.0 && number(&result["mbs"]) >= 2.0);
    }
    let why = desk.json(&format!(
        "search profile {ONE_NODE} --why pp=8,mbs=4,vpp=1 --why tp=1,pp=1,dist_opt=0 --why tp=3"
    ))["why"]
        .clone();
    for (index, expected) in [
        "more than the best: bubble +",
        "over the limit; stage 0 holds most in optimizer",
        "tp 3 does not divide 8",
    ]
    .iter()
    .enumerate()
    {
        assert!(why[index].as_str().unwrap().contains(expected), "{}", why[index]);
    }
}

#[test]
fn a_script_may_leave_the_vocabulary_to_its_tokenizer_and_recompute_more_layers_than_it_has() {
    let desk = Desk::new();
    desk.write("train.sh", llama_script("").replace("--vocab-size 32000", ""));
    let simulate = "simulate --script train.sh --tp 1 --pp 2 --recompute 1";
    let document = desk.json(&format!("{simulate} --recompute-layers 20"));
    assert!(document["notes"].to_string().contains("taken as 65536"));
    assert_eq!(document["results"], desk.json(simulate)["results"]);
}

//! `next` over the whole layout space.

use super::*;

#[test]
fn a_tinker_folder_gets_a_run_that_simulate_reproduces() {
    let desk = Desk::with("dense-7b");
    let command = format!("next profile {ONE_NODE} --tp 2- --vpp 1");
    let document = desk.json(&command);
    assert_eq!(document, desk.json(&command));
    let next = &document["next"];
    assert!(number(&next["tp"]) >= 2.0 && next["vpp"] == 1 && number(&next["chance_to_fit"]) > 0.9, "{next}");
    let simulated = desk.results(&format!("simulate profile {ONE_NODE} {}", next["flags"].as_str().unwrap()));
    for key in ["time_ms", "memory_mib", "stage_time_ms", "stage_memory_mib"] {
        assert_close(&next[key], &simulated[0][key]);
    }
    let searched = desk.results(&format!("search profile {ONE_NODE} --tp 2- --vpp 1"));
    assert_close(&document["best"]["time_ms"], &searched[0]["time_ms"]);
    assert!(desk.text(&command).contains(next["reason"].as_str().unwrap()));
}

#[test]
fn a_script_alone_gets_a_first_run_in_its_own_flags() {
    let desk = Desk::new();
    desk.write("train.sh", llama_script(""));
    let next = &desk.json("next --script train.sh --tp 4")["next"];
    assert!(next["trainer_flags"].as_array().unwrap().contains(&"--tensor-model-parallel-size 4".into()));
    assert_eq!(next["blocks"].as_array().unwrap().len(), 34);
}

#[test]
fn where_nothing_fits_or_is_legal_it_says_so() {
    let desk = Desk::with("dense-7b");
    for (flags, expected) in
        [("--memory-limit 5000", "the closest is --tp"), ("--tp 3", "no layout is legal")]
    {
        let document = desk.json(&format!("next profile {ONE_NODE} {flags}"));
        assert!(document["next"].is_null() && document["best"].is_null());
        assert!(document["summary"].as_str().unwrap().contains(expected), "{}", document["summary"]);
    }
}

//! The `tinker` model gives the answers of Tinker's optimizer.

use std::collections::BTreeMap;

use super::*;

fn cases(name: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(fixtures().join(name)).unwrap()).unwrap()
}

fn problem(case: &Value) -> (Desk, String) {
    let (nodes, width, batch) = (&case["nodes"], &case["devices_per_node"], &case["global_batch_size"]);
    let flags = format!(
        "profile --cost-model tinker --nodes {nodes} --devices-per-node {width} --global-batch-size {batch}"
    );
    (Desk::with(case["profile"].as_str().unwrap()), flags)
}

#[test]
fn every_simulation_equals_tinkers() {
    let cases = cases("simulate.json");
    assert_eq!(cases.len(), 60);
    for case in &cases {
        let (desk, flags) = problem(case);
        let result = &desk.results(&format!("simulate {flags} {}", layout_flags(case)))[0];
        for key in
            ["dp", "time_ms", "memory_mib", "tokens_per_device_per_s", "stage_time_ms", "stage_memory_mib"]
        {
            assert_close(&result[key], &case[key]);
        }
    }
}

#[test]
fn every_search_finds_tinkers_layouts_and_times() {
    let key = |layout: &Value| {
        ["tp", "sp", "ep", "pp", "dp", "mbs", "dist_opt", "recompute"].map(|name| layout[name].as_u64())
    };
    let cases = cases("search.json");
    assert_eq!(cases.len(), 7);
    for case in &cases {
        let (desk, flags) = problem(case);
        let results =
            desk.results(&format!("search {flags} --memory-limit {} --top all", case["memory_limit"]));
        assert!(results.is_sorted_by(|a, b| number(&a["time_ms"]) <= number(&b["time_ms"]) + 1e-6));
        let mut by_layout: BTreeMap<_, Vec<_>> = BTreeMap::new();
        results.iter().for_each(|result| by_layout.entry(key(result)).or_default().push(result));
        let expected = case["layouts"].as_array().unwrap();
        assert_eq!(by_layout.len(), expected.len());
        for layout in expected {
            let alternatives = &by_layout[&key(layout)];
            assert_close(&alternatives[0]["time_ms"], &layout["time_ms"]);
            assert!(alternatives.len() <= 5);
            assert!(
                alternatives
                    .iter()
                    .all(|result| number(&result["memory_mib"]) < number(&case["memory_limit"]))
            );
        }
    }
}

#[test]
fn tinkers_own_flags_and_configuration_give_the_same() {
    let desk = Desk::with("dense-7b");
    let layout = "--tp 2 --pp 2 --sp 1 --mbs 2 --num-layer-list 17,15";
    let expected = desk.results(&format!("simulate profile {ONE_NODE} --cost-model tinker {layout}"));
    let flags = "-profiled profile -gbs=64 -nodes 1 -n 8 --simu_tp 2 --simu_pp 2 --simu_sp 1 -mbs 2 --num_layer_list 17,15";
    assert_eq!(desk.results(&format!("tinker -m simulate {flags}")), expected);

    let simulate = r#"{"profiled_data_path": "profile", "global_batch_size": 64, "num_nodes": 4, "simu_tp": 2,
        "simu_pp": 2, "simu_sp": 1, "micro_batch_size": 2, "num_layer_list": "17,15", "recompute": null}"#;
    desk.write("config.json", format!(r#"{{"profile": {{"version": "1.2"}}, "simulate": {simulate}}}"#));
    assert_eq!(desk.results("tinker -m simulate -config config.json -nodes 1"), expected);
    desk.edit("config.json", "\"simu_tp\": 2", "\"simu_tp\": \"two\"");
    desk.refuses(
        "tinker -m simulate -config config.json",
        "config.json, simulate.simu_tp: invalid value 'two'",
    );

    let best = desk.results("tinker -m search -profiled profile -gbs 64 -nodes 1 -mem 57000 -cpus 20");
    assert_close(&best[0]["time_ms"], &cases("search.json")[0]["layouts"][0]["time_ms"]);
    assert_eq!(fs::read_dir(desk.path("results")).unwrap().count(), 1);
}

#[test]
fn a_small_transfer_gets_the_smallest_sizes_speed() {
    let desk = Desk::new();
    fs::create_dir(desk.path("profile")).unwrap();
    let header = "config,block_name,forward-compute,backward_compute,input_size,output_size,weights,activations,fwd_reserved,bwd_reserved";
    desk.write(
        "profile/profiled_data.csv",
        format!("{header}\n{}", "tiny_1m,block,1,1,0.25,0.25,1,1,1,1\n".repeat(4)),
    );
    desk.write("profile/p2p_intra_node.csv", "1,2,4\n0.5,10.5,20.5\n");
    let flags = "--cost-model tinker --nodes 1 --devices-per-node 2 --gbs 1 --tp 1 --pp 2 --num-layer-list 1,1 --detail";
    let result = &desk.results(&format!("simulate profile {flags}"))[0];
    assert_close(&result["stages"][0]["time_ms"]["transfers"], &0.5.into());
}

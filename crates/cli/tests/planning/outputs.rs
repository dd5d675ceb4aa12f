//! The result folder and its scripts.

use super::*;

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

#[test]
fn the_folder_holds_every_result_and_ten_scripts_under_tinkers_names() {
    let desk = Desk::with("dense-7b");
    let search = format!("search profile {ONE_NODE} --cost-model tinker --top all");
    let results = desk.results(&search);
    assert_eq!(files(desk.0.path()).len(), 1, "nothing is written without -o");
    desk.text(&format!("{search} -o out"));
    desk.text(&format!("{search} -o out"));
    let folders = files(&desk.path("out"));
    assert_eq!(folders.len(), 2);
    assert!(name(&folders[0]).starts_with("dense-7b-gbs64-57000-1nodes8npus-2"));

    let mut table = csv::Reader::from_path(folders[0].join("results.csv")).unwrap();
    assert_eq!(table.headers().unwrap().len(), 14);
    let rows: Vec<_> = table.records().map(Result::unwrap).collect();
    assert_eq!(rows.len(), results.len());
    for (row, result) in rows.iter().zip(&results) {
        let cell = |index: usize| serde_json::from_str::<Value>(&row[index]).unwrap();
        assert_eq!(cell(8), result["num_layer_list"]);
        assert_close(&cell(9), &result["stage_time_ms"]);
        assert_close(&(1000.0 * number(&cell(12))).into(), &result["memory_mib"]);
    }

    let scripts = files(&folders[0].join("configs"));
    assert_eq!(scripts.len(), 10);
    let second =
        "dense-7b-rank2_seq4096_tp1_pp2_sp0_distopt1_mbs1_gbs64_L16_16_rc0_time8836.973_mem46083.50.sh";
    let flags = fs::read_to_string(folders[0].join("configs").join(second)).unwrap();
    for flag in [
        "--num-layer-list 16,16",
        "--use-distributed-optimizer",
        "--overlap-grad-reduce",
        "--global-batch-size 64",
    ] {
        assert!(flags.contains(flag), "{flags}");
    }
}

#[test]
fn each_script_carries_its_result() {
    let desk = Desk::with("dense-7b");
    desk.write("train.sh", llama_script("--lr 1e-4"));
    for model in ["tinker", "full"] {
        let document = desk.json(&format!("search profile --script train.sh --cost-model {model} -o out"));
        let scripts = files(&desk.path(document["folder"].as_str().unwrap()).join("configs"));
        assert_eq!(scripts.len(), 10);
        for (rank, result) in (1..).zip(document["results"].as_array().unwrap()) {
            let script = scripts.iter().find(|path| name(path).contains(&format!("-rank{rank}_"))).unwrap();
            assert!(fs::read_to_string(script).unwrap().starts_with("#!/bin/bash\n"));
            fs::copy(script, desk.path("copy.sh")).unwrap();
            let shown = desk.json("script show copy.sh");
            assert_eq!(shown["flags"]["--lr"], "1e-4");
            for key in ["tp", "sp", "pp", "cp", "vpp", "mbs", "dist_opt", "recompute", "recompute_layers"] {
                assert_eq!(shown["layout"][key], result[key], "{key} of {script:?}");
            }
        }
    }
}

#[test]
fn a_models_name_stays_text() {
    let desk = Desk::with("dense-7b");
    desk.edit("profile/VERSION_1.3.0.json", "\"dense\"", "\"../org/$(touch x)\"");
    desk.text(&format!("search profile {ONE_NODE} --cost-model tinker -o out"));
    let folders = files(&desk.path("out"));
    assert!(name(&folders[0]).starts_with("_org___touch_x_-7b-gbs64"), "{folders:?}");
    for script in files(&folders[0].join("configs")) {
        assert!(name(&script).starts_with("_org___touch_x_-7b-rank"));
        assert!(!fs::read_to_string(script).unwrap().contains("$("));
    }
}

#[test]
fn the_terms_add_up() {
    let desk = Desk::with("moe-8x7b");
    for model in ["tinker", "full"] {
        let simulate = format!(
            "simulate profile {ONE_NODE} --cost-model {model} --tp 1 --ep 2 --pp 4 --recompute 1 --detail"
        );
        let result = &desk.results(&simulate)[0];
        for (index, stage) in result["stages"].as_array().unwrap().iter().enumerate() {
            let sum =
                |key: &str| Value::from(stage[key].as_object().unwrap().values().map(number).sum::<f64>());
            assert_close(&sum("time_ms"), &result["stage_time_ms"][index]);
            assert_close(&sum("memory_mib"), &result["stage_memory_mib"][index]);
        }
        let text = desk.text(&simulate);
        assert!(["stage 3", "bubble", "optimizer"].iter().all(|word| text.contains(word)), "{text}");
    }
}

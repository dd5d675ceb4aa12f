use std::fs;
use std::os::unix::fs::PermissionsExt;

use profile_agent_core::job::{Layout, Recompute};
use serde_json::{Value, json};

use crate::captures::{Trial, cli, read_json};

/// Each file's path under the output folder and its content, and the warnings.
fn export(trial: &Trial) -> (Vec<(String, Value)>, String) {
    let base = tempfile::tempdir().unwrap();
    trial.write(&base.path().join("out"));
    let done = cli(base.path(), "export out --format mindspeed -o a+b@c");
    let mut paths: Vec<_> =
        fs::read_dir(done.folder(base.path())).unwrap().map(|file| file.unwrap().path()).collect();
    paths.sort();
    let files = paths.iter().map(|path| {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        (path.strip_prefix(base.path().join("a+b@c")).unwrap().display().to_string(), read_json(path))
    });
    (files.collect(), done.log)
}

#[test]
fn keys_come_in_mindspeeds_units() {
    let (files, log) = export(&Trial::new(1, Layout { tp: 2, ..Layout::default() }));
    let module = |ms: f64| json!({"time": ms, "memory": 0.25, "max_memory": 0.5});
    let gather = json!({
        "type": "allGather", "input_shapes": [1024, 1, 1024], "output_shapes": [2048, 1, 1024],
        "world_size": 2, "async": false, "dtype": "torch.bfloat16",
    });
    let content = json!({
        "embedding": module(1.0), "0": module(3.0), "final_layernorm": module(7.0), "output_layer": module(8.0),
        "loss": module(9.0), "step_time": 1.5,
        "forward_step_time": 45.0, "forward_step_mem": 2.25, "backward_step_time": 90.0, "backward_step_mem": -2.25,
        "comm_operators": {"attention": [gather], "attention_grad": [], "moe/mlp": [], "moe/mlp_grad": [gather, gather]},
    });
    let path = "auto_settings_profiling_2tp_1dp_1pp_1cp_1mbs_2048seq/PP1_TP2_DP1_CP1_UPNone_MBS1_VPNone_EPNone_node0_MODULE.json";
    assert_eq!(files, [(path.to_owned(), content)]);
    assert!(!log.contains("warning"), "{log}");
}

#[test]
fn each_node_gets_a_file_with_its_own_first_layer() {
    let mut trial = Trial::new(1, Layout { pp: 2, cp: 2, ep: 2, vpp: 2, ..Layout::default() });
    (trial.ranks_per_node, trial.model.num_experts) = (2, Some(8));
    trial.switches = vec!["--use-ascend-mc2".into(), "--context-parallel-algo=ulysses_cp_algo".into()];
    let (files, _) = export(&trial);
    let start = "auto_settings_profiling_1tp_1dp_2pp_2cp_1mbs_2ep_8experts_mc2_2048seq/PP2_TP1_DP1_CP2_UP2_MBS1_VP2_EP2";
    assert_eq!(files.len(), 2);
    for (node, (path, content)) in files.iter().enumerate() {
        assert_eq!(*path, format!("{start}_node{node}_MODULE.json"));
        assert_eq!(content["0"]["time"], [3.0, 5.0][node]);
        assert_eq!(content["forward_step_time"], [10.0, 35.0][node]);
        assert_eq!([&content["embedding"]["time"], &content["loss"]["time"]], [1.0, 9.0]);
    }
}

#[test]
fn under_recompute_a_layer_has_its_whole_memory_and_backward_its_whole_time() {
    let (files, _) = export(&Trial::new(1, Layout { recompute: Recompute::Full, ..Layout::default() }));
    assert_eq!([&files[0].1["0"]["memory"], &files[0].1["backward_step_time"]], [0.25, 94.0]);
}

#[test]
fn what_was_not_measured_is_left_out_and_named() {
    let (files, log) = export(&Trial { timed: false, has_peaks: false, ..Trial::new(1, Layout::default()) });
    assert_eq!(files[0].1.get("step_time"), None);
    assert_eq!(files[0].1["0"], json!({"time": 3.0, "memory": 0.25}));
    assert!(log.contains("0.max_memory") && log.contains("step_time"), "{log}");
}

#[test]
fn a_run_that_ran_out_of_memory_has_none_of_the_keys() {
    let (files, log) = export(&Trial { out_of_memory: true, ..Trial::new(1, Layout::default()) });
    assert_eq!(files[0].1, json!({"out_of_memory": {"rank": 0, "module": "decoder.layers.0"}}));
    assert!(log.contains("ran out of memory"), "{log}");
}

#[test]
fn a_linked_or_overlong_folder_is_refused() {
    let base = tempfile::tempdir().unwrap();
    Trial::new(1, Layout::default()).write(&base.path().join("out"));
    fs::create_dir(base.path().join("real")).unwrap();
    std::os::unix::fs::symlink("real", base.path().join("link")).unwrap();
    for (path, message) in [("link/".to_owned(), "symbolic link"), ("real/".repeat(820), "more than 4096")] {
        let done = cli(base.path(), &format!("export out --format mindspeed -o {path}"));
        assert!(done.status == 1 && done.log.contains(message), "{}", done.log);
    }
    assert_eq!(fs::read_dir(base.path().join("real")).unwrap().count(), 0);
}

use std::fs;

use profile_agent_core::job::Layout;

use crate::captures::{Trial, cli, read_json};

#[test]
fn blocks_come_in_tinkers_units_and_order() {
    let base = tempfile::tempdir().unwrap();
    Trial::new(1, Layout::default()).write(&base.path().join("out"));
    let done = cli(base.path(), "export out --format tinker --model-name +../$(x),y --model-size 7b -o to");
    let folder = done.folder(base.path());
    assert_eq!(folder, base.path().join("to/profiled-data-x__y-7b-700101-000001"));
    let expected = "\
config,block_name,forward-compute,backward_compute,input_size,output_size,weights,activations,fwd_reserved,bwd_reserved
x__y_7b_tp1_sp0_ep1_mbs1_algo0,embedding,3000,6000,4,4,200,512,256,512
x__y_7b_tp1_sp0_ep1_mbs1_algo0,transformer_block,4500,9000,4,4,100,256,256,512
x__y_7b_tp1_sp0_ep1_mbs1_algo0,final_norm,7000,14000,4,4,100,256,256,512
x__y_7b_tp1_sp0_ep1_mbs1_algo0,post_process,17000,34000,4,0,200,512,256,512
";
    assert_eq!(fs::read_to_string(folder.join("profiled_data.csv")).unwrap(), expected);
    assert_eq!(read_json(&folder.join("model_info_seq2048.json"))["num_layers"], 4);
    assert!(!folder.join("p2p_intra_node.csv").exists());
    assert!(done.log.contains("no bandwidths were measured"), "{}", done.log);
}

#[test]
fn a_folder_read_back_gives_the_same_search() {
    for dtype in ["bf16", "fp16", "fp32"] {
        let base = tempfile::tempdir().unwrap();
        let one = Layout::default();
        let layouts = [
            Layout { pp: 2, ..one.clone() },
            Layout { mbs: 2, ..one.clone() },
            Layout { tp: 2, sp: true, ..one },
        ];
        for (id, layout) in (1..).zip(layouts) {
            let mut trial = Trial::new(id, layout);
            trial.model.dtype = Some(dtype.into());
            trial.write(&base.path().join("out"));
        }
        fs::create_dir(base.path().join("links")).unwrap();
        fs::write(base.path().join("links/p2p_intra_node.csv"), "1,2,4\n1.5,2.25,3.125\n").unwrap();
        let folder = cli(base.path(), "export out links --format tinker").folder(base.path());
        let search = |profile: &str| {
            let cluster = "--nodes 2 --devices-per-node 4 --global-batch-size 32 --memory-limit 7000";
            cli(base.path(), &format!("search {profile} {cluster} --cost-model tinker --top all --json"))
                .json()
        };
        let (direct, read_back) = (search("out links"), search(folder.to_str().unwrap()));
        assert!(direct["results"].as_array().unwrap().iter().any(|result| result["pp"] == 4));
        assert_eq!(direct["results"], read_back["results"], "{dtype}");
    }
}

#[test]
fn every_run_is_used_or_accounted_for() {
    let base = tempfile::tempdir().unwrap();
    let mut other_model = Trial::new(1, Layout { mbs: 8, ..Layout::default() });
    other_model.model.hidden_size = Some(64);
    let failed = Trial { out_of_memory: true, ..Trial::new(3, Layout { mbs: 4, ..Layout::default() }) };
    for trial in [
        other_model,
        Trial::new(2, Layout { cp: 2, ..Layout::default() }),
        failed,
        Trial::new(4, Layout::default()),
    ] {
        trial.write(&base.path().join("out"));
    }
    let done = cli(base.path(), "export out --format tinker");
    let table = fs::read_to_string(done.folder(base.path()).join("profiled_data.csv")).unwrap();
    let groups: Vec<&str> = table.split("\n\n").collect();
    assert_eq!(groups.len(), 2);
    assert_eq!((groups[1].matches("_mbs4_").count(), groups[1].matches(",1000000000").count()), (4, 32));
    for note in ["using 3 of 4 runs", "trial2 is left out: Tinker has no context", "trial3 ran out of memory"]
    {
        assert!(done.log.contains(note), "{}", done.log);
    }
    let refused = cli(base.path(), "export out --format tinker --run trial2 -o nothing");
    assert!(refused.status == 1 && !base.path().join("nothing").exists());
}

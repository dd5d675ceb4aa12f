//! Bad input is named, and files as people save them read like clean ones.

use super::*;

const BLOCKS: &str = "profile/profiled_data.csv";

fn search() -> String {
    format!("search profile {ONE_NODE} --cost-model tinker")
}

#[test]
fn a_search_past_the_limits_is_refused() {
    let desk = Desk::with("dense-7b");
    let search = "search profile --devices-per-node 8 --gbs 14414400";
    desk.refuses(&format!("{search} --nodes 90090 --num-layers 720 --mbs 1- --cp 1-"), "over 200000 layouts");
    desk.refuses(&format!("{search} --nodes 200000"), "devices must be from 1 to 1048576");
    desk.refuses(&format!("{search} --nodes 1 --num-layers 2000"), "layers must be from 1 to 1024");
}

#[test]
fn an_illegal_or_unprofiled_layout_is_explained() {
    let desk = Desk::with("dense-7b");
    for model in ["tinker", "full"] {
        let simulate = format!("simulate profile {ONE_NODE} --cost-model {model}");
        desk.refuses(&format!("{simulate} --tp 3 --pp 1"), "tp 3 does not divide 8 devices");
        desk.refuses(
            &format!("{simulate} --tp 1 --pp 2 --num-layer-list 16,15"),
            "sums to 31, not to the 32 layers",
        );
    }
    let unprofiled = format!("simulate profile {ONE_NODE} --cost-model tinker --tp 2 --pp 1 --mbs 8");
    desk.refuses(&unprofiled, "tp 2 sp 0 ep 1 mbs 8 is not profiled");
    desk.refuses(&unprofiled, "\n  tp 2 sp 0 ep 1 mbs 4\n");
    desk.refuses("search profile --nodes 1 --devices-per-node 8", "give --global-batch-size");
    desk.refuses(
        "search profile --nodes 4000000000 --devices-per-node 8 --gbs 8",
        "devices must be from 1 to",
    );
    assert_eq!(desk.run(&format!("{} --top 0", search())).status.code(), Some(2));
}

#[test]
fn a_bad_cell_is_named_by_file_line_and_column() {
    for (file, old, new, expected) in [
        (
            BLOCKS,
            "9984.826",
            "NaN",
            "profiled_data.csv, line 3, column forward-compute: \"NaN\" is not a number",
        ),
        (
            BLOCKS,
            "64.000,386.000",
            "64.000,-386.000",
            "profiled_data.csv, line 8, column weights: -386 is negative",
        ),
        (
            BLOCKS,
            ",196.474,366.434",
            "",
            "profiled_data.csv, line 3, column fwd_reserved: the row has 8 cells",
        ),
        (
            BLOCKS,
            "tp1_sp0_ep1_mbs1_algo0,embedding",
            "tp0_sp0_ep1_mbs1_algo0,embedding",
            "line 2, column config: \"tp0\"",
        ),
        (
            BLOCKS,
            "mbs1_algo0,post_process",
            "mbs2_algo0,post_process",
            "has 3 blocks, not head, layer, final norm and tail",
        ),
        (BLOCKS, "9984.826", "9.984826", "line 3, column forward-compute: this is"),
        (BLOCKS, "118.559", "118559", "line 4, column forward-compute: this is"),
        (BLOCKS, "block_name", "Weights", "line 1, column weights: the header has this column twice"),
        (BLOCKS, "final_norm", "\"final_norm", "profiled_data.csv, line 4: a quote"),
        ("profile/p2p_intra_node.csv", "13.840", "13840", "p2p_intra_node.csv, line 2, column 4: this is"),
        ("profile/p2p_intra_node.csv", "1,2,4", "1,2,2", "line 1, column 2: the header has this size twice"),
        (BLOCKS, "weights,", "", "line 1: the header has no column weights"),
        ("profile/p2p_intra_node.csv", "\n", "\n-", "p2p_intra_node.csv, line 2, column 1:"),
        ("profile/model_info_seq4096.json", "32", "-32", "model_info_seq4096.json, line 1, column"),
    ] {
        let desk = Desk::with("dense-7b");
        desk.edit(file, old, new);
        desk.refuses(&search(), expected);
    }
    let desk = Desk::with("dense-7b");
    fs::remove_file(desk.path(BLOCKS)).unwrap();
    desk.refuses(&search(), "profiled_data.csv");
}

#[test]
fn a_profile_saved_by_a_spreadsheet_reads_the_same() {
    let desk = Desk::with("dense-7b");
    let expected = desk.results(&search());
    for file in [BLOCKS, "profile/p2p_intra_node.csv"] {
        let text = fs::read_to_string(desk.path(file)).unwrap().replace("\r\n", "\n");
        let saved = format!(
            "\u{feff}测量\r\n{}",
            text.replace(',', ";")
                .replace('.', ",")
                .replace('\n', "\r\n")
                .replace(";1024\r", ";1.024\r")
                .to_uppercase()
        );
        desk.write(file, saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    }
    assert_eq!(desk.results(&search()), expected);
}

#[test]
fn missing_optional_files_narrow_the_search_and_say_so() {
    let desk = Desk::with("dense-7b");
    for file in ["p2p_intra_node.csv", "p2p_inter_node.csv"] {
        fs::remove_file(desk.path("profile").join(file)).unwrap();
    }
    let document = desk.json(&format!("{} --top all", search()));
    let stages: Vec<_> = document["results"].as_array().unwrap().iter().map(|result| &result["pp"]).collect();
    assert!(!stages.is_empty() && stages.iter().all(|pp| **pp == 1));
    assert!(document["notes"][0].as_str().unwrap().contains("only pp 1"));

    desk.edit("profile/model_info_seq4096.json", "\"num_layers\": 32", "\"num_layers\": 1");
    desk.refuses(&search(), "give --num-layers or --script");
    assert_eq!(
        desk.results(&format!("{} --num-layers 32 --top all", search())),
        *document["results"].as_array().unwrap()
    );
}

#[test]
fn when_nothing_fits_the_closest_is_named() {
    let desk = Desk::with("dense-7b");
    for model in ["tinker", "full"] {
        let search = format!("search profile --nodes 1 --devices-per-node 2 --gbs 16 --cost-model {model}");
        let document = desk.json(&format!("{search} --memory-limit 9000"));
        assert_eq!(document["results"], Value::Array(Vec::new()));
        assert!(desk.text(&format!("{search} --memory-limit 9000")).contains("MiB over the limit"));
        let needed = number(&document["closest"]["needed_mib"]);
        assert!(desk.results(&format!("{search} --memory-limit {}", needed - 1.0)).is_empty());
        assert!(!desk.results(&format!("{search} --memory-limit {}", needed + 1.0)).is_empty());
    }
}

#[test]
fn a_layout_flag_without_a_value_is_named_as_the_cause() {
    let desk = Desk::new();
    desk.write("train.sh", llama_script("").replace("parallel-size 2", "parallel-size $DEPTH"));
    desk.refuses("simulate --script train.sh", "--pipeline-model-parallel-size");
}

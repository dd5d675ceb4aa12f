//! `--nodes` and `--seq-length` with several values.

use super::*;

const SEARCH: &str = "search --script train.sh --cp 1 --vpp 1 --micro-batch-size 1 --pp 1-4";

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("train.sh", llama_script("--use-distributed-optimizer --max-position-embeddings 4096"));
    desk
}

fn points(document: &Value) -> &Vec<Value> {
    document["sweep"]["points"].as_array().unwrap()
}

#[test]
fn each_point_is_the_search_of_that_size_alone() {
    let desk = desk();
    let search = format!("{SEARCH} --memory-limit 14000");
    let document = desk.json(&format!("{search} --nodes 4,1-3"));
    let mut fitting = Vec::new();
    for (nodes, point) in (1..=4).zip(points(&document)) {
        let alone = desk.json(&format!("{search} --nodes {nodes} --top 1"));
        assert!(point["nodes"] == nodes && alone["sweep"].is_null());
        assert_eq!(point["result"], *alone["results"].get(0).unwrap_or(&alone["closest"]));
        fitting.extend(alone["results"].get(0).cloned());
    }
    assert_eq!(document["results"], Value::from(fitting));
    assert_eq!(document["sweep"]["fewest_nodes"], 2);
    assert!(desk.text(&format!("{search} --nodes 1-4")).contains("It fits on as few as 2 nodes"));
}

#[test]
fn the_longest_sequence_is_found_and_written_into_the_scripts() {
    let desk = desk();
    let document = desk.json(&format!("{SEARCH} --seq-length 32k-1000000 -o out"));
    let lengths: Vec<_> = points(&document).iter().map(|point| number(&point["seq_length"]) as u32).collect();
    assert_eq!(lengths, [32768, 65536, 131072, 262144, 524288, 1000000]);
    let last_fitting = points(&document).iter().rfind(|point| point["fits"] == true).unwrap();
    let longest = &document["sweep"]["longest_seq_length"];
    assert!(*longest == last_fitting["seq_length"] && *longest != 1000000);

    let folder = desk.path(document["folder"].as_str().unwrap());
    let written = fs::read_dir(folder.join("configs")).unwrap().next().unwrap().unwrap().path();
    fs::copy(written, desk.path("new.sh")).unwrap();
    let flags = &desk.json("script show new.sh")["flags"];
    assert!(flags["--seq-length"] == longest.to_string().as_str());
    assert_eq!(flags["--max-position-embeddings"], flags["--seq-length"]);
    assert!(
        fs::read_to_string(folder.join("report.html")).unwrap().contains("The longest sequence that fits")
    );
}

#[test]
fn a_stated_length_prices_like_a_script_that_has_it() {
    let desk = desk();
    let swept = desk.results("simulate --script train.sh --seq-length 2048,64k --nodes 1,2");
    assert_eq!(swept.len(), 4);
    desk.edit("train.sh", "--seq-length 4096", "--seq-length 65536");
    desk.edit("train.sh", "--max-position-embeddings 4096", "--max-position-embeddings 65536");
    let edited = &desk.results("simulate --script train.sh --nodes 2")[0];
    for key in ["time_ms", "needed_mib", "mfu", "fits"] {
        assert_eq!(swept[3][key], edited[key], "{key}");
    }
}

#[test]
fn a_size_without_a_layout_has_its_cause() {
    let desk = desk();
    let document = desk.json("simulate --script train.sh --nodes 2-4");
    assert!(points(&document)[1]["cause"].as_str().unwrap().contains("does not divide the global batch"));
    let text = desk.text(&format!("{SEARCH} --nodes 1,2 --memory-limit 100"));
    assert!(text.contains("Nothing fits at any of these sizes") && text.contains("The closest"), "{text}");
}

#[test]
fn sweeps_past_the_limits_and_malformed_ones_are_refused() {
    let desk = desk();
    desk.refuses(&format!("{SEARCH} --nodes 1-4000000000"), "over 256 values");
    desk.refuses(&format!("{SEARCH} --nodes 1-200 --seq-length 4k,8k"), "400 points");
    desk.refuses(&format!("{SEARCH} --nodes 1,200000"), "devices must be from 1");
    desk.refuses(&format!("{SEARCH} --seq-length 4k-32m"), "from 1 to 16777216 tokens");
    desk.refuses("next --script train.sh --nodes 1-2", "take one value here");
    desk.refuses("tune --script train.sh -o out --dry-run --seq-length 8k", "set it in train.sh");
    for malformed in
        ["--nodes 0-4", "--nodes 4-2", "--nodes 4-", "--nodes 1,,2", "--seq-length 4é", "--seq-length 5000m"]
    {
        assert_eq!(desk.run(&format!("{SEARCH} {malformed}")).status.code(), Some(2), "{malformed}");
    }
}

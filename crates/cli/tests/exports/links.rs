//! The `full` model reads what `bandwidth` wrote.

use std::fs;

use profile_agent_core::job::Layout;
use profile_agent_formats::bandwidth::Measurement;
use serde_json::{Value, json};

use crate::captures::{Trial, cli};

fn measurement(all_reduce: Value) -> Measurement {
    let p2p = json!([{"bytes": 1024, "seconds": 1e-5}, {"bytes": 1 << 20, "seconds": 1.0 / 1024.0}]);
    let curve = |operation, ranks, points| json!({"operation": operation, "ranks": ranks, "ranks_per_node": ranks, "points": points});
    let curves = [curve("p2p", 2, p2p), curve("all_reduce", 4, all_reduce)];
    let document = json!({"backend": "gloo", "device": "cpu", "torch": "2", "nodes": 1, "ranks_per_node": 4, "curves": curves});
    serde_json::from_value::<Measurement>(document).unwrap().with_speeds()
}

#[test]
fn a_measured_collective_prices_groups_of_its_form_only() {
    let base = tempfile::tempdir().unwrap();
    Trial::new(1, Layout::default()).write(&base.path().join("out"));
    let simulate = |seconds: f64, devices: u32| {
        measurement(json!([{"bytes": 1 << 20, "seconds": seconds}])).write(base.path()).unwrap();
        cli(
            base.path(),
            &format!("simulate out . --nodes 1 --devices-per-node {devices} --gbs 4 --tp 1 --pp 1 --json"),
        )
    };
    let time =
        |seconds, devices| simulate(seconds, devices).json()["results"][0]["time_ms"].as_f64().unwrap();
    assert!(time(1.0, 4) > 2.0 * time(1e-3, 4));
    assert_eq!(time(1.0, 2), time(1e-3, 2));
    assert_eq!(fs::read_to_string(base.path().join("p2p_intra_node.csv")).unwrap(), "1\n1.073741824\n");

    let refused = simulate(-1.0, 4);
    assert!(refused.status == 1 && refused.log.contains("bandwidth.json: curve 1"), "{}", refused.log);
}

#[test]
fn bus_speed_counts_what_each_link_carries() {
    let point = measurement(json!([{"bytes": 2_000_000_000u64, "seconds": 1.0}])).curves[1].points[0];
    assert_eq!((point.gb_per_s, point.bus_gb_per_s), (2.0, 3.0));
}

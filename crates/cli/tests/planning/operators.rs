//! Planning with an operator database. The operators' times are invented.

use super::*;

/// A profiler's table with the products of the 7B Llama at these sizes, each `tp` and `mbs`, and TFLOP/s.
fn import(desk: &Desk, shapes: &[(u64, u64, f64)]) {
    let mut table =
        "Type,Accelerator Core,Duration(us),Input Shapes,Input Data Types,Output Shapes\n".to_owned();
    for &(tp, mbs, speed) in shapes {
        let (tokens, h) = (4096 * mbs, 4096);
        for (i, o) in [(h, 3 * h / tp), (h / tp, h), (h, 22016 / tp), (11008 / tp, h), (h, 32000 / tp)] {
            for (m, k, n) in [(tokens, i, o), (tokens, o, i), (o, tokens, i)] {
                let us = (2 * m * k * n) as f64 / (speed * 1e6);
                table += &format!("MatMulV2,AI_CORE,{us},\"{m},{k};{k},{n}\",DT_BF16;DT_BF16,\"{m},{n}\"\n");
            }
        }
    }
    desk.write("kernel_details.csv", table);
    desk.text("ops import kernel_details.csv --db ops.db --device 910B");
}

fn desk(shapes: &[(u64, u64, f64)]) -> Desk {
    let desk = Desk::new();
    desk.write("train.sh", llama_script("--use-distributed-optimizer"));
    import(&desk, shapes);
    desk
}

#[test]
fn a_shape_whose_operators_are_slow_is_priced_so_and_loses() {
    let desk = desk(&[(1, 1, 60.0), (2, 1, 240.0)]);
    let winner =
        |db| desk.results(&format!("search --script train.sh --tp 1,2 --cp 1 --mbs 1 {db}"))[0]["tp"].clone();
    assert_eq!((winner(""), winner("--db ops.db")), (1.into(), 2.into()));

    // The first stage's products alone: 16 layers, 16 micro-batches and 202 million weights a layer.
    let products_ms = 16.0 * 16.0 * 2.0 * 4096.0 * 202.4e6 / 60e9;
    let stage =
        &desk.results("simulate --script train.sh --tp 1 --pp 2 --db ops.db --detail")[0]["stages"][0];
    let ratio = number(&stage["time_ms"]["forward"]) / products_ms;
    assert!((1.0..1.25).contains(&ratio), "{ratio}");
}

#[test]
fn re_profiles_are_proposed_only_while_missing_operators_matter() {
    let desk = desk(&[(1, 1, 200.0)]);
    let wanted = |bounds: &str| {
        let document = desk.json(&format!("next --script train.sh --db ops.db {bounds}"));
        document["re_profile"].as_array().cloned().unwrap_or_default()
    };
    let all = wanted("");
    assert!((2..=9).contains(&all.len()), "{}", all.len());
    assert!(all[0]["reason"].as_str().unwrap().contains("only estimated"));
    assert!(wanted("--tp 1 --cp 1 --mbs 1").is_empty());

    let larger = |runs: Vec<Value>| runs.iter().filter(|run| run["mbs"] == 2).count();
    let before = wanted("--tp 1 --cp 1 --mbs 1,2 --memory-limit 200000");
    assert_eq!(larger(before), 1);
    import(&desk, &[(1, 2, 100.0)]);
    assert_eq!(larger(wanted("--tp 1 --cp 1 --mbs 1,2 --memory-limit 200000")), 0);
}

#[test]
fn a_database_that_cannot_serve_says_so() {
    let desk = desk(&[(1, 1, 200.0)]);
    let notes = desk.json("search --script train.sh --db ops.db --db-device 910C")["notes"].to_string();
    assert!(notes.contains("is not used"), "{notes}");
    desk.refuses("search --script train.sh --db gone.db", "gone.db");
}

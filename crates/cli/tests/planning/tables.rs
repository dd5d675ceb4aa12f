//! `predict` and its tables. The runs here are invented.

use super::*;

const HEADER: &str = "model,num_layers,hidden_size,ffn_hidden_size,num_attention_heads,vocab_size,seq_length,swiglu,\
untied_embeddings,flash_attention,devices,devices_per_node,global_batch_size,tp,sp,pp,dp,micro_batch_size,dist_opt,\
recompute,step_ms,first_stage_reserved_mib,oom";

/// Each row holds the columns from `tp` on.
fn table(rows: &[&str]) -> String {
    let rows = rows.iter().map(|row| format!("m,22,2048,5632,16,32000,2048,1,1,1,8,8,64,{row}\n"));
    format!("{HEADER}\n{}", rows.collect::<String>())
}

fn desk(known: &[&str], layouts: &[&str]) -> Desk {
    let desk = Desk::new();
    desk.write("known.csv", table(known));
    desk.write("layouts.csv", table(layouts));
    desk
}

const PREDICT: &str = "predict layouts.csv --runs known.csv";

#[test]
fn predictions_come_in_order_and_say_what_they_rest_on() {
    let known = ["1,0,1,8,1,1,0,900,14000,0", "1,0,1,8,4,1,0,800,29000,0"];
    let results = desk(&known, &["1,0,1,8,2,1,0,,,", known[0], "2,1,4,1,1,1,0,,,"]).results(PREDICT);
    let bases: Vec<_> = results.iter().map(|result| result["basis"].as_str().unwrap()).collect();
    assert_eq!(bases, ["interpolated", "measured", "extrapolated"]);
    assert!((780.0..900.0).contains(&number(&results[0]["time_ms"])), "{}", results[0]);
    assert!((18000.0..20000.0).contains(&number(&results[0]["memory_mib"])), "{}", results[0]);
    assert_close(&results[1]["time_ms"], &900.into());
    assert_close(&results[1]["memory_mib"], &14000.into());
    assert_eq!(results[2]["num_layer_list"], serde_json::json!([6, 6, 5, 5]));
    let width =
        |result: &Value| number(&result["time_interval_ms"][1]) / number(&result["time_interval_ms"][0]);
    assert!(1.0 < width(&results[0]) && width(&results[0]) < width(&results[2]));
}

#[test]
fn what_ran_fits_and_what_failed_does_not() {
    let (large, small) = ("1,0,1,8,8,0,0,800,,0", "1,0,1,8,1,1,1,,,1");
    let fits = |known: &[&str], row| {
        desk(known, &[row]).results(&format!("{PREDICT} --memory-limit 30000"))[0]["fits"] == true
    };
    assert!(!fits(&[], large) && fits(&[large], large));
    assert!(fits(&[], small) && !fits(&[small], small));
}

#[test]
fn a_failure_rules_out_what_needs_more() {
    let (failed, larger) = ("1,0,1,8,4,1,0,,,1", "1,0,1,8,4,0,0,,,");
    let fits = |known: &[&str]| {
        desk(known, &[larger]).results(&format!("{PREDICT} --memory-limit 46000"))[0]["fits"] == true
    };
    assert!(fits(&[]) && !fits(&[failed]));
}

#[test]
fn a_bad_row_is_named_with_its_cause() {
    for (row, expected) in [
        ("2,0,1,8,1,1,0,900,,0", "known.csv, line 3: tp 2 × pp 1 × cp 1 × dp 8 is not the 8 devices"),
        ("1,0,1,8,1,1,0,0,,0", "known.csv, line 3, column step_ms: \"0\" is not above zero"),
        ("1,0,1,8,1,2,0,900,,0", "known.csv, line 3, column dist_opt: \"2\" is not 0 or 1"),
        ("1,0,1,8,,1,0,900,,0", "known.csv, line 3, column micro_batch_size: empty"),
        ("1,0,1,8,1,1,0,900,,1", "known.csv, line 3, column oom:"),
    ] {
        desk(&["1,0,1,8,2,1,0,900,,0", row], &[]).refuses(PREDICT, expected);
    }
    let desk = desk(&[], &[]);
    desk.edit("layouts.csv", "hidden_size,", "");
    desk.refuses(PREDICT, "layouts.csv, line 1: the header has no column hidden_size");
}

#[test]
fn next_avoids_what_cannot_fit_and_stops_when_nothing_can_win() {
    let next = "next --runs known.csv --candidates layouts.csv --memory-limit 40000";
    let (too_large, sound, slow) = ("1,0,1,8,8,0,0,,,", "1,0,1,8,2,1,0,,,", "1,0,8,1,32,0,1,,,");
    let first = desk(&[], &[too_large, slow, sound]).json(next);
    assert_eq!(
        (&first["next"]["candidate"], &first["candidate"], &first["next"]["mbs"]),
        (&2.into(), &2.into(), &2.into())
    );
    assert!(first["next"]["reason"].as_str().unwrap().contains("no layout is timed yet"));

    let later = desk(&["1,0,1,8,2,1,0,800,19000,0"], &[too_large, slow, sound]).json(next);
    assert!(later["next"].is_null(), "{later}");
    assert_close(&later["best"]["time_ms"], &800.into());
    assert_eq!(desk(&["1,0,8,1,32,0,1,5000,,0"], &[too_large, slow, sound]).json(next)["candidate"], 2);
}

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

const TIMED: [&str; 3] =
    ["1,0,1,8,2,0,0,2140,41200,0", "1,0,1,8,1,0,0,2230,27400,0", "2,1,1,4,2,1,0,2610,18300,0"];

/// The clean table with each `old` replaced, in turn.
fn saved(edits: &[(&str, &str)]) -> String {
    edits.iter().fold(table(&TIMED), |text, (old, new)| text.replace(old, new))
}

#[test]
fn a_table_as_people_save_it_gives_the_clean_result() {
    let desk = desk(&TIMED, &["1,0,2,4,2,1,0,,,"]);
    let clean = desk.results(PREDICT);
    for text in [
        saved(&[
            (",", ";"),
            ("2048", "2.048"),
            ("32000", "32.000"),
            ("2140", "2.140"),
            ("2230", "2.230"),
            ("2610", "2.610"),
        ]),
        saved(&[
            ("2048", "\"2,048\""),
            ("41200", "\"41,200\""),
            ("27400", "\"27,400\""),
            ("18300", "\"18,300\""),
        ]),
        saved(&[("2140", "\"2140,0\"")]),
        saved(&[]) + "# m,22,2048,5632,16,32000,2048,1,1,1,8,8,64,1,0,2,4,2,1,0,17,900,0\n",
    ] {
        desk.write("known.csv", &text);
        assert_eq!(desk.results(PREDICT), clean, "{text}");
    }
}

#[test]
fn a_table_that_could_be_misread_is_refused_with_line_and_cause() {
    let desk = desk(&[], &[]);
    for (text, expected) in [
        (
            saved(&[(",", ";"), ("oom", "oom;cann"), (";0\n", ";0;8.1\n"), ("2140", "2.140")]),
            "line 2, column step_ms: \"2.140\" may be 2140 or 2.14",
        ),
        (
            saved(&[("oom", "oom,note"), ("27400,0", "27400,0,\"again"), (",0\n", ",0,ok\n")]),
            "line 3: a quote",
        ),
        (saved(&[("oom", "oom,mbs"), (",0\n", ",0,2\n")]), "column mbs: the header has this column twice"),
        (saved(&[]).replacen("\nm,", "\n#m,", 1), "line 2: \"#m\" may start a comment"),
        (saved(&[("2230", "2.23")]), "line 3, column step_ms: no device does this step in 2.23 ms"),
        (saved(&[("2230", "2230000")]), "line 3, column step_ms: this is 854 times more than line 4"),
        (saved(&[("27400", "26.8")]), "line 3, column first_stage_reserved_mib: 26.8 MiB cannot hold"),
        (saved(&[("27400", "28730982400")]), "line 3, column first_stage_reserved_mib: this is"),
        (
            saved(&[("reserved_mib", "reserved_gib")]),
            "column first_stage_reserved_gib: this column is in another unit",
        ),
    ] {
        desk.write("known.csv", &text);
        desk.refuses(PREDICT, expected);
    }
}

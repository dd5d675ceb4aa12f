use std::fs;
use std::process::Stdio;

use super::{Bench, HEADER, SAMPLE};

fn kernels(count: u32, duration_us: u32) -> String {
    let row = |size| format!("Neg,AI_VECTOR_CORE,{size},FLOAT,{size},FLOAT,{duration_us}\n");
    HEADER.to_owned() + &(1..=count).map(row).collect::<String>()
}

#[test]
fn writers_at_once_lose_nothing() {
    let bench = Bench::new();
    (1..=4).for_each(|n| bench.write(&format!("{n}.csv"), kernels(500, 10 * n)));
    let start = |n| bench.command(&format!("import {n}.csv")).stdout(Stdio::null()).spawn().unwrap();
    for mut writer in [1, 2, 3, 4, 1, 2].map(start) {
        assert!(writer.wait().unwrap().success());
    }
    let stored = bench.results("list");
    assert_eq!(stored.len(), 500);
    assert!(stored.iter().all(|operator| operator["calls"] == 4 && operator["duration_us"] == 25.0));
}

#[test]
fn a_kill_during_an_import_keeps_what_was_there() {
    let bench = Bench::new();
    bench.results("import k.csv");
    bench.write("long.csv", kernels(2000, 7));
    // While this reads, the import can start its journal but never commit.
    let reader = bench.sql();
    reader.execute_batch("BEGIN; SELECT * FROM operator_history;").unwrap();
    let mut writer = bench.command("import long.csv").spawn().unwrap();
    while !bench.path("ops.db-journal").exists() {
        assert!(writer.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    writer.kill().unwrap();
    writer.wait().unwrap();
    drop(reader);
    assert_eq!(bench.answers("k.csv"), SAMPLE);
    assert_eq!(bench.number("SELECT total(types = 'Neg') FROM operator_history"), 0.0);
    assert_eq!(bench.results("import long.csv")[0]["new_operators"], 2000);
}

#[test]
fn other_files_are_never_taken_for_the_database() {
    let bench = Bench::new();
    bench.sql().execute_batch("CREATE TABLE orders (id)").unwrap();
    assert!(bench.refusal("import k.csv").contains("another program's database"));
    let sample = fs::read(bench.path("k.csv")).unwrap();
    bench.write("ops.db", &sample);
    assert!(bench.refusal("import k.csv").contains("not a database"));
    assert_eq!(fs::read(bench.path("ops.db")).unwrap(), sample);
    fs::remove_file(bench.path("ops.db")).unwrap();
    std::os::unix::fs::symlink("elsewhere", bench.path("ops.db")).unwrap();
    assert!(bench.refusal("import k.csv").contains("symbolic link"));
    assert!(!bench.path("elsewhere").exists());
}

#[test]
fn a_types_name_is_never_sql() {
    let bench = Bench::new();
    let name = "x'); DROP TABLE operator_history; --";
    bench.write("odd.csv", format!("{HEADER}{name},AI_CORE,4,FLOAT,4,FLOAT,1\n"));
    bench.results("import odd.csv");
    assert_eq!(bench.results("list")[0]["type"], name);
}

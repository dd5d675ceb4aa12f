use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{Bench, HEADER, SAMPLE, fixture};

const PRODUCT: &str = "MatMulV3,AI_CORE,\"2048,1024;2048,1024\",DT_BF16;DT_BF16,\"2048,2048\",DT_BF16";

#[test]
fn rows_are_stored_as_mindspeed_spells_them() {
    let bench = Bench::new();
    bench.results("import k.csv --device 910B --cann 8.0 --driver 24.1 --jit 1");
    assert_eq!(bench.answers("k.csv"), SAMPLE);
    let query = "SELECT duration FROM operator_history
        WHERE (types, accelerator_core, input_shape, output_shape, device, jit, cann, driver, dtype, reverse1)
        = ('MatMulV3', 'AI_CORE', '2048,1024;2048,1024', '2048,2048', '910B', 1, '8.0', '24.1', 'bf16', 'None')";
    assert_eq!(bench.number(query), 93.0);
    assert_eq!(fs::metadata(bench.path("ops.db")).unwrap().permissions().mode() & 0o137, 0);
}

#[test]
fn the_same_measurements_again_change_nothing_and_others_weigh_by_their_calls() {
    let bench = Bench::new();
    bench.results("import k.csv");
    let before = fs::read(bench.path("ops.db")).unwrap();
    let resaved = fs::read_to_string(bench.path("k.csv")).unwrap().replace('\n', "\r\n");
    bench.write("excel.csv", format!("\u{feff}Kernels\r\n{resaved}"));
    assert!(bench.results("import k.csv excel.csv").iter().all(|file| file["already_imported"] == true));
    assert_eq!(fs::read(bench.path("ops.db")).unwrap(), before);

    bench.write("more.csv", format!("{HEADER}{PRODUCT},101\n"));
    assert_eq!(bench.results("import more.csv")[0]["new_operators"], 0);
    assert_eq!(bench.answers("more.csv"), ["95 measured"]);
}

#[test]
fn decimal_commas_are_told_by_the_other_times() {
    let bench = Bench::new();
    bench.write(
        "de.csv",
        format!("Version,Start Time(us),{HEADER}8.1,\"1764246877,64\",{PRODUCT},\"90,500\"\n"),
    );
    bench.results("import de.csv");
    assert_eq!(bench.answers("de.csv"), ["90.5 measured"]);
}

#[test]
fn a_database_of_schema_1_opens_and_remembers_its_imports() {
    let bench = Bench::new();
    bench.write("ops.db", fs::read(fixture("schema-1.db")).unwrap());
    assert_eq!(bench.answers("k.csv --device 910B --cann 8.0"), SAMPLE);
    assert_eq!(bench.results("import k.csv --device 910B --cann 8.0")[0]["already_imported"], true);
    bench.sql().pragma_update(None, "user_version", 99).unwrap();
    assert!(bench.refusal("import k.csv").contains("schema 99"));
}

#[test]
fn mindspeeds_own_rows_are_read_and_its_later_updates_count() {
    let bench = Bench::new();
    let theirs = "CREATE TABLE operator_history (id INTEGER PRIMARY KEY, types, accelerator_core, input_shape,
            output_shape, duration, device, jit, cann, driver, dtype, reverse1);
        INSERT INTO operator_history VALUES
        (1, 'MatMulV3', 'AI_CORE', '2048,1024;2048,1024', '2048,2048', 81.0, '910B', 0, '8', '24', 'bf16', 'None'),
        (2, 'Add', 'AI_VECTOR_CORE', '2048,1024;2048,1024', '2048,1024', 20.0, '910B', 0, '8', '24', 'bf16', 'None'),
        (3, 'Odd', NULL, 'x', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);";
    bench.sql().execute_batch(theirs).unwrap();
    let before = fs::read(bench.path("ops.db")).unwrap();
    assert_eq!(bench.answers("k.csv")[2..4], ["81 measured", "20 measured"]);
    assert_eq!(fs::read(bench.path("ops.db")).unwrap(), before);

    bench.results("import k.csv --device 910B --cann 8 --driver 24");
    assert_eq!(bench.answers("k.csv")[0], "90 measured");
    bench.sql().execute_batch("UPDATE operator_history SET duration = (duration + 110) / 2").unwrap();
    assert_eq!(bench.answers("k.csv")[0], "100 measured");
}

#[test]
fn devices_never_mix_and_other_software_is_an_estimate() {
    let bench = Bench::new();
    bench.write("fast.csv", format!("{HEADER}{PRODUCT},40\n"));
    bench.results("import k.csv --device 910B --cann 8.0");
    bench.results("import fast.csv --device 910C");
    assert_eq!(bench.answers("k.csv")[2..4], ["40 measured", "unknown"]);
    assert_eq!(bench.answers("fast.csv --device 910b"), ["93 measured"]);
    assert_eq!(bench.answers("fast.csv --device 910B --cann 8.3"), ["93 estimated"]);
    assert_eq!(bench.answers("fast.csv --device 310P"), ["unknown"]);
}

fn trace(events: Value) -> String {
    json!({"schemaVersion": 1, "deviceProperties": [{"name": "Card"}], "traceEvents": events}).to_string()
}

fn event(category: &str, name: &str, id: u32, start: f64, duration: f64) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": duration,
        "args": {"External id": id, "Input Dims": [[8, 4], [4, 2], []], "Input type": ["float", "float", ""]}})
}

#[test]
fn a_folder_gives_its_tables_and_traces_and_nothing_else() {
    let bench = Bench::new();
    let gpu = trace(json!([
        event("cpu_op", "aten::matmul", 1, 0.0, 50.0),
        event("cpu_op", "aten::mm", 2, 1.0, 40.0),
        event("kernel", "gemm", 2, 60.0, 7.0),
        event("kernel", "reduce", 2, 70.0, 2.0),
    ]));
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(gpu.as_bytes()).unwrap();
    bench.write("试验 1/b/trace.json.gz", packed.finish().unwrap());
    bench.write("试验 1/a/kernel_details.csv", fs::read(bench.path("k.csv")).unwrap());
    bench.write("试验 1/a/trace_view.json", "[{}]");
    bench.write("试验 1/next.json", "{}");
    assert_eq!(bench.results("import .").len(), 2);
    let [product] = &bench.results("list --device Card")[..] else { panic!() };
    assert_eq!((&product["type"], &product["duration_us"]), (&json!("aten::mm"), &json!(9.0)));
    // The trace came last, but is not what Ascend kernels are asked of.
    assert_eq!(bench.answers("k.csv"), SAMPLE);
}

#[test]
fn nested_host_operators_are_counted_once() {
    let bench = Bench::new();
    let events = json!([
        event("cpu_op", "aten::linear", 1, 0.0, 100.0),
        event("cpu_op", "aten::mm", 2, 1.0, 30.0),
        event("cpu_op", "aten::copy_", 3, 2.0, 20.0),
        event("cpu_op", "aten::clone", 4, 200.0, 10.0),
        event("cpu_op", "aten::copy_", 5, 201.0, 8.0),
        event("cpu_op", "aten::view", 6, 300.0, 1.0),
    ]);
    bench.write("t.json", trace(events));
    bench.results("import t.json");
    assert_eq!(bench.answers("t.json"), ["30 measured", "8 measured"]);
}

#[test]
fn bad_files_are_named_and_leave_no_database() {
    let bench = Bench::new();
    for (content, message) in [
        (format!("{HEADER}{PRODUCT},1\n{PRODUCT},-1\n"), "bad, line 3, column Duration(us): -1 is negative"),
        (
            format!("{HEADER}{PRODUCT},\"90,500\"\n"),
            "line 2, column Duration(us): \"90,500\" may be 90500 or 90.5",
        ),
        (
            format!("{HEADER}{PRODUCT},90\n{PRODUCT},0.09\n{PRODUCT},91\n"),
            "line 3, column Duration(us): this is 1000 times less",
        ),
        (
            format!("{HEADER}{}{PRODUCT},90000\n{PRODUCT},91\n", format!("{PRODUCT},90\n").repeat(5000)),
            "line 5002, column Duration(us): this is 1000 times more",
        ),
        (format!("{HEADER}{PRODUCT},90\n#{PRODUCT},7\n"), "line 3: \"#MatMulV3\" may start a comment"),
        (format!("{HEADER}\"{PRODUCT},90\n{PRODUCT},91\n"), "line 2: a quote"),
        (
            format!("{}{PRODUCT},1\n", HEADER.replace("(us)", "(ms)")),
            "column Duration(ms): this column is in another unit",
        ),
        (format!("Task Duration(us),{HEADER}7,{PRODUCT},1\n"), "the header has this column twice"),
        (format!("{HEADER}Add,AI_CORE,4x4,FLOAT,4,FLOAT,1\n"), "line 2, column Input Shapes: \"4x4\" is not"),
        (format!("{HEADER}Add,AI_CORE,N/A,N/A,N/A,N/A,1\n"), "record_shapes=True"),
        ("Type,Duration(us)\nAdd,1\n".into(), "no column Input Shapes"),
        ("{\"traceEvents\": [".into(), "not a whole trace"),
        (trace(json!([])), "record_shapes=True"),
        ("[{\"ph\": \"X\"}]".into(), "import the kernel_details.csv"),
    ] {
        bench.write("bad", content);
        let refusal = bench.refusal("import bad");
        assert!(refusal.contains(message), "{refusal}");
    }
    fs::File::create(bench.path("huge")).unwrap().set_len(2 << 30).unwrap();
    assert!(bench.refusal("import huge").contains("over the limit of 1.00 GiB"));
    assert!(bench.refusal("predict k.csv").contains("no such database"));
    assert!(!bench.path("ops.db").exists());
}

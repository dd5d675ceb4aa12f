//! The operator database, from made-up kernels whose true times follow a known law.

mod estimates;
mod importing;
mod safety;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const HEADER: &str =
    "Type,Accelerator Core,Input Shapes,Input Data Types,Output Shapes,Output Data Types,Duration(us)\n";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/operators/fixtures").join(name)
}

/// A folder with the sample as `k.csv`; commands use its `ops.db`.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        let bench = Self(TempDir::new().unwrap());
        fs::copy(fixture("kernel_details.csv"), bench.path("k.csv")).unwrap();
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
        command.arg("ops").args(arguments.split(' ')).args(["--db", "ops.db", "--json"]).current_dir(&self.0);
        command
    }

    fn results(&self, arguments: &str) -> Vec<Value> {
        let done = self.command(arguments).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        serde_json::from_slice::<Value>(&done.stdout).unwrap()["results"].as_array().unwrap().clone()
    }

    /// Each row as `93 measured`.
    fn answers(&self, arguments: &str) -> Vec<String> {
        let answer = |result: &Value| match result["duration_us"].as_f64() {
            Some(us) => format!("{} {}", (us * 100.0).round() / 100.0, result["source"].as_str().unwrap()),
            None => result["source"].as_str().unwrap().into(),
        };
        self.results(&format!("predict {arguments}")).iter().map(answer).collect()
    }

    fn refusal(&self, arguments: &str) -> String {
        let done = self.command(arguments).output().unwrap();
        assert_eq!(done.status.code(), Some(1));
        String::from_utf8(done.stderr).unwrap()
    }

    fn sql(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("ops.db")).unwrap()
    }

    fn number(&self, query: &str) -> f64 {
        self.sql().query_row(query, [], |row| row.get(0)).unwrap()
    }
}

/// What `ops predict` says of the sample once it is imported.
const SAMPLE: [&str; 8] = [
    "93 measured",
    "93 measured",
    "93 measured",
    "24.25 measured",
    "30 measured",
    "1.5 measured",
    "4 measured",
    "unknown",
];

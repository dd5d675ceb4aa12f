//! Reports, timelines and comparisons, from captures whose figures are known.

mod diff;
mod files;
mod html;
mod job;
mod terminal;
mod trace;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

struct Desk(tempfile::TempDir);

struct Done {
    status: i32,
    out: String,
    log: String,
}

impl Desk {
    /// A folder with each job's captures under its name.
    fn with(jobs: &[(&str, &job::Job)]) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        jobs.iter().for_each(|(name, job)| job.write(&desk.path(name)));
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env_remove("COLUMNS");
        command
    }

    fn run(&self, arguments: &str) -> Done {
        let done = self.command(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Done { status: done.status.code().unwrap(), out: text(done.stdout), log: text(done.stderr) }
    }

    fn out(&self, arguments: &str) -> String {
        let done = self.run(arguments);
        assert_eq!(done.status, 0, "{}\n{}", done.out, done.log);
        done.out
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.out(arguments)).unwrap()
    }

    /// Copies a sample launch script here as `train.sh`.
    fn add_script(&self) {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/scripts/llama-7b-quoted.sh");
        std::fs::copy(sample, self.path("train.sh")).unwrap();
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

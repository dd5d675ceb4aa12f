//! Runs a probe in a process of its own, since a broken driver can crash or hang whoever calls it.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const TIME_LIMIT: Duration = Duration::from_secs(300);

pub struct Outcome<T> {
    /// The lines of JSON that the probe wrote before it ended, merged.
    pub findings: T,
    /// How it ended, if not well, with its last words.
    pub failure: Option<String>,
    /// What the agent logged.
    pub agent_log: Vec<String>,
}

/// Runs a command that writes its findings to `report`.
pub fn run<T: DeserializeOwned + Default>(
    command: &mut Command,
    report: &Path,
) -> std::io::Result<Outcome<T>> {
    let log = report.with_extension("log");
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?).spawn()?;
    let started = Instant::now();
    let ending = loop {
        match child.try_wait()? {
            Some(status) => break (!status.success()).then(|| status.to_string()),
            None if started.elapsed() < TIME_LIMIT => thread::sleep(Duration::from_millis(10)),
            None => {
                // A process stuck in a driver may never be reaped, so it is not waited for.
                child.kill()?;
                break Some(format!("no answer in {} seconds", TIME_LIMIT.as_secs()));
            }
        }
    };
    let log = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
    let report = fs::read_to_string(report).unwrap_or_default();
    let merged = report.lines().flat_map(serde_json::from_str::<Map<String, Value>>).flatten().collect();
    Ok(Outcome {
        findings: serde_json::from_value(Value::Object(merged)).unwrap_or_default(),
        failure: ending.map(|ending| match last_words(&log) {
            Some(words) => format!("{words} ({ending})"),
            None => ending,
        }),
        agent_log: log.lines().filter(|line| line.starts_with("profile-agent")).map(String::from).collect(),
    })
}

/// The line that names a Python exception, or else the last line.
fn last_words(log: &str) -> Option<&str> {
    let names_exception =
        |line: &&str| line.split_once(": ").is_some_and(|(name, _)| name.ends_with("Error"));
    log.lines().find(names_exception).or_else(|| log.lines().rfind(|line| !line.trim().is_empty()))
}

//! Holds the capture of a job with a known allocation against what that job saw for itself.

use std::ffi::CStr;
use std::path::Path;
use std::process::Command;

use profile_agent_core::capture::DeviceInfo;
use profile_agent_core::profile::{self, PassProfile, RankProfile, Summary};
use serde::{Deserialize, Serialize};

use super::child::Outcome;

pub const ALLOCATING_MODULE: &CStr = c"allocate_known";
pub const WORKING_MODULE: &CStr = c"queue_work";
pub const KEPT_BYTES: u64 = 32 << 20;
pub const PEAK_BYTES: u64 = 96 << 20;

/// What the job saw. Allocators pad, so its bytes can exceed those asked for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Seen {
    kept_bytes: u64,
    peak_bytes: Option<u64>,
    waited: bool,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub passed: bool,
    pub detail: String,
}

/// Points a job's agent at `output`. Of the user's own settings, only the back end has a say.
pub fn configure(job: &mut Command, output: &Path) {
    for (name, _) in std::env::vars_os() {
        let name_text = name.to_string_lossy();
        if name_text.starts_with("PROFILE_AGENT_") && name_text != "PROFILE_AGENT_BACKEND" {
            job.env_remove(name);
        }
    }
    job.env("PROFILE_AGENT_OUTPUT", output).env("PROFILE_AGENT_MODULE_STEPS", "4");
    job.env("PROFILE_AGENT_TIMED_STEPS", "0");
}

/// The back end that measured the job, and the checks.
pub fn judge(job: Outcome<Seen>, output: &Path) -> (Option<DeviceInfo>, Vec<Check>) {
    let rank = profile::load(&[output.to_owned()]).ok().and_then(|mut loaded| loaded.runs.pop()?.ranks.pop());
    let device = rank.as_ref().map(|rank| rank.header.device.clone());
    let checks = match rank.filter(|rank| rank.complete && job.failure.is_none()) {
        Some(rank) => checks(&rank, &job.findings),
        None => {
            let mut causes: Vec<String> = job.agent_log.into_iter().chain(job.failure).collect();
            if causes.is_empty() {
                causes.push("the job ran, and the agent did not measure it".into());
            }
            vec![Check { name: "run", passed: false, detail: causes.join("; ") }]
        }
    };
    (device, checks)
}

fn checks(rank: &RankProfile, seen: &Seen) -> Vec<Check> {
    let forward = |path: &CStr| {
        let module = rank.modules.iter().find(|module| module.info.path.as_bytes() == path.to_bytes());
        module.map(|module| &module.forward)
    };
    let median = |path, figure: fn(&PassProfile) -> Option<Summary>| Some(figure(forward(path)?)?.median);

    let ms = median(WORKING_MODULE, |pass| pass.ns).unwrap_or(0.0) / 1e6;
    let detail = match seen.waited {
        true => format!("a module's queued work had run when it ended, after {ms:.2} ms"),
        false => "a module's queued work was still running when it ended".into(),
    };
    let mut checks = vec![Check { name: "synchronize", passed: seen.waited && ms > 0.0, detail }];

    // The whole device's figure moves in pages, and with whoever else is using the device.
    let whole_device = rank.header.device.settings.get("counters").is_some_and(|source| source == "device");
    let slack = if whole_device { KEPT_BYTES / 4 } else { 0 };
    let compare = |name, asked: u64, expected: u64, measured: Option<f64>| Check {
        name,
        passed: expected >= asked
            && measured.is_some_and(|bytes| (bytes - expected as f64).abs() <= slack as f64),
        detail: format!(
            "{asked} bytes asked for, {expected} seen by the job, {} measured",
            measured.map_or("none".into(), |bytes| bytes.to_string())
        ),
    };
    let kept = median(ALLOCATING_MODULE, |pass| pass.change_bytes);
    checks.push(compare("allocated", KEPT_BYTES, seen.kept_bytes, kept));
    if let Some(expected) = seen.peak_bytes.filter(|_| !whole_device) {
        checks.push(compare("peak", PEAK_BYTES, expected, median(ALLOCATING_MODULE, |pass| pass.peak_bytes)));
    }
    checks
}

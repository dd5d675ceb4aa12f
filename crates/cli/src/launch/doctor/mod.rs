//! What this machine has, which back end the agent would use on it, and whether that one works.

mod cann;
mod child;
mod self_test;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use serde::{Deserialize, Serialize};

pub use self::cann::{Cann, probe as probe_acl};
pub use self::self_test::Check;
use self::self_test::{KEPT_BYTES, PEAK_BYTES, Seen};

#[derive(Serialize)]
pub struct Report {
    pub agent_version: &'static str,
    pub library: PathBuf,
    pub platform: String,
    #[serde(flatten)]
    pub python: Python,
    pub cann: Cann,
    /// `None` when there was nothing to test, or the test did not get that far.
    pub backend: Option<String>,
    pub reason: String,
    pub settings: std::collections::BTreeMap<String, String>,
    pub self_test: Vec<Check>,
    /// What is there and does not work.
    pub problems: Vec<String>,
    pub ok: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Python {
    pub python: Option<String>,
    pub executable: Option<PathBuf>,
    pub torch: Option<String>,
    pub torch_npu: Option<String>,
    /// `npu`, `cuda` or `xpu`.
    pub device_type: Option<String>,
    pub devices: Vec<String>,
}

pub struct Examination<'a> {
    pub library: &'a Path,
    /// Without one, the first Python on the path, if any.
    pub python: Option<&'a Path>,
    pub device: u32,
}

impl Examination<'_> {
    pub fn run(&self) -> anyhow::Result<Report> {
        let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
        let scratch = scratch.path();
        let mut problems = Vec::new();
        let python = self.find_python(scratch, &mut problems)?;
        let acl = child::run::<Cann>(&mut acl_command(&scratch.join("acl"))?, &scratch.join("acl"))?;
        problems.extend(acl.failure.map(|cause| format!("ACL: {cause}")));
        let mut cann = acl.findings;
        cann.read_installation();

        let (output, report) = (scratch.join("captures"), scratch.join("seen"));
        let (device, checks) = match self.self_test_job(&python, &cann, &report)? {
            Some(mut job) => {
                self_test::configure(&mut job, &output);
                self_test::judge(child::run::<Seen>(&mut job, &report)?, &output)
            }
            None => (None, Vec::new()),
        };
        let reason =
            device.as_ref().map(|device| device.reason.clone()).unwrap_or_else(|| match checks.is_empty() {
                true => {
                    "found neither torch nor an Ascend device; name the job's Python with --python".into()
                }
                false => "the self-test did not get that far".into(),
            });
        let (backend, settings) = device.map(|device| (device.backend, device.settings)).unzip();
        Ok(Report {
            agent_version: env!("CARGO_PKG_VERSION"),
            library: self.library.to_owned(),
            platform: format!("{} {}", env::consts::OS, env::consts::ARCH),
            ok: problems.is_empty() && checks.iter().all(|check| check.passed),
            python,
            cann,
            backend,
            reason,
            settings: settings.unwrap_or_default(),
            self_test: checks,
            problems,
        })
    }

    fn find_python(&self, scratch: &Path, problems: &mut Vec<String>) -> anyhow::Result<Python> {
        let report = scratch.join("python");
        let probe = |python: &Path| {
            let mut command = Command::new(python);
            command.args(["-c", include_str!("probe.py")]).arg(&report).env_remove("PROFILE_AGENT_OUTPUT");
            child::run::<Python>(&mut command, &report)
        };
        let outcome = match self.python {
            Some(python) => {
                let outcome = probe(python).with_context(|| format!("cannot run {}", python.display()))?;
                let cause = outcome.failure.as_deref().unwrap_or("it gave no answer");
                let is_python = outcome.findings.python.is_some();
                anyhow::ensure!(is_python, "{} is not Python 3.8 or later: {cause}", python.display());
                outcome
            }
            None => match probe(Path::new("python3")).or_else(|_| probe(Path::new("python"))) {
                Ok(outcome) => outcome,
                Err(_) => return Ok(Python::default()),
            },
        };
        let found = outcome.findings;
        let stage = match (&found.python, &found.torch, &found.torch_npu) {
            (None, ..) => "Python does not start",
            (_, None, _) => "torch does not load",
            (_, _, None) => "torch_npu does not load",
            _ => "the devices cannot be listed",
        };
        problems.extend(outcome.failure.map(|cause| format!("{stage}: {cause}")));
        Ok(found)
    }

    fn self_test_job(&self, python: &Python, cann: &Cann, report: &Path) -> anyhow::Result<Option<Command>> {
        let wants_acl = env::var_os("PROFILE_AGENT_BACKEND").is_some_and(|backend| backend == "acl");
        let through_torch =
            python.torch.is_some() && !wants_acl && (python.device_type.is_some() || cann.devices.is_empty());
        let devices = if through_torch { &python.devices } else { &cann.devices };
        let (device, count) = (self.device, devices.len());
        anyhow::ensure!((device as usize) < count.max(1), "there is no device {device}: found {count}");
        let mut job;
        if let Some(executable) = python.executable.as_ref().filter(|_| through_torch) {
            job = Command::new(executable);
            job.args(["-c", include_str!("self_test.py")]).arg(report);
            job.arg(python.device_type.as_deref().unwrap_or("cpu"));
            job.args([device.into(), KEPT_BYTES, PEAK_BYTES].map(|number| number.to_string()));
            job.env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0");
            super::preload::preload(&mut job)?;
        } else if count > 0 {
            job = acl_command(report)?;
            job.arg("--probe-agent").arg(self.library).args(["--device", &device.to_string()]);
        } else {
            return Ok(None);
        }
        Ok(Some(job))
    }
}

/// This program again, as [`probe_acl`].
fn acl_command(report: &Path) -> anyhow::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["doctor", "--probe-acl"]).arg(report);
    Ok(command)
}

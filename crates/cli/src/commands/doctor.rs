//! `profile-agent doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::launch::doctor::{Examination, Report, probe_acl};
use crate::launch::preload;
use crate::output;

/// Says what this machine has and which back end the agent would use, and tests that back end.
///
/// The test takes about 100 MiB of one device for a few seconds. Exits 1 if something fails.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent doctor --python /opt/conda/envs/train/bin/python")]
pub struct DoctorOptions {
    /// The Python that the job uses [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// The device to test on
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    device: u32,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    probe_acl: Option<PathBuf>,
    #[arg(long, hide = true, requires = "probe_acl")]
    probe_agent: Option<PathBuf>,
}

pub fn run(arguments: DoctorOptions) -> anyhow::Result<ExitCode> {
    if let Some(report) = &arguments.probe_acl {
        probe_acl(report, arguments.probe_agent.as_deref(), arguments.device)?;
        return Ok(ExitCode::SUCCESS);
    }
    let library = preload::library()?;
    let report =
        Examination { library: &library, python: arguments.python.as_deref(), device: arguments.device }
            .run()?;
    match arguments.json {
        true => output::print_json(&report)?,
        false => output::print(text(&report))?,
    }
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Plain lines that are never wrapped, for pasting into a bug report.
fn text(report: &Report) -> String {
    let (python, cann) = (&report.python, &report.cann);
    let or_missing = |found: &Option<String>| found.clone().unwrap_or("not found".into());
    let at = |path: &Option<PathBuf>| {
        path.as_ref().map(|path| format!(" at {}", path.display())).unwrap_or_default()
    };
    let cann_state = match (&cann.version, &cann.load_error) {
        (Some(version), Some(cause)) => format!("{version}{}, not loaded: {cause}", at(&cann.home)),
        (Some(version), None) => format!("{version}{}", at(&cann.home)),
        (None, Some(cause)) => format!("not found ({cause})"),
        (None, None) => format!("version unknown{}", at(&cann.home)),
    };
    let devices = if python.devices.is_empty() { &cann.devices } else { &python.devices };
    let kinds: Vec<_> =
        devices.chunk_by(|a, b| a == b).map(|same| format!("{} x {}", same.len(), same[0])).collect();

    let mut rows = vec![
        ("profile-agent", format!("{} on {}", report.agent_version, report.platform)),
        ("library", report.library.display().to_string()),
        ("Python", or_missing(&python.python) + &at(&python.executable)),
        ("torch", or_missing(&python.torch)),
        ("torch_npu", or_missing(&python.torch_npu)),
        ("CANN", cann_state),
        ("driver", or_missing(&cann.driver_version)),
        ("devices", if kinds.is_empty() { "none".into() } else { kinds.join(", ") }),
        ("back end", format!("{}: {}", report.backend.as_deref().unwrap_or("none"), report.reason)),
    ];
    rows.extend(report.settings.iter().map(|(name, value)| ("setting", format!("{name}={value}"))));
    rows.extend(report.self_test.iter().map(|check| {
        (
            "self-test",
            format!("{} {}: {}", check.name, if check.passed { "ok" } else { "FAILED" }, check.detail),
        )
    }));
    rows.extend(report.problems.iter().map(|problem| ("PROBLEM", problem.clone())));
    let lines: Vec<_> =
        rows.iter().map(|(name, value)| format!("{name:<15}{}", output::printable(value))).collect();
    lines.join("\n")
}

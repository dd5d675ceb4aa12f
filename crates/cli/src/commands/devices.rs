//! `profile-agent devices`.

use std::process::ExitCode;

use anyhow::Result;
use profile_agent_planner::device::all_devices;
use profile_agent_report as report;
use serde_json::json;

use crate::output;

const EXAMPLE: &str =
    "A file for --device has the keys of one entry of --json, or takes them from a named device:
  {\"like\": \"a3\", \"fabric\": {\"devices\": 64, \"gb_per_s\": 196}}

Example:
  profile-agent devices";

/// Lists the devices that --device takes by name.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct DevicesOptions {
    /// Print one JSON document.
    #[arg(long)]
    json: bool,
}

pub fn run(DevicesOptions { json }: DevicesOptions) -> Result<ExitCode> {
    if json {
        output::print_json(&json!({"devices": all_devices()}))?;
    } else {
        output::print(report::devices::list(all_devices()))?;
    }
    Ok(ExitCode::SUCCESS)
}

//! `--device`, which every command that plans or rehearses takes.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use profile_agent_core::io::{InputError, read_json};
use profile_agent_planner::device::{self, DeviceDescription, DeviceSpec};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceOption {
    /// A device that `profile-agent devices` lists, or a file that describes one [default: the captured one].
    #[arg(long, value_name = "NAME|FILE")]
    device: Option<PathBuf>,
}

impl DeviceOption {
    /// A name goes before a file that is called the same, so that no stray file changes an answer.
    pub fn read(&self) -> Result<Option<DeviceSpec>> {
        let Some(path) = &self.device else { return Ok(None) };
        match device::device_named(&path.to_string_lossy()) {
            Ok(named) => Ok(Some(named.clone())),
            Err(_) if path.exists() => read_file(path).map(Some),
            Err(unknown) => Err(anyhow!("--device names no file, and {unknown}")),
        }
    }
}

fn read_file(path: &Path) -> Result<DeviceSpec> {
    let mut description: DeviceDescription = read_json(path)?;
    if description.name.is_none() {
        description.name = path.file_stem().map(|stem| stem.to_string_lossy().into_owned());
    }
    Ok(device::resolve(description).map_err(|cause| InputError::new(path, cause))?)
}

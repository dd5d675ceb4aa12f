//! The file through which `profile-agent trigger` asks a running job for a new window.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::io::{DATA_MODE, write_whole};

const NAME: &str = "trigger.json";
const MAX_BYTES: u64 = 4096;

/// A request for a window. What it leaves out is as the job was started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trigger {
    /// Differs from every earlier request's.
    pub id: String,
    pub start_step: Option<u64>,
    pub module_steps: Option<u64>,
    pub timed_steps: Option<u64>,
}

impl Trigger {
    /// The newest request in an output folder, if there is a readable one.
    pub fn read(folder: &Path) -> Option<Self> {
        let path = folder.join(NAME);
        // Opening anything else, such as a pipe, could block the job.
        let file = path.is_file().then(|| File::open(&path))?.ok()?;
        serde_json::from_reader(io::BufReader::new(file.take(MAX_BYTES))).ok()
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        write_whole(&folder.join(NAME), &serde_json::to_vec(self)?, DATA_MODE)
    }
}

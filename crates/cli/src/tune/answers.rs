//! The files that `tune` leaves at the top of its folder. That may be the user's own folder, as with
//! `-o .`, so a file is replaced only if `tune` wrote it and nobody has changed it since.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::io::read_json;
use profile_agent_report::html;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::store::{TRIALS, write_json};

pub const BEST_SCRIPT: &str = "best.sh";
pub const DOCUMENT: &str = "tune.json";
const CHECKSUMS: &str = "written.json";

pub struct Answers {
    folder: PathBuf,
    /// By file name, for each file that `tune` wrote.
    checksums: BTreeMap<String, String>,
    /// The script being tuned, which may be the `best.sh` of an earlier start.
    input: Option<PathBuf>,
}

impl Answers {
    pub fn open(folder: &Path, script: &Path) -> Result<Self> {
        let input = script.canonicalize().ok();
        let mut answers = Self { folder: folder.to_owned(), checksums: BTreeMap::new(), input };
        let list = answers.list();
        if list.exists() {
            answers.checksums = read_json(&list)?;
        } else if read_json::<Value>(&folder.join(DOCUMENT)).is_ok_and(|document| is_summary(&document)) {
            // The first release kept no list, and always wrote these names.
            for name in [BEST_SCRIPT, DOCUMENT, html::FILE_NAME] {
                answers.checksums.extend(checksum(&folder.join(name)).map(|sum| (name.to_owned(), sum)));
            }
        }
        Ok(answers)
    }

    /// Where to write `name`: there, or as `best-2.sh` and so on where the name is the user's.
    pub fn place(&self, name: &str) -> PathBuf {
        let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
        let numbered = (2..).map(|number| format!("{stem}-{number}.{extension}"));
        let is_ours = |name: &String| {
            let path = self.folder.join(name);
            let is_free = path.symlink_metadata().is_err();
            let is_unchanged = checksum(&path).is_some_and(|sum| self.checksums.get(name) == Some(&sum));
            is_free || is_unchanged && path.canonicalize().ok() != self.input
        };
        self.folder.join(std::iter::once(name.to_owned()).chain(numbered).find(is_ours).unwrap_or_default())
    }

    /// Notes that `tune` has written a file, which a later start may therefore replace.
    pub fn claim(&mut self, path: &Path) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        self.checksums.extend(checksum(path).map(|sum| (name, sum)));
        write_json(&self.list(), &self.checksums)
    }

    fn list(&self) -> PathBuf {
        self.folder.join(TRIALS).join(CHECKSUMS)
    }
}

fn is_summary(document: &Value) -> bool {
    ["best", "confirmed", "stopped", "trials"].iter().all(|key| document.get(key).is_some())
}

fn checksum(path: &Path) -> Option<String> {
    let content = path.is_file().then(|| fs::read(path))?.ok()?;
    Some(hex::encode(Sha256::digest(content)))
}

//! Writing results: one file, or a folder of them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use profile_agent_core::capture::EXTENSION;
use profile_agent_core::io::{DATA_MODE, write_whole};

/// MindSpeed's limit, and that of Linux.
const MAX_PATH_CHARS: usize = 4096;

/// Everything is made before anything is written, so that a refusal leaves nothing behind.
pub struct Export {
    pub folder: String,
    /// Names and contents.
    pub files: Vec<(String, String)>,
    /// What could not be filled, or had to be simplified.
    pub warnings: Vec<String>,
}

impl Export {
    /// Writes the folder under `parent`, and returns its path.
    pub fn write(&self, parent: &Path) -> Result<PathBuf> {
        let folder = parent.join(&self.folder);
        for (name, _) in &self.files {
            let length = std::path::absolute(folder.join(name))?.to_string_lossy().chars().count();
            ensure!(
                length <= MAX_PATH_CHARS,
                "the path of {name} would have more than {MAX_PATH_CHARS} characters"
            );
        }
        for path in [parent, &folder] {
            // A trailing slash would make the check follow the link.
            let path: PathBuf = path.components().collect();
            ensure!(!path.is_symlink(), "{} is a symbolic link: name the folder itself", path.display());
        }
        prepare(&folder)?;
        for (name, content) in &self.files {
            write_whole(&folder.join(name), content.as_bytes(), DATA_MODE)?;
        }
        Ok(folder)
    }
}

pub fn prepare(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create the folder {}", folder.display()))
}

/// Writes a result whole, with its folder. A symbolic link is replaced, not followed.
pub fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    let name = path.display();
    let is_capture = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(EXTENSION));
    ensure!(!is_capture, "{name} is a capture's name: choose another");
    ensure!(!path.exists() || path.is_file(), "{name} is not a file: name a file to write");
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    Ok(write_whole(path, content, DATA_MODE)?)
}

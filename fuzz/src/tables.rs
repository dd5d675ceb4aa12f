//! Any bytes as each kind of table.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use profile_agent_formats::{runs, tinker};
use profile_agent_operators::Profile;
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [blocks, links] = [tinker::BLOCKS_FILE, tinker::LINK_FILES[0]].map(|name| FOLDER.path().join(name));
    fs::write(&blocks, bytes).unwrap();
    let _ = runs::read_runs(&blocks);
    let _ = runs::read_layouts(&blocks);
    let _ = Profile::read(&blocks);
    let _ = Profile::read_operators(&blocks);
    let _ = tinker::read_folder(FOLDER.path());
    fs::rename(&blocks, &links).unwrap();
    let _ = tinker::read_links(FOLDER.path());
    fs::remove_file(&links).unwrap();
});

//! Any bytes as a launch script. A rewrite must have the new layout, and a second must change nothing.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use profile_agent_core::job::{Layout, Recompute};
use profile_agent_script::{ApplyOptions, Script};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FOLDER.path().join("train.sh");
    fs::write(&path, bytes).unwrap();
    let Ok(script) = Script::read(&path) else { return };
    script.report();
    let layout = Layout {
        tp: 2,
        sp: true,
        pp: 2,
        recompute: Recompute::from_parts(bytes.len() % 2 == 1, None, false),
        ..Layout::default()
    };
    let Ok(rewrite) = script.apply(&layout, &ApplyOptions::default()) else { return };
    fs::write(&path, &rewrite.bytes).unwrap();
    let after = Script::read(&path).unwrap();
    let written = after.layout().unwrap();
    assert_eq!((written.tp, written.sp, written.pp, written.recompute), (2, true, 2, layout.recompute));
    if let Ok(again) = after.apply(&layout, &ApplyOptions::default()) {
        assert!(again.bytes == rewrite.bytes);
    }
});

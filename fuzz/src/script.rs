//! Any bytes as a launch script. A rewrite must have the new layout, a second must change nothing, and a
//! trial's script must hold no command that does harm.

#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use profile_agent_core::job::{Cluster, Layout, Recompute, Workload};
use profile_agent_script::{ApplyOptions, Permission, Script, Trial};
use profile_agent_shell::{Conventions, Document, Inputs, Workspace, base_name, evaluate, survey};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// No argument makes one of these harmless.
const HARMFUL: [&str; 4] = ["pkill", "killall", "shred", "reboot"];
/// Put around the input, so that the fuzzer need not find such a word to hide it somewhere.
const BEFORE: &[u8] = b"clean() { shred old.ckpt; }\nSTOP='pkill python'\n";
const AFTER: &[u8] = b"\nkillall python\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FOLDER.path().join("train.sh");
    check_rewrite(&path, bytes);
    check_trial(&path, &[BEFORE, bytes, AFTER].concat());
});

fn check_rewrite(path: &Path, bytes: &[u8]) {
    fs::write(path, bytes).unwrap();
    let Ok(script) = Script::read(path) else { return };
    script.report();
    let layout = Layout {
        tp: 2,
        sp: true,
        pp: 2,
        recompute: Recompute::from_parts(bytes.len() % 2 == 1, None, false),
        ..Layout::default()
    };
    let Ok(rewrite) = script.apply(&layout, &ApplyOptions::default()) else { return };
    let _ = script.relocated(rewrite.clone());
    fs::write(path, &rewrite.bytes).unwrap();
    let after = Script::read(path).unwrap();
    let written = after.layout().unwrap();
    assert_eq!((written.tp, written.sp, written.pp, written.recompute), (2, true, 2, layout.recompute));
    if let Ok(again) = after.apply(&layout, &ApplyOptions::default()) {
        assert!(again.bytes == rewrite.bytes);
    }
}

fn check_trial(path: &Path, bytes: &[u8]) {
    fs::write(path, bytes).unwrap();
    let Ok(script) = Script::read(path) else { return };
    let Ok(layout) = script.layout() else { return };
    let devices = script.devices().unwrap_or(1);
    let job = Workload {
        model: script.model(),
        cluster: Cluster { devices, devices_per_node: script.devices_per_node().unwrap_or(devices) },
        global_batch_size: script.global_batch_size().unwrap_or(1),
        arguments: script.arguments(),
    };
    let trial = Trial {
        whole: &job.model,
        job: &job,
        layout: &layout,
        steps: 8,
        folder: &FOLDER.path().join("trial"),
        is_launched: false,
        dialect: None,
        start_folder: FOLDER.path(),
        permission: &Permission::Harmless(Vec::new()),
        command_folder: FOLDER.path(),
        given_variables: &[],
    };
    let Ok(confined) = script.for_trial(&trial) else { return };

    let workspace = Workspace { start_folder: FOLDER.path().to_owned(), ..Workspace::default() };
    let inputs = Inputs { workspace: Some(workspace), ..Inputs::default() };
    let conventions = Conventions {
        starts_programs: |_| false,
        submitter: "sbatch",
        job_variables: |_, _| Vec::new(),
        ambient_prefixes: &[],
        is_batch_job: false,
    };
    let Ok(trace) = evaluate(path, Document::decode(&confined.bytes).unwrap(), &inputs, &conventions) else {
        return;
    };
    let found = survey(&trace).unwrap();
    // The survey has the commands of every branch, and the record those whose name came from a variable.
    let written = found.sites.iter().map(|site| &site.words);
    for words in written.chain(trace.record.steps.iter().map(|step| &step.words)) {
        let name = words.first().map(|word| base_name(word)).unwrap_or_default();
        assert!(!HARMFUL.contains(&name.as_str()) || found.functions.contains(&name), "a trial runs {name}");
    }
}

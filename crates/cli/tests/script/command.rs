//! The command line.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use crate::bash::{Folder, samples};

fn script(folder: &Folder, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
    command.arg("script").args(arguments.split_whitespace()).current_dir(folder.path("")).output().unwrap()
}

#[test]
fn the_layout_that_show_prints_is_the_one_apply_takes() {
    let (folder, original) = (Folder::new(), fs::read(samples().join("mixtral-8x7b-msrun.sh")).unwrap());
    folder.file("a.sh", &original);
    let shown = String::from_utf8(script(&folder, "show a.sh").stdout).unwrap();
    let layout = shown.lines().find_map(|line| line.strip_prefix("layout")).unwrap();
    assert!(script(&folder, &format!("apply a.sh {layout} -o b.sh")).status.success());
    assert_eq!(fs::read(folder.path("b.sh")).unwrap(), original);
    assert_eq!(fs::metadata(folder.path("b.sh")).unwrap().permissions().mode() & 0o777, 0o750);
}

#[test]
fn show_takes_the_scripts_arguments_and_environment() {
    let folder = Folder::new();
    folder.file("a.sh", fs::read(samples().join("family-34b-case.sh")).unwrap());
    let output = script(&folder, "show a.sh --json --set RECOMPUTE=other -- 8B");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["flags"]["--num-layers"], "32");
    assert_eq!(report["flags"]["--recompute-granularity"], "selective");
}

#[test]
fn a_refusal_writes_nothing_and_inputs_are_never_overwritten() {
    let (folder, original) = (Folder::new(), fs::read(samples().join("llama-70b-sourced.sh")).unwrap());
    folder.file("a.sh", &original);
    for (arguments, status) in [
        ("--tp 3 --pp 1 -o b.sh", 1),
        ("--tp 2 --pp 1 -o ./a.sh", 1),
        ("--tp 2 --pp 1 -o llama-70b.env", 1),
        ("--tp 0 --pp 1 -o b.sh", 2),
    ] {
        assert_eq!(
            script(&folder, &format!("apply a.sh {arguments}")).status.code(),
            Some(status),
            "{arguments}"
        );
    }
    assert!(!folder.path("b.sh").exists());
    assert_eq!(fs::read(folder.path("a.sh")).unwrap(), original);
}

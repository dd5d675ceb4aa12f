use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::Desk;
use super::job::Job;

const FORMATS: [&str; 4] = ["json", "csv", "html", "trace"];

#[test]
fn an_export_is_private_and_never_follows_a_link() {
    let desk = Desk::with(&[("结果", &Job::default())]);
    fs::write(desk.path("theirs"), "kept").unwrap();
    for format in FORMATS {
        symlink("theirs", desk.path(format)).unwrap();
        desk.out(&format!("export 结果 --format {format} -o {format}"));
        let written = fs::symlink_metadata(desk.path(format)).unwrap();
        assert!(written.is_file() && written.permissions().mode() & 0o777 == 0o640);
        assert_eq!(
            fs::read_to_string(desk.path(format)).unwrap(),
            desk.out(&format!("export 结果 --format {format}"))
        );
    }
    assert_eq!(fs::read(desk.path("theirs")).unwrap(), b"kept");
}

#[test]
fn no_input_is_written_over() {
    let desk = Desk::with(&[("out", &Job::default())]);
    let capture = fs::read_dir(desk.path("out")).unwrap().next().unwrap().unwrap().path();
    let content = fs::read(&capture).unwrap();
    fs::write(desk.path("renamed"), &content).unwrap();
    for format in FORMATS {
        assert_eq!(desk.run(&format!("export out --format {format} -o {}", capture.display())).status, 1);
        assert!(
            desk.run(&format!("export renamed --format {format} -o out/../renamed"))
                .log
                .contains("is an input")
        );
    }
    assert_eq!(
        [fs::read(capture).unwrap(), fs::read(desk.path("renamed")).unwrap()],
        [content.clone(), content]
    );
    desk.add_script();
    assert!(desk.run("search --script train.sh --pp 1 --html train.sh").log.contains("not an HTML page"));
}

#[test]
fn a_failed_export_leaves_the_earlier_one() {
    let desk = Desk::with(&[("out", &Job::default())]);
    fs::write(desk.path("trace.json"), "earlier").unwrap();
    let mut limited = std::process::Command::new("sh");
    let script = "trap '' XFSZ; ulimit -f 1; exec \"$0\" export out --format trace -o trace.json";
    let done = limited
        .args(["-c", script, env!("CARGO_BIN_EXE_profile-agent")])
        .current_dir(&desk.0)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&done.stderr).contains("cannot write trace.json"));
    assert_eq!(fs::read(desk.path("trace.json")).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&desk.0).unwrap().count(), 2);
}

//! `tests/test_reports.py` has the cases that need a terminal.

use super::Desk;
use super::job::Job;

const TABLES: [&str; 7] = [
    "show out --shapes",
    "show out --list",
    "diff out out --all",
    "search --script train.sh --pp 2 --cp 1 --top 2 --detail",
    "simulate --script train.sh --tp 2 --pp 2 --detail",
    "ops list --db ops.db",
    "ops predict kernels.csv --db ops.db",
];

fn desk() -> Desk {
    let names = ["model.language_model.encoder.layers.0.self_attention.core", "第一层", "\x1b[2Jhead"];
    let desk = Desk::with(&[("out", &Job { names, ..Job::default() })]);
    desk.add_script();
    std::fs::write(desk.path("kernels.csv"), include_str!("../operators/fixtures/kernel_details.csv"))
        .unwrap();
    desk.out("ops import kernels.csv --db ops.db");
    desk
}

#[test]
fn tables_fit_the_width_and_a_pipe_gets_no_escapes() {
    let desk = desk();
    for command in TABLES {
        let shown =
            String::from_utf8(desk.command(command).env("COLUMNS", "48").output().unwrap().stdout).unwrap();
        // Sentences are the terminal's to wrap, and a long flag is never broken.
        let is_laid_out = |line: &&str| line.contains("  ") && line.trim().contains(' ');
        let widths = shown.lines().filter(is_laid_out).map(textwrap::core::display_width);
        assert!(widths.max().is_some_and(|widest| widest <= 48), "{command}:\n{shown}");
        assert!(!shown.contains('\x1b'), "{command}");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_with_its_own_status() {
    let desk = desk();
    Job { fails: true, ..Job::default() }.write(&desk.path("failed"));
    let exports = ["json", "csv", "html", "trace"].map(|format| format!("export out --format {format}"));
    let others = ["--help", "script show train.sh", "diff out out --json", "diff out failed"];
    for command in TABLES.into_iter().chain(exports.iter().map(String::as_str)).chain(others) {
        let closed = || std::io::pipe().unwrap().1;
        let status = desk.command(command).stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(status.code(), Some(command.ends_with("failed").into()), "{command}");
    }
}

#[test]
fn an_escape_in_a_name_is_spelled_out_wherever_it_is_shown() {
    let desk = desk();
    let kernels = "Type,Input Shapes,Duration(us)\n\x1b[31mAdd,4,1\n";
    std::fs::write(desk.path("red.csv"), kernels).unwrap();
    desk.out("ops import red.csv --db ops.db");
    for command in ["show out", "export out --format csv", "ops list --db ops.db", "show \x1b[31mmissing"] {
        // Colour is forced, so that no escape is merely stripped.
        let done = desk.command(command).env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR").output().unwrap();
        let shown = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        assert!(
            shown.contains(r"\u{1b}[") && !shown.contains("\x1b[2J") && !shown.contains("\x1b[31m"),
            "{shown}"
        );
    }
}

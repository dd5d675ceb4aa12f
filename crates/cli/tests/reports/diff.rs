use serde_json::Value;

use super::job::Job;
use super::{Desk, items};

/// Seeded noise from 0 to 1.
fn noise(seed: u64, step: u64, module: u32) -> f64 {
    let mixed = (seed * 1009 + step * 31 + u64::from(module) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 11) as f64 / (1u64 << 53) as f64
}

/// The exit status, and what got worse.
fn worse(before: &Job, after: &Job, flags: &str) -> (i32, Vec<String>) {
    let done = Desk::with(&[("a", before), ("b", after)]).run(&format!("diff a b --json {flags}"));
    let document: Value = serde_json::from_str(&done.out).unwrap();
    assert_eq!(document["regressed"], done.status == 1);
    let results =
        items(&document["results"]).iter().filter(|r| r["verdict"] == "slower" || r["verdict"] == "larger");
    let name =
        |r: &Value| format!("{} {}", r["module"].as_str().unwrap_or("step"), r["metric"].as_str().unwrap());
    (done.status, results.map(name).collect())
}

fn paced(pace: fn(u32, u64, u32) -> f64) -> Job {
    Job { pace, ..Job::default() }
}

#[test]
fn noisy_runs_of_one_job_raise_no_alarm() {
    let runs = [
        paced(|_, step, id| 1.0 + 0.5 * noise(1, step, id)),
        paced(|_, step, id| 1.0 + 0.5 * noise(2, step, id)),
        paced(|_, step, id| 1.0 + 0.5 * noise(3, step, id)),
        // A cold first step, and one that was interrupted.
        paced(|_, step, _| if step == 0 || step == 3 { 9.0 } else { 1.25 }),
    ];
    for (before, after) in runs.iter().flat_map(|before| runs.iter().map(move |after| (before, after))) {
        assert_eq!(worse(before, after, ""), (0, vec![]));
    }
}

#[test]
fn a_slower_module_is_named_until_the_threshold_is_above_it() {
    let before = paced(|_, step, id| 1.0 + 0.04 * noise(1, step, id));
    let after = paced(|_, step, id| 0.04 * noise(2, step, id) + if id == 1 { 1.25 } else { 1.0 });
    assert_eq!(worse(&before, &after, ""), (1, vec!["layers.1 forward".into(), "layers.1 backward".into()]));
    assert_eq!(worse(&before, &after, "--threshold 30%").0, 0);
    assert_eq!(worse(&after, &before, "").0, 0);
    let shown = Desk::with(&[("a", &before), ("b", &after)]).run("diff a b").out;
    assert!(shown.lines().nth(1).unwrap().starts_with("layers.1      backward"), "{shown}");
}

#[test]
fn one_slow_rank_counts_and_two_steps_need_a_large_change() {
    let many = Job { ranks: 8, ..Job::default() };
    let straggler = Job { pace: |rank, _, _| if rank == 5 { 1.3 } else { 1.0 }, ..many.clone() };
    assert!(worse(&many, &straggler, "").1.contains(&"step step".into()));
    let short = |pace| Job { steps: 2, ..paced(pace) };
    assert_eq!(worse(&short(|_, _, _| 1.0), &short(|_, _, _| 1.3), "").0, 0);
    assert_eq!(worse(&short(|_, _, _| 1.0), &short(|_, _, _| 2.0), "").0, 1);
}

#[test]
fn growth_and_running_out_of_memory_count() {
    let (before, after) = (Job::default(), Job { kept_mib: [100, 105, 100], ..Job::default() });
    assert_eq!(worse(&before, &after, ""), (1, vec!["layers.1 activations".into(), "layers.1 peak".into()]));
    assert_eq!(worse(&before, &after, "--memory-threshold 6").0, 0);
    let failed = Job { fails: true, ..Job::default() };
    assert_eq!((worse(&before, &failed, "").0, worse(&failed, &before, "").0), (1, 0));
}

#[test]
fn repeats_show_the_noise_between_runs() {
    let run = |started_s, pace| Job { started_s, ..paced(pace) };
    let (slow, usual, fast) = (run(1, |_, _, _| 1.3), run(2, |_, _, _| 1.15), run(3, |_, _, _| 1.0));
    let desk = Desk::with(&[("a", &slow), ("a", &usual), ("a", &fast), ("b", &slow)]);
    assert_eq!(
        ["", "--repeats", "--run-a job1"].map(|flag| desk.run(&format!("diff a b {flag}")).status),
        [1, 0, 0]
    );
}

#[test]
fn renamed_modules_are_listed() {
    let renamed = Job { names: ["layers.0", "layers.1", "output"], ..Job::default() };
    let shown = Desk::with(&[("a", &Job::default()), ("b", &renamed)]).out("diff a b");
    assert!(shown.contains("Only in A: head\nOnly in B: output"), "{shown}");
}

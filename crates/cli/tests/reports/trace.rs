use std::collections::HashMap;

use serde_json::{Value, json};

use super::job::{FORMULA, Job, MARKUP, MIB};
use super::{Desk, items};

fn events(job: &Job, flags: &str) -> Vec<Value> {
    let text = Desk::with(&[("out", job)]).out(&format!("export out --format trace {flags}"));
    // Perfetto shows such escapes as they are written.
    assert!(!text.contains("\\u"));
    items(&serde_json::from_str::<Value>(&text).unwrap()["traceEvents"]).to_vec()
}

fn named<'a>(events: &'a [Value], name: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["name"] == name)
}

#[test]
fn each_rank_has_its_slices_and_counters_on_one_clock() {
    let events = events(&Job { ranks: 2, names: [MARKUP, FORMULA, "head"], ..Job::default() }, "");
    let ranks: Vec<_> = named(&events, "process_name").map(|event| &event["args"]["name"]).collect();
    assert_eq!(ranks, ["rank 0 (stage 0)", "rank 1 (stage 0)"]);
    let span =
        |name, pid: u32| named(&events, name).find(|e| e["pid"] == pid).map(|e| json!([e["ts"], e["dur"]]));
    assert_eq!(span("head backward", 1), Some(json!([35e3, 20e3])));
    // Rank 1 started a millisecond later.
    assert_eq!(span("all_reduce", 2), Some(json!([7e3, 2e3])));
    for name in [MARKUP, FORMULA] {
        assert_eq!(named(&events, &format!("{name} forward")).count(), 12);
    }
    let levels =
        named(&events, "allocated memory").map(|event| event["args"]["bytes"].as_u64().unwrap() / MIB);
    assert_eq!(levels.take(6).collect::<Vec<_>>(), [400, 550, 500, 500, 650, 600]);
}

#[test]
fn slices_of_one_track_nest_or_are_apart() {
    let events = events(&Job { ranks: 2, ..Job::default() }, "");
    let mut open = HashMap::<_, Vec<f64>>::new();
    for event in events.iter().filter(|event| event["ph"] == "X") {
        let (start, ends) = (event["ts"].as_f64().unwrap(), open.entry(&event["tid"]).or_default());
        ends.retain(|&end| end > start);
        ends.push(start + event["dur"].as_f64().unwrap());
        assert!(ends.is_sorted_by(|outer, inner| outer >= inner), "{event}");
    }
    // The transfers overlap, so each rank needs a second track for collectives.
    assert_eq!(open.len(), 8);
}

#[test]
fn ranks_can_be_chosen_and_a_failure_is_marked() {
    let events = events(&Job { ranks: 3, fails: true, ..Job::default() }, "--ranks 2");
    assert!(events.iter().all(|event| event["pid"] == 3));
    assert_eq!(named(&events, "out of memory").next().unwrap()["args"]["module"], "head");
    assert_eq!(Desk::with(&[("out", &Job::default())]).run("export out --format trace --ranks 9").status, 1);
}

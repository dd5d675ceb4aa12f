//! What the pages say. `tests/test_reports.py` opens them in a browser.

use profile_agent_cli::plan::{self, Request};
use profile_agent_planner::Planner;
use profile_agent_planner::search::Space;
use profile_agent_report::plan::{ReportedTrial, TrialResult, page};
use serde_json::{Value, json};

use super::job::{FORMULA, Job, MARKUP, MIB, MS};
use super::{Desk, items};

fn between<'a>(text: &'a str, start: &str, end: &str) -> Vec<&'a str> {
    text.split(start).skip(1).map(|rest| rest.split(end).next().unwrap()).collect()
}

fn data(page: &str) -> Value {
    serde_json::from_str(between(page, "id=\"data\">", "</script>")[0]).unwrap()
}

fn headlines(page: &str) -> Vec<&str> {
    between(page, "<strong>", "</strong>")
}

fn report(job: &Job) -> String {
    Desk::with(&[("out", job)]).out("export out --format html")
}

fn live(data: &Value) -> Vec<(&str, u64)> {
    let holders = items(&data["details"]["0"]["memory"]["live"]).iter();
    holders
        .map(|holder| (holder["name"].as_str().unwrap(), holder["bytes"].as_u64().unwrap() / MIB))
        .collect()
}

#[test]
fn a_steps_time_and_its_peak_are_taken_apart() {
    let page = report(&Job::default());
    let data = data(&page);
    let parts = ["forward", "backward", "recompute", "communication", "optimizer", "other"];
    let ms = parts.map(|part| data["ranks"][0]["parts"][part].as_f64().unwrap() / MS as f64);
    assert_eq!(ms, [24.0, 60.0, 0.0, 21.0, 10.0, 5.0]);
    assert_eq!(data["details"]["0"]["memory"]["peak"], json!([30 * MS, 750 * MIB, "in head forward"]));
    assert_eq!(
        live(&data),
        [("parameters", 100), ("lasting state", 300), ("activations", 200), ("working memory", 150)]
    );
    assert_eq!(
        headlines(&page),
        [
            "18% of a step goes to communication",
            "40% of the memory peak is lasting state",
            "layers.* (2 modules) take 67% of the time in modules"
        ]
    );
    let layers = items(&data["collectives"]).iter().find(|row| row["place"] == "layers.* forward").unwrap();
    assert_eq!((&layers["calls"], &layers["ns"]), (&json!(2.0), &json!(4e6)));
}

#[test]
fn a_run_that_ran_out_of_memory_shows_its_last_step() {
    let page = report(&Job { fails: true, ..Job::default() });
    assert_eq!(headlines(&page)[0], "Rank 0 ran out of memory");
    assert_eq!(live(&data(&page))[2], ("activations", 100));
}

#[test]
fn the_slow_rank_of_many_comes_first_and_is_shown_in_detail() {
    let job =
        Job { ranks: 40, steps: 3, pace: |rank, _, _| if rank == 33 { 2.0 } else { 1.0 }, ..Job::default() };
    let page = Desk::with(&[("out", &job)]).out("export out --format html --ranks 20");
    assert!(headlines(&page)[0].starts_with("Rank 33 computes 2.07 times"), "{:?}", headlines(&page));
    let data = data(&page);
    let details = data["details"].as_object().unwrap();
    assert_eq!((items(&data["ranks"]).len(), details.len()), (40, 17));
    assert!(details.contains_key("33") && details.contains_key("20"));
}

#[test]
fn names_stay_text_in_html_and_csv() {
    let job = Job {
        names: [FORMULA, "<!--<script>", MARKUP],
        pace: |_, _, id| f64::from(1 + id),
        ..Job::default()
    };
    let desk = Desk::with(&[("out", &job)]);
    let page = desk.out("export out --format html");
    assert!(!page.contains("<img") && !page.contains("<!--"));
    assert_eq!(page.matches("</script>").count(), 2);
    assert!(headlines(&page).iter().any(|headline| headline.contains("img src=x")));
    assert_eq!(data(&page)["modules"][2]["path"], MARKUP);

    let table = desk.out("export out --format csv");
    let rows: Vec<_> =
        csv::Reader::from_reader(table.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!([&rows[0][1], &rows[0][2], &rows[2][1]], ["'=cmd()", "'=cmd()", MARKUP]);
}

#[test]
fn a_search_reports_what_it_printed_and_its_folder_exports_the_same() {
    let desk = Desk::with(&[]);
    desk.add_script();
    let found = desk.json(
        "search --script train.sh --pp 4 --cp 1 --memory-limit 40GiB --detail --json --html plan.html -o out",
    );
    let page = std::fs::read_to_string(desk.path("plan.html")).unwrap();
    assert_eq!(desk.out(&format!("export {} --format html", found["folder"].as_str().unwrap())), page);
    assert_eq!(headlines(&page).len(), 3);

    let (data, first) = (data(&page), &found["results"][0]);
    let layouts = items(&data["layouts"]);
    let best = layouts.iter().find(|layout| layout["is_best"] == true).unwrap();
    assert_eq!((&best["time_ms"], &best["detail"]["stages"]), (&first["time_ms"], &first["stages"]));
    assert!(layouts.iter().any(|layout| layout["needed_mib"].as_f64().unwrap() > 40960.0));
    for layout in layouts.iter().filter(|layout| layout["detail"]["schedule"].is_object()) {
        check_schedule(&layout["detail"]["schedule"]);
    }
}

#[test]
fn dualpipev_is_drawn_down_the_stages_and_back_up() {
    let desk = Desk::with(&[]);
    let script = "torchrun --nproc_per_node 4 pretrain_gpt.py --pipeline-model-parallel-size 4 --num-layers 8 \
                  --hidden-size 1024 --num-attention-heads 8 --seq-length 1024 --vocab-size 1024 --bf16 \
                  --untie-embeddings-and-output-weights --global-batch-size 8 --schedules-method dualpipev\n";
    std::fs::write(desk.path("train.sh"), script).unwrap();
    desk.out("search --script train.sh --pp 4 --micro-batch-size 1 --html plan.html");
    let data = data(&std::fs::read_to_string(desk.path("plan.html")).unwrap());
    let own = items(&data["layouts"]).iter().find(|layout| layout["is_current"] == true).unwrap();
    let stages: Vec<Vec<[u64; 5]>> =
        serde_json::from_value(own["detail"]["schedule"]["stages"].clone()).unwrap();
    let first_forward =
        |stage: usize, chunk: u64| stages[stage].iter().find(|pass| pass[2..] == [1, chunk, 0]).unwrap()[0];
    let path = [(0, 0), (1, 0), (2, 0), (3, 0), (3, 1), (2, 1), (1, 1), (0, 1)];
    assert!(path.map(|(stage, chunk)| first_forward(stage, chunk)).is_sorted());
    assert!(stages.iter().all(|passes| passes.len() == 2 * 2 * 8));
}

/// No stage does two things at once, and no pass starts before the one that feeds it has ended.
fn check_schedule(schedule: &Value) {
    let stages: Vec<Vec<[u64; 5]>> = serde_json::from_value(schedule["stages"].clone()).unwrap();
    assert!(stages.iter().all(|passes| passes.windows(2).all(|pair| pair[0][1] <= pair[1][0] + 1)));
    for pair in stages.windows(2) {
        for own in &pair[0] {
            let next = pair[1].iter().find(|next| next[2..] == own[2..]).unwrap();
            assert!(if own[4] == 0 { own[1] <= next[0] + 1 } else { next[1] <= own[0] + 1 });
        }
    }
}

#[test]
fn when_nothing_fits_the_closest_is_named() {
    let desk = Desk::with(&[]);
    desk.add_script();
    desk.out("search --script train.sh --cp 1 --pp 1-2 --memory-limit 2GiB --html plan.html");
    let page = std::fs::read_to_string(desk.path("plan.html")).unwrap();
    assert_eq!(headlines(&page)[0], "Nothing fits in 2.00 GiB");
    assert!(page.contains("The closest, tp"));
}

#[test]
fn a_tunes_choice_and_trials_are_reported() {
    let desk = Desk::with(&[]);
    desk.add_script();
    let request = Request { script: Some(desk.path("train.sh")), ..Request::default() };
    let planner = Planner::new(plan::gather(&request, &plan::load_captures(&[]).unwrap()).unwrap().problem);
    let space = Space::default();
    let results = planner.search(&space, 3).unwrap().results;
    let trial = |place: usize, result| ReportedTrial {
        layout: results[place].layout.clone(),
        cut_down: false,
        reason: MARKUP.into(),
        predicted_time_ms: Some(1100.0),
        predicted_memory_mib: None,
        result,
    };
    let trials = [
        trial(0, TrialResult::OutOfMemory),
        trial(2, TrialResult::Measured { time_ms: 1000.0, memory_mib: None }),
    ];
    let chosen = Some(&results[2].layout);
    let tried = trials.clone().map(|trial| trial.layout);
    let page = page(&planner.overview(&space, &results, chosen, &tried).unwrap(), &trials).unwrap();
    assert!(page.contains("A step took 1.00 s in its trial.") && !page.contains("<img"));
    let data = data(&page);
    assert_eq!(items(&data["layouts"]).iter().find(|layout| layout["is_best"] == true).unwrap()["trial"], 1);
    assert_eq!(data["trials"][0]["trial"]["result"]["kind"], "out_of_memory");
}

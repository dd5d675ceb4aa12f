//! Any bytes as a capture, through all that reads one.

#![no_main]

use std::io::sink;

use profile_agent_core::capture::Capture;
use profile_agent_core::profile::{RankProfile, Run};
use profile_agent_formats::{csv, json, mindspeed};
use profile_agent_planner::Sources;
use profile_agent_planner::proposal::propose;
use profile_agent_planner::search::Space;
use profile_agent_report as report;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(capture) = Capture::parse("fuzz.pacap".as_ref(), bytes) else { return };
    let runs = Run::group(vec![RankProfile::new(capture)]);
    json::write(&runs[0], &mut sink()).unwrap();
    csv::write(&runs[0], &mut sink()).unwrap();
    let _ = report::run::show(&runs[0], None, true);
    let _ = mindspeed::export(&runs[0], false);
    // It takes a hundred times as long as the rest.
    if bytes.len().is_multiple_of(8) {
        let _ = propose(&Sources { captures: &runs, ..Sources::default() }, &Space::default(), None);
    }
});

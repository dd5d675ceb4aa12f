//! What a verdict says of how the rehearsal differed from the job.

use super::play::{Outcome, uncomputed_operators};
use super::verdict::Verdict;

/// Adds one rank's remarks. Most are the same on every rank, and stand once.
pub fn add(verdict: &mut Verdict, Outcome { state, report, .. }: &Outcome, has_worst_case: bool) {
    let left_out = &mut verdict.left_out;
    add_once(left_out, "loading and saving checkpoints");
    if state.steps == 0 && state.has_finished {
        add_once(left_out, "every step");
    }
    if let Some(count) = state.micro_batches.filter(|count| count.played < count.whole) {
        add_once(left_out, &format!("all but {} of a step's {} micro-batches", count.played, count.whole));
    }

    let notes = &mut verdict.notes;
    for note in &state.notes {
        add_once(notes, note);
    }
    if let Some(operators) = uncomputed_operators(report) {
        let doubt = "sizes that follow from them may be off";
        add_once(notes, &format!("the job read results of {operators} that were not computed; {doubt}"));
    }
    if state.routes && !has_worst_case {
        add_once(notes, "the step with the worst routing did not finish, so there is no worst case");
    }
    if let Some(failure) = &state.failure {
        add_once(notes, &failure.words);
    }
    if let Some(length) = state.sample_length {
        verdict.sample_length = Some(length.tokens);
        verdict.sample_length_source = Some(length.source);
    }
}

pub fn add_stages_left_out(verdict: &mut Verdict, stages: Vec<u32>) {
    let named_before = named_stages(&verdict.stages_left_out);
    verdict.left_out.retain(|remark| *remark != named_before);
    if !stages.is_empty() {
        verdict.left_out.push(named_stages(&stages));
    }
    verdict.stages_left_out = stages;
}

/// As in `stage 1` or `stages 1, 2, 3`.
pub fn named_stages(stages: &[u32]) -> String {
    let numbers: Vec<String> = stages.iter().map(u32::to_string).collect();
    format!("{} {}", if stages.len() == 1 { "stage" } else { "stages" }, numbers.join(", "))
}

fn add_once(remarks: &mut Vec<String>, remark: &str) {
    if !remarks.iter().any(|known| known == remark) {
        remarks.push(remark.to_owned());
    }
}

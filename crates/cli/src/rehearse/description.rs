//! A verdict in words, with a table of its stages.

use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Ground;

use super::remarks::named_stages;
use super::verdict::{LengthSource, Stage, Verdict};
use crate::output::table;

fn size(mib: f64) -> String {
    format_bytes(mib * MIB)
}

pub fn describe(verdict: &Verdict) -> String {
    if let Some(words) = &verdict.error {
        return format!("The job does not start. The trainer says:\n\n{words}");
    }
    let remarks = verdict.notes.iter().map(|note| format!("Note: {note}."));
    let left_out = format!("Left out: {}.", verdict.left_out.join("; "));
    let remarks: Vec<String> = [left_out].into_iter().chain(remarks).collect();
    [findings(verdict).join("\n"), stages(&verdict.stages), remarks.join("\n")].join("\n\n")
}

fn headline(verdict: &Verdict) -> String {
    let limit = format!("{} on {}", size(verdict.memory_limit_mib), verdict.device);
    let Some(shortfall) = &verdict.shortfall else {
        return match verdict.fits {
            Some(_) if verdict.stages_left_out.is_empty() => format!("The job starts, and fits in {limit}."),
            Some(_) => format!(
                "What was played starts, and fits in {limit}. That leaves out {}, so the job may not.",
                named_stages(&verdict.stages_left_out)
            ),
            None => "The job starts. It took no step, so it may not fit.".into(),
        };
    };
    let lack = match shortfall.over_mib {
        Some(over) => format!("needs {} more, with its peak", size(over)),
        None => "runs out of memory".into(),
    };
    let place = shortfall.place.as_ref().map_or("in a step", |place| &place.words);
    format!("The job starts, but does not fit in {limit}: stage {} {lack} {place}.", shortfall.stage)
}

fn findings(verdict: &Verdict) -> Vec<String> {
    let mut lines = vec![headline(verdict)];
    if let (Some(length), Some(source)) = (verdict.sample_length, verdict.sample_length_source) {
        let origin = match source {
            LengthSource::Given => "as --sample-length says",
            LengthSource::Dataset => "the longest in the dataset",
            LengthSource::SeqLength => {
                "the most that --seq-length allows; --sample-length gives the real longest"
            }
        };
        lines.push(format!("That holds for samples of {length} tokens, {origin}."));
    }
    if let Some(length) = verdict.fits_up_to_sample_length {
        lines.push(format!("It fits with samples of up to {length} tokens."));
    }
    if let Some(worst) = verdict.stages.iter().filter_map(|stage| stage.worst_case_mib).reduce(f64::max) {
        lines.push(format!(
            "That is with balanced routing. With every token sent to one rank's experts, that rank needs {}.",
            size(worst)
        ));
    }
    if let Some(ms) = verdict.time_ms {
        let source = match verdict.rests_on.time {
            Ground::Solo => "these ranks' real compute and the priced collectives",
            _ => "formulas",
        };
        lines.push(format!(
            "A step is predicted, not measured, to take {}, from {source}.",
            format_ns(ms * NS_PER_MS)
        ));
    }
    lines
}

fn stages(stages: &[Stage]) -> String {
    type Figure = fn(&Stage) -> Option<f64>;
    let all: [(&str, Figure); 7] = [
        ("between steps", |stage| stage.allocated_mib),
        ("peak", |stage| stage.need.map(|need| need.highest_mib)),
        ("+ reserve", |stage| stage.need.map(|need| need.reserve_mib)),
        ("+ runtime, buffers", |stage| stage.need.map(|need| need.hccl_mib + need.runtime_mib)),
        ("+ margin", |stage| stage.need.map(|need| need.margin_mib)),
        ("= needed", |stage| stage.needed_mib),
        ("worst routing", |stage| stage.worst_case_mib),
    ];
    let columns: Vec<_> =
        all.iter().filter(|(_, figure)| stages.iter().any(|stage| figure(stage).is_some())).collect();
    let headers: Vec<&str> =
        ["stage", "rank"].into_iter().chain(columns.iter().map(|(header, _)| *header)).collect();
    let mut rows = table(&headers, 0);
    for stage in stages {
        let figures = columns.iter().map(|(_, figure)| figure(stage).map_or("-".into(), size));
        rows.add_row(
            [stage.stage.to_string(), stage.rank.to_string()].into_iter().chain(figures).collect::<Vec<_>>(),
        );
    }
    rows.to_string()
}

#[cfg(test)]
mod tests {
    use profile_agent_planner::device::device_named;

    use super::*;

    #[test]
    fn only_a_job_with_every_stage_played_is_said_to_fit() {
        let mut verdict = Verdict {
            starts: Some(true),
            fits: Some(true),
            ..Verdict::about(device_named("a3").ok(), Some(1 << 30), false)
        };
        assert!(headline(&verdict).starts_with("The job starts, and fits"));
        verdict.stages_left_out = vec![1, 3];
        assert!(headline(&verdict).ends_with("That leaves out stages 1, 3, so the job may not."));
    }
}

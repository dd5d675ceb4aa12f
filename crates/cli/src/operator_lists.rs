//! A rehearsal's operators beside the database: which it has, and which it lacks that matter.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use profile_agent_core::capture::{OperatorCalls, TensorShape};
use profile_agent_core::profile::{RankProfile, Run};
use profile_agent_operators::{Operator, Prediction, Predictor, Source};
use profile_agent_planner::proposal::MissingOperator;

/// Estimates are about 15% off, so an operator with a smaller share of a stage's time cannot move its step noticeably.
const LEAST_SHARE: f64 = 0.01;

/// One entry of a rank's list, with its time.
pub struct Listed<'a> {
    pub calls: &'a OperatorCalls,
    pub operator: Operator,
    pub prediction: Prediction,
}

pub fn look_up<'a>(rank: &'a RankProfile, predictor: &Predictor) -> Vec<Listed<'a>> {
    let listed = |calls: &'a OperatorCalls| {
        let operator = Operator::listed(calls)?;
        Some(Listed { calls, prediction: predictor.predict_listed(&operator), operator })
    };
    rank.operators.iter().filter_map(listed).collect()
}

/// The operators of a rehearsal that were not measured and matter, each once, the weightiest first.
pub fn missing(run: &Run, predictor: &Predictor) -> Vec<MissingOperator> {
    let mut missing = Vec::new();
    for rank in &run.ranks {
        let all = look_up(rank, predictor);
        let weight = |listed: &Listed| {
            f64::from(listed.calls.calls)
                * listed.prediction.duration_us.unwrap_or(listed.operator.nominal_us())
        };
        let total: f64 = all.iter().map(weight).sum();
        for listed in all.iter().filter(|listed| listed.prediction.source != Source::Measured) {
            missing.push(MissingOperator {
                name: listed.calls.name.clone(),
                shapes: TensorShape::list(&listed.calls.tensors),
                share: weight(listed) / total,
                stage: rank.job.stage,
                layout: run.layout().flags(),
            });
        }
    }
    missing.retain(|operator| operator.share >= LEAST_SHARE);
    // The earliest stage that calls an operator stands for the others, so that few stages have to be played.
    missing.sort_by(|a, b| (&a.name, &a.shapes, a.stage).cmp(&(&b.name, &b.shapes, b.stage)));
    missing.dedup_by(|a, b| a.name == b.name && a.shapes == b.shapes);
    missing.sort_by(|a, b| b.share.total_cmp(&a.share));
    missing
}

/// The folders in which the agent has left what the framework's profiler recorded.
pub fn operator_recordings(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_bytes().starts_with(b"operators-"))
        .map(|entry| entry.path())
        .collect()
}

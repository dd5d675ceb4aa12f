//! Puts a rehearsed rank's capture where every command finds it, with the operators that the driver saw.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use null_cann::{Argument, Call, Report, Tensor};
use profile_agent_core::capture::{Capture, Job, OperatorCalls, TensorShape, append_rehearsal};
use profile_agent_core::io::{DATA_MODE, write_whole};

use super::budget;
use super::play::{MicroBatches, Outcome};
use crate::operator_lists::operator_recordings;

/// `play.py` starts this section of the report when the first step ends.
const SECOND_STEP: &str = "after step 1";

pub fn publish(capture: &Capture, outcome: &Outcome, folder: &Path) -> Result<PathBuf> {
    let mut bytes = fs::read(&capture.path)?;
    let job = whole_job(capture, outcome.state.micro_batches);
    append_rehearsal(&mut bytes, &job, budget::need(outcome), &operators(&outcome.report))?;
    let path = folder.join(capture.path.file_name().context("a capture has no name")?);
    write_whole(&path, &bytes, DATA_MODE)?;
    Ok(path)
}

/// Where a job does not state its global batch, the agent counts it, from only the micro-batches that were played.
fn whole_job(capture: &Capture, micro_batches: Option<MicroBatches>) -> Job {
    let mut job = capture.job.clone();
    if let Some((layout, count)) = job.layout.as_ref().zip(micro_batches) {
        let samples_of = |micro_batches: u32| micro_batches.checked_mul(layout.mbs)?.checked_mul(layout.dp);
        if job.global_batch_size == samples_of(count.played) {
            job.global_batch_size = samples_of(count.whole);
        }
    }
    job
}

/// Moves what the framework's profiler recorded in a play's folder, if anything.
pub fn publish_operators(play_folder: &Path, folder: &Path) -> Result<()> {
    for recording in operator_recordings(play_folder) {
        fs::rename(&recording, folder.join(recording.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

/// The distinct calls of the second step, in the order of their first use.
fn operators(report: &Report) -> Vec<OperatorCalls> {
    let section = report.sections.iter().find(|section| section.label == SECOND_STEP);
    let mut operators: Vec<OperatorCalls> = Vec::new();
    let mut places = BTreeMap::new();
    for call in
        section.iter().flat_map(|section| &section.calls).filter_map(|at| report.calls.get(*at as usize))
    {
        let Some(operator) = describe(call, report) else { continue };
        // The driver tells calls apart by their scalars too, such as a learning rate.
        let key = (operator.name.clone(), TensorShape::list(&operator.tensors), operator.group_size);
        let place = *places.entry(key).or_insert(operators.len());
        if place == operators.len() {
            operators.push(operator);
        }
        operators[place].calls += 1;
    }
    operators
}

fn describe(call: &Call, report: &Report) -> Option<OperatorCalls> {
    let (name, tensors, group_size) = match call {
        Call::Operator { name, arguments, .. } => {
            (name.clone(), arguments.iter().flat_map(tensors).map(shape).collect(), None)
        }
        Call::Collective { name, communicator, dtype, elements, .. } => {
            let buffer = TensorShape { shape: vec![*elements], dtype: dtype.to_string() };
            (name.clone(), vec![buffer], report.communicators.get(*communicator).map(|group| group.ranks))
        }
        // The hooks note a kernel that they replaced in the capture's own form.
        Call::Note { text } => return serde_json::from_str(text).ok(),
        Call::Copy { .. } => return None,
    };
    Some(OperatorCalls { name, tensors, group_size, calls: 0 })
}

fn tensors(argument: &Argument) -> &[Tensor] {
    match argument {
        Argument::Tensor(tensor) => std::slice::from_ref(tensor),
        Argument::Tensors(tensors) => tensors,
        Argument::Integers(_) | Argument::Scalar(_) => &[],
    }
}

fn shape(tensor: &Tensor) -> TensorShape {
    TensorShape {
        shape: tensor.shape.iter().map(|size| *size as u64).collect(),
        dtype: tensor.dtype.to_string(),
    }
}

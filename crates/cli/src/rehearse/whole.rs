//! One rehearsal, from its request to its verdict.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::MAX_DEVICES;
use profile_agent_core::trainers::flag;
use profile_agent_shell::path_of;

use super::job::Job;
use super::progress::Observer;
use super::request::{Request, Subject};
use super::rounds::Rounds;
use super::verdict::Verdict;
use super::{remarks, step_time};
use crate::launch::family::{Family, Interrupted};

/// Fails only with [`Interrupted`]. Whatever else stops the rehearsal is the verdict's `error`.
/// It ends every process of `family` before it returns.
pub fn rehearse(request: &Request, family: &Family, observer: Observer<'_>) -> Result<Verdict> {
    let mut verdict = Verdict::about(request.device(), request.limit_bytes(), request.solo.is_some());
    match fill(&mut verdict, request, family, observer) {
        Err(error) if error.is::<Interrupted>() => Err(error),
        Err(error) => Ok(verdict.cut_short(&error)),
        Ok(()) => Ok(verdict),
    }
}

fn fill(verdict: &mut Verdict, request: &Request, family: &Family, observer: Observer<'_>) -> Result<()> {
    ensure!(request.cluster.devices <= MAX_DEVICES, "a job may have at most {MAX_DEVICES} devices");
    if let Some(device) = request.device().filter(|_| request.solo.is_none()) {
        ensure!(
            device.kind == DeviceKind::Npu,
            "{} is not an NPU, and only torch_npu can run with no device; --on-device plays a rank on one",
            device.name
        );
    }
    let output = std::path::absolute(&request.output)?;
    let cannot_write = || format!("cannot write to {}", output.display());
    fs::create_dir_all(&output).with_context(cannot_write)?;
    let scratch =
        tempfile::Builder::new().prefix(".rehearsing-").tempdir_in(&output).with_context(cannot_write)?;
    let job = job(request, &scratch.path().join("outputs"))?;
    verdict.notes.clone_from(&job.notes);
    remarks::add_stages_left_out(verdict, job.stages_left_out(&job.ranks));

    let started = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let run_id = format!("{}-{started}", if request.solo.is_some() { "solo" } else { "rehearsal" });
    let mut rounds = Rounds::new(request, &job, family, observer, scratch.path(), &run_id)?;
    let played = rounds.fill(verdict, &output);
    // The logs matter most when something went wrong.
    verdict.logs = rounds.keep_logs(&output.join(run_id));
    played?;
    if !verdict.captures.is_empty() {
        step_time::predict(request, verdict);
    }
    Ok(())
}

pub(super) fn job(request: &Request, outputs: &Path) -> Result<Job> {
    fs::create_dir_all(outputs)?;
    let mut job = match &request.subject {
        Subject::Script { script, stages } => Job::of_script(script, request.cluster, stages, outputs)?,
        Subject::Command { words, variables, rank } => {
            Job::of_command(words, variables, *rank, request.cluster, outputs)?
        }
    };
    // MindSpeed checks that the tokenizer's folder exists before the hooks can make up a tokenizer.
    if job
        .arguments
        .value(flag::TOKENIZER_NAME_OR_PATH)
        .is_some_and(|path| !job.folder.join(path_of(path)).exists())
    {
        let empty = outputs.join("no-tokenizer");
        fs::create_dir(&empty)?;
        job.arguments.replace(flag::TOKENIZER_NAME_OR_PATH, &empty.to_string_lossy());
    }
    // The hooks give Megatron-LM's trainer its vocabulary and samples. Any other program has only its flags.
    if !job.arguments.loads_samples() {
        if request.vocab_size.is_some_and(|size| !job.arguments.replace(flag::VOCAB_SIZE, &size.to_string()))
        {
            job.notes.push(
                "--vocab-size has no effect, since the program takes none and names no tokenizer".into(),
            );
        }
        // The hooks also make the samples of a trainer that is set up by a YAML file, if they know it.
        let is_set_up_by_yaml =
            matches!(&request.subject, Subject::Script { script, .. } if script.unread_settings().is_some());
        if request.sample_length.is_some() && !is_set_up_by_yaml {
            job.notes.push("--sample-length has no effect, since the program makes its own samples".into());
        }
    }
    Ok(job)
}

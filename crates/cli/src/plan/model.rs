//! `--model`: a job from a Hugging Face configuration, in place of a script or beside one.

use std::path::Path;

use anyhow::{Result, bail};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Size, Trainer};
use profile_agent_formats::hugging_face::read_model;
use profile_agent_planner::{JobOrigin, Note, ScriptJob, Sources, cost};

/// What most models are pretrained at.
const USUAL_SEQ_LENGTH: u32 = 4096;
/// A script and a configuration that differ in one of these are of two models.
const DEFINING_SIZES: [Size; 4] = [Size::Layers, Size::Hidden, Size::Heads, Size::Experts];

/// Makes the configuration the job of `sources`. Beside a script, it tells what that leaves open.
pub(super) fn add_model(sources: &mut Sources, path: &Path, states_seq_length: bool) -> Result<()> {
    let captured = cost::captured_hardware(sources.captures).map(|hardware| hardware.kind());
    let kind =
        sources.stated.device.as_ref().map(|device| device.kind).or(captured).unwrap_or(DeviceKind::Npu);
    let trainer = if kind == DeviceKind::Npu { Trainer::MindSpeedLlm } else { Trainer::Megatron };
    let configured = read_model(path, trainer)?;
    let mut arguments = configured.arguments;

    if let Some(script) = &mut sources.script {
        let sizes = arguments.model();
        let differences = script.model.differences(&sizes);
        if let Some(difference) = differences.iter().find(|found| DEFINING_SIZES.contains(&found.size)) {
            bail!(
                "{} is {} in the script and {} in {}, so they are of two models: give one of them",
                difference.key,
                difference.own,
                difference.other,
                path.display()
            );
        }
        script.model.vocab_size = script.model.vocab_size.or(sizes.vocab_size);
        return Ok(());
    }

    sources.notes.push(Note::FromConfiguration { trainer });
    sources.notes.extend(configured.notes.into_iter().map(Note::Reading));
    let captured_length = sources.captures.last().and_then(|run| run.model().seq_length);
    let profiled_length = sources.tinker_profile.as_ref().and_then(|profile| profile.model.seq_length);
    let usual_length = configured.positions.map_or(USUAL_SEQ_LENGTH, |most| most.min(USUAL_SEQ_LENGTH));
    if !states_seq_length && captured_length.or(profiled_length).is_none() {
        sources.notes.push(Note::SeqLengthAssumed(usual_length));
    }
    arguments.set_seq_length(captured_length.or(profiled_length).unwrap_or(usual_length));
    sources.script = Some(ScriptJob {
        origin: JobOrigin::Configuration,
        name: configured.name,
        model: arguments.model(),
        arguments,
        exported: Vec::new(),
        nodes: None,
        devices_per_node: None,
        global_batch_size: None,
        layout: Err("a configuration states no layout".to_owned()),
        device_kind: Some(kind),
        least_tp_to_cut_vocabulary: Some(1),
    });
    Ok(())
}

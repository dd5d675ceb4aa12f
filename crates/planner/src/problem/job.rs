//! The job to plan, from what the user states, the script and what was measured, in that order.

use profile_agent_core::job::{Arguments, Cluster, ModelSizes, Size, Workload};
use profile_agent_core::trainers::flag;

use super::measured::Measured;
use super::sources::{CostModelKind, JobOrigin, ScriptJob, Sources};
use crate::cost::Refusal;
use crate::note::Note;

/// Between the 32,000 of older tokenizers and the 128,000 or more of newer ones.
const USUAL_VOCABULARY: u32 = 65536;
const MAX_SEQ_LENGTH: u32 = 1 << 24;

pub(super) fn planned_job(
    sources: &Sources,
    measured: &Measured,
    notes: &mut Vec<Note>,
) -> Result<Workload, Refusal> {
    let stated = sources.stated.global_batch_size;
    let scripted = sources.script.as_ref().and_then(|script| script.global_batch_size);
    let captured = measured.job.as_ref().map(|job| job.global_batch_size).filter(|&batch| batch > 0);
    let cluster = cluster(sources, measured)?;
    let mut job = Workload {
        model: model(sources, measured, notes)?,
        cluster,
        global_batch_size: (stated.or(scripted).or(captured))
            .ok_or_else(|| missing("the global batch size", "--global-batch-size"))?,
        arguments: arguments(sources, measured),
    };
    if let Some(length) = sources.stated.seq_length.filter(|length| Some(*length) != job.model.seq_length) {
        set_seq_length(&mut job, length, sources.stated.cost_model)?;
    }
    job.model.sample_length = sources.stated.sample_length.or(job.model.sample_length);
    job.check_limits()?;
    if let Some(scripted) =
        sources.script.as_ref().and_then(ScriptJob::devices).filter(|own| *own != cluster.devices)
    {
        notes.push(Note::OtherCluster { scripted, planned: cluster.devices });
    }
    Ok(job)
}

fn set_seq_length(job: &mut Workload, length: u32, cost_model: CostModelKind) -> Result<(), Refusal> {
    if length > MAX_SEQ_LENGTH {
        return Err(Refusal::Unknown(format!(
            "a sequence must have from 1 to {MAX_SEQ_LENGTH} tokens, not {length}"
        )));
    }
    if cost_model == CostModelKind::Tinker && job.model.seq_length.is_some() {
        return Err(Refusal::Unknown(
            "the tinker cost model knows only the profiled sequence length".to_owned(),
        ));
    }
    job.model.seq_length = Some(length);
    job.arguments.set_seq_length(length);
    Ok(())
}

/// The job whose blocks a Tinker profile holds. The profile has only its sizes.
pub(super) fn profiled_job(planned: &Workload, measured: &Measured) -> Workload {
    let devices = planned.cluster.devices_per_node;
    Workload {
        model: ModelSizes { num_layers: planned.model.num_layers, ..measured_sizes(measured).clone() },
        cluster: Cluster { devices, devices_per_node: devices },
        global_batch_size: 1,
        ..planned.clone()
    }
}

fn missing(what: &str, option: &str) -> Refusal {
    Refusal::Unknown(format!("nothing here tells {what}: give {option}"))
}

fn measured_sizes(measured: &Measured) -> &ModelSizes {
    measured.job.as_ref().map_or(&measured.evidence.profile.model, |job| &job.model)
}

fn model(sources: &Sources, measured: &Measured, notes: &mut Vec<Note>) -> Result<ModelSizes, Refusal> {
    let script = sources.script.as_ref();
    let mut scripted = script.map(|script| script.model.clone()).unwrap_or_default();
    let profiled = measured_sizes(measured);
    if profiled.vocab_size.is_some() && script.is_some_and(|script| !script.arguments.fixes_vocabulary()) {
        scripted.vocab_size = None;
    }
    if !script.is_some_and(|script| script.arguments.has(flag::PADDED_VOCAB_SIZE)) {
        scripted.vocab_size = sources.stated.vocab_size.or(scripted.vocab_size);
    }
    // A Tinker profile and a table have no place for some parts of a model, nor do they tell padding.
    let is_captured = !sources.captures.is_empty();
    for difference in scripted.differences(profiled) {
        if is_captured || !(difference.is_of_missing_part() || difference.size == Size::Vocabulary) {
            notes.push(Note::SizeDiffers {
                name: difference.key,
                in_script: difference.own.to_string(),
                in_profile: difference.other.to_string(),
            });
        }
    }
    let mut sizes = match sources.stated.cost_model {
        CostModelKind::Full => scripted.or(profiled),
        CostModelKind::Tinker => profiled.or(&scripted),
    };
    if script.is_some() && sizes.vocab_size.is_none() && measured.evidence.profile.sets.is_empty() {
        sizes.vocab_size = Some(USUAL_VOCABULARY);
        notes.push(Note::VocabularyAssumed(USUAL_VOCABULARY));
    }
    let stated = &sources.stated;
    let layers = stated.num_layers.or(scripted.num_layers).or(profiled.num_layers).or(stated.listed_layers);
    if layers.is_none() {
        // A script's layers are read with its stages, so what hides the one hides the other.
        return Err(match script.map(|script| &script.layout) {
            Some(Err(cause)) => Refusal::Unknown(cause.clone()),
            Some(Ok(_)) => missing("the model's layers", "--num-layers"),
            None => missing("the model's layers", "--num-layers or --script"),
        });
    }
    Ok(ModelSizes { num_layers: layers, name: profiled.name.clone().or(scripted.name), ..sizes })
}

fn cluster(sources: &Sources, measured: &Measured) -> Result<Cluster, Refusal> {
    let (stated, script) = (&sources.stated, sources.script.as_ref());
    let captured = measured.job.as_ref().map(|job| job.cluster);
    let nodes = (stated.nodes)
        .or(script.and_then(|script| script.nodes))
        .or(captured.map(|cluster| cluster.devices.div_ceil(cluster.devices_per_node)))
        .ok_or_else(|| missing("the number of nodes", "--nodes"))?;
    let devices_per_node = (stated.devices_per_node)
        .or(script.and_then(|script| script.devices_per_node))
        .or(captured.map(|cluster| cluster.devices_per_node.min(cluster.devices)))
        .or(stated.device.as_ref().map(|device| device.node.devices))
        .ok_or_else(|| missing("the devices on a node", "--devices-per-node"))?;
    Ok(Cluster { devices: nodes.saturating_mul(devices_per_node), devices_per_node })
}

fn arguments(sources: &Sources, measured: &Measured) -> Arguments {
    match (&sources.script, &measured.job) {
        // What ran goes before the usual switches that a configuration is given.
        (Some(script), Some(job))
            if script.origin == JobOrigin::Configuration && job.arguments.is_whole() =>
        {
            job.arguments.clone()
        }
        (Some(script), _) => script.arguments.clone(),
        (None, Some(job)) => job.arguments.clone(),
        // The scripts written for a Tinker folder all set it.
        (None, None) => [flag::OVERLAP_GRAD_REDUCE].into_iter().collect(),
    }
}

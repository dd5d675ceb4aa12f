//! What the captures or a Tinker profile show, and which device the plan is for.

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{ModelSizes, Workload};
use profile_agent_core::profile::{Run, same_model};
use profile_agent_core::units::MIB;

use super::sources::{ScriptJob, Sources};
use crate::cost::{self, Evidence, Refusal};
use crate::device::{Hardware, all_devices};
use crate::note::Note;
use crate::search::cut_down::{are_cut_down, evidence_about};

pub(super) struct Measured {
    pub evidence: Evidence,
    /// The newest job that was run.
    pub job: Option<Workload>,
}

impl Measured {
    pub fn of(sources: &Sources) -> Result<Self, Refusal> {
        let mut measured = match &sources.tinker_profile {
            Some(profile) => {
                Self { evidence: Evidence { profile: profile.clone(), ..Evidence::default() }, job: None }
            }
            None => Self::captured(sources.captures, sources.script.as_ref())?,
        };
        let profile = &mut measured.evidence.profile;
        profile.links = sources.links.clone().or(std::mem::take(&mut profile.links));
        if measured.job.is_none() && profile.sets.is_empty() {
            measured.job = sources.table.last().map(|run| run.workload.clone());
        }
        Ok(measured)
    }

    fn captured(runs: &[Run], script: Option<&ScriptJob>) -> Result<Self, Refusal> {
        let Some(newest) = runs.last() else { return Ok(Self { evidence: Evidence::default(), job: None }) };
        let mut job = cost::workload_of(newest);
        // Only a script can say which model the runs were cut down from.
        if let Some(planned) =
            script.map(|script| &script.model).filter(|planned| are_cut_down(runs, planned))
        {
            let evidence = evidence_about(planned, runs);
            let unscaled = evidence.profiled.as_ref().map(|job| job.model.clone());
            job.model = ModelSizes {
                num_layers: None,
                // Padding and the tokenizer decide it, and the script may name neither.
                vocab_size: job.model.vocab_size.max(planned.vocab_size),
                ..unscaled.unwrap_or_default()
            };
            return Ok(Self { evidence, job: Some(job) });
        }
        for run in runs {
            same_model(run, newest).map_err(Refusal::Unknown)?;
        }
        Ok(Self { evidence: cost::evidence(runs), job: Some(job) })
    }
}

/// Adds what the script knows and the captures do not: further sizes, and the values of flags where a
/// capture lacks its command line.
pub(super) fn merge_script_flags(evidence: &mut Evidence, script: &ScriptJob) {
    for job in evidence.profiled.iter_mut().chain(evidence.runs.iter_mut().map(|run| &mut run.workload)) {
        job.model = job.model.or(&script.model);
        if job.arguments.is_whole() {
            continue;
        }
        for (flag, value) in script.arguments.flags().filter(|(_, value)| !value.is_empty()) {
            if job.arguments.value(flag).is_none_or(str::is_empty) {
                job.arguments.set(flag, value);
            }
        }
    }
}

/// What the script exports, or else what the newest capture ran with.
pub(super) fn hccl_buffer_bytes(sources: &Sources) -> Option<f64> {
    const VARIABLE: &str = "HCCL_BUFFSIZE";
    let mut exported = sources.script.iter().flat_map(|script| &script.exported);
    let scripted = exported.find(|(name, _)| name == VARIABLE).map(|(_, value)| value);
    let captured = || sources.captures.last()?.representative_rank().header.device.settings.get(VARIABLE);
    let mib: u32 = scripted.or_else(captured)?.trim().parse().ok()?;
    Some(f64::from(mib) * MIB)
}

/// Sets the device that the evidence is from and the one that the plan is for.
pub(super) fn choose_hardware(sources: &Sources, evidence: &mut Evidence) -> Option<Note> {
    let captured = cost::captured_hardware(sources.captures);
    let Some(named) = &sources.stated.device else {
        evidence.hardware = captured.clone().unwrap_or_else(|| assumed_hardware(sources));
        let is_guess = captured.is_none_or(|captured| captured.device().is_none());
        if is_guess && !evidence.has_times() {
            return Some(Note::DeviceAssumed(evidence.hardware.clone()));
        }
        // Measured times correct the rates, but not the links that no run has used.
        let chip =
            sources.captures.last().and_then(|run| run.representative_rank().header.device.name.clone());
        return chip
            .filter(|_| is_guess && evidence.hardware.kind() != DeviceKind::Cpu)
            .map(Note::ChipUnknown);
    };
    match captured {
        Some(Hardware::Known(ran_on)) if evidence.has_times() && !named.has_chip_of(&ran_on) => {
            let note =
                Note::TimesScaled { measured_on: ran_on.name.clone(), planned_for: named.name.clone() };
            evidence.hardware = Hardware::Known(ran_on);
            evidence.planned_device = Some(named.clone());
            Some(note)
        }
        // A CPU's times are too far from any accelerator's for a fit that starts from those rates.
        Some(cpu @ Hardware::Typical(DeviceKind::Cpu)) if named.kind != DeviceKind::Cpu => {
            evidence.hardware = cpu;
            Some(Note::MeasuredOnCpu { named: named.name.clone() })
        }
        _ => {
            evidence.hardware = Hardware::Known(named.clone());
            None
        }
    }
}

/// What the inputs hint at, where no device is named or captured.
fn assumed_hardware(sources: &Sources) -> Hardware {
    if sources.tinker_profile.is_some() {
        // Tinker profiles Ascend devices alone.
        return Hardware::Typical(DeviceKind::Npu);
    }
    let Some(script) = &sources.script else { return Hardware::default() };
    let kind = script.device_kind.unwrap_or(DeviceKind::Npu);
    let is_wider_than_typical = script.devices_per_node > Some(Hardware::TYPICAL_NODE_DEVICES);
    let with_such_nodes = all_devices()
        .iter()
        .find(|device| device.kind == kind && Some(device.node.devices) == script.devices_per_node);
    with_such_nodes
        .filter(|_| is_wider_than_typical)
        .cloned()
        .map_or(Hardware::Typical(kind), Hardware::Known)
}

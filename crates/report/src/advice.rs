//! Why a run is slow or out of memory, and what to do about it. The terminal and the page say the same.

use profile_agent_core::capture::DeviceInfo;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::profile::timeline::Breakdown;
use profile_agent_core::profile::{Holdings, RankProfile, Run};
use profile_agent_core::units::{format_bytes, format_ns};
use profile_agent_planner::proposal::remedy;

/// A smaller share of a step is not worth a change.
pub const LEAST_SHARE: f64 = 0.05;
/// The wait for the host is an estimate, and a smaller one could be its error.
pub const LEAST_HOST_SHARE: f64 = 0.15;

pub const DATA_REMEDY: &str = "Give the loader more workers (num_workers, --num-workers), or prepare the samples beforehand. A larger batch does not help.";
pub const PIPELINE_REMEDY: &str = "More micro-batches a step, virtual stages or a more level split shorten it; profile-agent search weighs them.";
pub const OPTIMIZER_REMEDY: &str = "It costs the same whatever the batch. A fused or distributed optimizer, or more micro-batches a step, would lower its share.";
pub const RECOMPUTE_REMEDY: &str = "profile-agent next tells whether the job would fit with less of it.";

pub fn communication_remedy(rank: &RankProfile) -> &'static str {
    if rank.job.sharding.is_some() {
        return "A larger micro-batch, no resharding or a smaller shard group lowers it; profile-agent next weighs them.";
    }
    "Overlap it with computing, or keep its groups within a node; profile-agent search weighs other layouts."
}

/// The share of a timed step in which the rank's device waits for the host, and that time.
pub fn host_wait(rank: &RankProfile) -> Option<(f64, f64)> {
    let ns = rank.host_wait_ns()?;
    Some((ns / rank.best_step_ns()?, ns))
}

/// What would keep the device fed, without the settings that the job already has.
pub fn host_remedy(device: &DeviceInfo) -> String {
    let setting = |name: &str| device.settings.get(name).map(String::as_str);
    let mut changes = Vec::new();
    for blocking in ["ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING"] {
        if setting(blocking) == Some("1") {
            changes.push(format!("unset {blocking}"));
        }
    }
    let is_npu = device.kind() == Some(DeviceKind::Npu);
    if is_npu && setting("TASK_QUEUE_ENABLE") != Some("2") {
        changes.push("export TASK_QUEUE_ENABLE=2".into());
    }
    if is_npu && setting("CPU_AFFINITY_CONF").is_none_or(|mode| mode == "0") {
        changes.push("export CPU_AFFINITY_CONF=1".into());
    }
    changes.push("raise the micro-batch size".into());
    changes.push(if is_npu { "use fused operators" } else { "use fused kernels or CUDA graphs" }.into());
    format!("The host issues kernels more slowly than the device runs them. Try: {}.", changes.join("; "))
}

/// The part of a step that a change could save most of, with that change.
pub fn largest_avoidable(parts: &Breakdown, rank: &RankProfile) -> Option<String> {
    let avoidable = [
        ("Waiting for data", parts.data, DATA_REMEDY),
        ("Recompute", parts.recompute, RECOMPUTE_REMEDY),
        ("Exposed communication", parts.communication, communication_remedy(rank)),
        ("Waiting for the pipeline", parts.pipeline, PIPELINE_REMEDY),
        ("The optimizer", parts.optimizer, OPTIMIZER_REMEDY),
    ];
    let (what, ns, remedy) = avoidable.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let share = ns / parts.total();
    if let Some((idle, ns)) = host_wait(rank).filter(|(idle, _)| *idle > share.max(LEAST_HOST_SHARE)) {
        let remedy = host_remedy(&rank.header.device);
        let (percent, time) = (100.0 * idle, format_ns(ns));
        return Some(format!(
            "The device waits for the host for about {percent:.0}% of a step ({time}). {remedy}"
        ));
    }
    (share >= LEAST_SHARE)
        .then(|| format!("{what} takes {:.0}% of a step ({}). {remedy}", 100.0 * share, format_ns(ns)))
}

/// The request that failed, who held the memory, and the change that should fit.
pub fn after_failure(run: &Run, rank: &RankProfile, holdings: Option<&Holdings>) -> Vec<String> {
    let mut sentences = Vec::new();
    let Some(failure) = &rank.out_of_memory else { return sentences };
    let size = |bytes: u64| format_bytes(bytes as f64);
    match (failure.requested_bytes().map(size), failure.allocated_bytes.map(size)) {
        (Some(request), Some(held)) => {
            sentences.push(format!("It asked for {request} while holding {held}."))
        }
        (Some(request), None) => sentences.push(format!("It asked for {request}.")),
        (None, Some(held)) => sentences.push(format!("It was holding {held}.")),
        (None, None) => {}
    }
    if let Some(largest) = holdings.and_then(Holdings::largest) {
        sentences.push(format!(
            "The largest holder was {}, with {}.",
            largest.kind.name(),
            size(largest.bytes)
        ));
    }
    sentences.extend(remedy(run).map(|change| format!("Remedy: {change}.")));
    sentences
}

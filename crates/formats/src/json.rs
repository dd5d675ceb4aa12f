//! A run as one JSON document. `docs/formats.md` explains the keys, which only ever grow in number.

use std::collections::BTreeMap;
use std::io::{self, Write};

use profile_agent_core::capture::{
    DeviceInfo, EvidenceKind, FORMAT_VERSION, ModuleKind, Need, OperatorCalls, OutOfMemory, Pass, Sharding,
    Step, StepKind, TensorShape, Timing,
};
use profile_agent_core::job::ModelSizes;
use profile_agent_core::profile::timeline::StepView;
use profile_agent_core::profile::{Communication, Holdings, ModuleProfile, RankProfile, Run, Summary};
use profile_agent_core::units::NS_PER_MS;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

pub fn write(run: &Run, out: &mut dyn Write) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::pretty(&mut *out);
    let mut document = serializer.serialize_map(None)?;
    document.serialize_entry("format_version", &FORMAT_VERSION)?;
    document.serialize_entry("run", &run.id)?;
    document.serialize_entry("world_size", &run.world_size())?;
    document.serialize_entry("missing_ranks", &run.missing_ranks())?;
    document.serialize_entry("slow", &run.slow_peers())?;
    document.serialize_entry("remedy", &profile_agent_planner::proposal::remedy(run))?;
    document.serialize_entry("stages", &stages(run))?;
    document.serialize_entry("ranks", &Ranks(&run.ranks))?;
    document.end()?;
    writeln!(out)
}

/// Made one at a time, since a run can have thousands.
struct Ranks<'a>(&'a [RankProfile]);

impl Serialize for Ranks<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Rank::new))
    }
}

#[derive(Serialize)]
struct Rank<'a> {
    rank: u32,
    backend: &'a str,
    evidence: EvidenceKind,
    complete: bool,
    steps: usize,
    host: &'a str,
    stage: u32,
    device: &'a DeviceInfo,
    timing: Timing,
    versions: &'a BTreeMap<String, String>,
    step_source: Option<&'a str>,
    model: &'a ModelSizes,
    layout: Value,
    global_batch_size: Option<u32>,
    micro_batches: Option<u32>,
    step_ms: Option<Summary>,
    data_wait_ms: Option<Summary>,
    host_wait_ms: Option<f64>,
    step_parts_ms: Option<BTreeMap<&'static str, f64>>,
    memory: Option<Holdings>,
    sharding: Option<&'a Sharding>,
    module_step_ms: Option<Summary>,
    optimizer_ms: Option<Summary>,
    parameter_bytes: Option<u64>,
    allocated_bytes: Option<u64>,
    peak_bytes: Option<u64>,
    peak_reserved_bytes: Option<u64>,
    drifting: bool,
    drift: profile_agent_core::profile::Drift,
    out_of_memory: Option<Value>,
    #[serde(serialize_with = "as_object")]
    modules: Vec<(&'a str, ModuleFigures<'a>)>,
    /// One for each model or chunk.
    micro_batch: Vec<ModuleFigures<'a>>,
    loss: Option<ModuleFigures<'a>>,
    collectives: Vec<Value>,
    fused_communication: &'a [String],
    step_records: Vec<Value>,
    operators: &'a [OperatorCalls],
    need: Option<Need>,
}

fn as_object<S: Serializer>(items: &[(&str, ModuleFigures<'_>)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(items.iter().map(|(path, figures)| (path, figures)))
}

impl<'a> Rank<'a> {
    fn new(rank: &'a RankProfile) -> Self {
        let mut layout = json!(rank.layout());
        if layout["mbs"] == 0 {
            layout["mbs"] = Value::Null;
        }
        // The file was read a moment ago. Should it be gone, its statistics still stand.
        let capture = rank.calls().ok();
        let parts = capture.as_ref().and_then(StepView::typical).map(|view| view.breakdown().parts());
        Self {
            data_wait_ms: ms(rank.data_wait_ns),
            host_wait_ms: rank.host_wait_ns().map(|ns| ns / NS_PER_MS),
            step_parts_ms: parts.map(|parts| parts.map(|(name, ns)| (name, ns / NS_PER_MS)).into()),
            memory: capture.as_ref().and_then(Holdings::of),
            sharding: rank.job.sharding.as_ref(),
            rank: rank.header.rank,
            backend: &rank.header.device.backend,
            evidence: rank.header.evidence,
            complete: rank.complete,
            steps: rank.steps.len(),
            host: &rank.header.host,
            stage: rank.job.stage,
            device: &rank.header.device,
            timing: rank.header.timing,
            versions: &rank.job.versions,
            step_source: rank.job.step_source.as_deref(),
            model: &rank.job.model,
            layout,
            global_batch_size: rank.job.global_batch_size,
            micro_batches: rank.micro_batches,
            step_ms: ms(rank.step_ns(StepKind::Timed)),
            module_step_ms: ms(rank.step_ns(StepKind::Module)),
            optimizer_ms: ms(rank.optimizer_ns()),
            parameter_bytes: rank.job.parameter_bytes,
            allocated_bytes: rank.highest(|step| step.allocated_bytes),
            peak_bytes: rank.peak_bytes(),
            peak_reserved_bytes: rank.highest(|step| step.peak_reserved_bytes),
            drifting: rank.drift() != Default::default(),
            drift: rank.drift(),
            out_of_memory: rank.out_of_memory.as_ref().map(failure),
            modules: rank
                .blocks()
                .map(|block| (block.info.path.as_str(), ModuleFigures::new(block)))
                .collect(),
            micro_batch: rank.of_kind(ModuleKind::Root).map(ModuleFigures::new).collect(),
            loss: rank.of_kind(ModuleKind::Loss).next().map(ModuleFigures::new),
            collectives: rank.communication.iter().map(collective).collect(),
            fused_communication: &rank.job.fused_communication,
            step_records: rank.steps.iter().map(|one| step(one, rank.header.is_timed())).collect(),
            operators: &rank.operators,
            need: rank.need,
        }
    }
}

#[derive(Serialize)]
pub(super) struct ModuleFigures<'a> {
    pub calls: usize,
    pub forward_ms: Option<Summary>,
    pub backward_ms: Option<Summary>,
    pub activation_bytes: Option<i64>,
    pub peak_bytes: Option<i64>,
    pub parameter_bytes: Option<u64>,
    pub max_activation_bytes: Option<i64>,
    pub max_peak_bytes: Option<i64>,
    pub backward_peak_bytes: Option<i64>,
    pub recompute_calls: usize,
    pub recompute_ms: Option<Summary>,
    pub recompute_activation_bytes: Option<i64>,
    pub overlapped_calls: usize,
    pub class: &'a str,
    pub kind: ModuleKind,
    pub chunk: u32,
    pub input_shapes: Option<Vec<&'a [u64]>>,
    pub output_shapes: Option<Vec<&'a [u64]>>,
    pub input_dtypes: Option<Vec<&'a str>>,
    pub output_dtypes: Option<Vec<&'a str>>,
}

impl<'a> ModuleFigures<'a> {
    pub fn new(module: &'a ModuleProfile) -> Self {
        let ModuleProfile { info, forward, backward, recompute, .. } = module;
        Self {
            calls: forward.calls,
            forward_ms: ms(forward.ns),
            backward_ms: ms(backward.ns),
            activation_bytes: median(forward.change_bytes),
            peak_bytes: median(forward.peak_bytes),
            parameter_bytes: info.parameter_bytes,
            max_activation_bytes: largest(forward.change_bytes),
            max_peak_bytes: largest(forward.peak_bytes),
            backward_peak_bytes: median(backward.peak_bytes),
            recompute_calls: recompute.calls,
            recompute_ms: ms(recompute.ns),
            recompute_activation_bytes: median(recompute.change_bytes),
            overlapped_calls: module.overlapped_calls,
            class: &info.class,
            kind: module.kind(),
            chunk: info.chunk,
            input_shapes: info.input_shapes.as_deref().map(sizes),
            output_shapes: info.output_shapes.as_deref().map(sizes),
            input_dtypes: info.input_shapes.as_deref().map(dtypes),
            output_dtypes: info.output_shapes.as_deref().map(dtypes),
        }
    }
}

fn ms(ns: Option<Summary>) -> Option<Summary> {
    ns.map(|ns| ns.per(NS_PER_MS))
}

fn median(bytes: Option<Summary>) -> Option<i64> {
    bytes.map(|bytes| bytes.median.round() as i64)
}

fn largest(bytes: Option<Summary>) -> Option<i64> {
    bytes.map(|bytes| bytes.max as i64)
}

fn sizes(tensors: &[TensorShape]) -> Vec<&[u64]> {
    tensors.iter().map(|tensor| tensor.shape.as_slice()).collect()
}

fn dtypes(tensors: &[TensorShape]) -> Vec<&str> {
    tensors.iter().map(|tensor| tensor.dtype.as_str()).collect()
}

fn stages(run: &Run) -> Vec<Value> {
    let stage = |(stage, ranks): (u32, Vec<&RankProfile>)| {
        let groups = profile_agent_core::profile::groups(&ranks).into_iter().map(|group| {
            json!({
                "kind": group.kind,
                "modules": group.paths,
                "forward_ms": ms(group.forward_ns),
                "backward_ms": ms(group.backward_ns),
                "activation_bytes": median(group.activation_bytes),
                "max_activation_bytes": largest(group.activation_bytes),
                "peak_bytes": median(group.peak_bytes),
                "max_peak_bytes": largest(group.peak_bytes),
                "parameter_bytes": group.parameter_bytes,
            })
        });
        let numbers: Vec<u32> = ranks.iter().map(|rank| rank.header.rank).collect();
        json!({"stage": stage, "ranks": numbers, "groups": groups.collect::<Vec<_>>()})
    };
    run.stages().into_iter().map(stage).collect()
}

fn step(step: &Step, is_timed: bool) -> Value {
    json!({
        "step": step.index,
        "kind": step.kind,
        "time_ms": is_timed.then(|| step.duration_ns as f64 / NS_PER_MS),
        "optimizer_ms": step.optimizer_ns.map(|ns| ns as f64 / NS_PER_MS),
        "allocated_bytes": step.allocated_bytes,
        "peak_bytes": step.peak_bytes,
        "reserved_bytes": step.reserved_bytes,
        "peak_reserved_bytes": step.peak_reserved_bytes,
        "device_used_bytes": step.device.map(|device| device.used_bytes),
        "device_total_bytes": step.device.map(|device| device.total_bytes),
        "skipped": step.skipped,
    })
}

fn collective(calls: &Communication) -> Value {
    let first = &calls.example;
    json!({
        "kind": first.kind,
        "module": calls.module,
        "pass": first.pass.map(Pass::name),
        "part": first.part,
        "group_size": first.group_size,
        "peer": first.peer,
        "input_shapes": sizes(&first.input_shapes),
        "output_shapes": sizes(&first.output_shapes),
        "bytes": first.bytes,
        "async": first.asynchronous,
        "calls": calls.calls,
        "time_ms": ms(calls.ns),
        "transfer_ms": ms(calls.transfer_ns),
    })
}

fn failure(failure: &OutOfMemory) -> Value {
    json!({
        "step": failure.step,
        "module": failure.module,
        "pass": failure.pass.map(Pass::name),
        "allocated_bytes": failure.allocated_bytes,
        "requested_bytes": failure.requested_bytes(),
        "capacity_bytes": failure.capacity_bytes,
        "message": failure.message,
    })
}

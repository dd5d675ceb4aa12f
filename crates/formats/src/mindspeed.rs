//! A run as the module files of MindSpeed's auto settings. `docs/exports.md` describes them.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use profile_agent_core::capture::{Collective, ModuleKind, Pass, StepKind, TensorShape};
use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::{ModuleProfile, PassProfile, RankProfile, Run};
use profile_agent_core::trainers::{ContextAlgorithm, flag};
use profile_agent_core::units::{GIB, NS_PER_MS};
use profile_agent_planner::cost::workload_of;
use serde_json::{Map, Value, json};

use super::folder::Export;

/// Each key, with the kinds of module that can fill it.
const MODULES: [(&str, &[ModuleKind]); 5] = [
    ("embedding", &[ModuleKind::Head]),
    ("0", LAYERS),
    ("final_layernorm", &[ModuleKind::Norm]),
    ("output_layer", &[ModuleKind::Tail]),
    ("loss", &[ModuleKind::Loss]),
];
const LAYERS: &[ModuleKind] = &[ModuleKind::Layer, ModuleKind::MoeLayer];

/// What MindSpeed names a run by.
#[derive(Clone, Debug, Default)]
#[cfg_attr(test, derive(serde::Deserialize))]
struct Names {
    tp: u32,
    dp: u32,
    pp: u32,
    cp: u32,
    mbs: Option<u32>,
    ep: Option<u32>,
    num_experts: Option<u32>,
    use_ascend_mc2: bool,
    seq_length: Option<u32>,
    ulysses_size: Option<u32>,
    vpp: Option<u32>,
}

fn or_none(value: Option<impl Display>) -> String {
    value.map_or_else(|| "None".into(), |value| value.to_string())
}

impl Names {
    fn of(workload: &Workload, layout: &Layout) -> Self {
        let num_experts = workload.model.num_experts.filter(|experts| *experts > 0);
        let ulysses_size = ContextAlgorithm::of(&workload.arguments).ulysses_size(layout.cp);
        Self {
            tp: layout.tp,
            dp: layout.dp,
            pp: layout.pp,
            cp: layout.cp,
            mbs: Some(layout.mbs).filter(|size| *size > 0),
            ep: num_experts.map(|_| layout.ep),
            num_experts,
            use_ascend_mc2: workload.arguments.has(flag::USE_ASCEND_MC2),
            seq_length: workload.model.seq_length,
            ulysses_size: Some(ulysses_size).filter(|size| *size > 1),
            vpp: Some(layout.vpp).filter(|chunks| *chunks > 1),
        }
    }

    fn folder(&self) -> String {
        let Self { tp, dp, pp, cp, .. } = self;
        let [mbs, ep, seq] = [self.mbs, self.ep, self.seq_length].map(or_none);
        let experts = self.num_experts.map(|count| format!("_{ep}ep_{count}experts")).unwrap_or_default();
        let mc2 = if self.use_ascend_mc2 { "_mc2" } else { "" };
        format!("auto_settings_profiling_{tp}tp_{dp}dp_{pp}pp_{cp}cp_{mbs}mbs{experts}{mc2}_{seq}seq")
    }

    fn file(&self, node: u32) -> String {
        let Self { tp, dp, pp, cp, .. } = self;
        let [up, mbs, vp, ep] = [self.ulysses_size, self.mbs, self.vpp, self.ep].map(or_none);
        format!("PP{pp}_TP{tp}_DP{dp}_CP{cp}_UP{up}_MBS{mbs}_VP{vp}_EP{ep}_node{node}_MODULE.json")
    }
}

/// The folder that MindSpeed would run a job in.
pub fn folder_name(workload: &Workload, layout: &Layout) -> String {
    Names::of(workload, layout).folder()
}

/// With `memory_only` there are no times, which MindSpeed reads as infinite ones.
pub fn export(run: &Run, memory_only: bool) -> Result<Export> {
    let names = Names::of(&workload_of(run), &run.layout());
    let mut files = Vec::new();
    let mut warnings = Vec::new();
    for (value, what) in [(names.mbs, "micro-batch size"), (names.seq_length, "sequence length")] {
        if value.is_none() {
            warnings.push(format!("the {what} is unknown, and is written as None in the names"));
        }
    }
    let fused = &run.representative_rank().job.fused_communication;
    if !fused.is_empty() {
        warnings.push(format!(
            "comm_operators lacks the communication fused into kernels ({})",
            fused.join(", ")
        ));
    }
    for (node, rank) in first_ranks(run) {
        let name = names.file(node);
        if rank.header.local_rank.is_some_and(|local| local > 0) {
            warnings.push(format!(
                "{name}: local rank 0 was not captured, so rank {} stands in",
                rank.header.rank
            ));
        }
        let content = if let Some((failed, failure)) = run.out_of_memory() {
            warnings.push(format!(
                "{name}: the run ran out of memory, which MindSpeed reads from the missing keys"
            ));
            json!({"out_of_memory": {"rank": failed, "module": failure.module}})
        } else {
            let mut content = ModuleFile { memory_only, ..ModuleFile::default() };
            content.fill(run, rank);
            if !content.missing.is_empty() {
                let keys = content.missing.join(", ");
                warnings.push(format!("{name}: not measured, so MindSpeed will read infinity: {keys}"));
            }
            Value::Object(content.keys)
        };
        files.push((name, serde_json::to_string_pretty(&content)? + "\n"));
    }
    Ok(Export { folder: names.folder(), files, warnings })
}

/// The lowest captured rank of each node.
fn first_ranks(run: &Run) -> BTreeMap<u32, &RankProfile> {
    let mut hosts = BTreeMap::new();
    let mut firsts = BTreeMap::new();
    for rank in &run.ranks {
        let header = &rank.header;
        let hosts_seen = hosts.len() as u32;
        let by_host = *hosts.entry(&header.host).or_insert(hosts_seen);
        let by_place = header.local_world_size.and_then(|width| header.rank.checked_div(width));
        firsts.entry(header.node_rank.or(by_place).unwrap_or(by_host)).or_insert(rank);
    }
    firsts
}

#[derive(Default)]
struct ModuleFile {
    keys: Map<String, Value>,
    missing: Vec<String>,
    memory_only: bool,
}

impl ModuleFile {
    fn fill(&mut self, run: &Run, rank: &RankProfile) {
        for (key, kinds) in MODULES {
            // What this rank's stage lacks comes from the stage that has it.
            let holders = std::iter::once(rank).chain(&run.ranks);
            let holders = holders.filter(|holder| key != "embedding" || holder.job.stage == 0);
            let figures = holders.into_iter().find_map(|holder| module_of(holder, key, kinds));
            let figures = figures.map(|module| self.module(key, module));
            self.put(key, figures);
        }
        let steps = rank.settled_steps(Some(StepKind::Timed));
        let seconds: f64 = steps.iter().map(|step| step.duration_ns as f64 / 1e9).sum();
        self.put_time("step_time", (!steps.is_empty()).then(|| seconds / steps.len() as f64));
        self.put_pass("forward", rank, |module| &module.forward, 0.0);
        // MindSpeed times the backward pass with its recomputation.
        self.put_pass(
            "backward",
            rank,
            |module| &module.backward,
            rank.blocks().filter_map(recompute_ns).sum(),
        );
        self.put("comm_operators", module_of(rank, "0", LAYERS).map(|layer| operators(rank, layer)));
    }

    fn put_time(&mut self, key: &str, value: Option<f64>) {
        if !self.memory_only {
            self.put(key, value);
        }
    }

    /// The time and memory of one micro-batch through the rank's chunks.
    fn put_pass(
        &mut self,
        name: &str,
        rank: &RankProfile,
        pass: fn(&ModuleProfile) -> &PassProfile,
        further_ns: f64,
    ) {
        let ns = through_stage(rank, |module| Some(pass(module).ns?.median));
        self.put_time(&format!("{name}_step_time"), ns.map(|ns| (ns + further_ns) / NS_PER_MS));
        let bytes = through_stage(rank, |module| Some(pass(module).change_bytes?.median));
        self.put(&format!("{name}_step_mem"), bytes.map(|bytes| bytes / GIB));
    }

    fn put(&mut self, key: &str, value: Option<impl Into<Value>>) {
        match value {
            Some(value) => drop(self.keys.insert(key.to_owned(), value.into())),
            None => self.missing.push(key.to_owned()),
        }
    }

    fn module(&mut self, key: &str, module: &ModuleProfile) -> Map<String, Value> {
        let mut figures = Self { memory_only: self.memory_only, ..Self::default() };
        let keeping = module.keeping_pass();
        figures.put_time("time", module.forward.ns.map(|ns| ns.median / NS_PER_MS));
        figures.put("memory", keeping.change_bytes.map(|bytes| bytes.median / GIB));
        figures.put("max_memory", keeping.peak_bytes.map(|bytes| bytes.median / GIB));
        self.missing.extend(figures.missing.iter().map(|figure| format!("{key}.{figure}")));
        figures.keys
    }
}

/// The module that has the key's name, else the first layer, or the largest of its kind.
fn module_of<'r>(rank: &'r RankProfile, key: &str, kinds: &[ModuleKind]) -> Option<&'r ModuleProfile> {
    let mut modules =
        rank.modules.iter().filter(|module| kinds.contains(&module.kind()) && module.forward.calls > 0);
    if kinds == LAYERS {
        return modules.next();
    }
    modules
        .max_by_key(|module| (module.info.path.rsplit('.').next() == Some(key), module.info.parameter_bytes))
}

/// One micro-batch through all of a rank's chunks, or through its blocks where no whole chunk has the figure.
fn through_stage(rank: &RankProfile, figure: impl Fn(&ModuleProfile) -> Option<f64>) -> Option<f64> {
    let whole = rank.of_kind(ModuleKind::Root).filter_map(&figure).reduce(|a, b| a + b);
    let parts =
        rank.modules.iter().filter(|module| !matches!(module.kind(), ModuleKind::Root | ModuleKind::Other));
    whole.or_else(|| parts.filter_map(&figure).reduce(|a, b| a + b))
}

fn recompute_ns(module: &ModuleProfile) -> Option<f64> {
    let repeats = if module.is_recomputed_whole() { module.recompute.calls } else { 0 };
    let share = repeats as f64 / module.forward.calls.max(1) as f64;
    module.recompute.ns.filter(|_| module.kind().is_layer()).map(|ns| ns.median * share)
}

/// The collectives of one call of a layer, by its part and pass.
fn operators(rank: &RankProfile, layer: &ModuleProfile) -> Map<String, Value> {
    let mut lists = Map::new();
    for (key, part, pass) in [
        ("attention", "attention", Pass::Forward),
        ("attention_grad", "attention", Pass::Backward),
        ("moe/mlp", "mlp", Pass::Forward),
        ("moe/mlp_grad", "mlp", Pass::Backward),
    ] {
        lists.insert(
            key.to_owned(),
            collectives_of_one_pass(rank, layer, part, pass).into_iter().map(operator).collect(),
        );
    }
    lists
}

fn collectives_of_one_pass<'r>(
    rank: &'r RankProfile,
    layer: &ModuleProfile,
    part: &str,
    pass: Pass,
) -> Vec<&'r Collective> {
    let passes = if pass == Pass::Forward { layer.forward.calls } else { layer.backward.calls };
    let per_pass = |calls: usize| (calls as f64 / passes.max(1) as f64).round() as usize;
    let is_inside = |call: &Collective| {
        call.module == Some(layer.info.id) && call.pass == Some(pass) && call.part.as_deref() == Some(part)
    };
    let mut seen: Vec<_> = rank.communication.iter().filter(|seen| is_inside(&seen.example)).collect();
    seen.sort_by_key(|seen| seen.example.start_ns);
    let mut listed: Vec<&Collective> = Vec::new();
    for each in &seen {
        // Sizes follow the routing in a mixture of experts, so calls are counted by kind and group alone.
        let is_alike =
            |other: &Collective| other.kind == each.example.kind && other.group == each.example.group;
        let alike_calls = seen.iter().filter(|other| is_alike(&other.example)).map(|other| other.calls).sum();
        let still_to_list =
            per_pass(alike_calls).saturating_sub(listed.iter().filter(|call| is_alike(call)).count());
        listed.extend(std::iter::repeat_n(&each.example, per_pass(each.calls).max(1).min(still_to_list)));
    }
    listed
}

fn operator(call: &Collective) -> Value {
    let (input, output) = (call.input_shapes.first(), call.output_shapes.first());
    let shape = |tensor: Option<&TensorShape>| tensor.map(|tensor| tensor.shape.clone()).unwrap_or_default();
    let kind = match call.kind.as_str() {
        "all_reduce" => "allReduce",
        "all_gather" => "allGather",
        "reduce_scatter" => "reduceScatter",
        "all_to_all" => "alltoall",
        other => other,
    };
    json!({
        "type": kind,
        "input_shapes": shape(input.or(output)),
        "output_shapes": shape(output.or(input)),
        "world_size": call.group_size,
        "async": call.asynchronous,
        "dtype": input.or(output).map(|tensor| format!("torch.{}", tensor.dtype.trim_start_matches("torch."))),
    })
}

#[cfg(test)]
mod tests {
    use profile_agent_core::job::{Cluster, Layout, Workload};
    use profile_agent_planner::cost::schedule::chunks_in_flight;

    use super::*;

    fn cases(kind: &str) -> Vec<Value> {
        let all: Value =
            serde_json::from_str(include_str!("../tests/fixtures/mindspeed-cases.json")).unwrap();
        all[kind].as_array().unwrap().clone()
    }

    #[test]
    fn files_have_the_names_that_mindspeed_looks_for() {
        for case in cases("module_files") {
            let names: Names = serde_json::from_value(case.clone()).unwrap();
            let file = names.file(case["node_rank"].as_u64().unwrap() as u32);
            assert_eq!(format!("{}/{file}", names.folder()), case["path"]);
        }
        let fused = Names { use_ascend_mc2: true, seq_length: Some(8), ..Names::default() };
        assert!(fused.folder().ends_with("mbs_mc2_8seq"));
    }

    #[test]
    fn micro_batches_are_counted_as_mindspeed_counts_them() {
        for case in cases("micro_batches") {
            let size = |name: &str| case[name].as_u64().map(|size| size as u32);
            let [layers, pp, dp, mbs, batch] =
                ["num_layers", "pp", "dp", "mbs", "gbs"].map(|name| size(name).unwrap());
            let vpp = size("layers_per_virtual_stage").map_or(1, |chunk| layers / pp / chunk);
            let workload = Workload {
                model: Default::default(),
                cluster: Cluster { devices: pp * dp, devices_per_node: 8 },
                global_batch_size: batch,
                arguments: Default::default(),
            };
            let count = workload.micro_batches(&Layout { pp, dp, mbs, vpp, ..Layout::default() });
            assert_eq!(Some(count), size("micro_batches"), "{case}");
            assert_eq!(Some(chunks_in_flight(0, pp, vpp, count)), size("held_at_once"), "{case}");
        }
    }
}

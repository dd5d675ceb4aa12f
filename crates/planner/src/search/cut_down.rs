//! Small runs that stand for a job on more devices than are at hand.

use std::fmt::Display;

use profile_agent_core::job::{Cluster, Illegal, Layout, ModelSizes, Recompute, Workload};
use profile_agent_core::profile::Run;
use profile_agent_core::trainers::{Arguments, ContextAlgorithm, Flag, Relation, flag, settle};

use crate::cost::{self, Evidence};

/// One of each kind where dense layers precede experts, and else a first layer and a later one.
const LAYERS: u32 = 2;
/// Enough for gradients to accumulate.
const MICRO_BATCHES: u32 = 2;

/// MindSpeed's fixed runs: a multiple of its base `tp`, then `cp`, `pp` and `ep`.
const MINDSPEED_RUNS: [[u32; 4]; 8] = [
    [1, 1, 1, 4],
    [2, 1, 1, 2],
    [1, 1, 2, 2],
    [1, 4, 1, 4],
    [1, 2, 1, 2],
    [2, 2, 1, 2],
    [1, 1, 1, 1],
    [1, 1, 2, 1],
];

/// A job and the layout to run it in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SmallRun {
    pub job: Workload,
    pub layout: Layout,
}

/// The run within `room` whose devices see the tensor shapes that `layout` gives `job`'s.
///
/// The pipeline and most layers go. Where that is not enough, `cp` shrinks with the sequence, `tp` with
/// all that it shards, and `ep` with the experts. The hidden size and the head width stay.
/// `cuts_vocabulary` says whether the job's tokens allow a smaller one under a given `tp`.
pub fn cut_down(
    job: &Workload,
    layout: &Layout,
    room: Cluster,
    cuts_vocabulary: impl Fn(u32) -> bool,
) -> Result<SmallRun, Illegal> {
    let mut run = SmallRun { job: job.clone(), layout: layout.clone() };
    if job.cluster.devices <= room.devices {
        return Ok(run);
    }
    while run.layout.tp * run.layout.cp > room.devices {
        // Two devices of each kind keep that kind's collectives in the run.
        let Layout { tp, cp, .. } = run.layout;
        if cp >= 4 || tp == 1 || (tp <= 2 && cp > 2) { run.shrink_context() } else { run.shrink_tensor() }
    }
    let tensor_factor = layout.tp / run.layout.tp;
    if cuts_vocabulary(run.layout.tp) {
        divide(&mut run.job.model.vocab_size, tensor_factor);
    }
    let stage_layers = job.model.num_layers.unwrap_or(LAYERS) / layout.pp;
    run.keep_layers(LAYERS.min(stage_layers).max(1 + u32::from(mixes_layers(job))), 1);
    run.fill(room);
    while !run.job.cluster.devices.is_multiple_of(run.job.expert_tp(&run.layout) * run.layout.ep)
        && run.layout.ep > 1
    {
        run.shrink_experts(smallest_factor(run.layout.ep));
    }
    let micro_batches = job.micro_batches(layout).clamp(1, MICRO_BATCHES);
    run.job.global_batch_size = run.layout.dp * run.layout.mbs * micro_batches;
    settle(&run.job, &run.layout)?;
    Ok(run)
}

/// The runs that MindSpeed's auto settings would make on `room`, less those that cannot start.
pub fn mindspeed_runs(job: &Workload, room: Cluster, searches_context: bool) -> Vec<SmallRun> {
    let mut runs: Vec<SmallRun> = Vec::new();
    for [multiple, cp, pp, ep] in MINDSPEED_RUNS {
        let tp = (room.devices / 4).clamp(1, 4) * multiple;
        let ep = if job.model.num_experts.is_some() { ep } else { 1 };
        let layout = Layout {
            tp,
            sp: tp > 1,
            cp,
            ep,
            dist_opt: true,
            recompute: Recompute::Full,
            ..Layout::default()
        };
        let mut run = SmallRun { job: job.clone(), layout };
        let model = &mut run.job.model;
        model.num_experts = model.num_experts.map(|experts| experts.min(128));
        model.seq_length =
            model.seq_length.map(|n| if searches_context { n.max(8192) } else { n.min(32768) });
        let tokens = model.seq_length.unwrap_or(0) / cp;
        run.keep_layers(pp, pp);
        run.fill(room);
        run.job.global_batch_size = run.layout.dp * pp;
        let is_wanted = tokens > 2048 && (cp == 1 || searches_context) && !runs.contains(&run);
        if is_wanted && run.job.cluster.devices <= room.devices && settle(&run.job, &run.layout).is_ok() {
            runs.push(run);
        }
    }
    runs
}

/// One of Tinker's configurations: a few layers on just the devices that one replica takes.
pub fn tinker_run(job: &Workload, shape: Layout, devices_per_node: u32) -> Result<SmallRun, Illegal> {
    let devices = shape.tp * shape.ep;
    let mut run = SmallRun { job: job.clone(), layout: shape };
    run.keep_layers(1 + u32::from(mixes_layers(job)), 1);
    run.fill(Cluster { devices, devices_per_node });
    run.job.global_batch_size = run.layout.dp * run.layout.mbs;
    settle(&run.job, &run.layout)?;
    Ok(run)
}

impl SmallRun {
    /// Whether another run is this one. A size that only one of them states does not count.
    pub fn is_like(&self, job: &Workload, layout: &Layout) -> bool {
        let size = |job: &Workload| (job.cluster.devices, job.global_batch_size, job.model.num_layers);
        size(job) == size(&self.job)
            && job.usual_form(layout) == self.job.usual_form(&self.layout)
            && job.model.relation_to(&self.job.model) >= Relation::SameBlocks
    }

    fn shrink_context(&mut self) {
        let factor = smallest_factor(self.layout.cp);
        self.layout.cp /= factor;
        divide(&mut self.job.model.seq_length, factor);
        let algorithm = ContextAlgorithm::of(&self.job.arguments);
        if matches!(algorithm, ContextAlgorithm::Hybrid(inner) if inner >= self.layout.cp) {
            self.replace_switch(flag::CONTEXT_PARALLEL_ALGO, "megatron_cp_algo");
            self.replace_switch(flag::CP_COMM_TYPE, "p2p");
        }
    }

    fn shrink_tensor(&mut self) {
        let factor = smallest_factor(self.layout.tp);
        let experts_are_sharded = self.job.expert_tp(&self.layout) == self.layout.tp;
        let extends_experts = self.job.arguments.has(flag::MOE_TP_EXTEND_EP);
        self.layout.tp /= factor;
        self.layout.sp &= self.layout.tp > 1;
        if experts_are_sharded {
            self.layout.etp = self.layout.etp.and(Some(self.layout.tp));
        }
        let model = &mut self.job.model;
        // The trainer derives these from sizes that are about to change.
        let head_width =
            model.hidden_size.zip(model.num_attention_heads).map(|(all, heads)| all / heads.max(1));
        model.kv_channels = model.kv_channels.or(head_width);
        model.ffn_hidden_size = model.ffn_hidden_size.or(usual_ffn(model));
        for size in [
            &mut model.num_attention_heads,
            &mut model.num_query_groups,
            &mut model.ffn_hidden_size,
            &mut model.moe_shared_ffn_hidden_size,
        ] {
            divide(size, factor);
        }
        if extends_experts {
            self.drop_experts(factor);
        } else if experts_are_sharded {
            divide(&mut model.moe_ffn_hidden_size, factor);
            self.replace_switch(flag::EXPERT_TENSOR_PARALLEL_SIZE, self.layout.tp);
        }
    }

    fn shrink_experts(&mut self, factor: u32) {
        self.layout.ep /= factor;
        self.drop_experts(factor);
    }

    fn drop_experts(&mut self, factor: u32) {
        let model = &mut self.job.model;
        divide(&mut model.num_experts, factor);
        let chosen = model.moe_router_topk.unwrap_or(2);
        if model.num_experts.is_some_and(|experts| experts < chosen) {
            model.moe_router_topk = model.num_experts;
        }
    }

    fn keep_layers(&mut self, layers: u32, pp: u32) {
        let recompute = match self.layout.recompute {
            Recompute::Layers(_) if layers > pp => Recompute::Layers(1),
            Recompute::Layers(_) => Recompute::Full,
            other => other,
        };
        self.layout = Layout { pp, vpp: 1, recompute, num_layer_list: Vec::new(), ..self.layout.clone() };
        self.job.model.num_layers = Some(layers);
        let dense = u32::from(layers > pp);
        if starts_dense(&self.job.arguments) {
            self.replace_switch(flag::FIRST_K_DENSE_REPLACE, dense);
        }
        if alternates_layers(&self.job.arguments) {
            self.replace_switch(flag::MOE_LAYER_FREQ, 1 + dense);
        }
    }

    /// Uses as many of the devices as whole replicas and equal nodes can.
    fn fill(&mut self, room: Cluster) {
        let replica = self.layout.tp * self.layout.cp * self.layout.pp;
        let is_even = |devices: &u32| {
            *devices <= room.devices_per_node || devices.is_multiple_of(room.devices_per_node)
        };
        let devices =
            (1..=room.devices / replica).rev().map(|dp| dp * replica).find(is_even).unwrap_or(replica);
        self.job.cluster = Cluster { devices, devices_per_node: room.devices_per_node.min(devices) };
        self.layout.dp = devices / replica;
    }

    /// Changes a flag's value where the job has that flag.
    fn replace_switch(&mut self, flag: Flag, value: impl Display) {
        if self.job.arguments.has(flag) {
            self.job.arguments.set(flag, value);
        }
    }
}

fn mixes_layers(job: &Workload) -> bool {
    job.model.num_experts.is_some() && (starts_dense(&job.arguments) || alternates_layers(&job.arguments))
}

fn starts_dense(arguments: &Arguments) -> bool {
    arguments.number(flag::FIRST_K_DENSE_REPLACE).is_some_and(|layers| layers > 0.0)
}

fn alternates_layers(arguments: &Arguments) -> bool {
    arguments.value(flag::MOE_LAYER_FREQ).is_some_and(|value| !matches!(value, "1" | "-1"))
}

/// Megatron's default.
fn usual_ffn(model: &ModelSizes) -> Option<u32> {
    let wide = model.hidden_size?.checked_mul(4)?;
    Some(if model.swiglu == Some(true) { wide / 3 * 2 / 64 * 64 } else { wide })
}

fn divide(size: &mut Option<u32>, factor: u32) {
    *size = size.map(|size| size.div_ceil(factor));
}

fn smallest_factor(number: u32) -> u32 {
    (2..number).find(|factor| number.is_multiple_of(*factor)).unwrap_or(number)
}

/// Whether some of `runs` are cut down from `planned`, and none is of another model.
pub fn are_cut_down(runs: &[Run], planned: &ModelSizes) -> bool {
    let is_smaller = |run: &Run| run.model().num_layers < planned.num_layers;
    let is_scaled = |run: &Run| run.model().relation_to(planned) == Relation::Scaled;
    runs.iter()
        .all(|run| run.model().hidden_size.is_some() && run.model().relation_to(planned) >= Relation::Scaled)
        && runs
            .iter()
            .any(|run| is_smaller(run) || (is_scaled(run) && run.model().num_layers <= Some(LAYERS)))
}

/// What whole and cut-down `runs`, oldest first, teach about `planned`. A scaled run counts as a whole
/// only, since its blocks communicate over fewer devices than they would.
pub fn evidence_about(planned: &ModelSizes, runs: &[Run]) -> Evidence {
    let is_alike = |run: &&Run| run.model().relation_to(planned) >= Relation::SameBlocks;
    let alike = cost::evidence(&runs.iter().filter(is_alike).cloned().collect::<Vec<_>>());
    Evidence { profile: alike.profile, profiled: alike.profiled, ..cost::evidence(runs) }
}

//! The small runs that MindSpeed's auto settings and Tinker make, whatever the layout that is wanted.

use profile_agent_core::job::{Cluster, Illegal, Layout, Recompute, Workload};
use profile_agent_core::trainers::settle;

use super::small_run::SmallRun;
use crate::cost::BlockShape;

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
/// MindSpeed profiles no more experts than this.
const MOST_EXPERTS: u32 = 128;
/// MindSpeed lengthens the sequence to this where it searches `cp`.
const SHORTEST_SEQUENCE_WITH_CONTEXT: u32 = 8192;
/// MindSpeed shortens the sequence to this where it does not search `cp`.
const LONGEST_SEQUENCE_WITHOUT_CONTEXT: u32 = 32768;
/// MindSpeed makes a run only if a device gets more tokens of a sequence than this.
const TOO_FEW_TOKENS: u32 = 2048;

/// The runs that MindSpeed's auto settings would make on `room`, less those that cannot start.
pub fn mindspeed_runs(job: &Workload, room: Cluster, searches_context: bool) -> Vec<SmallRun> {
    let mut job = job.clone();
    let model = &mut job.model;
    model.num_experts = model.num_experts.map(|experts| experts.min(MOST_EXPERTS));
    model.seq_length = model.seq_length.map(|length| profiled_length(length, searches_context));
    let base_tp = (room.devices / 4).clamp(1, 4);

    let mut runs: Vec<SmallRun> = Vec::new();
    for [multiple, cp, pp, ep] in MINDSPEED_RUNS {
        let tokens = job.model.seq_length.unwrap_or(0) / cp;
        if tokens <= TOO_FEW_TOKENS || (cp > 1 && !searches_context) {
            continue;
        }

        let tp = base_tp * multiple;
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
        run.keep_layers(pp, pp);
        run.fill(room);
        run.job.global_batch_size = run.layout.dp * pp;

        let can_start = run.job.cluster.devices <= room.devices && settle(&run.job, &run.layout).is_ok();
        if can_start && !runs.contains(&run) {
            runs.push(run);
        }
    }
    runs
}

fn profiled_length(length: u32, searches_context: bool) -> u32 {
    if searches_context {
        length.max(SHORTEST_SEQUENCE_WITH_CONTEXT)
    } else {
        length.min(LONGEST_SEQUENCE_WITHOUT_CONTEXT)
    }
}

/// One of Tinker's configurations: a few layers on just the devices that one replica takes.
///
/// A shape that the trainer would run as another, such as `sp` at `tp` 1, is refused: it would only repeat that one.
pub fn tinker_run(job: &Workload, shape: Layout, devices_per_node: u32) -> Result<SmallRun, Illegal> {
    let devices = shape.tp.saturating_mul(shape.ep);
    let mut run = SmallRun { job: job.clone(), layout: shape };
    run.keep_layers(run.kinds_of_layer(), 1);
    run.fill(Cluster { devices, devices_per_node });
    run.job.global_batch_size = run.layout.dp * run.layout.mbs;

    let settled = settle(&run.job, &run.layout)?;
    if BlockShape::of(&settled.layout) != BlockShape::of(&run.layout) {
        return Err(Illegal(format!("the trainer would run it as {}", settled.layout.flags())));
    }
    Ok(run)
}

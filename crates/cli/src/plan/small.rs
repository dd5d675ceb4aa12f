//! The next run, where only a part of the cluster is at hand.

use std::fmt;

use anyhow::Result;
use profile_agent_core::job::{Cluster, Illegal, Layout, ModelSizes, Workload};
use profile_agent_planner::search::cut_down::{SmallRun, cut_down};
use profile_agent_planner::search::{Advice, Excluded, Space};
use profile_agent_script::{ApplyOptions, layout_flags, size_flags};
use serde::Serialize;

use super::{Planner, Problem};

/// Many layouts cut down to the same run. Each round looks past those that the last one found.
const ROUNDS: usize = 4;

/// A cut-down run, as `next` shows it.
#[derive(Serialize)]
pub struct CutDown {
    #[serde(flatten)]
    layout: Layout,
    devices: u32,
    global_batch_size: u32,
    model: ModelSizes,
    /// In place of the job's own.
    trainer_flags: Vec<String>,
}

impl CutDown {
    pub fn new(problem: &Problem, SmallRun { job, layout }: SmallRun) -> Result<Self> {
        let options =
            ApplyOptions { global_batch_size: Some(job.global_batch_size), ..ApplyOptions::default() };
        let mut trainer_flags = size_flags(problem.script.as_ref(), &problem.workload.model, &job);
        trainer_flags.extend(layout_flags(&layout, job.model.num_layers, &options)?);
        let Workload { model, cluster, global_batch_size, .. } = job;
        Ok(Self { layout, devices: cluster.devices, global_batch_size, model, trainer_flags })
    }
}

impl fmt::Display for CutDown {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Cut down to {} devices: {}", self.devices, self.trainer_flags.join(" "))
    }
}

impl Problem {
    /// `devices` of this job's cluster, in whole nodes where they are more than one.
    pub fn room(&self, devices: u32) -> Cluster {
        let width = self.workload.cluster.devices_per_node.min(devices);
        Cluster { devices: devices / width * width, devices_per_node: width }
    }

    /// The run within `room` that stands for `layout`.
    pub fn cut_down(&self, layout: &Layout, room: Cluster) -> Result<SmallRun, Illegal> {
        let cuts_vocabulary = |tp| self.script.as_ref().is_some_and(|script| script.can_cut_vocabulary(tp));
        cut_down(&self.workload, layout, room, cuts_vocabulary)
    }
}

impl Planner {
    /// [`Self::next`] among the layouts whose run within `room` is `wanted`, with that run.
    pub fn next_within(
        &self,
        space: &Space,
        room: Cluster,
        failed: &[Layout],
        mut wanted: impl FnMut(&SmallRun) -> bool,
    ) -> Result<(Advice, Option<SmallRun>)> {
        let (mut covered, mut rounds) = (Vec::new(), 0);
        let mut run_for = |layout: &Layout| self.problem.cut_down(layout, room).ok().filter(&mut wanted);
        loop {
            let advice = self.next_except(space, Excluded { failed, covered: &covered })?;
            let run = advice.next.as_ref().and_then(|next| run_for(&next.estimate.layout));
            rounds += 1;
            if run.is_some() {
                return Ok((advice, run));
            }
            if advice.next.is_none() || rounds == ROUNDS {
                return Ok((Advice { next: None, ..advice }, None));
            }
            let layouts = advice.candidates.into_iter().map(|estimate| estimate.layout);
            covered = layouts.filter(|layout| run_for(layout).is_none()).collect();
        }
    }

    /// Whether the evidence has this run already.
    pub fn has_run(&self, run: &SmallRun) -> bool {
        // A script's own layout may be among them only because it is taken to fit.
        let mut made =
            self.problem.evidence.runs.iter().filter(|known| known.step_ns.is_some() || known.out_of_memory);
        made.any(|known| run.is_like(&known.workload, &known.layout))
    }
}

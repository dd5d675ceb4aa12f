//! A plain loop as it is planned for: its batch, its sharding, its memory limit, and the runs that failed.

use profile_agent_core::capture::Sharding;
use profile_agent_core::job::{Dimension, Layout};
use profile_agent_core::profile::Run;

use super::shardings;
use crate::cost::blocks::LoopSetting;
use crate::problem::Sources;

pub(super) struct LoopJob<'a> {
    pub base: Layout,
    /// The job's own, on the ranks that it is planned for.
    pub sharding: Option<Sharding>,
    pub limit_bytes: f64,
    /// Where it is known it stays. Otherwise the number of micro-batches stays.
    pub global_batch: Option<u32>,
    pub micro_batches: u32,
    pub tokens_per_sample: Option<u32>,
    /// Oldest first.
    pub failed: Vec<&'a Run>,
}

impl<'a> LoopJob<'a> {
    pub fn new(sources: &Sources, newest: &Run, alike: &[&'a Run], ranks: u32) -> Self {
        let captured = newest.layout();
        Self {
            sharding: newest.sharding().map(|own| shardings::on_ranks(own, captured.dp, ranks)),
            base: Layout { dp: ranks, ..captured },
            limit_bytes: sources.memory_limit_bytes(),
            global_batch: sources
                .stated
                .global_batch_size
                .or(newest.representative_rank().job.global_batch_size),
            micro_batches: alike
                .iter()
                .rev()
                .find_map(|run| run.representative_rank().micro_batches)
                .unwrap_or(1),
            tokens_per_sample: newest.model().seq_length,
            failed: failures(alike),
        }
    }

    /// The sharding that needs least memory, where that is not the job's own.
    pub fn leanest_sharding(&self) -> Option<Sharding> {
        let own = self.sharding.as_ref().filter(|own| !own.has_several_groups)?;
        let leanest =
            Sharding { shard_size: self.base.dp, reshards: own.reshards || !own.is_one_unit, ..own.clone() };
        (leanest != *own).then_some(leanest)
    }

    pub fn other_shardings(&self, devices_per_node: u32) -> Vec<Sharding> {
        let own = self.sharding.as_ref().filter(|own| !own.has_several_groups);
        own.map(|own| shardings::others(own, self.base.dp, devices_per_node)).unwrap_or_default()
    }

    pub fn layout(&self, setting: LoopSetting) -> Layout {
        let mut layout = Layout { mbs: setting.mbs, ..self.base.clone() };
        layout.set(Dimension::Recompute, setting.recompute.into());
        layout
    }

    /// `None` where the global batch cannot be cut into micro-batches of this size.
    pub fn micro_batches(&self, mbs: u32) -> Option<u32> {
        let Some(global) = self.global_batch else { return Some(self.micro_batches) };
        let across_ranks = mbs.checked_mul(self.base.dp)?;
        let count = global.checked_div(across_ranks).filter(|_| global % across_ranks == 0)?;
        let suits_schedule = self.base.vpp <= 1 || count % self.base.pp.max(1) == 0;
        (count > 0 && suits_schedule).then_some(count)
    }

    /// Whether this setting, or one that needs no more memory, ran out of it.
    pub fn has_failed(&self, setting: LoopSetting, sharding: Option<&Sharding>) -> bool {
        self.failed.iter().any(|run| {
            let failed = LoopSetting::of(&run.layout());
            let is_no_larger = failed.mbs <= setting.mbs && (failed.recompute || !setting.recompute);
            is_no_larger && shardings::needs_no_more(run.sharding(), sharding)
        })
    }
}

/// The runs that ran out of memory, unless a later one of their setting did not.
fn failures<'a>(runs: &[&'a Run]) -> Vec<&'a Run> {
    let setting = |run: &'a Run| (LoopSetting::of(&run.layout()), run.sharding());
    let mut failed = Vec::new();
    for &run in runs.iter().filter(|run| run.layout().known_mbs().is_some()) {
        if run.out_of_memory().is_some() {
            failed.push(run);
        } else if !run.representative_rank().steps.is_empty() {
            failed.retain(|earlier| setting(earlier) != setting(run));
        }
    }
    failed
}

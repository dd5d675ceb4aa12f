//! What a plain loop's captures predict at one number of ranks, under one sharding.

use profile_agent_core::capture::Sharding;
use profile_agent_core::profile::Run;

use crate::cost::blocks::{BlockModel, LoopSetting, ShardChange, StepCost};
use crate::cost::{Basis, Ground, ShardCluster, ShardTraffic, ground_of};

/// However much traffic the formulas give a captured micro-batch, this share of its time is compute.
const LEAST_COMPUTE_SHARE: f64 = 0.25;

/// Rehearsals count for memory, and only real runs for time.
pub(super) struct LoopModel {
    /// `None` for a job that is not under FSDP.
    pub sharding: Option<Sharding>,
    memory: Fitted,
    time: Option<Fitted>,
}

struct Fitted {
    model: BlockModel,
    /// `None` where the runs had the wanted ranks and sharding.
    translation: Option<Translation>,
}

struct Translation {
    change: ShardChange,
    captured: ShardTraffic,
    wanted: ShardTraffic,
}

impl LoopModel {
    /// `None` where no run finished a step.
    pub fn fit(runs: &[&Run], sharding: Option<Sharding>, cluster: &ShardCluster<'_>) -> Option<Self> {
        let (rehearsals, real): (Vec<&Run>, Vec<&Run>) =
            runs.iter().partition(|run| ground_of(run) != Ground::Trial);
        let time = Fitted::nearest(&real, sharding.as_ref(), cluster);
        // A later run of a setting displaces an earlier one, and a real run is to displace a rehearsal.
        let memory = Fitted::nearest(&[rehearsals, real].concat(), sharding.as_ref(), cluster)?;
        Some(Self { sharding, memory, time })
    }

    pub fn has_layers(&self) -> bool {
        self.memory.model.has_layers()
    }

    /// The settings of the runs that tell its memory, under whichever sharding.
    pub fn known_settings(&self) -> Vec<LoopSetting> {
        self.memory.model.measured()
    }

    pub fn timed_settings(&self) -> Vec<LoopSetting> {
        self.time.as_ref().map(|time| time.model.measured()).unwrap_or_default()
    }

    pub fn memory(&self, setting: LoopSetting, micro_batches: u32) -> StepCost {
        self.memory.predict(setting, micro_batches)
    }

    pub fn time(&self, setting: LoopSetting, micro_batches: u32) -> Option<StepCost> {
        Some(self.time.as_ref()?.predict(setting, micro_batches))
    }
}

impl Fitted {
    /// Fits the runs of one sharding, since the error of a translation would tilt a line through runs of several.
    fn nearest(runs: &[&Run], wanted: Option<&Sharding>, cluster: &ShardCluster<'_>) -> Option<Self> {
        let Some(wanted) = wanted else {
            return Some(Self { model: BlockModel::fit(runs)?, translation: None });
        };
        let distance = |run: &Run| {
            let own = run.sharding()?;
            let ranks_apart = run.layout().dp.abs_diff(cluster.ranks);
            Some((own.reshards != wanted.reshards, own.shard_size.abs_diff(wanted.shard_size), ranks_apart))
        };
        let has_finished =
            |run: &&&Run| run.out_of_memory().is_none() && !run.representative_rank().steps.is_empty();
        let nearest = runs.iter().rev().filter(has_finished).min_by_key(|run| distance(run))?;
        let (captured, ranks) = (nearest.sharding()?, nearest.layout().dp);
        let is_alike = |run: &&Run| run.sharding() == Some(captured) && run.layout().dp == ranks;
        let model = BlockModel::fit(&runs.iter().copied().filter(is_alike).collect::<Vec<_>>())?;

        let rank = nearest.representative_rank();
        let as_captured = ShardCluster { ranks, devices_per_node: nearest.devices_per_node(), ..*cluster };
        let translation = (captured != wanted || ranks != cluster.ranks).then(|| Translation {
            change: ShardChange::between(captured, wanted),
            captured: ShardTraffic::of(rank, captured, &as_captured),
            wanted: ShardTraffic::of(rank, wanted, cluster),
        });
        Some(Self { model, translation })
    }

    fn predict(&self, setting: LoopSetting, micro_batches: u32) -> StepCost {
        let Some(Translation { change, captured, wanted }) = &self.translation else {
            return self.model.predict(setting, micro_batches, ShardChange::NONE);
        };
        let cost = self.model.predict(setting, micro_batches, *change);
        let optimizer_ns = cost.stages.iter().map(|stage| stage.optimizer_ns).fold(0.0, f64::max);
        let micro_batch_ns = (cost.step_ns - optimizer_ns).max(0.0) / f64::from(micro_batches);
        let without_traffic_ns = micro_batch_ns - captured.exposed_ns(micro_batch_ns);
        let compute_ns = without_traffic_ns.max(LEAST_COMPUTE_SHARE * micro_batch_ns);
        let added_ns = wanted.exposed_ns(compute_ns) - captured.exposed_ns(compute_ns);
        let passes_ns = f64::from(micro_batches) * (micro_batch_ns + added_ns).max(compute_ns);
        StepCost {
            step_ns: passes_ns + change.shard_ratio * optimizer_ns,
            basis: Basis::Extrapolated,
            ..cost
        }
    }
}

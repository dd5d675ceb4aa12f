//! Time and memory of a captured model at another micro-batch size or recompute setting.
//!
//! It needs no knowledge of the architecture, so it serves any PyTorch model. Memory is also predicted under
//! another sharding. Everything else about the layout stays as it was captured.

mod activations;
mod curve;
mod failure;
mod moment;
mod observation;
mod sharded;

use std::collections::BTreeMap;

use profile_agent_core::profile::{RankProfile, Run};

use super::{Basis, BlockEstimate};
use curve::MbsCurve;
pub use failure::Failure;
use moment::{Moment, MomentBytes};
pub use observation::LoopSetting;
use observation::Observation;
pub use sharded::ShardChange;

#[derive(Clone, Debug, PartialEq)]
pub struct StageCost {
    /// One micro-batch, forward and backward.
    pub micro_batch_ns: f64,
    pub optimizer_ns: f64,
    /// Everything on the device at the worst moment of a step.
    pub peak_bytes: Option<f64>,
    pub blocks: Vec<BlockEstimate>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StepCost {
    pub step_ns: f64,
    pub stages: Vec<StageCost>,
    pub basis: Basis,
}

impl StepCost {
    pub fn peak_bytes(&self) -> Option<f64> {
        self.stages.iter().filter_map(|stage| stage.peak_bytes).reduce(f64::max)
    }
}

pub struct BlockModel {
    /// For each captured stage, the newest observation of each setting.
    stages: Vec<BTreeMap<LoopSetting, Observation>>,
    pp: u32,
    vpp: u32,
}

impl BlockModel {
    /// Fits runs, oldest first, that differ only in their [`LoopSetting`]. `None` when none has a
    /// finished step and a known micro-batch size.
    pub fn fit(runs: &[&Run]) -> Option<Self> {
        let mut stages: BTreeMap<u32, BTreeMap<LoopSetting, Observation>> = BTreeMap::new();
        for run in runs.iter().filter(|run| run.out_of_memory().is_none()) {
            for (stage, ranks) in run.stages() {
                let Some(seen) = observe(&ranks) else { continue };
                let known = stages.entry(stage).or_default();
                // A run cut short does not displace a whole one.
                if seen.complete || known.get(&seen.setting).is_none_or(|old| !old.complete) {
                    known.insert(seen.setting, seen);
                }
            }
        }
        let layout = runs.last()?.layout();
        let stages: Vec<_> = stages.into_values().collect();
        (!stages.is_empty()).then(|| Self { stages, pp: layout.pp.max(1), vpp: layout.vpp.max(1) })
    }

    pub fn measured(&self) -> Vec<LoopSetting> {
        self.stages[0].keys().copied().collect()
    }

    /// Whether there are layers that recompute would apply to.
    pub fn has_layers(&self) -> bool {
        self.stages.iter().flat_map(BTreeMap::values).any(|seen| seen.has_layers)
    }

    pub fn predict(&self, setting: LoopSetting, micro_batches: u32, change: ShardChange) -> StepCost {
        let evidence: Vec<_> = self.stages.iter().map(|known| evidence(known, setting)).collect();
        let stages: Vec<_> = evidence.iter().map(|seen| stage_cost(seen, setting, change)).collect();
        // Module steps synchronize, and miss what happens between micro-batches. Whole timed steps
        // correct for both.
        let mut correction = MbsCurve::default();
        for seen in &evidence[0] {
            let stages: Vec<_> =
                evidence.iter().map(|known| stage_cost(known, seen.setting, change)).collect();
            let summed = self.step_ns(&stages, seen.micro_batches);
            correction.add(seen.setting.mbs, if summed > 0.0 { seen.step_ns / summed } else { 1.0 });
        }
        let correction = correction.within(setting.mbs).unwrap_or(1.0);
        let same_mode = || self.stages[0].keys().filter(|seen| seen.recompute == setting.recompute);
        let basis = if self.stages[0].contains_key(&setting) {
            Basis::Measured
        } else if same_mode().any(|s| s.mbs < setting.mbs) && same_mode().any(|s| s.mbs > setting.mbs) {
            Basis::Interpolated
        } else {
            Basis::Extrapolated
        };
        StepCost { step_ns: correction * self.step_ns(&stages, micro_batches), stages, basis }
    }

    fn step_ns(&self, stages: &[StageCost], micro_batches: u32) -> f64 {
        let slots = f64::from(micro_batches) + f64::from(self.pp - 1) / f64::from(self.vpp);
        stages.iter().map(|stage| slots * stage.micro_batch_ns + stage.optimizer_ns).fold(0.0, f64::max)
    }
}

/// A stage's memory is its fullest rank's. Its times are the lowest rank's, since that one proposes within the job,
/// perhaps before the others have finished, and `next` is to agree with it.
fn observe(ranks: &[&RankProfile]) -> Option<Observation> {
    let fullest =
        ranks.iter().rev().filter(|rank| !rank.steps.is_empty()).max_by_key(|rank| rank.peak_bytes())?;
    let mut memory = Observation::of(fullest)?;
    sharded::explain(fullest, &mut memory.levels);
    let furthest = ranks.iter().rev().max_by_key(|rank| rank.steps.len())?;
    if std::ptr::eq(*furthest, *fullest) {
        return Some(memory);
    }
    let mut seen = Observation::of(furthest)?;
    (seen.levels, seen.unexplained_bytes) = (memory.levels, memory.unexplained_bytes);
    Some(seen)
}

/// One observation for each micro-batch size. Those of the other recompute setting serve only until
/// the wanted one has two.
fn evidence(known: &BTreeMap<LoopSetting, Observation>, wanted: LoopSetting) -> Vec<&Observation> {
    let alike = |seen: &&Observation| seen.setting.recompute == wanted.recompute;
    let enough = known.values().filter(alike).count() >= 2;
    let has_twin = |seen: &Observation| known.contains_key(&LoopSetting { mbs: seen.setting.mbs, ..wanted });
    known.values().filter(|seen| alike(seen) || !(enough || has_twin(seen))).collect()
}

fn stage_cost(evidence: &[&Observation], setting: LoopSetting, change: ShardChange) -> StageCost {
    let LoopSetting { mbs, recompute } = setting;
    let curve = |value: &dyn Fn(&Observation) -> Option<f64>| {
        let mut curve = MbsCurve::default();
        evidence.iter().for_each(|seen| value(seen).into_iter().for_each(|v| curve.add(seen.setting.mbs, v)));
        curve
    };
    let nearest = evidence.iter().min_by_key(|seen| seen.setting.mbs.abs_diff(mbs));
    let blocks = nearest.into_iter().flat_map(|seen| &seen.blocks).map(|block| BlockEstimate {
        path: block.path.clone(),
        forward_ns: curve(&|seen| Some(seen.block(&block.path)?.forward_ns)).time(mbs),
        backward_ns: curve(&|seen| Some(seen.block(&block.path)?.backward_ns)).time(mbs),
        activation_bytes: curve(&|seen| seen.block(&block.path)?.activation_bytes).size(mbs, 0.0),
    });
    StageCost {
        micro_batch_ns: curve(&|seen| Some(seen.micro_batch_ns(recompute))).time(mbs),
        optimizer_ns: nearest.map_or(0.0, |seen| seen.optimizer_ns),
        peak_bytes: nearest.and_then(|nearest| peak_bytes(evidence, nearest, setting, change)),
        blocks: blocks.collect(),
    }
}

/// Memory at each moment of a step is linear in the micro-batch size, but which moment is the worst
/// changes: the optimizer at small sizes, the end of forward at large ones. So each moment has its
/// own line, and the peak is their maximum.
fn peak_bytes(
    evidence: &[&Observation],
    nearest: &Observation,
    setting: LoopSetting,
    change: ShardChange,
) -> Option<f64> {
    let mut lines: BTreeMap<&Moment, (MbsCurve, &MomentBytes)> = BTreeMap::new();
    for seen in evidence {
        for (moment, level) in &seen.levels {
            let (curve, _) = lines.entry(moment).or_insert((MbsCurve::default(), level));
            curve.add(seen.setting.mbs, level.under(setting.recompute));
        }
    }
    let at_setting = |(curve, level): &(MbsCurve, &MomentBytes)| {
        Some(curve.size(setting.mbs, level.fixed)? + change.added_bytes(level.sharded))
    };
    let worst = lines.values().filter_map(at_setting).reduce(f64::max)?;
    Some(worst + nearest.unexplained_bytes)
}

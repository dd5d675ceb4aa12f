//! Ranks merged into runs. A run is one window of one launch.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{ModuleProfile, PassProfile, RankProfile, communication, median};
use crate::capture::{self, Capture, Error, EvidenceKind, Extent, ModuleKind, OutOfMemory, Sharding};
use crate::job::{Layout, ModelSizes, SizeValue};

/// A rank or stage is slow when it computes this much longer than the median of its peers.
const SLOW_RATIO: f64 = 1.15;

#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The launch's id; its later windows and repeats have `.2`, `.3` and so on appended.
    pub id: String,
    /// By rank, and never empty.
    pub ranks: Vec<RankProfile>,
}

pub struct Loaded {
    /// Oldest first, and never empty.
    pub runs: Vec<Run>,
    /// Files that were passed over or read in part.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SlowPeer {
    pub stage: u32,
    /// `None` where the whole stage is slower than the other stages.
    pub rank: Option<u32>,
    pub ratio: f64,
}

/// Reads every capture in the folders, or the files named.
pub fn load(paths: &[PathBuf]) -> Result<Loaded, Error> {
    let (mut ranks, mut warnings, mut unusable) = (Vec::new(), Vec::new(), Vec::new());
    for path in capture::find_captures(paths)? {
        match Capture::read(&path) {
            Ok(capture) => {
                if let Some(offset) = capture.damaged_at {
                    warnings
                        .push(format!("{} is damaged at byte {offset}; read up to there", path.display()));
                }
                ranks.push(RankProfile::new(capture));
            }
            // Passing over a newer file would show an older run as the newest.
            Err(error) if matches!(error, Error::Newer { .. }) || paths.contains(&path) => return Err(error),
            Err(error) => unusable.push(error),
        }
    }
    if ranks.is_empty() {
        let nothing_named = || Error::NoCaptures { folder: PathBuf::from("."), other: None };
        return Err(unusable.into_iter().next().unwrap_or_else(nothing_named));
    }
    warnings.extend(unusable.iter().map(|error| format!("{error}; left out")));
    Ok(Loaded { runs: Run::group(ranks), warnings })
}

/// The runs of a folder, from as much of it as a job can spare the memory for. `own` is always read.
pub fn load_sample(folder: &Path, own: &Path) -> Result<Vec<Run>, Error> {
    let read = |path: &Path| Capture::read_part(path, Extent::Sample).map(RankProfile::new);
    let mut ranks = vec![read(own)?];
    let others = capture::sample_captures(folder, ranks[0].header.world_size)?;
    ranks.extend(others.iter().filter(|path| *path != own).filter_map(|path| read(path).ok()));
    Ok(Run::group(ranks))
}

impl Run {
    /// Sorts ranks into runs, oldest first.
    pub fn group(mut ranks: Vec<RankProfile>) -> Vec<Self> {
        ranks.sort_by_key(|rank| (rank.header.started_unix_ns, rank.header.rank, rank.header.pid));
        // A folder copied beside its original holds the same captures again.
        ranks.dedup_by(|a, b| a.header == b.header);
        let mut launches: BTreeMap<_, Vec<RankProfile>> = BTreeMap::new();
        for rank in ranks {
            let header = &rank.header;
            let launch = (header.launch_id.clone(), header.trigger_id.clone(), header.world_size);
            launches.entry(launch).or_default().push(rank);
        }
        let mut windows: Vec<_> = launches.into_values().flat_map(split_repeats).collect();
        windows.sort_by_key(|ranks| ranks[0].header.started_unix_ns);
        let mut counts: BTreeMap<String, u32> = BTreeMap::new();
        let named = windows.into_iter().map(|mut ranks| {
            ranks.sort_by_key(|rank| rank.header.rank);
            communication::remove_waiting(
                ranks.iter_mut().flat_map(|rank| &mut rank.communication).collect(),
            );
            super::early_captures::correct(&mut ranks);
            let launch = &ranks[0].header.launch_id;
            let id = match counts.entry(launch.clone()).and_modify(|count| *count += 1).or_insert(1) {
                1 => launch.clone(),
                count => format!("{launch}.{count}"),
            };
            Self { id, ranks }
        });
        named.collect()
    }

    /// The rank that got furthest, and so knows most about the job.
    pub fn representative_rank(&self) -> &RankProfile {
        let progress = |rank: &&RankProfile| (rank.layout().known_mbs().is_some(), rank.steps.len());
        self.ranks.iter().rev().max_by_key(progress).unwrap_or(&self.ranks[0])
    }

    /// Whether its times were measured, as a rehearsal's are not.
    pub fn is_timed(&self) -> bool {
        self.ranks.iter().all(|rank| rank.header.is_timed())
    }

    /// The micro-batches in a step of the whole job. A rank that plays alone may have run fewer.
    pub fn micro_batches_of_job(&self) -> Option<u32> {
        let rank = self.representative_rank();
        if rank.header.evidence == EvidenceKind::Trial {
            return rank.micro_batches;
        }
        let layout = self.layout();
        let a_round = layout.dp.saturating_mul(layout.mbs);
        let stated = rank.job.global_batch_size.and_then(|batch| batch.checked_div(a_round));
        stated.or(rank.micro_batches)
    }

    pub fn layout(&self) -> Layout {
        self.representative_rank().layout()
    }

    /// `None` for a job that is not under FSDP.
    pub fn sharding(&self) -> Option<&Sharding> {
        self.representative_rank().job.sharding.as_ref()
    }

    pub fn model(&self) -> &ModelSizes {
        &self.representative_rank().job.model
    }

    pub fn world_size(&self) -> u32 {
        self.ranks[0].header.world_size.max(1)
    }

    /// A launcher that does not say is taken to have one node.
    pub fn devices_per_node(&self) -> u32 {
        self.representative_rank().header.local_world_size.unwrap_or(self.world_size()).max(1)
    }

    pub fn started_unix_ns(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.header.started_unix_ns).min().unwrap_or(0)
    }

    /// The ranks without a capture, as inclusive ranges.
    pub fn missing_ranks(&self) -> Vec<(u32, u32)> {
        let mut expected = 0;
        let mut missing = Vec::new();
        for rank in self.ranks.iter().map(|rank| rank.header.rank).chain([self.world_size()]) {
            if rank > expected {
                missing.push((expected, rank - 1));
            }
            expected = rank.saturating_add(1);
        }
        missing
    }

    /// The ranks that were captured of each pipeline stage.
    pub fn stages(&self) -> BTreeMap<u32, Vec<&RankProfile>> {
        let mut stages: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.ranks.iter().for_each(|rank| stages.entry(rank.job.stage).or_default().push(rank));
        stages
    }

    /// The first rank that ran out of memory and did not go on to finish that step.
    pub fn out_of_memory(&self) -> Option<(u32, &OutOfMemory)> {
        self.ranks.iter().find_map(|rank| {
            let failure = rank.out_of_memory.as_ref()?;
            rank.steps
                .last()
                .is_none_or(|step| step.index < failure.step)
                .then_some((rank.header.rank, failure))
        })
    }

    /// Ranks slower than the others of their stage, and stages slower than the others. Step times
    /// cannot show this, since everyone waits for the slowest; the time spent computing can.
    pub fn slow_peers(&self) -> Vec<SlowPeer> {
        let mut slow = Vec::new();
        let mut stage_times = Vec::new();
        for (stage, ranks) in self.stages() {
            let times: Vec<_> =
                ranks.iter().filter_map(|r| Some((r.header.rank, computing_ns(r)?))).collect();
            stage_times.extend(median(times.iter().map(|(_, ns)| *ns)).map(|ns| (stage, ns)));
            slow.extend(outliers(&times).map(|(rank, ratio)| SlowPeer { stage, rank: Some(rank), ratio }));
        }
        slow.extend(outliers(&stage_times).map(|(stage, ratio)| SlowPeer { stage, rank: None, ratio }));
        slow.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
        slow
    }
}

/// Splits ranks, sorted by start, at their longest pauses until no part holds a rank twice.
fn split_repeats(ranks: Vec<RankProfile>) -> Vec<Vec<RankProfile>> {
    let (mut pending, mut runs) = (vec![ranks], Vec::new());
    while let Some(mut ranks) = pending.pop() {
        let mut seen = BTreeSet::new();
        let repeats = !ranks.iter().all(|rank| seen.insert(rank.header.rank));
        let pause = |at: &usize| ranks[*at].header.started_unix_ns - ranks[at - 1].header.started_unix_ns;
        match (1..ranks.len()).max_by_key(pause).filter(|_| repeats) {
            Some(at) => pending.extend([ranks.split_off(at), ranks]),
            None => runs.push(ranks),
        }
    }
    runs
}

/// The time that a micro-batch spends in a rank's blocks and loss, less that in blocking collectives.
fn computing_ns(rank: &RankProfile) -> Option<f64> {
    let in_module = |module: &ModuleProfile| {
        let a_call = |calls: usize| calls as f64 / module.forward.calls.max(1) as f64;
        let usual = |pass: &PassProfile| pass.ns.map_or(0.0, |ns| ns.median);
        let own = rank.communication.iter().filter(|c| c.example.module == Some(module.info.id));
        let blocked: f64 = own.filter_map(|c| Some(c.ns?.median * a_call(c.calls))).sum();
        let recomputed = usual(&module.recompute) * a_call(module.recompute.calls);
        Some((module.forward.ns?.median + usual(&module.backward) + recomputed - blocked).max(0.0))
    };
    let modules = rank.blocks().chain(rank.of_kind(ModuleKind::Loss));
    // The warm-up step alone says nothing about speed.
    modules.filter_map(in_module).reduce(|a, b| a + b).filter(|_| rank.steps.len() > 1)
}

fn outliers(times: &[(u32, f64)]) -> impl Iterator<Item = (u32, f64)> {
    // The lower median, so that of two the faster is the yardstick.
    let mut sorted: Vec<f64> = times.iter().map(|(_, ns)| *ns).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let usual = sorted.get(sorted.len().saturating_sub(1) / 2).copied().filter(|ns| *ns > 0.0);
    times
        .iter()
        .filter_map(move |(id, ns)| Some((*id, ns / usual?)))
        .filter(|(_, ratio)| *ratio >= SLOW_RATIO)
}

/// Names the first difference between the models of two runs.
pub fn same_model(a: &Run, b: &Run) -> Result<(), String> {
    let differ = |what: &str, in_a: &dyn std::fmt::Display, in_b: &dyn std::fmt::Display| {
        Err(format!(
            "the captures are of different models: {what} is {in_a} in {} and {in_b} in {}",
            a.representative_rank().path.display(),
            b.representative_rank().path.display()
        ))
    };
    let (sizes_a, sizes_b) = (a.representative_rank().job.sizes(), b.representative_rank().job.sizes());
    // A trainer that names its model may state little else.
    if let Some((in_a, in_b)) = sizes_a.name.as_ref().zip(sizes_b.name.as_ref()).filter(|(a, b)| a != b) {
        return differ("name", &SizeValue::Name(in_a), &SizeValue::Name(in_b));
    }
    if let Some(difference) = sizes_a.differences(&sizes_b).first() {
        return differ(difference.key, &difference.own, &difference.other);
    }
    // A plain model states few sizes, but its parameters tell it apart.
    let sharding = |run: &Run| {
        let Layout { tp, pp, ep, vpp, num_layer_list, .. } = run.layout();
        let shard_size = run.sharding().map(|sharding| sharding.shard_size);
        (tp, pp, ep, vpp, num_layer_list, run.representative_rank().job.stage, run.world_size(), shard_size)
    };
    let parameters =
        |run: &Run| run.representative_rank().of_kind(ModuleKind::Root).next()?.info.parameter_bytes;
    match (parameters(a), parameters(b)) {
        (Some(in_a), Some(in_b)) if in_a != in_b && sharding(a) == sharding(b) => {
            differ("parameter_bytes", &in_a, &in_b)
        }
        _ => Ok(()),
    }
}

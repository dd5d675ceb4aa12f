//! What the ranks of a solo run did in a step, as plain data. `full::solo_step_ns` makes the job's step of it.

use profile_agent_core::capture::{ModuleKind, Pass};
use profile_agent_core::job::Layout;
use profile_agent_core::profile::{Communication, ModuleProfile, RankProfile, Run};

use super::CollectiveKind;

/// Where nothing tells a chunk's passes apart, backward is taken to be twice as long as forward.
const USUAL_PASSES: [f64; 2] = [1.0, 2.0];

#[derive(Clone, Debug, PartialEq)]
pub struct SoloStep {
    pub layout: Layout,
    pub devices_per_node: u32,
    /// Those of the whole job's step, of which the ranks may have played fewer.
    pub micro_batches: u32,
    /// One for each pipeline stage. One that was not played has the times of the nearest that was.
    pub stages: Vec<SoloStage>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SoloStage {
    /// One micro-batch through each chunk: forward, and backward.
    pub chunks: Vec<[SoloWork; 2]>,
    /// What is done once a step, such as the optimizer's.
    pub once: SoloWork,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SoloWork {
    pub compute_ns: f64,
    pub exchanges: Vec<SoloExchange>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SoloExchange {
    pub route: Route,
    pub bytes: f64,
    pub count: f64,
    /// The work between the exchange before it and this one. Only its ratio to that of the others counts.
    pub worked_before_ns: f64,
    /// The compute that runs beside it. It is zero for one that the rank waits for at once.
    pub cover_ns: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Collective {
        kind: CollectiveKind,
        size: u32,
        stride: u32,
    },
    /// Between these global ranks.
    Send {
        from: u32,
        to: u32,
    },
}

impl SoloStep {
    /// `None` where no rank finished a step after its first.
    pub fn of(run: &Run) -> Option<Self> {
        let layout = run.layout();
        let known: Vec<(u32, SoloStage)> =
            run.ranks.iter().filter_map(|rank| Some((rank.job.stage, SoloStage::of(rank)?))).collect();
        let nearest = |stage: u32| known.iter().min_by_key(|(own, _)| own.abs_diff(stage));
        let stages: Option<Vec<_>> = (0..layout.pp).map(|stage| Some(nearest(stage)?.1.clone())).collect();
        Some(Self {
            devices_per_node: run.devices_per_node(),
            micro_batches: run.micro_batches_of_job().unwrap_or(1).max(1),
            stages: stages?,
            layout,
        })
    }
}

impl SoloStage {
    fn of(rank: &RankProfile) -> Option<Self> {
        let step_ns = rank.best_step_ns().filter(|_| rank.steps.len() > 1)?;
        let once_ns = rank.outside_passes_ns.unwrap_or(0.0).min(step_ns);
        let micro_batches = f64::from(rank.micro_batches.unwrap_or(1));

        // Hooks lengthen a module step, so its passes only share out the time of a step that had none.
        let weights = pass_weights(rank);
        let ns_a_weight = (step_ns - once_ns) / micro_batches / weights.iter().flatten().sum::<f64>();
        let work = |weight: f64| SoloWork { compute_ns: weight * ns_a_weight, exchanges: Vec::new() };
        let mut stage = Self {
            chunks: weights.into_iter().map(|passes| passes.map(work)).collect(),
            once: SoloWork { compute_ns: once_ns, exchanges: Vec::new() },
        };

        for calls in rank.communication.iter().filter(|calls| calls.calls_a_step > 0.0) {
            stage.add(rank, calls, micro_batches);
        }
        Some(stage)
    }

    fn add(&mut self, rank: &RankProfile, calls: &Communication, micro_batches: f64) {
        let (example, a_step) = (&calls.example, calls.calls_a_step);
        let module = rank.modules.iter().find(|module| Some(module.info.id) == example.module);
        let is_transfer = example.peer.is_some();
        // An optimizer may have more buckets of one size than the rank played micro-batches.
        if (calls.is_outside_passes || a_step < micro_batches) && !is_transfer {
            return self.once.add(rank, calls, a_step);
        }
        let count = a_step / micro_batches;
        match module.and_then(|module| self.chunks.get_mut(module.info.chunk as usize)) {
            Some([forward, _]) if example.pass == Some(Pass::Forward) => forward.add(rank, calls, count),
            Some([_, backward]) => backward.add(rank, calls, count),
            None => {
                let passes = self.chunks.as_flattened_mut();
                let share = count / passes.len() as f64;
                passes.iter_mut().for_each(|pass| pass.add(rank, calls, share));
            }
        }
    }
}

impl SoloWork {
    fn add(&mut self, rank: &RankProfile, calls: &Communication, count: f64) {
        let example = &calls.example;
        let until_awaited_ns = calls.ns.map(|ns| ns.median);
        let is_covered = example.asynchronous && example.peer.is_none();
        // A real collective takes the place of the stand-in for the peers.
        self.compute_ns = (self.compute_ns - count * stand_in_ns(rank, calls).unwrap_or(0.0)).max(0.0);
        let among = |kind| Route::Collective {
            kind,
            size: example.group_size,
            stride: example.group_stride.unwrap_or(1),
        };
        let route = match (example.kind.as_str(), example.peer) {
            ("send", Some(to)) => Route::Send { from: rank.header.rank, to },
            // Its time is counted where it is sent.
            ("send" | "recv", _) => return,
            ("all_reduce", _) => among(CollectiveKind::AllReduce),
            ("reduce_scatter", _) => among(CollectiveKind::ReduceScatter),
            ("all_to_all", _) => among(CollectiveKind::AllToAll),
            // A broadcast, a gather or a scatter passes its buffer round once, as an all-gather does.
            _ => among(CollectiveKind::AllGather),
        };
        // An accelerator does not tell when it has waited, so such an exchange has its whole pass to hide in.
        let cover_ns = if is_covered { until_awaited_ns.unwrap_or(self.compute_ns) } else { 0.0 };
        let (bytes, worked_before_ns) = (example.bytes as f64, calls.worked_before_ns.max(1.0));
        self.exchanges.push(SoloExchange { route, bytes, count, worked_before_ns, cover_ns });
    }
}

/// How long the stand-in for the peers took to answer such a call. An asynchronous call's own time runs until it
/// is awaited, so a blocking call of its kind and size has to tell.
fn stand_in_ns(rank: &RankProfile, calls: &Communication) -> Option<f64> {
    let own = &calls.example;
    let is_alike =
        |other: &&Communication| other.example.kind == own.kind && other.example.bytes == own.bytes;
    let blocking = std::iter::once(calls)
        .chain(&rank.communication)
        .filter(is_alike)
        .find(|other| !other.example.asynchronous)?;
    Some(blocking.ns?.median)
}

/// How long each chunk's forward and backward pass took in the module steps.
fn pass_weights(rank: &RankProfile) -> Vec<[f64; 2]> {
    let mut roots: Vec<_> = rank.of_kind(ModuleKind::Root).collect();
    roots.sort_by_key(|root| root.info.chunk);
    roots.dedup_by_key(|root| root.info.chunk);
    let timed = |root: &&ModuleProfile| {
        Some([root.forward.ns?.median, root.backward.ns?.median]).filter(|passes| passes[0] > 0.0)
    };
    let weights: Option<Vec<_>> = roots.iter().map(timed).collect();
    weights.filter(|weights| !weights.is_empty()).unwrap_or_else(|| vec![USUAL_PASSES; roots.len().max(1)])
}

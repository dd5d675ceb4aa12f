//! The whole job's step from a solo run: its real compute, its exchanges priced, and its pipeline played.

use super::network::{Network, RankGroup, exposed_ns};
use super::parameters::Speeds;
use crate::cost::folded::FoldedSchedule;
use crate::cost::schedule::{ChunkTimes, PipelineSchedule};
use crate::cost::solo::{Route, SoloExchange, SoloStep, SoloWork};
use crate::cost::{Crowding, Links};
use crate::device::Hardware;

/// `links` are what `bandwidth` measured. The device's description stands in for what they lack.
pub fn solo_step_ns(solo: &SoloStep, links: &Links, hardware: &Hardware) -> f64 {
    let speeds = Speeds::prior(hardware).centre;
    let network = Network::new(&speeds, links, hardware, solo.devices_per_node);
    let hidden_share = network.hidden_share(hardware.kind());
    let unmeasured = Crowding { slowdown: 1.0, waits: Vec::new(), hidden_share };
    let crowding = links.crowding.as_ref().unwrap_or(&unmeasured);

    let stages = solo.stages.len();
    let depth = solo.stages.iter().map(|stage| stage.chunks.len()).min().unwrap_or(1);
    let passes = f64::from(solo.micro_batches) * depth as f64;
    let filling = stages as f64 - 1.0;
    let timer =
        WorkTimer { network, crowding, steady_share: (passes - filling).max(0.0) / (passes + filling) };
    let is_folded = stages > 1 && depth == 2 && solo.layout.vpp == 1;
    let mut chunks = Vec::with_capacity(stages * depth);
    for level in 0..depth {
        let start = chunks.len();
        for stage in &solo.stages {
            let [forward_ns, backward_ns] = stage.chunks[level].each_ref().map(|pass| timer.ns(pass, 0.0));
            chunks.push(ChunkTimes { forward_ns, backward_ns, flight_ns: 0.0 });
        }
        if is_folded && level == 1 {
            chunks[start..].reverse();
        }
    }
    let finish_ns = if is_folded {
        let deferred_ns = &vec![0.0; chunks.len()];
        FoldedSchedule { chunks: &chunks, deferred_ns, defers_at_end: false }.finish_ns(solo.micro_batches)
    } else {
        PipelineSchedule { chunks: &chunks, stages }.finish_ns(solo.micro_batches)
    };

    let ends = solo.stages.iter().zip(finish_ns).map(|(stage, finish_ns)| {
        let has_met_in_passes = stage.chunks.iter().flatten().any(|pass| !pass.exchanges.is_empty());
        finish_ns + timer.ns(&stage.once, if has_met_in_passes { 0.0 } else { finish_ns })
    });
    ends.fold(0.0, f64::max)
}

struct WorkTimer<'a> {
    network: Network<'a>,
    crowding: &'a Crowding,
    /// The share of a step in which all stages work, and so hold each other up. While the pipeline fills or
    /// drains, a transfer's receiver is waiting anyway.
    steady_share: f64,
}

impl WorkTimer<'_> {
    /// `apart_ns` is how long the ranks have computed without meeting when this work begins.
    fn ns(&self, work: &SoloWork, apart_ns: f64) -> f64 {
        let compute_ns = self.crowding.slowdown * work.compute_ns;
        let worked = |exchange: &SoloExchange| exchange.count * exchange.worked_before_ns;
        let all_worked_ns: f64 = work.exchanges.iter().map(worked).sum();
        let mut ns = compute_ns;
        for exchange in &work.exchanges {
            // Exchanges that follow each other closely lose less than evenly spaced ones would.
            let stretch_ns = (apart_ns + compute_ns) * exchange.worked_before_ns / all_worked_ns;
            let in_step_share =
                if matches!(exchange.route, Route::Send { .. }) { self.steady_share } else { 1.0 };
            let whole_ns = self.transfer_ns(exchange) + in_step_share * self.wait_ns(stretch_ns);
            ns += exchange.count * exposed_ns(whole_ns, exchange.cover_ns, self.crowding.hidden_share);
        }
        ns
    }

    fn transfer_ns(&self, exchange: &SoloExchange) -> f64 {
        match exchange.route {
            Route::Send { from, to } => self.network.send_ns(exchange.bytes, from.min(to), from.max(to)),
            Route::Collective { kind, size, stride } => {
                self.network.named_collective_ns(kind, exchange.bytes, RankGroup { size, stride })
            }
        }
    }

    /// What a rank loses by meeting the others after so much compute. Delays add up as independent errors do,
    /// so beyond the measured stretches it goes with the square root.
    fn wait_ns(&self, compute_ns: f64) -> f64 {
        let waits = &self.crowding.waits;
        let above = waits.partition_point(|(stretch_ns, _)| *stretch_ns < compute_ns);
        match (waits[..above].last(), waits.get(above)) {
            (Some(low), Some(high)) => low.1 + (high.1 - low.1) * (compute_ns - low.0) / (high.0 - low.0),
            (Some(end), None) | (None, Some(end)) => end.1 * (compute_ns / end.0).sqrt(),
            (None, None) => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use profile_agent_core::job::Layout;

    use super::*;
    use crate::cost::solo::SoloStage;
    use crate::cost::{Bandwidths, CollectiveCurve, CollectiveKind};

    /// An all-reduce whose transfer takes 10 ns.
    fn all_reduce(worked_before_ns: f64, cover_ns: f64) -> SoloExchange {
        let route = Route::Collective { kind: CollectiveKind::AllReduce, size: 2, stride: 1 };
        SoloExchange { route, bytes: 10.0, count: 1.0, worked_before_ns, cover_ns }
    }

    /// Four micro-batches of 200 ns alone, on ranks that take twice as long together.
    fn step_ns(in_pass: Vec<SoloExchange>, once: Vec<SoloExchange>) -> f64 {
        let forward = SoloWork { compute_ns: 200.0, exchanges: in_pass };
        let once = SoloWork { compute_ns: 0.0, exchanges: once };
        let stages = vec![SoloStage { chunks: vec![[forward, SoloWork::default()]], once }];
        let solo = SoloStep { layout: Layout::default(), devices_per_node: 2, micro_batches: 4, stages };
        let speeds = Bandwidths::new(vec![(10.0, 1.0)]).unwrap();
        let curve =
            CollectiveCurve { collective: CollectiveKind::AllReduce, ranks: 2, ranks_per_node: 2, speeds };
        let waits = vec![(200.0, 40.0), (400.0, 50.0)];
        let crowding = Some(Crowding { slowdown: 2.0, waits, hidden_share: 0.5 });
        solo_step_ns(
            &solo,
            &Links { collectives: vec![curve], crowding, ..Links::default() },
            &Hardware::default(),
        )
    }

    #[test]
    fn a_collective_loses_by_the_work_that_came_before_it() {
        let evenly_spaced = vec![all_reduce(7.0, 0.0), all_reduce(7.0, 0.0)];
        assert_eq!(step_ns(evenly_spaced, vec![]), 4.0 * (400.0 + 2.0 * (10.0 + 40.0)));
        let back_to_back = vec![all_reduce(7.0, 0.0), all_reduce(0.0, 0.0)];
        assert_eq!(step_ns(back_to_back, vec![]), 4.0 * (400.0 + 2.0 * 10.0 + 50.0));
    }

    #[test]
    fn compute_beside_a_collective_hides_a_share_of_all_that_it_costs() {
        assert_eq!(step_ns(vec![all_reduce(1.0, 100.0)], vec![]), 4.0 * (400.0 + 30.0));
        assert_eq!(step_ns(vec![all_reduce(1.0, 20.0)], vec![]), 4.0 * (400.0 + 50.0));
    }

    #[test]
    fn ranks_that_meet_once_a_step_have_drifted_apart_over_all_its_micro_batches() {
        assert_eq!(step_ns(vec![], vec![all_reduce(1.0, 0.0)]), 1600.0 + 10.0 + 100.0);
    }
}

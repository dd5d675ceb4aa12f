//! The whole job's step from a solo run: its real compute, its exchanges priced, and its pipeline played.

use super::network::{Network, RankGroup};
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
    let timer = WorkTimer { network, crowding: links.crowding.as_ref().unwrap_or(&unmeasured) };

    let stages = solo.stages.len();
    let depth = solo.stages.iter().map(|stage| stage.chunks.len()).min().unwrap_or(1);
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
}

impl WorkTimer<'_> {
    /// `apart_ns` is how long the ranks have computed without meeting when this work begins.
    fn ns(&self, work: &SoloWork, apart_ns: f64) -> f64 {
        let compute_ns = self.crowding.slowdown * work.compute_ns;
        let exchanges_ns: f64 = work.exchanges.iter().map(|exchange| self.exposed_ns(exchange)).sum();
        let meetings: f64 = work.exchanges.iter().map(|exchange| exchange.count).sum();
        if meetings == 0.0 {
            return compute_ns;
        }
        let waits_ns = meetings * self.wait_ns(compute_ns / meetings) + self.wait_ns(apart_ns);
        compute_ns + exchanges_ns + waits_ns
    }

    fn exposed_ns(&self, exchange: &SoloExchange) -> f64 {
        let ns = match exchange.route {
            Route::Send { from, to } => self.network.send_ns(exchange.bytes, from.min(to), from.max(to)),
            Route::Collective { kind, size, stride } => {
                self.network.named_collective_ns(kind, exchange.bytes, RankGroup { size, stride })
            }
        };
        exchange.count * (ns - self.crowding.hidden_share * ns.min(exchange.cover_ns))
    }

    /// The wait for the slowest rank after so much compute. Delays add up as independent errors do, so beyond
    /// the measured stretches it goes with the square root.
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

//! A rehearsal's clock times nothing but the host, so reading replaces it with the order of events.

use super::Capture;

/// From one event to the next. Viewers of traces count in microseconds.
const TICK_NS: u64 = 1000;

impl Capture {
    /// Afterwards, calls still nest and follow each other as they did, and no figure is a time.
    pub(super) fn keep_only_order(&mut self) {
        let mut instants = Vec::new();
        for (_, call) in &self.calls {
            instants.extend([call.start_ns, call.start_ns.saturating_add(call.duration_ns)]);
        }
        instants.extend(self.collectives.iter().map(|(_, collective)| collective.start_ns));
        for step in &self.steps {
            let end = step.start_ns.saturating_add(step.duration_ns);
            instants.extend([step.start_ns, end.saturating_sub(step.optimizer_ns.unwrap_or(0)), end]);
        }
        instants.sort_unstable();
        instants.dedup();
        let tick = |ns: u64| instants.partition_point(|instant| *instant < ns) as u64 * TICK_NS;

        for (_, call) in &mut self.calls {
            let end = tick(call.start_ns.saturating_add(call.duration_ns));
            call.start_ns = tick(call.start_ns);
            call.duration_ns = end - call.start_ns;
            call.recompute_ns = 0;
        }
        for (_, collective) in &mut self.collectives {
            collective.start_ns = tick(collective.start_ns);
            collective.duration_ns = None;
        }
        for step in &mut self.steps {
            let end = step.start_ns.saturating_add(step.duration_ns);
            step.optimizer_ns = step.optimizer_ns.map(|ns| tick(end) - tick(end.saturating_sub(ns)));
            step.start_ns = tick(step.start_ns);
            step.duration_ns = tick(end) - step.start_ns;
        }
    }
}

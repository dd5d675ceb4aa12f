//! Collectives and transfers as statistics, with waiting told apart from moving bytes.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::Summary;
use super::timeline::PassSpans;
use crate::capture::{Capture, Collective};

/// The calls of one kind and size that one module makes in one pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Communication {
    /// The first of them.
    pub example: Collective,
    /// The enclosing module's path.
    pub module: Option<String>,
    pub calls: usize,
    /// The mean over the settled module steps. The first step may have more calls, or be seen only in part.
    pub calls_a_step: f64,
    /// As this rank saw it, waiting for peers included.
    pub ns: Option<Summary>,
    /// For each call, the shortest time among the ranks that took part: the last to arrive waits
    /// for nobody. `None` unless all their captures were read.
    pub transfer_ns: Option<Summary>,
    /// The mean time that the rank worked before such a call, since the call before it or its step's start.
    pub worked_before_ns: f64,
    /// Every call came before its step's first pass or after its last, as the optimizer's do.
    pub is_outside_passes: bool,
    samples: Vec<(Meeting, u64)>,
}

/// Names one collective alike on every rank that took part in it.
type Meeting = u64;

fn is_transfer(collective: &Collective) -> bool {
    matches!(collective.kind.as_str(), "send" | "recv")
}

pub(super) fn summarize(
    capture: &Capture,
    passes: &PassSpans,
    counted_steps: &BTreeSet<usize>,
    is_warm: impl Fn(usize) -> bool,
) -> Vec<Communication> {
    let only_warm = capture.collectives.iter().any(|(step, _)| is_warm(*step));
    let mut turns = HashMap::new();
    let mut places = HashMap::new();
    let mut groups: Vec<Communication> = Vec::new();
    let mut resumed_ns = 0;
    for (step, call) in &capture.collectives {
        let ends = call.peer.map(|peer| match call.kind.as_str() {
            "send" => (capture.header.rank, peer),
            _ => (peer, capture.header.rank),
        });
        let ends = ends.filter(|_| is_transfer(call));
        let channel = (&call.group, ends, capture.steps.get(*step).map(|s| s.index));
        let turn: &mut u32 = turns.entry(channel).or_default();
        *turn += 1;
        let meeting = BuildHasherDefault::<DefaultHasher>::default().hash_one((channel, *turn));
        let caller = (call.module, call.pass.map(|p| p as u8), &call.part);
        // An asynchronous call's time includes the compute beside it, so it is no sample of a blocking one's.
        let exchange = (&call.kind, &call.group, ends, call.bytes, call.asynchronous);
        let place = *places.entry((caller, exchange)).or_insert_with(|| {
            groups.push(Communication {
                example: call.clone(),
                module: call.module.and_then(|id| Some(capture.modules.get(&id)?.path.clone())),
                calls: 0,
                calls_a_step: 0.0,
                ns: None,
                transfer_ns: None,
                worked_before_ns: 0.0,
                is_outside_passes: true,
                samples: Vec::new(),
            });
            groups.len() - 1
        });
        groups[place].calls += 1;
        if counted_steps.contains(step) {
            groups[place].calls_a_step += 1.0;
        }
        groups[place].is_outside_passes &=
            passes.get(step).is_some_and(|span| !span.contains(&call.start_ns));
        let step_start_ns = capture.steps.get(*step).map_or(0, |step| step.start_ns);
        groups[place].worked_before_ns += call.start_ns.saturating_sub(resumed_ns.max(step_start_ns)) as f64;
        let blocked_ns = call.duration_ns.filter(|_| !call.asynchronous).unwrap_or(0);
        resumed_ns = call.start_ns.saturating_add(blocked_ns);
        if let Some(ns) = call.duration_ns.filter(|_| is_warm(*step) || !only_warm) {
            groups[place].samples.push((meeting, ns));
        }
    }
    for group in &mut groups {
        group.calls_a_step /= counted_steps.len().max(1) as f64;
        group.worked_before_ns /= group.calls as f64;
        group.ns = Summary::of(group.samples.iter().map(|(_, ns)| *ns as f64));
    }
    groups
}

/// Fills in `transfer_ns` by matching each call with its peers' records of it. `groups` are those of all ranks.
pub(super) fn remove_waiting(groups: Vec<&mut Communication>) {
    let mut meetings: HashMap<Meeting, (u64, u32)> = HashMap::new();
    for (meeting, ns) in groups.iter().flat_map(|group| &group.samples) {
        let (shortest, present) = meetings.entry(*meeting).or_insert((u64::MAX, 0));
        *shortest = (*shortest).min(*ns);
        *present += 1;
    }
    for group in groups {
        let members = if is_transfer(&group.example) { 2 } else { group.example.group_size };
        let whole = std::mem::take(&mut group.samples).into_iter().map(|(meeting, _)| meetings[&meeting]);
        group.transfer_ns =
            Summary::of(whole.filter(|(_, present)| *present == members).map(|(ns, _)| ns as f64));
    }
}

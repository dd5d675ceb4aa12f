//! Collectives and transfers as statistics, with waiting told apart from moving bytes.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::Summary;
use crate::capture::{Capture, Collective};

/// The calls of one kind and size that one module makes in one pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Communication {
    /// The first of them.
    pub example: Collective,
    /// The enclosing module's path.
    pub module: Option<String>,
    pub calls: usize,
    /// As this rank saw it, waiting for peers included.
    pub ns: Option<Summary>,
    /// For each call, the shortest time among the ranks that took part: the last to arrive waits
    /// for nobody. `None` unless all their captures were read.
    pub transfer_ns: Option<Summary>,
    /// The mean time that the rank worked before such a call, since the call before it or its step's start.
    pub worked_before_ns: f64,
    samples: Vec<(Meeting, u64)>,
}

/// Names one collective alike on every rank that took part in it.
type Meeting = u64;

fn is_transfer(collective: &Collective) -> bool {
    matches!(collective.kind.as_str(), "send" | "recv")
}

pub(super) fn summarize(capture: &Capture, is_warm: impl Fn(usize) -> bool) -> Vec<Communication> {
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
        let channel =
            (&call.group, ends.filter(|_| is_transfer(call)), capture.steps.get(*step).map(|s| s.index));
        let turn: &mut u32 = turns.entry(channel).or_default();
        *turn += 1;
        let meeting = BuildHasherDefault::<DefaultHasher>::default().hash_one((channel, *turn));
        let alike =
            (call.module, call.pass.map(|p| p as u8), &call.part, &call.kind, &call.group, call.bytes);
        let place = *places.entry(alike).or_insert_with(|| {
            groups.push(Communication {
                example: call.clone(),
                module: call.module.and_then(|id| Some(capture.modules.get(&id)?.path.clone())),
                calls: 0,
                ns: None,
                transfer_ns: None,
                worked_before_ns: 0.0,
                samples: Vec::new(),
            });
            groups.len() - 1
        });
        groups[place].calls += 1;
        let step_start_ns = capture.steps.get(*step).map_or(0, |step| step.start_ns);
        groups[place].worked_before_ns += call.start_ns.saturating_sub(resumed_ns.max(step_start_ns)) as f64;
        let blocked_ns = call.duration_ns.filter(|_| !call.asynchronous).unwrap_or(0);
        resumed_ns = call.start_ns.saturating_add(blocked_ns);
        if let Some(ns) = call.duration_ns.filter(|_| is_warm(*step) || !only_warm) {
            groups[place].samples.push((meeting, ns));
        }
    }
    for group in &mut groups {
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

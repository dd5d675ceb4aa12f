//! A run's collectives, with those that every layer and every rank of a stage makes as one row.

use std::collections::BTreeMap;

use profile_agent_core::capture::Pass;
use profile_agent_core::profile::{Run, median};
use serde::Serialize;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Alike {
    pub stage: u32,
    pub kind: String,
    pub place: String,
    pub group_size: u32,
    pub bytes: u64,
    pub asynchronous: bool,
}

/// For one step of the median rank.
#[derive(Serialize)]
pub struct CollectiveRow {
    #[serde(flatten)]
    pub alike: Alike,
    pub calls: f64,
    pub ns: Option<f64>,
    pub transfer_ns: Option<f64>,
}

/// `layers.7.mlp` is `layers.*.mlp`.
pub fn without_numbers(path: &str) -> String {
    let part = |part| if str::parse::<u32>(part).is_ok() { "*" } else { part };
    path.split('.').map(part).collect::<Vec<_>>().join(".")
}

/// Longest first.
pub fn rows(run: &Run) -> Vec<CollectiveRow> {
    type Figures = [Option<f64>; 3];
    let mut ranks = BTreeMap::<Alike, Vec<Figures>>::new();
    for rank in &run.ranks {
        let mut own = BTreeMap::<Alike, Figures>::new();
        for group in rank.communication.iter().filter(|group| group.calls_a_step > 0.0) {
            let call = &group.example;
            let pass = call.pass.map_or("", Pass::name);
            let alike = Alike {
                stage: rank.job.stage,
                kind: call.kind.clone(),
                place: group
                    .module
                    .as_ref()
                    .map_or("between modules".into(), |m| format!("{} {pass}", without_numbers(m))),
                group_size: if call.peer.is_some() { 2 } else { call.group_size },
                bytes: call.bytes,
                asynchronous: call.asynchronous,
            };
            let each = [Some(1.0), group.ns.map(|ns| ns.median), group.transfer_ns.map(|ns| ns.median)];
            for (sum, each) in own.entry(alike).or_insert([Some(0.0); 3]).iter_mut().zip(each) {
                *sum = sum.zip(each).map(|(sum, each)| sum + group.calls_a_step * each);
            }
        }
        own.into_iter().for_each(|(alike, figures)| ranks.entry(alike).or_default().push(figures));
    }
    let row = |(alike, ranks): (Alike, Vec<Figures>)| {
        let [calls, ns, transfer_ns] =
            [0, 1, 2].map(|index| median(ranks.iter().filter_map(|rank| rank[index])));
        CollectiveRow { alike, calls: calls.unwrap_or(0.0), ns, transfer_ns }
    };
    let mut rows: Vec<_> = ranks.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.ns.unwrap_or(0.0).total_cmp(&a.ns.unwrap_or(0.0)));
    rows
}

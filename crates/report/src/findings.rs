//! What a reader of a run must know before trusting its figures.

use profile_agent_core::profile::{RankProfile, Run};

use crate::terminal::printable;

/// More than this many of one kind are counted, not listed.
const LISTED: usize = 3;

pub fn of(run: &Run) -> Vec<String> {
    let mut findings = Vec::new();
    if let Some((rank, failure)) = run.out_of_memory() {
        let pass = failure.pass.map(|pass| format!("'s {}", pass.name())).unwrap_or_default();
        let place = failure.module.as_ref().map(|module| format!(", in {}{pass}", printable(module)));
        findings.push(format!(
            "rank {rank} ran out of memory at step {}{}",
            failure.step,
            place.unwrap_or_default()
        ));
    }
    let slow = run.slow_peers();
    findings.extend(slow.iter().take(LISTED).map(|peer| match peer.rank {
        Some(rank) => {
            format!("rank {rank} is {:.2} times slower than its peers on stage {}", peer.ratio, peer.stage)
        }
        None => format!("stage {} is {:.2} times slower than the other stages", peer.stage, peer.ratio),
    }));
    if slow.len() > LISTED {
        findings.push(format!("{} more are slow; `export` lists them", slow.len() - LISTED));
    }
    findings.extend(doubts(run));
    findings
}

/// What limits the figures themselves.
pub fn doubts(run: &Run) -> Vec<String> {
    let mut findings = Vec::new();
    let missing = run.missing_ranks();
    if !run.is_timed() {
        findings.push(
            "this run was rehearsed with no device: its memory is the allocator's own, and it has no times"
                .into(),
        );
    } else if !missing.is_empty() {
        findings.push(format!(
            "no capture of rank {} (of {}); the rest is used",
            ranges(missing),
            run.world_size()
        ));
    }
    let those =
        |test: &dyn Fn(&RankProfile) -> bool| run.ranks.iter().filter(|rank| test(rank)).collect::<Vec<_>>();
    if let ranks @ [_, ..] = those(&|rank| !rank.complete).as_slice() {
        findings.push(format!(
            "the window of rank {} did not close: the job ended or was killed, or is still running",
            rank_list(ranks)
        ));
    }
    type DriftOf = fn(&RankProfile) -> Option<f64>;
    let drifts: [(&str, DriftOf); 2] =
        [("step time", |rank| rank.drift().step_time), ("memory", |rank| rank.drift().memory)];
    for (what, change) in drifts {
        if let ranks @ [first, ..] = those(&|rank| change(rank).is_some()).as_slice() {
            findings.push(format!(
                "{what} is still drifting on rank {}, by {:+.1}% over the window: profile later, with --start-step \
                 or `profile-agent trigger`",
                rank_list(ranks),
                100.0 * change(first).unwrap_or(0.0),
            ));
        }
    }
    let representative = run.representative_rank();
    if !representative.job.fused_communication.is_empty() && run.is_timed() {
        let kinds = printable(&representative.job.fused_communication.join(", "));
        findings.push(format!("communication fused into kernels ({kinds}) is part of the modules' times"));
    }
    if representative.header.module_steps > 0
        && !representative.steps.is_empty()
        && representative.blocks().all(|b| b.forward.calls == 0)
    {
        findings.push(
            "no block was measured: none matches --modules, or the model is compiled as a whole".into(),
        );
    }
    findings
}

pub fn rank_list(ranks: &[&RankProfile]) -> String {
    let numbers: Vec<u32> = ranks.iter().map(|rank| rank.header.rank).collect();
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    ranges(runs.map(|run| (run[0], run[run.len() - 1])).collect())
}

/// Such as `0,8-15`.
fn ranges(ranges: Vec<(u32, u32)>) -> String {
    const SHOWN: usize = 8;
    let text = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let more = (ranges.len() > SHOWN).then(|| "...".to_owned());
    ranges.iter().take(SHOWN).map(text).chain(more).collect::<Vec<_>>().join(",")
}

//! What matters most about a run, in words.

use std::collections::{BTreeMap, HashSet};

use profile_agent_core::profile::{HolderKind, Run};
use profile_agent_core::units::{format_bytes, format_ns};

use super::collectives::without_numbers;
use super::profile_data::Data;
use super::{Finding, count, percent};
use crate::advice;

/// Above this share of the limit, fragmentation alone can end a job.
const NEARLY_FULL: f64 = 0.9;

pub fn of(run: &Run, data: &Data) -> Vec<Finding> {
    let found = [
        out_of_memory(run, data),
        data_wait(data),
        host_wait(run),
        pipeline(data),
        slow_peer(run, data),
        // What is held at a failure lacks the request, so advice that follows from it alone could be wrong.
        peak(data).filter(|_| run.out_of_memory().is_none()),
        growth(run),
        heaviest_modules(data),
        communication(run, data),
        recompute(data),
        optimizer(data),
        outside(data),
        passes(data),
        Some(extent(run)),
    ];
    found.into_iter().flatten().collect()
}

fn out_of_memory(run: &Run, data: &Data) -> Option<Finding> {
    let (rank, failure) = run.out_of_memory()?;
    let pass = failure.pass.map_or("", |pass| pass.name());
    let place = failure.module.as_ref().map(|module| format!(", in {module} {pass}")).unwrap_or_default();
    let mut sentences = vec![format!("It failed at step {}{}.", failure.step, place.trim_end())];
    let holdings = data.details.get(&rank).and_then(|detail| Some(&detail.memory.as_ref()?.holdings));
    sentences.extend(advice::after_failure(
        run,
        run.ranks.iter().find(|own| own.header.rank == rank)?,
        holdings,
    ));
    Some(Finding::new(10.0, format!("Rank {rank} ran out of memory"), sentences.join(" ")).problem())
}

fn data_wait(data: &Data) -> Option<Finding> {
    let share = data.share(|parts| parts.data).filter(|&share| share >= advice::LEAST_SHARE)?;
    let headline = format!("{} of a step is waiting for data", percent(share));
    Some(Finding::new(2.5 * share, headline, advice::DATA_REMEDY.into()))
}

fn host_wait(run: &Run) -> Option<Finding> {
    let rank = run.representative_rank();
    let (share, _) = advice::host_wait(rank).filter(|(share, _)| *share >= advice::LEAST_HOST_SHARE)?;
    let headline = format!("The device waits for the host for about {} of a step", percent(share));
    Some(Finding::new(2.0 * share, headline, advice::host_remedy(&rank.header.device)))
}

fn pipeline(data: &Data) -> Option<Finding> {
    let share = data.share(|parts| parts.pipeline).filter(|&share| share >= advice::LEAST_SHARE)?;
    let headline = format!("{} of a step is waiting for the pipeline", percent(share));
    Some(Finding::new(2.0 * share, headline, advice::PIPELINE_REMEDY.into()))
}

fn slow_peer(run: &Run, data: &Data) -> Option<Finding> {
    let slow = &data.slow;
    let worst = slow.first()?;
    let (headline, mut detail) = match worst.rank {
        Some(rank) => {
            let host = run.ranks.iter().find(|own| own.header.rank == rank).map_or("", |own| &own.header.host);
            let host = if host.is_empty() { String::new() } else { format!(" on {host}") };
            (
                format!("Rank {rank} computes {:.2} times as long as its peers", worst.ratio),
                format!("The others wait for it. Check its device{host}, and whether it gets more data."),
            )
        }
        None => (
            format!("Stage {} computes {:.2} times as long as the other stages", worst.stage, worst.ratio),
            "The slowest stage sets the pipeline's pace. Give it fewer layers; profile-agent search finds the split.".into(),
        ),
    };
    if slow.len() > 1 {
        detail += &format!(" Also slow: {} more.", slow.len() - 1);
    }
    Some(Finding::new(1.3 - 1.0 / worst.ratio, headline, detail).problem())
}

fn peak(data: &Data) -> Option<Finding> {
    let memory = data.details.get(&data.fullest)?.memory.as_ref()?;
    let (_, bytes, place) = &memory.peak;
    let largest = memory.holdings.largest()?;
    let (bytes, rank) = (*bytes as f64, data.fullest);
    let whose = if data.ranks.len() > 1 { format!("Rank {rank}'s") } else { "The".into() };
    let detail = format!("{whose} peak of {} comes {place}.", format_bytes(bytes));
    let share =
        format!("{} of the memory peak is {}", percent(largest.bytes as f64 / bytes), largest.kind.name());
    Some(match data.limit_bytes.map(|limit| bytes / limit as f64).filter(|&full| full >= NEARLY_FULL) {
        Some(full) => {
            let headline = if full > 1.0 {
                "Memory is over the limit".into()
            } else {
                format!("Memory is {} full", percent(full))
            };
            Finding::new(0.9, headline, format!("{detail} {share}.")).problem()
        }
        None => {
            let remedy = match largest.kind {
                HolderKind::Activations => " Recompute or a smaller micro-batch would lower it.",
                HolderKind::LogitsAndLoss => {
                    " A smaller micro-batch or a chunked loss would lower it, and recompute would not."
                }
                HolderKind::Parameters
                | HolderKind::TrainedWeights
                | HolderKind::FrozenWeights
                | HolderKind::Gradients
                | HolderKind::OptimizerState
                | HolderKind::LastingState => " That part shrinks with sharding, not with the micro-batch.",
                _ => "",
            };
            Finding::new(0.3, share, detail + remedy)
        }
    })
}

fn growth(run: &Run) -> Option<Finding> {
    let growing = run.ranks.iter().filter_map(|rank| Some((rank.drift().memory?, rank.header.rank)));
    let (change, rank) = growing.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(change, _)| *change >= 0.01)?;
    let detail = format!(
        "What rank {rank} keeps between steps rose by {} over the window. Something may hold on to each step's tensors.",
        percent(change)
    );
    Some(Finding::new(0.5 + change, "Memory grows from step to step".into(), detail).problem())
}

fn heaviest_modules(data: &Data) -> Option<Finding> {
    let paths: HashSet<&str> = data.modules.iter().map(|module| module.path.as_str()).collect();
    let mut groups = BTreeMap::<String, Vec<(&str, f64)>>::new();
    for module in &data.modules {
        if !module.path.match_indices('.').any(|(dot, _)| paths.contains(&module.path[..dot])) {
            groups
                .entry(without_numbers(&module.path))
                .or_default()
                .push((&module.path, module.step_ns.iter().sum()));
        }
    }
    let sum = |members: &Vec<(&str, f64)>| members.iter().map(|member| member.1).sum::<f64>();
    let total: f64 = groups.values().map(sum).sum();
    let (name, members) =
        groups.iter().max_by(|a, b| sum(a.1).total_cmp(&sum(b.1))).filter(|_| total > 0.0)?;
    let (slowest, ns) = members.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let share = percent(sum(members) / total);
    let (headline, detail) = match members.len() {
        1 => (
            format!("{slowest} takes {share} of the time in modules"),
            format!("That is {} a step.", format_ns(*ns)),
        ),
        number => (
            format!("{name} ({number} modules) take {share} of the time in modules"),
            format!(
                "Each takes {} a step on average; the slowest, {slowest}, takes {}.",
                format_ns(sum(members) / number as f64),
                format_ns(*ns)
            ),
        ),
    };
    Some(Finding::new(0.25, headline, detail))
}

fn communication(run: &Run, data: &Data) -> Option<Finding> {
    let share = data.share(|parts| parts.communication).filter(|&share| share > 0.0)?;
    let (longest, ns) = data.collectives.first().and_then(|row| Some((row, row.ns?)))?;
    let mut detail = format!(
        "The longest is {} ({}), at {} a step",
        longest.alike.kind,
        longest.alike.place,
        format_ns(ns)
    );
    if let Some(moving) = longest.transfer_ns.filter(|&moving| moving < ns) {
        detail += &format!(", of which {} is waiting for other ranks", percent(1.0 - moving / ns));
    }
    Some(Finding::new(
        2.0 * share,
        format!("{} of a step goes to communication", percent(share)),
        format!("{detail}. {}", advice::communication_remedy(run.representative_rank())),
    ))
}

fn recompute(data: &Data) -> Option<Finding> {
    let share = data.share(|parts| parts.recompute).filter(|&share| share > 0.0)?;
    let peak = data.ranks.iter().filter_map(|rank| rank.peak_bytes).max();
    let free = data.limit_bytes.zip(peak).map(|(limit, peak)| limit.saturating_sub(peak));
    let free = free
        .map(|bytes| format!("{} stay free at the peak. ", format_bytes(bytes as f64)))
        .unwrap_or_default();
    let detail = free + advice::RECOMPUTE_REMEDY;
    Some(Finding::new(2.0 * share, format!("Recompute takes {} of a step", percent(share)), detail))
}

fn optimizer(data: &Data) -> Option<Finding> {
    let share = data.share(|parts| parts.optimizer).filter(|&share| share >= 0.1)?;
    let detail = advice::OPTIMIZER_REMEDY;
    Some(Finding::new(
        1.5 * share,
        format!("The optimizer takes {} of a step", percent(share)),
        detail.into(),
    ))
}

fn outside(data: &Data) -> Option<Finding> {
    let share = data.share(|parts| parts.other).filter(|&share| share >= 0.2)?;
    let detail =
        "That is code between modules, modules that --modules leaves out, and collectives that C++ issues.";
    Some(Finding::new(
        share,
        format!("{} of a step is outside the measured modules", percent(share)),
        detail.into(),
    ))
}

fn passes(data: &Data) -> Option<Finding> {
    let (forward, backward) = (data.share(|parts| parts.forward)?, data.share(|parts| parts.backward)?);
    (forward > 0.0 && backward > 0.0).then(|| {
        let headline = format!("Backward takes {:.1} times as long as forward", backward / forward);
        let detail = format!(
            "They are {} and {} of a step. Where matrix products dominate, twice as long is usual.",
            percent(backward),
            percent(forward)
        );
        Finding::new(0.1, headline, detail)
    })
}

fn extent(run: &Run) -> Finding {
    let (steps, ranks) =
        (count(run.representative_rank().steps.len(), "step"), count(run.ranks.len(), "rank"));
    let detail = "The job's first step is warm-up, and is left out of the figures where there are others.";
    Finding::new(0.0, format!("The capture holds {steps} of {ranks}"), detail.into())
}

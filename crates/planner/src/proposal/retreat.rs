//! What to try next where every run of a plain loop has run out of memory.

use profile_agent_core::capture::Sharding;
use profile_agent_core::profile::Run;
use profile_agent_core::units::{MIB, format_bytes};

use super::document::{Candidate, PricedSetting};
use super::loop_job::LoopJob;
use crate::cost::Refusal;
use crate::cost::blocks::{Failure, LoopSetting, ShardChange};

/// A smaller size is looked for from here down at most.
const LARGEST_RETREAT: u32 = 1 << 16;

pub(super) fn after_failures(job: &LoopJob<'_>) -> Result<Candidate, Refusal> {
    let setting_of = |run: &Run| LoopSetting::of(&run.layout());
    let Some(failed) = job.failed.iter().map(|run| setting_of(run)).min() else {
        return Err(Refusal::Unknown(
            "no run has both a finished step and a known micro-batch size (dimension 0 of the model's first \
             tensor input), so there is nothing to predict from"
                .into(),
        ));
    };
    for run in job.failed.iter().rev().filter(|run| setting_of(run) == failed) {
        if let Some(failure) = run.ranks.iter().find_map(Failure::of) {
            return remedy(job, failed, run.sharding(), &failure);
        }
    }
    halve(job, failed)
}

/// The largest micro-batch that a failure leaves room for. Sharding further and recompute cost more time, and
/// come second and third.
fn remedy(
    job: &LoopJob<'_>,
    failed: LoopSetting,
    captured: Option<&Sharding>,
    failure: &Failure,
) -> Result<Candidate, Refusal> {
    let mut shardings = vec![job.sharding.clone()];
    shardings.extend(job.leanest_sharding().map(Some));
    let mut smallest = None;
    let modes: &[bool] = if failed.recompute { &[true] } else { &[false, true] };
    for &recompute in modes {
        for sharding in &shardings {
            let change = captured.zip(sharding.as_ref()).map(|(from, to)| ShardChange::between(from, to));
            let need = failure.under(change.unwrap_or(ShardChange::NONE));
            let price = |setting: LoopSetting| PricedSetting {
                layout: job.layout(setting),
                sharding: sharding.clone(),
                memory_mib: Some(need.peak_bytes(setting) / MIB),
                fits: need.fits(setting, job.limit_bytes),
                ..PricedSetting::default()
            };
            let settings =
                (1..=failed.mbs.min(LARGEST_RETREAT)).rev().map(|mbs| LoopSetting { mbs, recompute });
            let mut open = settings.filter(|setting| {
                job.micro_batches(setting.mbs).is_some() && !job.has_failed(*setting, sharding.as_ref())
            });
            if let Some(setting) = open.clone().find(|setting| need.fits(*setting, job.limit_bytes)) {
                return Ok(Candidate { reason: Some(cause(job, failed, failure)), ..price(setting).into() });
            }
            smallest = smallest.or_else(|| open.next_back().map(price));
        }
    }
    let reason = format!(
        "{}. No size should fit, even with recompute. Weights, gradients and optimizer state take about {}",
        cause(job, failed, failure),
        format_bytes(failure.fixed_bytes())
    );
    // The need is only an estimate, so the smallest size is still worth a try.
    let smallest = smallest.ok_or_else(|| Refusal::Unknown(format!("{reason}: use more devices")))?;
    Ok(Candidate { reason: Some(reason), ..smallest.into() })
}

fn cause(job: &LoopJob<'_>, failed: LoopSetting, failure: &Failure) -> String {
    let room = format_bytes(failure.capacity_bytes().min(job.limit_bytes));
    let needed = format_bytes(failure.peak_bytes(failed));
    format!("mbs {} ran out of memory: it needs about {needed}, and there was room for {room}", failed.mbs)
}

/// For a failure that tells nothing of its need.
fn halve(job: &LoopJob<'_>, failed: LoopSetting) -> Result<Candidate, Refusal> {
    let half = (failed.mbs / 2).min(LARGEST_RETREAT);
    let setting = match (1..=half).rev().find(|mbs| job.micro_batches(*mbs).is_some()) {
        Some(mbs) => LoopSetting { mbs, ..failed },
        None => LoopSetting { recompute: true, ..failed },
    };
    if job.has_failed(setting, job.sharding.as_ref()) {
        let cause = format!("mbs {} ran out of memory even with recompute: use more devices", failed.mbs);
        return Err(Refusal::Unknown(cause));
    }
    let unpriced = PricedSetting {
        layout: job.layout(setting),
        sharding: job.sharding.clone(),
        fits: true,
        ..PricedSetting::default()
    };
    let reason = format!("mbs {} ran out of memory before it finished a step", failed.mbs);
    Ok(Candidate { reason: Some(reason), ..unpriced.into() })
}

//! What matters most about a plan, in words.

use profile_agent_core::profile::median;
use profile_agent_core::units::{format_bytes, format_ns};
use profile_agent_planner::cost::{Estimate, TimeTerms};

use super::subject::{PlanSubject, TrialResult};
use crate::html::{Finding, count, percent};

/// A smaller share of a step is not worth looking for memory.
const WORTHWHILE_GAIN: f64 = 0.02;
/// A smaller share of a step is not named as a cost.
const NOTICEABLE_COST: f64 = 0.005;

// A page shows the findings with the highest weights. The answer and a warning that nothing is measured
// always lead. A cost or a gain adds its share of a step to the weight of a remark, so one of 15% or more
// goes before the accuracy of the trials.
const ANSWER_WEIGHT: f64 = 10.0;
const UNMEASURED_WEIGHT: f64 = 5.0;
const ACCURACY_WEIGHT: f64 = 0.35;
const REMARK_WEIGHT: f64 = 0.2;
const ASIDE_WEIGHT: f64 = 0.1;

pub(super) fn of(subject: PlanSubject) -> Vec<Finding> {
    let overview = subject.overview;
    let mut findings = vec![match &overview.best {
        Some(best) => choice(subject, best),
        None => nothing_fits(subject),
    }];
    findings.extend(trust(subject));
    if let Some(shown) = overview.best.as_ref().or(overview.smallest_over_limit.as_ref()) {
        findings.extend(overhead(shown));
        findings.extend(memory(subject, shown));
    }
    findings
}

fn choice(subject: PlanSubject, best: &Estimate) -> Finding {
    let step = match subject.measured_ns(&best.layout) {
        Some(ns) => format!("A step took {} in its trial.", format_ns(ns)),
        None => format!("A step is predicted to take {}.", format_ns(best.step_ns())),
    };
    let headline = format!("Train with {}", subject.name(&best.layout));
    Finding::new(ANSWER_WEIGHT, headline, format!("{step} {}", comparison(subject, best)))
}

/// How the best layout stands to the script's own, or without a script to the next best.
fn comparison(subject: PlanSubject, best: &Estimate) -> String {
    let overview = subject.overview;
    let Some(own) = &overview.original else {
        let Some(next) = &overview.runner_up else { return "No other layout fits.".into() };
        let difference = difference(best.step_ns(), next.step_ns);
        return format!("By prediction that is {difference} with the next, {}.", subject.name(&next.layout));
    };
    if subject.is_same(&own.layout, &best.layout) {
        return "The script has this layout already.".into();
    }
    if !own.fits(overview.limit_bytes) {
        return "The script's own layout does not fit.".into();
    }
    match subject.measured_ns(&best.layout).zip(subject.measured_ns(&own.layout)) {
        Some((best_ns, own_ns)) => {
            format!("That is {} the script's own layout took.", difference(best_ns, own_ns))
        }
        None => format!(
            "By prediction that is {} with the script's own layout.",
            difference(best.step_ns(), own.step_ns())
        ),
    }
}

fn difference(own_ns: f64, other_ns: f64) -> String {
    let saved = 1.0 - own_ns / other_ns;
    format!("{} {} than", percent(saved.abs()), if saved >= 0.0 { "less" } else { "more" })
}

fn nothing_fits(subject: PlanSubject) -> Finding {
    let overview = subject.overview;
    let detail = match &overview.smallest_over_limit {
        Some(closest) => format!(
            "The closest, {}, needs {}. Add devices, or loosen the search's bounds.",
            subject.name(&closest.layout),
            format_bytes(closest.needed_under(overview.limit_bytes))
        ),
        None => "No layout is legal for these devices, this global batch size and these bounds.".into(),
    };
    Finding::new(ANSWER_WEIGHT, format!("Nothing fits in {}", format_bytes(overview.limit_bytes)), detail)
        .problem()
}

fn trust(subject: PlanSubject) -> Option<Finding> {
    if subject.overview.is_first_answer {
        let detail =
            "The times come from the model's sizes and the device's rates. One profiled run calibrates them.";
        return Some(
            Finding::new(UNMEASURED_WEIGHT, "Nothing has been measured yet".into(), detail.into()).problem(),
        );
    }
    let mut errors = Vec::new();
    for trial in subject.trials {
        if let (TrialResult::Measured { time_ms, .. }, Some(predicted)) =
            (&trial.result, trial.predicted_time_ms)
        {
            errors.push((predicted / time_ms - 1.0).abs());
        }
    }
    let headline = format!("The last trial's step time was predicted within {}", percent(*errors.last()?));
    let detail = format!(
        "Each prediction was made before its trial ran. Over {}, the median error was {}.",
        count(errors.len(), "trial"),
        percent(median(errors.iter().copied())?)
    );
    Some(Finding::new(ACCURACY_WEIGHT, headline, detail))
}

fn overhead(estimate: &Estimate) -> Option<Finding> {
    // The terms leave out what measured runs add, so they are set against the step without it too.
    let formula_ns = |time: &TimeTerms| time.total() - time.correction;
    let step_ns = estimate.stages.iter().map(|stage| formula_ns(&stage.time)).fold(0.0, f64::max);
    let share = |term: fn(&TimeTerms) -> f64| {
        let sum_ns: f64 = estimate.stages.iter().map(|stage| term(&stage.time)).sum();
        sum_ns / estimate.stages.len() as f64 / step_ns
    };
    let costs = [
        (
            share(|time| time.bubble),
            "pipeline bubbles",
            "More micro-batches a step, or virtual stages, shrink them.",
        ),
        (share(|time| time.recompute), "recompute", "It is the price of fitting in memory."),
        (
            share(|time| time.collectives + time.transfers),
            "communication within the model",
            "It is the price of splitting the model.",
        ),
        (
            share(|time| time.gradient_sync),
            "reducing gradients",
            "Overlapping it with backward, or a larger batch, hides it.",
        ),
        (share(|time| time.optimizer), "the optimizer", "A larger global batch lowers its share."),
    ];
    let computing = percent(share(|time| time.forward + time.backward));
    let (largest, name, remedy) = costs.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    if largest < NOTICEABLE_COST {
        let detail = "No other cost that the model prices reaches half a percent.".into();
        return Some(Finding::new(
            ASIDE_WEIGHT,
            format!("Forward and backward take {computing} of a step"),
            detail,
        ));
    }
    Some(Finding::new(
        REMARK_WEIGHT + largest,
        format!("{} of a step goes to {name}", percent(largest)),
        format!("That is the largest cost beside forward and backward, which take {computing}. {remedy}"),
    ))
}

fn memory(subject: PlanSubject, shown: &Estimate) -> Option<Finding> {
    let overview = subject.overview;
    let limit_bytes = overview.limit_bytes;
    let (index, fullest) = shown.fullest_stage()?;
    let (term, bytes) = fullest.named().into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let stage =
        if shown.stages.len() > 1 { format!("Stage {index}, the fullest,") } else { "A device".into() };
    let holds =
        format!("{stage} holds {}, with {} for {term}.", format_bytes(fullest.total()), format_bytes(bytes));
    if let Some(faster) = overview.fastest_over_limit.as_ref().filter(|_| overview.best.is_some()) {
        let gain = 1.0 - faster.step_ns() / shown.step_ns();
        let lacking_bytes = faster.needed_bytes() - limit_bytes;
        if gain >= WORTHWHILE_GAIN && lacking_bytes > 0.0 {
            return Some(Finding::new(
                REMARK_WEIGHT + gain,
                format!("{} more memory would save {} of a step", format_bytes(lacking_bytes), percent(gain)),
                format!("It would allow {}. {holds}", subject.name(&faster.layout)),
            ));
        }
    }
    let headline = if shown.needed_bytes() < limit_bytes {
        format!("{} of memory stay free", format_bytes(limit_bytes - shown.needed_bytes()))
    } else {
        format!("The largest use of memory is {term}")
    };
    Some(Finding::new(REMARK_WEIGHT, headline, holds))
}

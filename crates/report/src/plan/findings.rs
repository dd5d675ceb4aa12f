//! What matters most about a plan, in words.

use profile_agent_core::profile::median;
use profile_agent_core::units::{format_bytes, format_ns};
use profile_agent_planner::PricedLayout;
use profile_agent_planner::cost::{Estimate, TimeTerms};

use super::answer::grounds_sentence;
use super::subject::{PlanSubject, TrialResult};
use super::sweep;
use super::wording::{capitalized, time_difference};
use crate::html::{Finding, count, percent};

/// A smaller share of a step is not worth looking for memory.
const WORTHWHILE_GAIN: f64 = 0.02;
/// A smaller share of a step is not named as a cost.
const NOTICEABLE_COST: f64 = 0.005;

// A page shows the findings with the highest weights. That nothing is measured goes before the answer, which
// goes before all else. A cost or a gain adds its share of a step to the weight of a remark, so one of 15% or
// more goes before the accuracy of the trials.
const UNMEASURED_WEIGHT: f64 = 20.0;
const NOTHING_FITS_WEIGHT: f64 = 30.0;
const ANSWER_WEIGHT: f64 = 10.0;
const SWEEP_WEIGHT: f64 = 15.0;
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
    findings.extend(size_found(subject));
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
    let verb = if subject.overview.is_first_answer { "Try" } else { "Train with" };
    let mut detail = format!("{step} {}", comparison(subject, best));
    if subject.priced(&best.layout).is_some_and(PricedLayout::must_convert_checkpoint) {
        detail += " The checkpoint must be converted first.";
    }
    detail += &format!(" What it rests on: {}.", grounds_sentence(best.rests_on));
    Finding::new(ANSWER_WEIGHT, format!("{verb} {}", subject.name(&best.layout)), detail)
}

/// How the best layout stands to the script's own, or without a script to the next best.
fn comparison(subject: PlanSubject, best: &Estimate) -> String {
    let overview = subject.overview;
    if let Some(sentence) =
        subject.priced(&best.layout).and_then(|priced| subject.answer(priced).against_script())
    {
        return format!("{}.", capitalized(&sentence));
    }
    let Some(next) = &overview.runner_up else { return "No other layout fits.".into() };
    let difference = time_difference(best.step_ns(), next.step_ns);
    format!("By prediction that is {difference} with the next, {}.", subject.name(&next.layout))
}

fn size_found(subject: PlanSubject) -> Option<Finding> {
    let swept = subject.overview.sweep.as_ref().filter(|sweep| sweep.fewest_nodes.is_some())?;
    let detail = Vec::from_iter(
        sweep::untried(swept).into_iter().chain(["The rest of this page is the plan for that size."]),
    );
    Some(Finding::new(SWEEP_WEIGHT, sweep::headline(swept), detail.join(" ")))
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
    Finding::new(
        NOTHING_FITS_WEIGHT,
        format!("Nothing fits in {}", format_bytes(overview.limit_bytes)),
        detail,
    )
    .problem()
}

fn trust(subject: PlanSubject) -> Option<Finding> {
    if subject.overview.is_first_answer {
        let detail =
            "The times come from the model's sizes and the device's rates. One profiled run calibrates them.";
        let is_rehearsed = subject.overview.best.as_ref().is_some_and(|best| best.is_rehearsed);
        let headline =
            if is_rehearsed { "No time has been measured yet" } else { "Nothing has been measured yet" };
        return Some(Finding::new(UNMEASURED_WEIGHT, headline.into(), detail.into()).problem());
    }
    let mut errors = Vec::new();
    for trial in subject.trials {
        if let (TrialResult::Measured { time_ms, .. }, Some(predicted)) =
            (&trial.result, trial.predicted_time_ms)
        {
            errors.push((predicted / time_ms - 1.0).abs());
        }
    }
    let headline = format!("The last trial's step time was predicted within {}", error_size(*errors.last()?));
    let detail = format!(
        "Each prediction was made before its trial ran. Over {}, the median error was {}.",
        count(errors.len(), "trial"),
        error_size(median(errors.iter().copied())?)
    );
    Some(Finding::new(ACCURACY_WEIGHT, headline, detail))
}

/// Only a prediction that is too high can be off by the whole.
fn error_size(share: f64) -> String {
    if share < 1.0 { percent(share) } else { format!("a factor of {:.1}", 1.0 + share) }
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
    // Runs may have shown the stage to hold less than the formula gives its largest term.
    let bytes = bytes.min(fullest.total());
    let stage =
        if shown.stages.len() > 1 { format!("Stage {index}, the fullest,") } else { "A device".into() };
    let holds =
        format!("{stage} holds {}, with {} for {term}.", format_bytes(fullest.total()), format_bytes(bytes));
    if let Some(faster) = overview.fastest_over_limit.as_ref().filter(|_| overview.best.is_some()) {
        let gain = 1.0 - faster.step_ns() / shown.step_ns();
        let lacking_bytes = faster.needed_bytes() - limit_bytes;
        // With nothing measured, neither figure is sure enough for a headline.
        if !overview.is_first_answer && gain >= WORTHWHILE_GAIN && lacking_bytes > 0.0 {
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

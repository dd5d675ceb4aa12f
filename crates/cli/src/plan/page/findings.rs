//! What matters most about a plan, in words.

use profile_agent_core::profile::median;
use profile_agent_core::units::{format_bytes, format_ns};
use profile_agent_planner::cost::{Estimate, TimeTerms};
use profile_agent_report::html::{Finding, count, percent};

use super::{PlanReport, Priced, TrialResult};

/// A smaller gain is not worth looking for memory.
const WORTHWHILE_GAIN: f64 = 0.02;

pub fn of(report: &PlanReport, priced: &Priced) -> Vec<Finding> {
    let closest = || priced.beyond.iter().min_by(|a, b| a.needed_bytes().total_cmp(&b.needed_bytes()));
    let first = match &priced.best {
        Some(best) => choice(report, best, priced.current.as_ref()),
        None => nothing_fits(report, closest()),
    };
    let shown = priced.best.as_ref().or_else(closest);
    let rest =
        [trust(report), shown.and_then(overhead), shown.and_then(|shown| memory(report, shown, priced))];
    [first].into_iter().chain(rest.into_iter().flatten()).collect()
}

fn choice(report: &PlanReport, best: &Estimate, current: Option<&Estimate>) -> Finding {
    let measured = report.measured_ns(&best.layout);
    let mut detail = match measured {
        Some(ns) => format!("A step took {} in its trial.", format_ns(ns)),
        None => format!("A step is predicted to take {}.", format_ns(best.step_ns())),
    };
    let against = |own_ns: f64, other_ns: f64| match 1.0 - own_ns / other_ns {
        saved if saved >= 0.0 => format!("{} less than", percent(saved)),
        saved => format!("{} more than", percent(-saved)),
    };
    let runner_up = report.results.iter().find(|found| !report.is_same(&found.layout, &best.layout));
    detail += &match (current, runner_up) {
        (Some(own), _) if report.is_same(&own.layout, &best.layout) => {
            " The script has this layout already.".into()
        }
        (Some(own), _) if !own.fits(report.planner.problem.limit_bytes) => {
            " The script's own layout does not fit.".into()
        }
        (Some(own), _) => match measured.zip(report.measured_ns(&own.layout)) {
            Some((best, own)) => format!(" That is {} the script's own layout took.", against(best, own)),
            None => format!(
                " By prediction that is {} with the script's own layout.",
                against(best.step_ns(), own.step_ns())
            ),
        },
        (None, Some(next)) => {
            format!(
                " By prediction that is {} with the next, {}.",
                against(best.step_ns(), next.step_ns),
                report.name(&next.layout)
            )
        }
        (None, None) => " No other layout fits.".into(),
    };
    Finding::new(10.0, format!("Train with {}", report.name(&best.layout)), detail)
}

fn nothing_fits(report: &PlanReport, closest: Option<&Estimate>) -> Finding {
    let detail = match closest {
        Some(closest) => format!(
            "The closest, {}, needs {}. Add devices, or loosen the search's bounds.",
            report.name(&closest.layout),
            format_bytes(closest.needed_bytes())
        ),
        None => "No layout is legal for these devices, this global batch size and these bounds.".into(),
    };
    Finding::new(
        10.0,
        format!("Nothing fits in {}", format_bytes(report.planner.problem.limit_bytes)),
        detail,
    )
    .problem()
}

fn trust(report: &PlanReport) -> Option<Finding> {
    if report.planner.is_first_answer() {
        let detail =
            "The figures come from the model's sizes and a typical device. One profiled run calibrates them.";
        return Some(Finding::new(5.0, "Nothing has been measured yet".into(), detail.into()).problem());
    }
    let errors: Vec<f64> = (report.trials.iter())
        .filter_map(|trial| match trial.result {
            TrialResult::Measured { time_ms, .. } => Some((trial.predicted_time_ms? / time_ms - 1.0).abs()),
            _ => None,
        })
        .collect();
    let (last, usual) = (percent(*errors.last()?), percent(median(errors.iter().copied())?));
    let detail = format!(
        "Each prediction was made before its trial ran. Over {}, the median error was {usual}.",
        count(errors.len(), "trial")
    );
    Some(Finding::new(0.35, format!("The last trial's step time was predicted within {last}"), detail))
}

fn overhead(estimate: &Estimate) -> Option<Finding> {
    let mean = |term: fn(&TimeTerms) -> f64| {
        estimate.stages.iter().map(|stage| term(&stage.time)).sum::<f64>()
            / estimate.stages.len() as f64
            / estimate.step_ns()
    };
    let costs = [
        (
            mean(|time| time.bubble),
            "pipeline bubbles",
            "More micro-batches a step, or virtual stages, shrink them.",
        ),
        (mean(|time| time.recompute), "recompute", "It is the price of fitting in memory."),
        (
            mean(|time| time.collectives + time.transfers),
            "communication within the model",
            "It is the price of splitting the model.",
        ),
        (
            mean(|time| time.gradient_sync),
            "reducing gradients",
            "Overlapping it with backward, or a larger batch, hides it.",
        ),
        (mean(|time| time.optimizer), "the optimizer", "A larger global batch lowers its share."),
    ];
    let computing = percent(mean(|time| time.forward + time.backward));
    let (share, name, remedy) = costs.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(match share >= 0.005 {
        true => Finding::new(
            0.2 + share,
            format!("{} of a step goes to {name}", percent(share)),
            format!("That is the largest cost beside forward and backward, which take {computing}. {remedy}"),
        ),
        false => Finding::new(
            0.1,
            format!("Forward and backward take {computing} of a step"),
            "No other cost that the model prices reaches half a percent.".into(),
        ),
    })
}

fn memory(report: &PlanReport, shown: &Estimate, priced: &Priced) -> Option<Finding> {
    let limit = report.planner.problem.limit_bytes;
    let stages = shown.stages.iter().map(|stage| stage.memory).enumerate();
    let (index, fullest) = stages.rev().max_by(|a, b| a.1.total().total_cmp(&b.1.total()))?;
    let (term, bytes) = fullest.named().into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let stage =
        if shown.stages.len() > 1 { format!("Stage {index}, the fullest,") } else { "A device".into() };
    let holds =
        format!("{stage} holds {}, with {} for {term}.", format_bytes(fullest.total()), format_bytes(bytes));
    let faster =
        priced.beyond.first().filter(|faster| priced.best.is_some() && faster.needed_bytes() > limit);
    let gain = faster.map(|faster| (faster, 1.0 - faster.step_ns() / shown.step_ns()));
    Some(match gain.filter(|(_, gain)| *gain >= WORTHWHILE_GAIN) {
        Some((faster, gain)) => Finding::new(
            0.2 + gain,
            format!(
                "{} more memory would save {} of a step",
                format_bytes(faster.needed_bytes() - limit),
                percent(gain)
            ),
            format!("It would allow {}. {holds}", report.name(&faster.layout)),
        ),
        None if shown.needed_bytes() < limit => Finding::new(
            0.2,
            format!("{} of memory stay free", format_bytes(limit - shown.needed_bytes())),
            holds,
        ),
        None => Finding::new(0.2, format!("The largest use of memory is {term}"), holds),
    })
}

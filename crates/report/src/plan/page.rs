//! The HTML report of a search or a tune.

use anyhow::Result;
use profile_agent_core::units::{MIB, format_bytes, format_ns};
use profile_agent_planner::cost::Estimate;
use profile_agent_planner::{Overview, ShownLayout};
use serde_json::{Value, json};

use super::findings;
use super::schedule::Schedule;
use super::subject::{PlanSubject, ReportedTrial, TrialResult};
use crate::html::{KeyFigure, Page, count, percent};

const SCRIPT: &str = include_str!("../../templates/plan.js");
/// All the schedules of a page together have at most this many passes, which bounds its size.
const PASSES_DRAWN: usize = 80_000;

/// `trials` are in the order in which they ran. A search has none.
pub fn page(overview: &Overview, trials: &[ReportedTrial]) -> Result<String> {
    let subject = PlanSubject { overview, trials };
    let mut passes_left = PASSES_DRAWN;
    let layouts: Vec<_> =
        overview.shown.iter().map(|shown| layout(subject, shown, &mut passes_left)).collect();
    let named_trials: Vec<_> =
        trials.iter().map(|trial| json!({"name": subject.name(&trial.layout), "trial": trial})).collect();
    Page {
        kind: "plan",
        title: format!("Plan for {}", overview.label),
        subtitle: subtitle(overview),
        findings: findings::of(subject),
        figures: figures(subject),
        notes: overview.notes.iter().map(ToString::to_string).collect(),
        script: SCRIPT,
        data: json!({
            "limit_mib": overview.limit_bytes / MIB,
            "fitting": overview.fitting,
            "layouts": layouts,
            "trials": named_trials,
        }),
    }
    .render()
}

fn subtitle(overview: &Overview) -> String {
    let workload = &overview.workload;
    let mut parts = vec![count(workload.cluster.devices as usize, "device")];
    parts.push(format!("global batch {}", workload.global_batch_size));
    parts.extend(workload.model.num_layers.map(|layers| format!("{layers} layers")));
    parts.extend(workload.model.seq_length.map(|tokens| format!("{tokens} tokens a sequence")));
    parts.push(format!("{} cost model", overview.cost_model));
    parts.join(" · ")
}

fn layout(subject: PlanSubject, shown: &ShownLayout, passes_left: &mut usize) -> Value {
    let ShownLayout { estimate, priced, is_detailed } = shown;
    let (overview, layout) = (subject.overview, &estimate.layout);
    let is =
        |other: &Option<Estimate>| other.as_ref().is_some_and(|other| subject.is_same(&other.layout, layout));
    let micro_batches = overview.workload.micro_batches(layout);
    let detail = is_detailed.then(|| {
        json!({
            "flags": priced.flags,
            "layers": layout.num_layer_list,
            "stages": priced.stages,
            "outside_mib": estimate.outside_bytes / MIB,
            "margin_mib": estimate.margin_bytes / MIB,
            "micro_batches": micro_batches,
            "schedule": Schedule::of(estimate, micro_batches, passes_left),
        })
    });
    json!({
        "name": subject.name(layout),
        "time_ms": priced.time_ms,
        "needed_mib": priced.needed_mib,
        "rate": priced.tokens_per_device_per_s.map(f64::round),
        "fits": priced.fits,
        "intervals": priced.intervals.as_ref().filter(|_| *is_detailed),
        "is_best": is(&overview.best),
        "is_current": is(&overview.original),
        "trial": subject.trials.iter().rposition(|trial| subject.is_same(&trial.layout, layout)),
        "detail": detail,
    })
}

fn figures(subject: PlanSubject) -> Vec<KeyFigure> {
    let PlanSubject { overview, trials } = subject;
    let mut figures = overview.best.as_ref().map(|best| figures_of_best(subject, best)).unwrap_or_default();
    figures.push(KeyFigure {
        name: "Layouts that fit",
        value: overview.fitting.to_string(),
        remark: format!("in {}", format_bytes(overview.limit_bytes)),
    });
    if !trials.is_empty() {
        let failures = trials.iter().filter(|trial| matches!(trial.result, TrialResult::OutOfMemory)).count();
        let remark = format!("{failures} out of memory");
        figures.push(KeyFigure { name: "Trials", value: trials.len().to_string(), remark });
    }
    figures
}

fn figures_of_best(subject: PlanSubject, best: &Estimate) -> Vec<KeyFigure> {
    let overview = subject.overview;
    let measured = subject.measured_ns(&best.layout);
    let step_ns = measured.unwrap_or(best.step_ns());
    let remark = match (measured, best.confidence) {
        (Some(_), _) => "measured".into(),
        (None, Some(confidence)) => {
            let [low, high] = confidence.time.interval(step_ns).map(format_ns);
            format!("predicted; 90% within {low} to {high}")
        }
        (None, None) => "predicted".into(),
    };
    let mut figures = vec![KeyFigure { name: "Step", value: format_ns(step_ns), remark }];
    let speed_up = best.step_ns() / step_ns;
    let priced = overview.shown.iter().find(|shown| shown.estimate == *best).map(|shown| &shown.priced);
    if let Some(rate) = best.tokens_per_device_per_s(&overview.workload) {
        let mut remark = "tokens a second on each device".to_owned();
        if let Some(mfu) = priced.and_then(|priced| priced.mfu) {
            remark += &format!("; MFU {}", percent(mfu * speed_up));
        }
        figures.push(KeyFigure { name: "Throughput", value: format!("{:.0}", rate * speed_up), remark });
    }
    if let Some(days) = priced.and_then(|priced| priced.days).map(|days| days / speed_up) {
        let device_hours = days * 24.0 * f64::from(overview.workload.cluster.devices);
        let remark = format!("{device_hours:.0} device-hours");
        figures.push(KeyFigure { name: "Training", value: format!("{days:.2} days"), remark });
    }
    let share = percent(best.needed_bytes() / overview.limit_bytes);
    figures.push(KeyFigure {
        name: "Memory needed",
        value: format_bytes(best.needed_bytes()),
        remark: format!("{share} of {}", format_bytes(overview.limit_bytes)),
    });
    figures
}

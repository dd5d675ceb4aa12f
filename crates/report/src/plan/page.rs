//! The HTML report of a search or a tune.

use anyhow::Result;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Estimate;
use profile_agent_planner::cost::Ground;
use profile_agent_planner::{Overview, PricedLayout, ShownLayout};
use serde_json::{Value, json};

use super::answer::diff;
use super::findings;
use super::schedule::Schedule;
use super::subject::{PlanSubject, ReportedTrial, TrialResult};
use super::sweep::SweepText;
use super::tables::split;
use super::wording::{capitalized, rounded, time_range};
use crate::html::{KeyFigure, Page, count, percent, share_of_limit};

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
            "sweep": overview.sweep.as_ref().map(SweepText::of),
            "trainer_flags": overview.trainer_flags,
        }),
    }
    .render()
}

fn subtitle(overview: &Overview) -> String {
    let workload = &overview.workload;
    let devices = count(workload.cluster.devices as usize, "device");
    let mut parts =
        vec![overview.device.as_ref().map_or(devices.clone(), |name| format!("{devices} ({name})"))];
    parts.push(format!("global batch {}", workload.global_batch_size));
    parts.extend(workload.model.num_layers.map(|layers| format!("{layers} layers")));
    parts.extend(workload.model.seq_length.map(|tokens| format!("{tokens} tokens a sequence")));
    parts.push(format!("{} cost model", overview.cost_model));
    parts.join(" · ")
}

fn layout(subject: PlanSubject, shown: &ShownLayout, passes_left: &mut usize) -> Value {
    let ShownLayout { estimate, priced, is_detailed, is_folded } = shown;
    let (overview, layout) = (subject.overview, &estimate.layout);
    let is =
        |other: &Option<Estimate>| other.as_ref().is_some_and(|other| subject.is_same(&other.layout, layout));
    let micro_batches = overview.workload.micro_batches(layout);
    let detail = is_detailed.then(|| {
        json!({
            "flags": priced.flags,
            "layers": layout.num_layer_list,
            "stages": priced.stages,
            "outside_mib": priced.outside_mib,
            "margin_mib": estimate.margin_bytes / MIB,
            "micro_batches": micro_batches,
            "schedule": Schedule::of(estimate, micro_batches, *is_folded, passes_left),
            "change": change(subject, priced),
        })
    });
    json!({
        "name": subject.name(layout),
        "split": (*is_detailed && layout.has_uneven_stages()).then(|| split(layout)),
        "time_ms": priced.time_ms,
        "needed_mib": priced.needed_mib,
        "rate": priced.tokens_per_device_per_s.map(f64::round),
        "mfu": priced.mfu.filter(|_| *is_detailed),
        "days": priced.days.filter(|_| *is_detailed).map(rounded),
        "gain": priced.comparison.as_ref().and_then(|comparison| comparison.gain),
        "must_convert": priced.must_convert_checkpoint(),
        "fits": priced.fits,
        "rests_on": is_detailed.then_some(priced.rests_on),
        "intervals": priced.intervals.as_ref().filter(|_| *is_detailed),
        "is_best": is(&overview.best),
        "is_current": is(&overview.original),
        "trial": subject.trials.iter().rposition(|trial| subject.is_same(&trial.layout, layout)),
        "detail": detail,
    })
}

/// What moving the script to this layout takes.
fn change(subject: PlanSubject, priced: &PricedLayout) -> Option<Value> {
    let comparison = priced.comparison.as_ref()?;
    let mut sentences = Vec::from_iter(subject.answer(priced).against_script());
    sentences.push(comparison.checkpoint.note.clone());
    sentences.extend(comparison.effects.iter().map(ToString::to_string));
    let sentences: Vec<_> = sentences.iter().map(|sentence| capitalized(sentence) + ".").collect();
    Some(json!({"diff": diff(&comparison.flag_changes), "sentences": sentences}))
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
        _ if best.is_timed() => "measured".into(),
        (None, Some(confidence)) => {
            let interval_ms = confidence.time.interval(step_ns / NS_PER_MS);
            format!(
                "predicted from {}; 90% within {}",
                source(best.rests_on.time),
                time_range(interval_ms, " to ")
            )
        }
        (None, None) => "predicted".into(),
    };
    let mut figures = vec![KeyFigure { name: "Step", value: format_ns(step_ns), remark }];
    // A trial's own time goes before the price, which may rest on several.
    let speed_up = best.step_ns() / step_ns;
    let priced = subject.priced(&best.layout);
    if let Some(rate) = priced.and_then(|priced| priced.tokens_per_device_per_s) {
        let remark = "tokens a second on each device".to_owned();
        figures.push(KeyFigure { name: "Throughput", value: rounded(rate * speed_up), remark });
    }
    if let Some(tflops) = priced.and_then(|priced| priced.tflops_per_device) {
        let tflops = format!("{} TFLOP/s", rounded(tflops * speed_up));
        let mfu = priced.and_then(|priced| priced.mfu).map(|mfu| mfu * speed_up).filter(|mfu| *mfu <= 1.0);
        figures.push(match mfu {
            Some(mfu) => {
                KeyFigure { name: "MFU", value: percent(mfu), remark: format!("{tflops} on each device") }
            }
            None => KeyFigure { name: "Arithmetic", value: tflops, remark: "on each device".to_owned() },
        });
    }
    if let Some((days, hours)) = priced.and_then(|priced| priced.days.zip(priced.device_hours)) {
        let remark = format!("{} device-hours", rounded(hours / speed_up));
        figures.push(KeyFigure {
            name: "Training",
            value: format!("{} days", rounded(days / speed_up)),
            remark,
        });
    }
    figures.push(KeyFigure {
        name: "Memory needed",
        value: format_bytes(best.needed_bytes()),
        remark: format!(
            "{}; from {}",
            share_of_limit(best.needed_bytes(), overview.limit_bytes),
            source(best.rests_on.memory)
        ),
    });
    figures
}

fn source(ground: Ground) -> String {
    if ground == Ground::Formulas { ground.name().to_owned() } else { format!("a {}", ground.name()) }
}

//! The report of a search or a tune.

mod findings;
mod schedule;

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Estimate;
use profile_agent_planner::search::{Found, Space};
use profile_agent_report::html::{FILE_NAME, Figure, PLAN_SCRIPT, Page, count, percent, save};
use profile_agent_report::run as words;
use serde::Serialize;
use serde_json::{Value, json};

use crate::plan::{Entry, Planner};
use schedule::Schedule;

/// So many of the fastest are drawn, and as many again of the rest.
const FASTEST_DRAWN: usize = 500;
/// So many of the fastest have their stages and schedule.
const FASTEST_DETAILED: usize = 30;
/// Layouts over the limit are looked for up to this many times it.
const BEYOND_LIMIT: f64 = 1.5;
const BEYOND_DRAWN: usize = 200;
const BEYOND_DETAILED: usize = 5;
const PASSES_DRAWN: usize = 80_000;

/// One run that a tune made.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The whole job's layout, also where a cut-down run stood for it.
    pub layout: Layout,
    /// A smaller job ran, so its figures compare with its own prediction and with nothing else.
    pub cut_down: bool,
    /// Why it was run.
    pub reason: String,
    /// Before it ran.
    pub predicted_time_ms: Option<f64>,
    pub predicted_memory_mib: Option<f64>,
    pub result: TrialResult,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum TrialResult {
    Measured { time_ms: f64, memory_mib: Option<f64> },
    OutOfMemory,
    Failed { cause: String },
}

pub struct PlanReport<'a> {
    pub planner: &'a Planner,
    /// What was searched. The report looks there for faster layouts that do not fit.
    pub space: &'a Space,
    /// The layouts that fit, fastest first, as `planner.search(space, usize::MAX)` gives them.
    pub results: &'a [Found],
    /// The layout to train with, where it may be another than the first result.
    pub chosen: Option<&'a Layout>,
    /// In the order in which they ran; none for a search.
    pub trials: &'a [Trial],
}

/// The layouts that the page shows.
pub(super) struct Priced {
    pub best: Option<Estimate>,
    /// The script's own.
    pub current: Option<Estimate>,
    /// Those that do not fit, fastest first.
    pub beyond: Vec<Estimate>,
}

impl PlanReport<'_> {
    /// Writes `report.html` in a folder.
    pub fn write_in(&self, folder: &Path) -> Result<()> {
        save(&folder.join(FILE_NAME), &self.render()?)
    }

    pub fn render(&self) -> Result<String> {
        let problem = &self.planner.problem;
        let priced = self.price()?;
        let workload = &problem.workload;
        let sizes = [(workload.model.num_layers, "layers"), (workload.model.seq_length, "tokens a sequence")];
        let mut subtitle = vec![count(workload.cluster.devices as usize, "device")];
        subtitle.push(format!("global batch {}", workload.global_batch_size));
        subtitle.extend(sizes.iter().filter_map(|(size, what)| Some(format!("{} {what}", (*size)?))));
        subtitle.push(format!("{:?} cost model", problem.cost_model).to_lowercase());
        let trial = |trial: &Trial| json!({"name": self.name(&trial.layout), "trial": trial});
        Page {
            kind: "plan",
            title: format!("Plan for {}", problem.label),
            subtitle: subtitle.join(" · "),
            findings: findings::of(self, &priced),
            figures: self.figures(&priced),
            notes: problem.notes.clone(),
            script: PLAN_SCRIPT,
            data: json!({
                "limit_mib": problem.limit_bytes / MIB,
                "fitting": self.results.len(),
                "layouts": self.layouts(&priced),
                "trials": self.trials.iter().map(trial).collect::<Vec<_>>(),
            }),
        }
        .render()
    }

    fn price(&self) -> Result<Priced> {
        let (planner, problem) = (self.planner, &self.planner.problem);
        let best = self.chosen.or(self.results.first().map(|found| &found.layout));
        let own =
            problem.script.as_ref().and_then(|script| script.layout().ok()).map(|own| planner.complete(own));
        let current =
            own.filter(|own| planner.check(own).is_ok()).and_then(|own| planner.estimate(&own).ok());
        let mut outcome =
            planner.search_within(self.space, BEYOND_LIMIT * problem.limit_bytes, BEYOND_DRAWN)?;
        if let Some(closest) = &outcome.closest {
            let needed = planner.estimate(&closest.layout)?.needed_bytes();
            outcome = planner.search_within(self.space, BEYOND_LIMIT * needed, BEYOND_DRAWN)?;
        }
        let mut found = outcome.results;
        let leanest = found.iter().min_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes)).cloned();
        found.truncate(10 * BEYOND_DRAWN);
        let over =
            |found: &Found| planner.estimate(&found.layout).ok().filter(|e| !e.fits(problem.limit_bytes));
        let beyond =
            found.iter().filter_map(over).take(BEYOND_DRAWN).chain(leanest.as_ref().and_then(over)).collect();
        Ok(Priced { best: best.map(|layout| planner.estimate(layout)).transpose()?, current, beyond })
    }

    /// A layout in words, such as `tp 2, dp 4, mbs 1, recompute of 3 layers`.
    pub(super) fn name(&self, layout: &Layout) -> String {
        let layout = self.planner.problem.workload.usual_form(layout);
        let name = words::layout(&layout);
        layout
            .recompute
            .count()
            .map_or(name.clone(), |layers| format!("{name} of {}", count(layers as usize, "layer")))
    }

    pub(super) fn is_same(&self, one: &Layout, other: &Layout) -> bool {
        let workload = &self.planner.problem.workload;
        workload.usual_form(one) == workload.usual_form(other)
    }

    /// The time of the last trial of the whole job in this layout.
    pub(super) fn measured_ns(&self, layout: &Layout) -> Option<f64> {
        self.trials.iter().rev().find_map(|trial| match trial.result {
            TrialResult::Measured { time_ms, .. }
                if !trial.cut_down && self.is_same(&trial.layout, layout) =>
            {
                Some(time_ms * NS_PER_MS)
            }
            _ => None,
        })
    }

    fn layouts(&self, priced: &Priced) -> Vec<Value> {
        let problem = &self.planner.problem;
        let estimate = |layout: &Layout| self.planner.estimate(layout).ok();
        // Of the slower ones, a sample and each that needs less memory than all that are faster.
        let (stride, mut least) = (self.results.len().div_ceil(FASTEST_DRAWN).max(1), f64::MAX);
        let drawn = self.results.iter().enumerate().filter(|(place, found)| {
            let is_leanest = found.memory_bytes < least;
            least = least.min(found.memory_bytes);
            *place < FASTEST_DRAWN || place % stride == 0 || is_leanest
        });
        let marked = (priced.best.iter().chain(&priced.current).cloned())
            .chain(self.trials.iter().filter_map(|trial| estimate(&trial.layout)))
            .chain(
                priced.beyond.iter().min_by(|a, b| a.needed_bytes().total_cmp(&b.needed_bytes())).cloned(),
            );
        let all = (marked.map(|estimate| (estimate, true)))
            .chain(
                drawn.filter_map(|(place, found)| Some((estimate(&found.layout)?, place < FASTEST_DETAILED))),
            )
            .chain(priced.beyond.iter().cloned().zip((0..).map(|place| place < BEYOND_DETAILED)));

        let (mut seen, mut budget) = (HashSet::new(), PASSES_DRAWN);
        let describe = |(estimate, is_detailed): (Estimate, bool)| {
            let layout = &estimate.layout;
            let is =
                |other: &Option<Estimate>| other.as_ref().is_some_and(|o| self.is_same(&o.layout, layout));
            let entry = Entry::new(&estimate, &problem.workload, problem.limit_bytes, is_detailed);
            let micro_batches = problem.workload.micro_batches(layout);
            let detail = is_detailed.then(|| {
                json!({
                    "flags": layout.flags(),
                    "layers": layout.num_layer_list,
                    "stages": entry.stages,
                    "outside_mib": estimate.outside_bytes / MIB,
                    "margin_mib": estimate.margin_bytes / MIB,
                    "micro_batches": micro_batches,
                    "schedule": Schedule::of(&estimate, micro_batches, &mut budget),
                })
            });
            json!({
                "name": self.name(layout),
                "time_ms": entry.time_ms,
                "needed_mib": entry.needed_mib,
                "rate": entry.tokens_per_device_per_s.map(f64::round),
                "fits": entry.fits,
                "intervals": entry.intervals.filter(|_| is_detailed),
                "is_best": is(&priced.best),
                "is_current": is(&priced.current),
                "trial": self.trials.iter().rposition(|trial| self.is_same(&trial.layout, layout)),
                "detail": detail,
            })
        };
        all.filter(|(estimate, _)| seen.insert(problem.workload.usual_form(&estimate.layout)))
            .map(describe)
            .collect()
    }

    fn figures(&self, priced: &Priced) -> Vec<Figure> {
        let problem = &self.planner.problem;
        let limit = format_bytes(problem.limit_bytes);
        let mut figures = Vec::new();
        if let Some(best) = &priced.best {
            let measured = self.measured_ns(&best.layout);
            let step_ns = measured.unwrap_or(best.step_ns());
            let remark = match (measured, best.confidence) {
                (Some(_), _) => "measured".into(),
                (None, Some(confidence)) => {
                    let [low, high] = confidence.time.interval(step_ns).map(format_ns);
                    format!("predicted; 90% within {low} to {high}")
                }
                (None, None) => "predicted".into(),
            };
            figures.push(Figure { name: "Step", value: format_ns(step_ns), remark });
            figures.extend(best.tokens_per_device_per_s(&problem.workload).map(|rate| Figure {
                name: "Throughput",
                value: format!("{:.0}", rate * best.step_ns() / step_ns),
                remark: "tokens a second on each device".into(),
            }));
            let remark = format!("{} of {limit}", percent(best.needed_bytes() / problem.limit_bytes));
            figures.push(Figure { name: "Memory needed", value: format_bytes(best.needed_bytes()), remark });
        }
        let value = self.results.len().to_string();
        figures.push(Figure { name: "Layouts that fit", value, remark: format!("in {limit}") });
        if !self.trials.is_empty() {
            let full =
                self.trials.iter().filter(|trial| matches!(trial.result, TrialResult::OutOfMemory)).count();
            let (value, remark) = (self.trials.len().to_string(), format!("{full} out of memory"));
            figures.push(Figure { name: "Trials", value, remark });
        }
        figures
    }
}

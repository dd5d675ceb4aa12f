//! A run's figures, step by step.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use profile_agent_core::capture::{Call, Capture, ModuleKind, Pass, Step, StepKind};
use profile_agent_core::profile::{Run, median};

use super::{Metric, SMALLEST_NS};
use profile_agent_core::profile::timeline::StepView;

pub type Key = (Option<String>, Metric);

/// For each figure one sample a step: that of the rank where it is worst, since the others wait for it.
#[derive(Default)]
pub struct StepSamples {
    pub order: Vec<Key>,
    steps: HashMap<Key, HashMap<(usize, u64), f64>>,
}

impl StepSamples {
    pub fn of(runs: &[Run], step_kind: StepKind) -> Result<Self> {
        let mut samples = Self::default();
        for (number, run) in runs.iter().enumerate() {
            for rank in &run.ranks {
                type Counter = fn(&Step) -> Option<u64>;
                let counters: [(Metric, Option<StepKind>, Counter); 4] = [
                    (Metric::Step, Some(step_kind), |step| Some(step.duration_ns)),
                    (Metric::Optimizer, None, |step| step.optimizer_ns),
                    (Metric::Peak, None, |step| step.peak_bytes),
                    (Metric::BetweenSteps, None, |step| step.allocated_bytes),
                ];
                for (metric, kind, counter) in counters {
                    for step in rank.settled_steps(kind) {
                        samples.add(
                            (None, metric),
                            (number, step.index),
                            counter(step).map(|value| value as f64),
                        );
                    }
                }
                let capture = Capture::read(&rank.path)?;
                StepView::settled(&capture).iter().for_each(|view| samples.add_modules(view, number));
            }
        }
        if !runs.iter().all(Run::is_timed) {
            samples.order.retain(|key| !key.1.is_time());
            samples.steps.retain(|key, _| !key.1.is_time());
        }
        Ok(samples)
    }

    fn add_modules(&mut self, view: &StepView, run: usize) {
        let mut calls = HashMap::<u32, Vec<&Call>>::new();
        view.calls()
            .filter(|call| !call.overlapped)
            .for_each(|call| calls.entry(call.module).or_default().push(call));
        let step = (run, view.step.map_or(0, |step| step.index));
        for module in view.capture.modules.values().filter(|module| module.kind != Some(ModuleKind::Root)) {
            let Some(calls) = calls.get(&module.id) else { continue };
            let usual = |pass, figure: fn(&Call) -> Option<f64>| {
                median(calls.iter().filter(|call| call.pass == pass).filter_map(|call| figure(call)))
            };
            let time =
                |pass| usual(pass, |call| Some(call.duration_ns.saturating_sub(call.recompute_ns) as f64));
            for (metric, value) in [
                (Metric::Forward, time(Pass::Forward)),
                (Metric::Backward, time(Pass::Backward)),
                (Metric::Recompute, time(Pass::Recompute).or(Some(0.0))),
                (Metric::Activations, usual(Pass::Forward, |call| Some(call.change_bytes? as f64))),
                (Metric::Peak, usual(Pass::Forward, |call| Some(call.peak_bytes? as f64))),
                (Metric::Parameters, module.parameter_bytes.map(|bytes| bytes as f64)),
            ] {
                self.add((Some(module.path.clone()), metric), step, value);
            }
        }
    }

    fn add(&mut self, key: Key, step: (usize, u64), value: Option<f64>) {
        let Some(value) = value else { return };
        let steps = self.steps.entry(key).or_insert_with_key(|key| {
            self.order.push(key.clone());
            HashMap::new()
        });
        steps.entry(step).and_modify(|worst| *worst = worst.max(value)).or_insert(value);
    }

    pub fn series(&self, key: &Key) -> Option<Series> {
        let mut sorted: Vec<f64> = self.steps.get(key)?.values().copied().collect();
        sorted.sort_by(f64::total_cmp);
        let middle = median(sorted.iter().copied())?;
        // The median absolute deviation, scaled to agree with a normal distribution's.
        let deviation = 1.4826 * median(sorted.iter().map(|value| (value - middle).abs()))?;
        Some(Series { sorted, middle, deviation })
    }

    /// How much this side's times usually vary from step to step, as a share. A figure's own few steps
    /// can agree by chance; all figures together show how quiet the machine was.
    pub fn unrest(&self) -> f64 {
        let times = self.order.iter().filter(|key| key.1.is_time()).filter_map(|key| self.series(key));
        median(times.filter(|series| series.middle > SMALLEST_NS).map(|s| s.deviation / s.middle))
            .unwrap_or(0.0)
    }

    pub fn modules_beyond(&self, other: &Self) -> Vec<String> {
        let others: HashSet<_> = other.order.iter().map(|key| &key.0).collect();
        let mut own: Vec<String> = self
            .order
            .iter()
            .filter(|key| !others.contains(&key.0))
            .filter_map(|key| key.0.clone())
            .collect();
        let mut listed = HashSet::new();
        own.retain(|module| listed.insert(module.clone()));
        own
    }
}

pub struct Series {
    pub sorted: Vec<f64>,
    pub middle: f64,
    pub deviation: f64,
}

impl Series {
    pub fn quantile(&self, share: f64) -> f64 {
        self.sorted[(share * (self.sorted.len() - 1) as f64) as usize]
    }
}

//! Learning from a table of runs, which may be of several models.

use profile_agent_core::job::{ModelSizes, Workload};
use profile_agent_planner::cost::{Evidence, FullModel, MeasuredRun, typical_outside_bytes};
use profile_agent_planner::device::Hardware;

use super::DEFAULT_LIMIT_BYTES;

/// Returns the memory limit to plan with, and gives the runs that name no limit the one they ran under.
///
/// That is the user's limit, unless some run took more: the devices evidently have that much.
pub fn settle_limit(runs: &mut [MeasuredRun], given_bytes: Option<f64>) -> f64 {
    let peaks = runs.iter().flat_map(|run| &run.stage_memory_bytes).map(|peak| peak.1);
    let highest = peaks.fold(0.0, f64::max);
    let evident = (highest + typical_outside_bytes(Hardware::default().kind())).max(DEFAULT_LIMIT_BYTES);
    let ran_under = given_bytes.filter(|&limit| limit >= highest).unwrap_or(evident);
    for run in runs {
        // A failure under an unknown limit tells nothing of other layouts.
        let known = !run.out_of_memory || given_bytes == Some(ran_under);
        run.limit_bytes = run.limit_bytes.or(known.then_some(ran_under));
    }
    given_bytes.unwrap_or(evident)
}

/// The `full` model fitted to the runs, once for each model that is asked about.
pub struct Calibration {
    evidence: Evidence,
    fitted: Vec<(ModelSizes, FullModel)>,
}

impl Calibration {
    pub fn new(runs: Vec<MeasuredRun>) -> Self {
        Self { evidence: Evidence { runs, ..Evidence::default() }, fitted: Vec::new() }
    }

    pub fn model_for(&mut self, workload: &Workload) -> &FullModel {
        // Models without runs of their own all learn the same.
        let has_runs = self.evidence.runs.iter().any(|run| run.workload.model == workload.model);
        let key = if has_runs { workload.model.clone() } else { ModelSizes::default() };
        let index = self.fitted.iter().position(|(sizes, _)| *sizes == key).unwrap_or_else(|| {
            self.fitted.push((key, FullModel::fit(&self.evidence, workload)));
            self.fitted.len() - 1
        });
        &self.fitted[index].1
    }
}

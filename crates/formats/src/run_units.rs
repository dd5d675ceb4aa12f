//! Figures in a table of runs that cannot be in the unit that their column names.

use std::collections::BTreeMap;

use profile_agent_core::io::{Column, InputError, Row, find_unit_slip};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost::MeasuredRun;

/// Several times what the fastest accelerator does.
const IMPOSSIBLE_FLOPS_PER_S: f64 = 1e16;
/// A step time from here on is not taken for seconds, however fast it is.
const LONGEST_STEP_IN_SECONDS: f64 = 100.0;
/// A memory figure from here on is not taken for GiB.
const LARGEST_DEVICE_IN_GIB: f64 = 1000.0;
/// Narrower models spend their time on launches, so their speed compares only with their own.
const NARROWEST_REAL_MODEL: u32 = 1024;
/// Two for the forward pass, and four for the backward pass.
const FLOPS_PER_PARAMETER_AND_TOKEN: f64 = 6.0;
const BYTES_PER_WEIGHT: f64 = 2.0;

pub type RunRows<'a> = [(Row<'a>, MeasuredRun)];

pub fn check_times(runs: &RunRows, column: Column) -> Result<(), InputError> {
    let mut times_by_width = BTreeMap::<u32, Vec<(Row, f64)>>::new();
    for (row, run) in runs {
        let Some(step_ns) = run.step_ns else { continue };
        let seconds_per_flop = step_ns / 1e9 / least_flops_per_device(run);
        if seconds_per_flop * IMPOSSIBLE_FLOPS_PER_S < 1.0 && step_ns / NS_PER_MS < LONGEST_STEP_IN_SECONDS {
            let cause = format!(
                "no device does this step in {} ms: write the time in milliseconds, without grouped digits",
                step_ns / NS_PER_MS
            );
            return Err(row.error_in(column, cause));
        }
        let width = run.workload.model.hidden_size.unwrap_or(0).min(NARROWEST_REAL_MODEL);
        times_by_width.entry(width).or_default().push((*row, seconds_per_flop));
    }
    let Some(slip) = times_by_width.into_values().find_map(find_unit_slip) else { return Ok(()) };
    let reference = format!("line {} takes for the same work", slip.typical.line());
    Err(slip.odd.error_in(column, slip.cause(&reference, "milliseconds")))
}

/// `bytes` gives what a run has in that column.
pub fn check_memory(
    runs: &RunRows,
    column: Column,
    bytes: fn(&MeasuredRun) -> Option<f64>,
) -> Result<(), InputError> {
    let mut figures_by_width = BTreeMap::<u32, Vec<(Row, f64)>>::new();
    for (row, run) in runs {
        let Some(bytes) = bytes(run) else { continue };
        // A limit that a run exceeded may be as small as it likes.
        let is_too_small = !run.out_of_memory && bytes < least_bytes_on_first_stage(run);
        if is_too_small && bytes / MIB < LARGEST_DEVICE_IN_GIB {
            let cause = format!(
                "{} MiB cannot hold the first stage's weights: write it in MiB, without grouped digits",
                bytes / MIB
            );
            return Err(row.error_in(column, cause));
        }
        let width = run.workload.model.hidden_size.unwrap_or(0).min(NARROWEST_REAL_MODEL);
        figures_by_width.entry(width).or_default().push((*row, bytes));
    }
    let Some(slip) = figures_by_width.into_values().find_map(find_unit_slip) else { return Ok(()) };
    Err(slip.odd.error_in(column, slip.cause(&format!("line {} has", slip.typical.line()), "MiB")))
}

/// Attention's query and output projections, and the two matrices that every dense MLP has.
fn least_parameters_per_layer(run: &MeasuredRun) -> f64 {
    let model = &run.workload.model;
    let hidden = f64::from(model.hidden_size.unwrap_or(0));
    let dense_width = model.ffn_hidden_size.filter(|_| model.num_experts.is_none()).unwrap_or(0);
    2.0 * hidden * hidden + 2.0 * hidden * f64::from(dense_width)
}

fn least_flops_per_device(run: &MeasuredRun) -> f64 {
    let workload = &run.workload;
    let parameters = f64::from(workload.model.num_layers.unwrap_or(0)) * least_parameters_per_layer(run);
    let tokens = f64::from(workload.global_batch_size) * f64::from(workload.model.seq_length.unwrap_or(0));
    FLOPS_PER_PARAMETER_AND_TOKEN * parameters * tokens / f64::from(workload.cluster.devices)
}

fn least_bytes_on_first_stage(run: &MeasuredRun) -> f64 {
    let even_share = run.workload.model.num_layers.unwrap_or(0) / run.layout.pp;
    let layers = run.layout.num_layer_list.first().copied().unwrap_or(even_share);
    BYTES_PER_WEIGHT * f64::from(layers) * least_parameters_per_layer(run) / f64::from(run.layout.tp)
}

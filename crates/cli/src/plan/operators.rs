//! Operator times from the database, as the plain data that the cost model takes.

use std::path::Path;

use anyhow::Result;
use profile_agent_core::job::Workload;
use profile_agent_operators::{AttentionShape, DataType, Database, Environment, Operator, Source};
use profile_agent_planner::cost::{
    AttentionCall, Evidence, Kernel, KernelTime, OperatorTimes, kernels_needed,
};

const NS_PER_US: f64 = 1e3;

/// Gives the evidence the times that any layout of `workload` needs. Returns a note for the user.
pub(super) fn look_up(
    path: &Path,
    device: Option<&str>,
    workload: &Workload,
    evidence: &mut Evidence,
) -> Result<String> {
    // Only a capture tells for sure what the job runs on.
    let processor =
        (!evidence.runs.is_empty() && !evidence.profile.sets.is_empty()).then_some(evidence.hardware.kind());
    let wanted = Environment { device: device.map(str::to_owned), ..Environment::default() };
    let predictor = Database::open(path)?.predictor(&wanted, processor)?;
    let data_type = workload.model.dtype.as_deref().and_then(DataType::parse).unwrap_or(DataType::BF16);
    let time = |kernel: Kernel| {
        let prediction = predictor.predict(&operator(kernel, data_type));
        let ns = prediction.duration_us.filter(|us| *us > 0.0)? * NS_PER_US;
        Some((kernel, KernelTime { ns, is_measured: prediction.source == Source::Measured }))
    };
    let times: OperatorTimes = kernels_needed(workload, evidence).into_iter().filter_map(time).collect();
    let note = match predictor.environment().filter(|_| !times.is_empty()) {
        Some(environment) => format!(
            "{} operators of this model were measured on {}, and the others are estimated from {}",
            times.values().filter(|time| time.is_measured).count(),
            environment.device.as_deref().unwrap_or("an unnamed device"),
            path.display()
        ),
        None => format!("{} has no matrix products of this job's device, so it is not used", path.display()),
    };
    evidence.operators = times;
    Ok(note)
}

fn operator(kernel: Kernel, data_type: DataType) -> Operator {
    let shape = |AttentionCall { batch, heads, key_value_heads, length, head_width }| AttentionShape {
        batch,
        heads,
        key_value_heads,
        query_length: length,
        key_length: length,
        head_width,
    };
    match kernel {
        Kernel::MatMul { m, k, n } => Operator::matmul(m, k, n, data_type),
        Kernel::Attention(call) => Operator::flash_attention(shape(call), data_type),
        Kernel::AttentionBackward(call) => Operator::flash_attention_backward(shape(call), data_type),
    }
}

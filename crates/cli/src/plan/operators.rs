//! Operator times from the database, as the plain data that the cost model takes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::units::NS_PER_US;
use profile_agent_operators::{AttentionShape, DataType, Database, Environment, Operator, Source};
use profile_agent_planner::cost::{AttentionCall, KernelTime, OperatorTimes, TimedKernel};
use profile_agent_planner::{FoundOperators, OperatorSource};

pub(super) struct OperatorFile {
    path: PathBuf,
    database: Database,
    wanted: Environment,
}

impl OperatorFile {
    /// Without a `device`, the database's newest is taken.
    pub fn open(path: &Path, device: Option<String>) -> Result<Self> {
        let wanted = Environment { device, ..Environment::default() };
        Ok(Self { path: path.to_owned(), database: Database::open(path)?, wanted })
    }
}

impl OperatorSource for OperatorFile {
    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn look_up(
        &self,
        kernels: BTreeSet<TimedKernel>,
        dtype: Option<&str>,
        kind: Option<DeviceKind>,
    ) -> Result<FoundOperators, String> {
        let predictor = self.database.predictor(&self.wanted, kind).map_err(|error| format!("{error:#}"))?;
        let data_type = dtype.and_then(DataType::parse).unwrap_or(DataType::BF16);
        let mut times = OperatorTimes::new();
        for kernel in kernels {
            let prediction = predictor.predict(&operator(kernel, data_type));
            if let Some(us) = prediction.duration_us.filter(|us| *us > 0.0) {
                let is_measured = prediction.source == Source::Measured;
                times.insert(kernel, KernelTime { ns: us * NS_PER_US, is_measured });
            }
        }
        let device = predictor.environment().and_then(|environment| environment.device.clone());
        Ok(FoundOperators { times, device })
    }
}

fn operator(kernel: TimedKernel, data_type: DataType) -> Operator {
    let shape = |AttentionCall { batch, heads, key_value_heads, length, head_width }| AttentionShape {
        batch,
        heads,
        key_value_heads,
        query_length: length,
        key_length: length,
        head_width,
    };
    match kernel {
        TimedKernel::MatMul { m, k, n } => Operator::matmul(m, k, n, data_type),
        TimedKernel::Attention(call) => Operator::flash_attention(shape(call), data_type),
        TimedKernel::AttentionBackward(call) => Operator::flash_attention_backward(shape(call), data_type),
    }
}

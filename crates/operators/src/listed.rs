//! The operators that a rehearsal lists. They have the names of CANN's calls, and a profiler has those of kernels.

use profile_agent_core::capture::{OperatorCalls, TensorShape};

use crate::operator::{DataType, Operator, Tensor};
use crate::work::Work;

/// Calls whose kernel has another name.
const KERNELS: [(&str, &str); 12] = [
    ("Copy", "TensorMove"),
    ("Zero", "ZerosLike"),
    ("One", "OnesLike"),
    ("FillScalar", "Fill"),
    ("Cat", "ConcatD"),
    ("Adds", "Add"),
    ("Subs", "Sub"),
    ("Div", "RealDiv"),
    ("Divs", "RealDiv"),
    ("Embedding", "GatherV2"),
    ("EmbeddingDenseBackward", "EmbeddingDenseGradV2"),
    ("LinalgVectorNorm", "LpNormV2"),
];
/// These reach only the elements that their last tensor has values for.
const SPARSE_WRITES: [&str; 2] = ["IndexPutImpl", "MaskedScatter"];
/// A device of the Ascend 910B class, for weighing operators against each other where nothing is measured.
const NOMINAL_FLOPS_A_US: f64 = 2e8;
const NOMINAL_BYTES_A_US: f64 = 6e5;

impl Operator {
    /// `None` for a collective.
    pub fn listed(call: &OperatorCalls) -> Option<Self> {
        if call.group_size.is_some() {
            return None;
        }
        let name = call.name.strip_prefix("aclnn").unwrap_or(&call.name);
        let (name, is_in_place) = name.strip_prefix("Inplace").map_or((name, false), |rest| (rest, true));
        let kind = KERNELS.iter().find(|(own, _)| *own == name).map_or(name, |(_, kernel)| kernel);
        let mut inputs: Vec<Tensor> = call.tensors.iter().map(tensor).collect();
        let outputs = if SPARSE_WRITES.contains(&name) {
            inputs.drain(..inputs.len().min(1));
            inputs.last().cloned()
        } else if name == "Copy" {
            // A copy names its target first.
            (!inputs.is_empty()).then(|| inputs.remove(0))
        } else if is_in_place {
            inputs.first().cloned()
        } else if name.starts_with("Apply") || inputs.len() < 2 {
            None
        } else {
            inputs.pop()
        };
        let operator =
            Self { kind: kind.into(), core: String::new(), inputs, outputs: Vec::from_iter(outputs) };
        Some(if name == "Matmul" { operator.with_rows_together() } else { operator })
    }

    /// Against one matrix, CANN multiplies all the rows of a batch at once.
    fn with_rows_together(mut self) -> Self {
        if self.inputs.get(1).is_some_and(|right| right.shape.len() == 2) {
            for tensor in self.inputs.iter_mut().take(1).chain(&mut self.outputs) {
                if let [rows @ .., columns] = &tensor.shape[..] {
                    tensor.shape = vec![rows.iter().product(), *columns];
                }
            }
        }
        self
    }

    /// A rough time, from its work alone.
    pub fn nominal_us(&self) -> f64 {
        Work::of(self)
            .map_or(0.0, |work| (work.flops / NOMINAL_FLOPS_A_US).max(work.bytes / NOMINAL_BYTES_A_US))
    }
}

fn tensor(listed: &TensorShape) -> Tensor {
    Tensor { shape: listed.shape.clone(), data_type: DataType::parse(&listed.dtype) }
}

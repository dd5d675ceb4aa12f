//! An estimate of the scratch memory that the real operator would ask for.
//!
//! An `aclnn` operator is a short chain of kernels: it makes its tensors contiguous, casts them to one type,
//! computes, and casts the result. The tensors between those kernels lie in its workspace. What a kernel needs
//! within itself is counted only for attention, an embedding's gradient and a product of matrices.

use null_cann::Dtype;

use super::catalog::Operator;
use super::matmul::{self, is_transposed};
use crate::kernels::Kernel;
use crate::operands::{Operand, View};

/// What CANN's kernels take for their own use, whatever their shapes.
pub const SYSTEM_BYTES: u64 = 16 << 20;

/// The bytes of the tensors in an operator's workspace.
pub fn tensor_bytes(operator: &Operator, operands: &[Operand]) -> u64 {
    let tensors = || operands.iter().flat_map(Operand::tensors).map(|view| &**view);
    if operator.stem == "Copy" {
        // Its one kernel reads the source and writes the target, however they are strided.
        return 0;
    }
    let multiplies_matrices =
        ["Mm", "mm", "Matmul", "MatMul"].iter().any(|word| operator.stem.contains(word));
    let is_copied = |view: &&View| !(view.is_contiguous() || multiplies_matrices && is_transposed(view));
    let mut bytes: usize = tensors().filter(is_copied).map(View::bytes).sum();

    // These two kernels take a 16-bit float beside a 32-bit one as it is.
    let mixes_floats =
        ["Add", "Mul"].contains(&operator.stem) && tensors().all(|view| !view.dtype.is_integer());
    let is_arithmetic =
        matches!(operator.kernel, Some(Kernel::Binary(_) | Kernel::Scaled(_) | Kernel::Reduce(_)));
    if is_arithmetic && !mixes_floats {
        let widest = tensors().map(|view| view.dtype.bytes()).max().unwrap_or(0);
        let narrower = tensors().filter(|view| view.dtype.bytes() < widest && view.dtype != Dtype::Bool);
        bytes += narrower.map(|view| view.elements() * widest).sum::<usize>();
    }
    if operator.stem.starts_with("FlashAttention") && operator.stem.contains("Grad") {
        // The gradients of the query, the key and the value are summed in 32 bits.
        bytes += tensors().take(3).map(|view| view.elements() * Dtype::Float32.bytes()).sum::<usize>();
    }
    if operator.stem == "EmbeddingDenseBackward" {
        // The rows are added to a zeroed table, which is then copied out.
        bytes += tensors().next_back().map_or(0, View::bytes);
    }
    if let ("Matmul" | "Mm", [Operand::Tensor(left), Operand::Tensor(right), ..])
    | ("Addmm", [_, Operand::Tensor(left), Operand::Tensor(right), ..]) = (operator.stem, operands)
    {
        bytes += matmul::workspace_bytes(left, right);
    }
    bytes as u64
}

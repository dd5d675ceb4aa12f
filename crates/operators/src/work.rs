//! The arithmetic and memory traffic of an operator, from its type and shapes.

use crate::operator::{DataType, Operator, Tensor};

/// Types that do the same computation, so that one's times speak for another's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Product,
    Attention,
    AttentionBackward,
    /// Priced by the bytes it moves. Holds the type's name without prefix and version.
    Other(String),
}

#[derive(Clone, Debug)]
pub struct Work {
    pub family: Family,
    /// Matrix arithmetic, counted in 16-bit operations; zero for [`Family::Other`].
    pub flops: f64,
    pub bytes: f64,
    /// The sizes that decide how well the work maps to the hardware, such as a product's m, k and n.
    pub extents: Vec<f64>,
    /// Which of a product's two operands are stored transposed.
    pub transposed: (bool, bool),
}

/// The backward pass computes the scores again and four gradients: five products against two.
const ATTENTION_BACKWARD_FACTOR: f64 = 2.5;
const PRODUCTS: [&str; 6] = ["mm", "bmm", "addmm", "baddbmm", "linear", "groupedmm"];
/// They write their output and read nothing.
const FILLS: [&str; 8] = ["zeroslike", "oneslike", "zero", "zeros", "ones", "fill", "fills", "memset"];
/// They read only as much of their input as they write.
const SELECTIONS: [&str; 6] = ["gather", "slice", "stridedslice", "asstrided", "indexselect", "index"];
/// PyTorch's traces have no output shapes; these write next to nothing.
const REDUCTIONS: [&str; 7] = ["sum", "mean", "norm", "linalgvectornorm", "max", "amax", "lpnorm"];

impl Work {
    /// `None` for an operator without shapes.
    pub fn of(operator: &Operator) -> Option<Self> {
        let first = operator.inputs.first().or(operator.outputs.first())?;
        let name = plain_name(&operator.kind);
        let width = operator.precision().or(first.data_type).map_or(2.0, DataType::bytes);
        let traffic = Self {
            flops: 0.0,
            bytes: traffic(&name, operator, width).max(1.0),
            extents: vec![first.shape.last().map_or(1.0, |&size| size.max(1) as f64)],
            transposed: (false, false),
            family: Family::Other(name.clone()),
        };
        let matrix = if name.contains("attention") || name.contains("flashattn") {
            attention(&name, operator, &traffic)
        } else if name.contains("matmul") || name.contains("gemm") || PRODUCTS.contains(&name.as_str()) {
            product(&name, operator, &traffic)
        } else {
            product(&name, operator, &traffic).filter(|work| is_unnamed_product(operator, work))
        };
        // A matrix unit's rate falls as its operands widen.
        let operand_width = first.data_type.map_or(width, DataType::bytes);
        let in_16_bits = |work: Self| Self { flops: work.flops * operand_width / 2.0, ..work };
        Some(matrix.filter(|work| work.flops > 0.0).map_or(traffic, in_16_bits))
    }

    pub fn is_matrix(&self) -> bool {
        self.flops > 0.0
    }

    pub fn is_fill(&self) -> bool {
        matches!(&self.family, Family::Other(name) if FILLS.contains(&name.as_str()))
    }

    /// The amount that its time grows with.
    pub fn size(&self) -> f64 {
        if self.is_matrix() { self.flops } else { self.bytes }
    }
}

/// Older chips run everything on the matrix unit's core, so the output has to prove a kernel a product.
fn is_unnamed_product(operator: &Operator, as_product: &Work) -> bool {
    let (Some(output), &[m, _, n]) = (operator.outputs.first(), as_product.extents.as_slice()) else {
        return false;
    };
    matches!(operator.core.as_str(), "AI_CORE" | "MIX_AIC")
        && output.shape.ends_with(&[m as u64, n as u64])
        && operator.inputs.iter().all(|input| input.shape != output.shape)
}

/// `aten::add_` is `add`, and `MatMulV3` is `matmul`.
fn plain_name(kind: &str) -> String {
    let name = kind.rsplit("::").next().unwrap_or(kind);
    let name: String = name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect();
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    stem.strip_suffix('v').filter(|_| stem.len() < name.len()).unwrap_or(&name).to_owned()
}

fn traffic(name: &str, operator: &Operator, width: f64) -> f64 {
    let bytes = |tensor: &Tensor| tensor.elements() * tensor.data_type.map_or(width, DataType::bytes);
    let read: f64 = operator.inputs.iter().map(bytes).sum();
    let largest = operator.inputs.iter().map(bytes).fold(0.0, f64::max);
    let written = match operator.outputs.as_slice() {
        // An optimizer updates all but the gradient in place.
        [] if name.starts_with("apply") || name.contains("adam") => read - largest,
        [] if REDUCTIONS.contains(&name) => 0.0,
        [] if name.starts_with("cat") || name.starts_with("concat") => read,
        [] if name == "embedding" || SELECTIONS.contains(&name) => {
            let row = operator.inputs[0].shape.last().map_or(1.0, |&size| size as f64) * width;
            operator.inputs.get(1).map_or(largest, |indices| (indices.elements() * row).min(largest))
        }
        [] => largest,
        outputs => outputs.iter().map(bytes).sum(),
    };
    if FILLS.contains(&name) {
        written
    } else if name == "embedding" || SELECTIONS.contains(&name) {
        2.0 * written
    } else if name.starts_with("embeddingdense") || name.starts_with("scatter") {
        // Only the rows that are named are touched.
        read + written.min(read)
    } else {
        read + written
    }
}

fn product(name: &str, operator: &Operator, traffic: &Work) -> Option<Work> {
    let has_bias_first = matches!(name, "addmm" | "baddbmm");
    let mut matrices = operator.inputs.iter().skip(has_bias_first.into()).filter(|t| t.shape.len() >= 2);
    let (left, right) = (matrices.next()?, matrices.next()?);
    let last_two = |shape: &[u64]| shape.last_chunk::<2>().copied();
    let (a, b) = (last_two(&left.shape)?, last_two(&right.shape)?);
    let out = operator.outputs.first().and_then(|tensor| last_two(&tensor.shape));
    // The profiler shows operands as stored, without saying which are transposed.
    let readings = [(false, false), (false, true), (true, false), (true, true)].map(|transposed| {
        let [m, k] = if transposed.0 { [a[1], a[0]] } else { a };
        let [inner, n] = if transposed.1 { [b[1], b[0]] } else { b };
        (k == inner).then_some((transposed, m, k, n))
    });
    let possible = || readings.iter().flatten().copied();
    let (transposed, m, k, n) =
        possible().find(|&(_, m, _, n)| out == Some([m, n])).or_else(|| possible().next())?;
    let (m, k, n) = (m as f64, k as f64, n as f64);
    // In a grouped product each row meets one of the stacked weights, not all of them.
    let right_batch = if name.contains("group") { 1.0 } else { right.elements() / (k * n) };
    let batch = (left.elements() / (m * k)).max(right_batch);
    let flops = 2.0 * batch * m * k * n;
    Some(Work { family: Family::Product, flops, extents: vec![m, k, n], transposed, ..traffic.clone() })
}

/// Counts the whole score matrix. A causal kernel skips half, and spends about as much on its softmax.
fn attention(name: &str, operator: &Operator, traffic: &Work) -> Option<Work> {
    let is_backward = name.contains("grad") || name.contains("backward");
    let is_torch = operator.kind.starts_with("aten::");
    // PyTorch's backward operators take the output's gradient first.
    let mut tensors = operator.inputs.iter().skip((is_backward && is_torch).into());
    let (query, key) = (tensors.next()?, tensors.next()?);
    let rank = query.shape.len();
    if !(3..=4).contains(&rank) || key.shape.len() != rank {
        return None;
    }
    // CANN's softmax statistics are [batch, heads, length, 8] in every layout of the query.
    let mut further_tensors = operator.outputs.iter().chain(operator.inputs.iter().skip(3));
    let statistics = further_tensors
        .find(|tensor| matches!(tensor.shape[..], [_, _, _, 8]) && tensor.shape != query.shape);
    let is_heads_first = rank == 4 && (operator.is_generic() || name.contains("scaleddotproduct"));
    let length_axis = if is_heads_first {
        2
    } else {
        let has_that_length =
            |axis: &usize| statistics.is_some_and(|statistics| statistics.shape[2] == query.shape[*axis]);
        (0..rank - 1).rfind(has_that_length).or_else(|| (0..rank - 1).max_by_key(|&axis| key.shape[axis]))?
    };
    let query_length = query.shape[length_axis] as f64;
    let key_length = key.shape[length_axis] as f64;
    // The scores and their product with the values each take a multiplication and an addition.
    let forward = 4.0 * query.elements() * key_length;
    let (family, flops) = if is_backward {
        (Family::AttentionBackward, ATTENTION_BACKWARD_FACTOR * forward)
    } else {
        (Family::Attention, forward)
    };
    let extents = vec![query_length, key_length, key.elements() / key_length];
    Some(Work { family, flops, extents, ..traffic.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work(kind: &str, inputs: &str, outputs: &str) -> Work {
        let tensors = |shapes| Tensor::parse_list(shapes, "bf16;bf16;bf16;bf16").unwrap();
        let (inputs, outputs) = (tensors(inputs), tensors(outputs));
        Work::of(&Operator { kind: kind.into(), core: "AI_CORE".into(), inputs, outputs }).unwrap()
    }

    #[test]
    fn a_product_is_read_however_its_operands_are_stored() {
        for (kind, inputs, outputs, batch) in [
            ("MatMulV3", "8,16;16,32", "8,32", 1.0),
            ("MatMulV2", "8,16;32,16;32", "8,32", 1.0),
            ("MatMul", "16,8;16,32", "8,32", 1.0),
            ("BatchMatMulV2", "5,8,16;5,16,32", "5,8,32", 5.0),
            ("GroupedMatmul", "8,16;4,16,32", "8,32", 1.0),
            ("aten::addmm", "8,32;8,16;16,32", "N/A", 1.0),
            ("NewKernel", "8,16;16,32", "8,32", 1.0),
        ] {
            let work = work(kind, inputs, outputs);
            assert_eq!((work.flops, work.extents), (batch * 8192.0, vec![8.0, 16.0, 32.0]), "{kind}");
        }
        assert_eq!(work("MatMul", "64,8;64,8", "64,64").extents, [64.0, 8.0, 64.0]);
        assert_eq!(work("MatMul", "64,8;64,8", "8,8").extents, [8.0, 64.0, 8.0]);
        assert!(!work("Add", "8,8;8,8", "8,8").is_matrix());
    }

    #[test]
    fn attention_is_the_same_work_in_every_layout() {
        for query in ["64,2,512", "2,64,512", "2,4,64,128", "2,64,4,128"] {
            let inputs = [query; 3].join(";");
            for outputs in ["2,4,64,8", "N/A"] {
                assert_eq!(work("FlashAttentionScore", &inputs, outputs).flops, 4.0 * 65536.0 * 64.0);
            }
        }
        let many_heads = ["1,96,64,128"; 3].join(";");
        assert_eq!(work("FlashAttentionScoreGrad", &many_heads, "1,96,64,8").extents[..2], [64.0, 64.0]);
    }

    #[test]
    fn traffic_counts_only_what_is_touched() {
        assert_eq!(work("Add", "100;100", "100").bytes, 600.0);
        assert_eq!(work("ZerosLike", "100", "100").bytes, 200.0);
        assert_eq!(work("GatherV2", "1000,10;4", "4,10").bytes, 160.0);
        assert_eq!(work("ApplyAdamWV2", "100;100;100;100", "N/A").bytes, 1400.0);
    }
}

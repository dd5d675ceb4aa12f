//! The workspace of a product of two 16-bit matrices, by the rules of CANN's published sources for Atlas A2 and A3.
//!
//! Most products need none. Those of an output layer do, since the vocabulary is longer than an axis may be.

use null_cann::Dtype;

use crate::operands::View;
use crate::runtime::CUBE_CORES;

/// The longest axis along which a kernel can read a matrix where it lies.
const LONGEST_INNER_AXIS: usize = 65_535;
/// A shorter axis is read in place only if it is made of whole tiles.
const SHORTEST_UNALIGNED_AXIS: usize = 128;
/// The cube units work on square tiles of this side.
const TILE: usize = 16;
/// From this depth on, the sum is taken in parts.
const LEAST_SPLIT_DEPTH: usize = 27_392;
/// What a kernel that sums in parts takes for its own use.
const SPLIT_SYSTEM_BYTES: usize = 20 << 20;
const CORES: usize = CUBE_CORES as usize;
/// With a smaller share of the result for each core, the cores share out the depth instead.
const LEAST_ELEMENTS_OF_A_CORE: usize = 256 * 512;

#[derive(Clone, Copy)]
struct Matrix {
    rows: usize,
    columns: usize,
    is_transposed: bool,
}

impl Matrix {
    /// Leading axes count as rows.
    fn of(view: &View) -> Option<Self> {
        let [leading @ .., _, columns] = &view.shape[..] else { return None };
        let is_half = matches!(view.dtype, Dtype::Float16 | Dtype::Bfloat16);
        (is_half && view.elements() > 0).then(|| Self {
            rows: view.elements() / columns,
            columns: *columns,
            is_transposed: leading.is_empty() && is_transposed(view),
        })
    }

    /// The length of the axis that is contiguous in memory.
    fn inner_axis(self) -> usize {
        if self.is_transposed { self.rows } else { self.columns }
    }

    fn is_read_in_place(self) -> bool {
        match self.inner_axis() {
            ..SHORTEST_UNALIGNED_AXIS => self.inner_axis().is_multiple_of(TILE),
            axis => axis <= LONGEST_INNER_AXIS,
        }
    }

    fn tiled_bytes(self) -> usize {
        self.rows.next_multiple_of(TILE) * self.columns.next_multiple_of(TILE) * Dtype::Float16.bytes()
    }
}

/// A product reads such a matrix with no copy.
pub fn is_transposed(view: &View) -> bool {
    !view.is_contiguous() && view.is_dense() && matches!(view.strides[..], [.., 1, _])
}

/// Zero for a batch of products, and for any other type.
pub fn workspace_bytes(left: &View, right: &View) -> usize {
    match (Matrix::of(left), Matrix::of(right)) {
        (Some(left), Some(matrix)) if right.shape.len() == 2 => bytes_for(left, matrix),
        _ => 0,
    }
}

fn bytes_for(left: Matrix, right: Matrix) -> usize {
    let depth = left.columns;
    let result = Matrix { rows: left.rows, columns: right.columns, is_transposed: false };
    if depth >= LEAST_SPLIT_DEPTH && depth >= 2 * result.rows.max(result.columns) {
        let too_long = [left, right].into_iter().filter(|matrix| matrix.inner_axis() > LONGEST_INNER_AXIS);
        return SPLIT_SYSTEM_BYTES
            + partial_sums_bytes(result)
            + too_long.map(Matrix::tiled_bytes).sum::<usize>();
    }
    if depth == 1 || (left.is_read_in_place() && right.is_read_in_place()) {
        return 0;
    }
    // Both factors are copied into tiles, and the result is made in tiles and copied out.
    [left, right, result].into_iter().map(Matrix::tiled_bytes).sum()
}

fn partial_sums_bytes(result: Matrix) -> usize {
    let elements = result.rows * result.columns;
    // Cores that share out the depth each have two buffers for the whole result. From CANN 8.5.0 on, these
    // hold only some of its rows. The cluster's version is not known here, so the larger size is taken.
    let copies = if elements < CORES * LEAST_ELEMENTS_OF_A_CORE { 2 * CORES } else { 1 };
    copies * elements * Dtype::Float32.bytes()
}

//! The results of large kernels, by their inputs.
//!
//! Routing is made up alike for every layer and micro-batch, so a job computes the same few maps and masks
//! thousands of times. Comparing bytes is far quicker than computing in `f64`.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Operand, View};
use crate::array;
use crate::contents::Contents;

/// Smaller operators are computed as quickly as they are looked up.
pub const LEAST_ELEMENTS: usize = 1 << 12;
/// When more is kept than this, all is forgotten.
const MOST_BYTES: usize = 256 << 20;

/// The bytes of one output, or nothing if they are all zeroes.
pub type Output = Option<Vec<u8>>;

#[derive(Default)]
pub struct Memo {
    results: FxHashMap<Vec<u8>, Arc<[Output]>>,
    kept_bytes: usize,
    /// All that the results of the present call depend on.
    key: Vec<u8>,
}

impl Memo {
    /// Makes this call the present one, and gives its results if they are known.
    ///
    /// # Safety
    /// Every input must be on the device.
    pub unsafe fn look_up<'a>(
        &mut self,
        name: &str,
        operands: &[Operand],
        inputs: impl Iterator<Item = &'a View>,
        contents: &mut Contents,
    ) -> Option<Arc<[Output]>> {
        self.key.clear();
        self.key.extend(name.bytes().chain([0]));
        for operand in operands {
            self.add_operand(operand);
        }
        for span in inputs.map(View::span) {
            let is_blank = contents.is_blank(&span);
            self.key.push(is_blank.into());
            if !is_blank {
                // SAFETY: The caller vouches for the span.
                unsafe {
                    contents.settle(&span);
                    self.key.extend_from_slice(array(span.start as *const u8, span.len()));
                }
            }
        }
        self.results.get(&self.key).cloned()
    }

    /// Keeps the results of the present call.
    pub fn keep(&mut self, outputs: Vec<Output>) {
        let bytes = self.key.len() + outputs.iter().flatten().map(Vec::len).sum::<usize>();
        if self.kept_bytes + bytes > MOST_BYTES {
            self.results.clear();
            self.kept_bytes = 0;
        }
        self.kept_bytes += bytes;
        self.results.insert(self.key.clone(), outputs.into());
    }

    /// Each kind has a tag and each list its length, so different operands never give the same bytes.
    fn add_operand(&mut self, operand: &Operand) {
        let mut words = Vec::new();
        match operand {
            Operand::Tensor(_) | Operand::Tensors(_) => {
                words.extend([0, operand.tensors().len()]);
                for view in operand.tensors() {
                    words.extend([view.dtype as usize, view.shape.len()]);
                    words.extend(view.shape.iter().chain(&view.strides));
                }
            }
            Operand::Scalar(value) => words.extend([1, value.to_bits() as usize]),
            Operand::Integers(values) => {
                words.extend([2, values.len()]);
                words.extend(values.iter().map(|value| *value as usize));
            }
            // Kernels read only the low half, and the high half may hold anything.
            Operand::Word(word) => words.extend([3, *word as u32 as usize]),
            Operand::Opaque => words.push(4),
        }
        self.key.extend(words.into_iter().flat_map(usize::to_ne_bytes));
    }
}

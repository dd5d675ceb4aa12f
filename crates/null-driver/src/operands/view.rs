//! A strided tensor in device memory.

use ndarray::ArrayD;
use null_cann::{Dtype, Tensor};

use crate::contents::Span;
use crate::element::{load, store};

pub type Values = ArrayD<f64>;

#[derive(Clone, Debug)]
pub struct View {
    pub address: usize,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In elements. PyTorch has no negative ones.
    pub strides: Vec<usize>,
}

impl View {
    /// A contiguous tensor in the same memory.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        Self { address: self.address, dtype: self.dtype, shape: shape.to_vec(), strides }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bytes()
    }

    /// From its first element to its last, with whatever lies between.
    pub fn span(&self) -> Span {
        if self.elements() == 0 {
            return self.address..self.address;
        }
        let last: usize =
            self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride).sum();
        self.address..self.address + (last + 1) * self.dtype.bytes()
    }

    /// Whether its span holds nothing else, in whichever order.
    pub fn is_dense(&self) -> bool {
        self.span().len() == self.bytes()
    }

    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.shape.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size;
            fits
        })
    }

    pub fn described(&self) -> Tensor {
        Tensor { dtype: self.dtype, shape: self.shape.clone(), contiguous: self.is_contiguous() }
    }

    /// # Safety
    /// Its span must be mapped.
    pub unsafe fn read(&self) -> Values {
        let mut values = Vec::with_capacity(self.elements());
        // SAFETY: Every element lies within the span.
        self.visit(0, self.address, &mut |address| values.push(unsafe { load(self.dtype, address) }));
        Values::from_shape_vec(self.shape.as_slice(), values).expect("one value was read for each element")
    }

    /// How many elements are not zero.
    ///
    /// # Safety
    /// Its span must be mapped.
    pub unsafe fn count_true(&self) -> usize {
        if self.dtype == Dtype::Bool && self.is_dense() {
            // SAFETY: The caller vouches for the span, which holds a byte for each element.
            let bytes = unsafe { crate::array(self.address as *const u8, self.bytes()) };
            return bytes.iter().map(|byte| usize::from(*byte != 0)).sum();
        }
        // SAFETY: The caller vouches for the span.
        unsafe { self.read() }.iter().filter(|value| **value != 0.0).count()
    }

    /// Writes the values in row-major order.
    ///
    /// # Safety
    /// Its span must be mapped.
    pub unsafe fn write(&self, values: &[f64]) {
        let mut values = values.iter().copied();
        // SAFETY: Every element lies within the span.
        self.visit(0, self.address, &mut |address| unsafe {
            store(self.dtype, address, values.next().unwrap_or(0.0))
        });
    }

    fn visit(&self, axis: usize, start: usize, element: &mut impl FnMut(*mut u8)) {
        let Some(&size) = self.shape.get(axis) else { return element(start as *mut u8) };
        let step = self.strides[axis] * self.dtype.bytes();
        let addresses = (0..size).map(|index| start + index * step);
        if axis + 1 == self.shape.len() {
            addresses.for_each(|address| element(address as *mut u8));
        } else {
            addresses.for_each(|address| self.visit(axis + 1, address, element));
        }
    }
}

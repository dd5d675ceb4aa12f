//! A kernel's arguments, by their place in CANN's signature.

use ndarray::{Axis, arr0};
use null_cann::Dtype;

use super::position;
use crate::operands::{Operand, Values};

pub struct Inputs<'a> {
    operands: &'a [Operand],
    /// The shape of the first output.
    pub shape: &'a [usize],
}

impl<'a> Inputs<'a> {
    /// # Safety
    /// Every tensor among the operands must stay mapped while this lives.
    pub unsafe fn new(operands: &'a [Operand], shape: &'a [usize]) -> Self {
        Self { operands, shape }
    }

    /// A tensor, or a scalar as a tensor of no dimensions.
    pub fn values(&self, place: usize) -> Option<Values> {
        match self.operands.get(place)? {
            // SAFETY: `new` requires it to be mapped.
            Operand::Tensor(view) => Some(unsafe { view.read() }),
            Operand::Scalar(value) => Some(arr0(*value).into_dyn()),
            _ => None,
        }
    }

    /// A tensor with at least one dimension, and the axis of it that another argument names.
    pub fn along(&self, place: usize, axis_place: usize) -> Option<(Values, Axis)> {
        let mut values = self.values(place)?;
        if values.ndim() == 0 {
            values.insert_axis_inplace(Axis(0));
        }
        let axis = self.axis(axis_place, values.ndim())?;
        Some((values, axis))
    }

    /// A tensor or a scalar, in the shape of the output.
    pub fn broadcast(&self, place: usize) -> Option<Values> {
        let values = self.values(place)?;
        if values.shape() == self.shape {
            Some(values)
        } else {
            Some(values.broadcast(self.shape)?.to_owned())
        }
    }

    pub fn list(&self, place: usize) -> Option<Vec<(Values, Dtype)>> {
        // SAFETY: `new` requires them to be mapped.
        Some(
            self.operands
                .get(place)?
                .tensors()
                .iter()
                .map(|view| (unsafe { view.read() }, view.dtype))
                .collect(),
        )
    }

    pub fn dtype(&self, place: usize) -> Option<Dtype> {
        Some(self.operands.get(place)?.tensors().first()?.dtype)
    }

    pub fn scalar(&self, place: usize) -> Option<f64> {
        self.values(place)?.first().copied()
    }

    /// An array, which is empty if the argument is none.
    pub fn integers(&self, place: usize) -> &[i64] {
        match self.operands.get(place) {
            Some(Operand::Integers(values)) => values,
            _ => &[],
        }
    }

    /// A plain `int` or `int64_t`. Only the low half is read, which suits both.
    pub fn integer(&self, place: usize) -> Option<i64> {
        match self.operands.get(place)? {
            Operand::Word(word) => Some((*word as i32).into()),
            _ => None,
        }
    }

    pub fn flag(&self, place: usize) -> Option<bool> {
        Some(self.integer(place)? as u8 != 0)
    }

    pub fn axis(&self, place: usize, dimensions: usize) -> Option<Axis> {
        position(self.integer(place)?, dimensions).map(Axis)
    }
}

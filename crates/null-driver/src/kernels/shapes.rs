//! Operators that make tensors, or move their elements about.

use ndarray::{Axis, Slice};

use super::{Inputs, Kernel, position, vector};
use crate::operands::Values;

pub fn named(stem: &str) -> Option<Kernel> {
    let kernel: super::One = match stem {
        "Zero" => |inputs| Some(Values::zeros(inputs.shape)),
        "One" => |inputs| Some(Values::ones(inputs.shape)),
        "Copy" | "FillScalar" | "FillTensor" => |inputs| inputs.broadcast(1),
        "Arange" | "Range" => range,
        "Eye" => |inputs| Some(Values::from_shape_fn(inputs.shape, |at| (at[0] == at[1]).into())),
        "OneHot" => one_hot,
        "Tril" => |inputs| triangle(inputs, |offset, diagonal| offset <= diagonal),
        "Triu" => |inputs| triangle(inputs, |offset, diagonal| offset >= diagonal),
        "Cat" => |inputs| join(inputs, false),
        "Stack" => |inputs| join(inputs, true),
        "ConstantPadNd" => pad,
        "Flip" => flip,
        "Roll" => roll,
        "Repeat" => repeat,
        "RepeatInterleave" => |inputs| interleave(vector(inputs.values(0)?), Axis(0), inputs.values(1)?),
        "RepeatInterleaveInt" => {
            |inputs| interleave(vector(inputs.values(0)?), Axis(0), vector([inputs.integer(1)? as f64]))
        }
        "RepeatInterleaveWithDim" => |inputs| {
            let (values, axis) = inputs.along(0, 2)?;
            interleave(values, axis, inputs.values(1)?)
        },
        "RepeatInterleaveIntWithDim" => |inputs| {
            let (values, axis) = inputs.along(0, 2)?;
            interleave(values, axis, vector([inputs.integer(1)? as f64]))
        },
        "RepeatInterleaveTensor" => |inputs| {
            let repeats = inputs.values(0)?;
            interleave(vector((0..repeats.len()).map(|place| place as f64)), Axis(0), repeats)
        },
        _ => return None,
    };
    Some(Kernel::One(kernel))
}

fn range(inputs: &Inputs) -> Option<Values> {
    let (start, step) = (inputs.scalar(0)?, inputs.scalar(2)?);
    Some(vector((0..inputs.shape.iter().product()).map(|place: usize| start + place as f64 * step)))
}

/// PyTorch always asks for ones and zeroes along a new last axis.
fn one_hot(inputs: &Inputs) -> Option<Values> {
    let classes = *inputs.shape.last()?;
    let row = |hot: f64| (0..classes).map(move |class| f64::from(class as f64 == hot));
    Some(vector(inputs.values(0)?.into_iter().flat_map(row)))
}

/// `keeps` is given an element's column less its row, and the diagonal.
fn triangle(inputs: &Inputs, keeps: fn(i64, i64) -> bool) -> Option<Values> {
    let mut values = inputs.values(0)?;
    let diagonal = inputs.integer(1)?;
    let &[.., rows, _] = inputs.shape else { return None };
    for (row, mut elements) in values.rows_mut().into_iter().enumerate() {
        for (column, element) in elements.iter_mut().enumerate() {
            if !keeps(column as i64 - (row % rows) as i64, diagonal) {
                *element = 0.0;
            }
        }
    }
    Some(values)
}

fn join(inputs: &Inputs, along_new_axis: bool) -> Option<Values> {
    let axis = inputs.axis(1, inputs.shape.len())?;
    let parts = inputs.list(0)?;
    // PyTorch lets an empty tensor of any shape be joined.
    let parts: Vec<_> = parts.iter().map(|(part, _)| part.view()).filter(|part| !part.is_empty()).collect();
    if parts.is_empty() {
        return Some(vector([]));
    }
    if along_new_axis { ndarray::stack(axis, &parts).ok() } else { ndarray::concatenate(axis, &parts).ok() }
}

/// The widths come in pairs, last axis first, and a negative one cuts.
fn pad(inputs: &Inputs) -> Option<Values> {
    let source = inputs.values(0)?;
    let mut source = source.view();
    let mut result = Values::from_elem(inputs.shape, inputs.scalar(2)?);
    let mut inside = result.view_mut();
    for (axis, &[before, after]) in (0..source.ndim()).rev().map(Axis).zip(inputs.integers(1).as_chunks().0) {
        let trimmed = |size: usize, before: i64, after: i64| {
            Slice::from(before.max(0) as usize..size - after.max(0) as usize)
        };
        source.slice_axis_inplace(axis, trimmed(source.len_of(axis), -before, -after));
        inside.slice_axis_inplace(axis, trimmed(inside.len_of(axis), before, after));
    }
    inside.assign(&source);
    Some(result)
}

fn flip(inputs: &Inputs) -> Option<Values> {
    let mut values = inputs.values(0)?;
    for &axis in inputs.integers(1) {
        values.invert_axis(Axis(position(axis, values.ndim())?));
    }
    Some(values)
}

fn roll(inputs: &Inputs) -> Option<Values> {
    let (mut values, mut axes) = (inputs.values(0)?, inputs.integers(2));
    if axes.is_empty() {
        (values, axes) = (vector(values), &[0]);
    }
    for (&shift, &axis) in inputs.integers(1).iter().zip(axes) {
        let axis = Axis(position(axis, values.ndim())?);
        let cut = (-shift).checked_rem_euclid(values.len_of(axis) as i64)?;
        let (head, tail) = values.view().split_at(axis, cut as usize);
        values = ndarray::concatenate(axis, &[tail, head]).ok()?;
    }
    Some(values)
}

/// Each axis gets another before it, along which the tensor is broadcast.
fn repeat(inputs: &Inputs) -> Option<Values> {
    let values = inputs.values(0)?;
    let times = inputs.integers(1);
    let sizes = [&vec![1; times.len().checked_sub(values.ndim())?], values.shape()].concat();
    let spaced: Vec<_> = sizes.iter().flat_map(|&size| [1, size]).collect();
    let repeated: Vec<_> =
        sizes.iter().zip(times).flat_map(|(&size, &times)| [times as usize, size]).collect();
    Some(values.to_shape(spaced).ok()?.broadcast(repeated)?.to_owned())
}

fn interleave(values: Values, axis: Axis, repeats: Values) -> Option<Values> {
    let repeats = repeats.broadcast(values.len_of(axis))?;
    let places =
        repeats.iter().enumerate().flat_map(|(place, &times)| std::iter::repeat_n(place, times as usize));
    Some(values.select(axis, &places.collect::<Vec<_>>()))
}

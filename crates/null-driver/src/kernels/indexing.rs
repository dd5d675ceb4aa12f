//! Reading and writing by index or by mask. An index out of range gives no result.

use ndarray::{Axis, Dimension, Slice};
use null_cann::Dtype;

use super::{Inputs, Kernel, position, vector};
use crate::operands::Values;

pub fn named(stem: &str) -> Option<Kernel> {
    let kernel = match stem {
        "Gather" => Kernel::One(gather),
        "Scatter" | "ScatterValue" => Kernel::One(|inputs| {
            let updates: [Update; 3] = [replace, add, |old, new| old * new];
            scatter(inputs, *updates.get(inputs.integer(4)? as usize)?)
        }),
        "ScatterAdd" => Kernel::One(|inputs| scatter(inputs, add)),
        "IndexSelect" => Kernel::One(|inputs| {
            let (values, axis) = inputs.along(0, 1)?;
            select(&values, axis, &inputs.values(2)?)
        }),
        "Embedding" => Kernel::One(|inputs| select(&inputs.values(0)?, Axis(0), &inputs.values(1)?)),
        "IndexAdd" | "IndexAddV2" => {
            Kernel::One(|inputs| update_slices(inputs, inputs.values(3)? * inputs.scalar(4)?, add))
        }
        "IndexCopy" | "IndexFill" | "IndexFillTensor" => {
            Kernel::One(|inputs| update_slices(inputs, inputs.values(3)?, replace))
        }
        "Index" => Kernel::One(index),
        "IndexPutImpl" => Kernel::One(index_put),
        "MaskedScatter" => Kernel::One(masked_scatter),
        "MaskedSelect" => Kernel::Masked { mask: 1, kernel: masked_select },
        "Nonzero" => Kernel::Masked { mask: 0, kernel: |inputs| nonzero(&inputs.values(0)?) },
        "NonzeroV2" => {
            Kernel::Masked { mask: 0, kernel: |inputs| Some(nonzero(&inputs.values(0)?)?.reversed_axes()) }
        }
        _ => return None,
    };
    Some(kernel)
}

/// Gives an element's next value from its old one and a new one.
type Update = fn(f64, f64) -> f64;

fn replace(_old: f64, new: f64) -> f64 {
    new
}

fn add(old: f64, new: f64) -> f64 {
    old + new
}

fn gather(inputs: &Inputs) -> Option<Values> {
    let (values, axis) = inputs.along(0, 1)?;
    let (indices, _) = inputs.along(2, 1)?;
    let elements = indices.indexed_iter().map(|(mut at, &index)| {
        at[axis.0] = position(index as i64, values.len_of(axis))?;
        values.get(at).copied()
    });
    Some(vector(elements.collect::<Option<Vec<_>>>()?))
}

fn scatter(inputs: &Inputs, update: Update) -> Option<Values> {
    let (mut values, axis) = inputs.along(0, 1)?;
    let (indices, _) = inputs.along(2, 1)?;
    let source = inputs.values(3)?;
    for (mut at, &index) in indices.indexed_iter() {
        let new = if source.ndim() == 0 { source.first()? } else { source.get(&at)? };
        at[axis.0] = position(index as i64, values.len_of(axis))?;
        let element = values.get_mut(at)?;
        *element = update(*element, *new);
    }
    Some(values)
}

fn positions(indices: &Values, size: usize) -> Option<Vec<usize>> {
    indices.iter().map(|&index| position(index as i64, size)).collect()
}

fn select(values: &Values, axis: Axis, indices: &Values) -> Option<Values> {
    Some(values.select(axis, &positions(indices, values.len_of(axis))?))
}

/// Updates the slices along an axis that the third argument names, from the source's slices or from its one value.
fn update_slices(inputs: &Inputs, source: Values, update: Update) -> Option<Values> {
    let (mut values, axis) = inputs.along(0, 1)?;
    let indices =
        inputs.values(2).unwrap_or_else(|| vector(inputs.integers(2).iter().map(|&index| index as f64)));
    for (from, to) in positions(&indices, values.len_of(axis))?.into_iter().enumerate() {
        let new = if source.ndim() == 0 {
            source.view()
        } else {
            source.slice_axis(axis, Slice::from(from..=from))
        };
        let mut old = values.slice_axis_mut(axis, Slice::from(to..=to));
        old.zip_mut_with(&new, |old, &new| *old = update(*old, new));
    }
    Some(values)
}

/// The coordinates of the true elements, one element in each row.
fn nonzero(mask: &Values) -> Option<Values> {
    let mut coordinates = Vec::new();
    let mut count = 0;
    for (at, _) in mask.indexed_iter().filter(|(_, value)| **value != 0.0) {
        coordinates.extend(at.slice().iter().map(|&coordinate| coordinate as f64));
        count += 1;
    }
    Values::from_shape_vec(vec![count, mask.ndim()], coordinates).ok()
}

fn masked_select(inputs: &Inputs) -> Option<Values> {
    let (values, mask) = (inputs.values(0)?, inputs.values(1)?);
    let shape = broadcast_shape([&values, &mask]);
    let pairs = values.broadcast(shape.clone())?.into_iter().zip(mask.broadcast(shape)?);
    Some(vector(pairs.filter(|(_, chosen)| **chosen != 0.0).map(|(value, _)| *value)))
}

fn masked_scatter(inputs: &Inputs) -> Option<Values> {
    let mut values = inputs.values(0)?;
    let mut source = inputs.values(2)?.into_iter();
    for (value, _) in values.iter_mut().zip(inputs.broadcast(1)?).filter(|(_, chosen)| *chosen != 0.0) {
        *value = source.next()?;
    }
    Some(values)
}

fn broadcast_shape<'a>(arrays: impl IntoIterator<Item = &'a Values>) -> Vec<usize> {
    let mut shape = Vec::new();
    for array in arrays {
        shape.resize(shape.len().max(array.ndim()), 1);
        for (size, &own) in shape.iter_mut().zip(array.shape().iter().rev()).filter(|(_, own)| **own != 1) {
            *size = own;
        }
    }
    shape.reverse();
    shape
}

/// PyTorch's advanced indexing: for each element of `values[indices]`, its offset in `values`.
fn indexed_offsets(values: &Values, indices: Vec<(Values, Dtype)>) -> Option<Values> {
    // One entry for each axis. torch_npu passes an empty vector for an axis that is taken whole.
    let mut by_axis: Vec<Option<Values>> = Vec::new();
    for (index, dtype) in indices {
        if index.shape() == [0] {
            by_axis.push(None);
        } else if matches!(dtype, Dtype::Bool | Dtype::Uint8) {
            by_axis.extend(nonzero(&index)?.axis_iter(Axis(1)).map(|column| Some(column.to_owned())));
        } else {
            by_axis.push(Some(index));
        }
    }
    by_axis.resize(values.ndim(), None);
    let (indexed, whole): (Vec<_>, Vec<_>) = (0..values.ndim()).partition(|&axis| by_axis[axis].is_some());

    let mut offsets = Values::zeros(broadcast_shape(by_axis.iter().flatten()));
    for &axis in &indexed {
        let index = by_axis[axis].as_ref()?.broadcast(offsets.raw_dim())?;
        for (offset, &index) in offsets.iter_mut().zip(index) {
            *offset += position(index as i64, values.shape()[axis])? as f64 * values.strides()[axis] as f64;
        }
    }
    // The indices' own axes stand where the indexed ones stood if those are adjacent, and otherwise first.
    let adjacent = indexed.windows(2).all(|pair| pair[1] == pair[0] + 1);
    let whole_before = if adjacent { *indexed.first()? } else { 0 };
    for (count, &axis) in whole.iter().enumerate() {
        let place = if count < whole_before { count } else { offsets.ndim() };
        offsets.insert_axis_inplace(Axis(place));
        let mut shape = vec![1; offsets.ndim()];
        shape[place] = values.shape()[axis];
        let steps = Values::from_shape_fn(shape, |at| at[place] as f64 * values.strides()[axis] as f64);
        offsets = &offsets + &steps;
    }
    Some(offsets)
}

fn index(inputs: &Inputs) -> Option<Values> {
    if inputs.shape.contains(&0) {
        return Some(vector([]));
    }
    let values = inputs.values(0)?;
    let flat = values.as_slice()?;
    Some(indexed_offsets(&values, inputs.list(1)?)?.mapv_into(|offset| flat[offset as usize]))
}

fn index_put(inputs: &Inputs) -> Option<Values> {
    let mut values = inputs.values(0)?;
    // An index that is truly empty looks like a whole axis, but then no axis is indexed and nothing is written.
    if inputs.list(1)?.iter().all(|(index, _)| index.is_empty()) {
        return Some(values);
    }
    let offsets = indexed_offsets(&values, inputs.list(1)?)?;
    let update: Update = if inputs.flag(3)? { add } else { replace };
    let flat = values.as_slice_mut()?;
    for (&offset, &new) in offsets.iter().zip(inputs.values(2)?.broadcast(offsets.raw_dim())?) {
        flat[offset as usize] = update(flat[offset as usize], new);
    }
    Some(values)
}

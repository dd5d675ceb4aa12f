//! Sums, extremes and counts.

use super::{Inputs, Kernel, position, vector};
use crate::operands::Values;

pub fn named(stem: &str) -> Option<Kernel> {
    let kernel = match stem {
        "ReduceSum" | "ReduceNansum" => Kernel::Reduce(sum),
        "Mean" => Kernel::Reduce(|values| sum(values) / values.len() as f64),
        "Prod" => Kernel::Reduce(product),
        "ProdDim" => Kernel::One(|inputs| reduce(inputs.values(0)?, &[inputs.integer(1)?], product)),
        "Max" | "Amax" => Kernel::Reduce(greatest),
        "Min" | "Amin" => Kernel::Reduce(least),
        "Any" => Kernel::Reduce(|values| values.iter().any(|&x| x != 0.0).into()),
        "All" => Kernel::Reduce(|values| values.iter().all(|&x| x != 0.0).into()),
        "ArgMax" => Kernel::One(|inputs| extreme(inputs, greatest, place_of_greatest)?.pop()),
        "ArgMin" => Kernel::One(|inputs| extreme(inputs, least, place_of_least)?.pop()),
        "MaxDim" => Kernel::Several(|inputs| extreme(inputs, greatest, place_of_greatest)),
        "MinDim" => Kernel::Several(|inputs| extreme(inputs, least, place_of_least)),
        "Aminmax" | "AminmaxAll" => Kernel::Several(|inputs| {
            [least, greatest]
                .iter()
                .map(|&function| reduce(inputs.values(0)?, inputs.integers(1), function))
                .collect()
        }),
        "Equal" => Kernel::One(|inputs| Some(vector([(inputs.values(0)? == inputs.values(1)?).into()]))),
        "Cumsum" => Kernel::One(cumulative_sum),
        "Histc" => Kernel::One(histogram),
        "Bincount" => Kernel::One(bin_counts),
        _ => return None,
    };
    Some(kernel)
}

type Reduction = fn(&[f64]) -> f64;

/// No axes means all of them. The result is flat, in the order of the axes that remain.
pub fn reduce(values: Values, axes: &[i64], function: Reduction) -> Option<Values> {
    let dimensions = values.ndim();
    let named = axes.iter().map(|&axis| position(axis, dimensions.max(1))).collect::<Option<Vec<_>>>()?;
    let (reduced, kept): (Vec<_>, Vec<_>) =
        (0..dimensions).partition(|axis| named.is_empty() || named.contains(axis));
    let size = |axes: &[usize]| axes.iter().map(|&axis| values.shape()[axis]).product::<usize>();
    let (group, groups) = (size(&reduced), size(&kept));
    let grouped = values.view().permuted_axes([kept, reduced].concat());
    let grouped = grouped.as_standard_layout();
    let grouped = grouped.as_slice()?;
    Some(vector((0..groups).map(|index| function(&grouped[index * group..][..group]))))
}

fn sum(values: &[f64]) -> f64 {
    values.iter().sum()
}

fn product(values: &[f64]) -> f64 {
    values.iter().product()
}

fn greatest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

fn least(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

fn place_of(wanted: f64, values: &[f64]) -> f64 {
    values.iter().position(|&value| value == wanted).unwrap_or(0) as f64
}

fn place_of_greatest(values: &[f64]) -> f64 {
    place_of(greatest(values), values)
}

fn place_of_least(values: &[f64]) -> f64 {
    place_of(least(values), values)
}

/// The extremes along one axis, and their places.
fn extreme(inputs: &Inputs, value: Reduction, place: Reduction) -> Option<Vec<Values>> {
    [value, place]
        .iter()
        .map(|&function| reduce(inputs.values(0)?, &[inputs.integer(1)?], function))
        .collect()
}

fn cumulative_sum(inputs: &Inputs) -> Option<Values> {
    let (mut values, axis) = inputs.along(0, 1)?;
    for mut lane in values.lanes_mut(axis) {
        let mut total = 0.0;
        for value in &mut lane {
            total += *value;
            *value = total;
        }
    }
    Some(values)
}

fn histogram(inputs: &Inputs) -> Option<Values> {
    let values = inputs.values(0)?;
    let values = values.as_slice()?;
    let bins = inputs.shape.iter().product();
    let (mut low, mut high) = (inputs.scalar(2)?, inputs.scalar(3)?);
    // As in PyTorch, an empty range stands for that of the values, which is widened if it is empty too.
    if low == high {
        (low, high) = (least(values), greatest(values));
    }
    if low == high {
        (low, high) = (low - 1.0, high + 1.0);
    }
    let mut counts = vec![0.0; bins];
    for value in values.iter().filter(|value| (low..=high).contains(value)) {
        let bin = ((value - low) * bins as f64 / (high - low)) as usize;
        *counts.get_mut(bin.min(bins.checked_sub(1)?))? += 1.0;
    }
    Some(vector(counts))
}

fn bin_counts(inputs: &Inputs) -> Option<Values> {
    let weights = inputs.values(1);
    let mut counts = vec![0.0; inputs.shape.iter().product()];
    for (place, &bin) in inputs.values(0)?.iter().enumerate() {
        *counts.get_mut(bin as usize)? += weights.as_ref().map_or(1.0, |weights| weights[place]);
    }
    Some(vector(counts))
}

//! Sorting, and what follows from it.

use ndarray::{Axis, Slice};

use super::{Inputs, Kernel, vector};
use crate::operands::Values;

pub fn named(stem: &str) -> Option<Kernel> {
    let kernel = match stem {
        "Sort" => Kernel::Several(|inputs| Some(sort(inputs.along(0, 2)?, inputs.flag(3)?))),
        "Argsort" => Kernel::One(|inputs| sort(inputs.along(0, 1)?, inputs.flag(2)?).pop()),
        "Topk" | "TopkV2" => Kernel::Several(top_k),
        "SearchSorted" | "SearchSorteds" => Kernel::One(search),
        "Unique" | "Unique2" => Kernel::Resizing(unique),
        "UniqueConsecutive" => Kernel::Resizing(|inputs| {
            let values = inputs.values(0).filter(|values| values.ndim() == 1)?;
            Some(runs(&values, (0..values.len()).collect()))
        }),
        _ => return None,
    };
    Some(kernel)
}

/// The places of the values in sorted order. Equal ones keep their order.
fn order(values: &[f64], descending: bool) -> Vec<usize> {
    let mut places: Vec<_> = (0..values.len()).collect();
    let sign = if descending { -1.0 } else { 1.0 };
    // Adding zero makes a negative zero equal to zero.
    let key = |place: usize| sign * values[place] + 0.0;
    places.sort_by(|&one, &other| key(one).total_cmp(&key(other)));
    places
}

/// The sorted values, and where each came from.
fn sort((mut values, axis): (Values, Axis), descending: bool) -> Vec<Values> {
    let mut indices = Values::zeros(values.raw_dim());
    for (mut lane, mut index_lane) in values.lanes_mut(axis).into_iter().zip(indices.lanes_mut(axis)) {
        let unsorted = lane.to_vec();
        for (to, from) in order(&unsorted, descending).into_iter().enumerate() {
            lane[to] = unsorted[from];
            index_lane[to] = from as f64;
        }
    }
    vec![values, indices]
}

fn top_k(inputs: &Inputs) -> Option<Vec<Values>> {
    let (values, axis) = inputs.along(0, 2)?;
    let first = Slice::from(..inputs.integer(1)? as usize);
    Some(
        sort((values, axis), inputs.flag(3)?)
            .iter()
            .map(|all| all.slice_axis(axis, first).to_owned())
            .collect(),
    )
}

/// Only one sorted row is served, and no separate order for it.
fn search(inputs: &Inputs) -> Option<Values> {
    let sorted = inputs.values(0).filter(|sorted| sorted.ndim() == 1 && inputs.values(4).is_none())?;
    let sorted = sorted.as_slice()?;
    let after_equals = inputs.flag(3)?;
    let place = |wanted| sorted.partition_point(|&value| value < wanted || (after_equals && value == wanted));
    Some(inputs.values(1)?.mapv_into(|wanted| place(wanted) as f64))
}

fn unique(inputs: &Inputs) -> Option<Vec<Values>> {
    let values = inputs.values(0)?;
    Some(runs(&values, order(values.as_slice()?, false)))
}

/// Visits the elements in that order. It gives each run of equal ones, each element's run, and each run's length.
fn runs(values: &Values, order: Vec<usize>) -> Vec<Values> {
    let flat: Vec<f64> = values.iter().copied().collect();
    let runs: Vec<_> = order.chunk_by(|&one, &other| flat[one] == flat[other]).collect();
    let mut run_of = vec![0.0; flat.len()];
    for (run, places) in runs.iter().enumerate() {
        places.iter().for_each(|&place| run_of[place] = run as f64);
    }
    vec![
        vector(runs.iter().map(|places| flat[places[0]])),
        Values::from_shape_vec(values.raw_dim(), run_of).expect("each element has a run"),
        vector(runs.iter().map(|places| places.len() as f64)),
    ]
}

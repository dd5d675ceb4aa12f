//! The experts that a router picks, since its scores are not computed.

use null_cann::Routing;

use super::{position, vector};
use crate::operands::Values;

pub fn is_router(stem: &str) -> bool {
    stem.starts_with("Topk") || (stem.starts_with("MoeGatingTopK") && !stem.ends_with("Backward"))
}

/// The indices of a top-k along an axis. Balanced, row r picks rk to rk + k - 1, modulo the number of choices.
pub fn choose(routing: Routing, scores: &[usize], indices: &[usize], axis: i32) -> Option<Values> {
    let axis = position(axis.into(), scores.len())?;
    let cycle = match routing {
        Routing::Balanced => scores[axis],
        Routing::Worst => *indices.get(axis)?,
    };
    let inner: usize = indices.get(axis + 1..)?.iter().product();
    Some(vector((0..indices.iter().product()).map(|place: usize| (place / inner % cycle) as f64)))
}

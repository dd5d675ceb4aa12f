//! What one profiler's file says.

use crate::operator::Operator;

/// A day.
pub const MAX_DURATION_US: f64 = 86_400e6;

/// The operator calls of one profiler's file.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The device as far as the file tells.
    pub device: String,
    /// In the file's order, with their durations in microseconds.
    pub calls: Vec<(Operator, f64)>,
}

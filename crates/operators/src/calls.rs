//! What one profiler's file says.

use std::collections::HashMap;

use crate::operator::Operator;

/// A day.
pub const MAX_DURATION_US: f64 = 86_400e6;

/// The operator calls of one profiler's file.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// The device as far as the file tells.
    pub device: String,
    /// Each operator's calls, and their nanoseconds in all.
    pub(crate) totals: HashMap<Operator, (u32, u128)>,
}

impl Profile {
    pub fn add(&mut self, operator: Operator, duration_us: f64) {
        let (calls, total_ns) = self.totals.entry(operator).or_default();
        *calls += 1;
        *total_ns += (duration_us * 1e3).round() as u128;
    }
}

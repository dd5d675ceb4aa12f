//! How long the device had work in a step, estimated from how long each synchronize blocked.
//!
//! Between two synchronizes the host issues work. If the second one then blocks for long, the device was behind
//! the host, and busy throughout. If it returns at once, the device kept up, and idled between kernels.

/// A device that is behind by a quarter of the host's time counts as busy for all of that time. One that is
/// behind by less counts in proportion, since a stretch's last kernel is always still running.
const HOST_NS_COVERED_BY_A_BLOCKED_NS: u64 = 4;

#[derive(Default)]
pub(super) struct Pace {
    last_return_ns: u64,
    /// The shortest synchronize so far, which is what one costs when nothing is queued.
    empty_ns: Option<u64>,
    busy_ns: u64,
}

impl Pace {
    #[inline]
    pub fn note_synchronize(&mut self, call_ns: u64, return_ns: u64) {
        let took_ns = return_ns - call_ns;
        let empty_ns = self.empty_ns.map_or(took_ns, |shortest| shortest.min(took_ns));
        let blocked_ns = took_ns - empty_ns;
        let host_ns = call_ns - self.last_return_ns;
        self.busy_ns += blocked_ns + host_ns.min(HOST_NS_COVERED_BY_A_BLOCKED_NS * blocked_ns);
        self.empty_ns = Some(empty_ns);
        self.last_return_ns = return_ns;
    }

    /// The device's busy time since this was last called.
    pub fn take_busy_ns(&mut self) -> u64 {
        std::mem::take(&mut self.busy_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy_ns(host_ns: u64, blocked_ns: u64) -> u64 {
        let mut pace = Pace::default();
        pace.note_synchronize(0, 10);
        pace.note_synchronize(10 + host_ns, 20 + host_ns + blocked_ns);
        pace.take_busy_ns()
    }

    #[test]
    fn a_device_that_is_behind_was_busy_throughout_and_one_that_keeps_up_was_not() {
        assert_eq!(busy_ns(1000, 3000), 4000);
        assert_eq!(busy_ns(1000, 20), 100);
        assert_eq!(busy_ns(1000, 0), 0);
    }
}

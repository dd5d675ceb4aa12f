//! The memory limit. Every command and the loaded library take theirs from here.
//!
//! No prediction knows where a limit came from, so a stated limit gives the same answer as the same limit
//! by default.

use profile_agent_core::profile::Run;
use profile_agent_core::units::MIB;

use super::Problem;
use super::sources::Sources;
use crate::cost::{MeasuredRun, typical_outside_bytes};
use crate::device::{DeviceSpec, Hardware};

/// Tinker's, which leaves room on a device of 64 GiB.
const DEFAULT_LIMIT_BYTES: f64 = 57000.0 * MIB;

impl Sources<'_> {
    pub fn memory_limit_bytes(&self) -> f64 {
        self.known_limit_bytes().map_or_else(|| self.evident_memory_bytes(), |bytes| bytes as f64)
    }

    pub(super) fn known_limit_bytes(&self) -> Option<u64> {
        let named = self.stated.device.as_ref().map(DeviceSpec::memory_bytes);
        let captured = self.captures.last().and_then(|run| {
            let header = &run.representative_rank().header;
            header.memory_limit_bytes.or(header.device.total_bytes)
        });
        self.stated.memory_limit_bytes.or(named).or(captured)
    }

    /// The table's runs, each with the memory that it had where its row does not say.
    pub(super) fn table_with_limits(&self) -> Vec<MeasuredRun> {
        let limit_bytes = self.memory_limit_bytes();
        // A run that took more than the limit shows that the table is from devices with more memory.
        let is_from_larger_devices = self.highest_table_peak_bytes() > limit_bytes;
        let evident_bytes = self.evident_memory_bytes();
        let mut runs = self.table.clone();
        for run in runs.iter_mut().filter(|run| run.limit_bytes.is_none()) {
            run.limit_bytes = match (is_from_larger_devices, run.out_of_memory) {
                (false, _) => Some(limit_bytes),
                (true, false) => Some(evident_bytes),
                // A failure under an unknown limit tells nothing of other layouts.
                (true, true) => None,
            };
        }
        runs
    }

    /// The default limit, or more where a run of the table took more.
    fn evident_memory_bytes(&self) -> f64 {
        let outside_bytes = typical_outside_bytes(Hardware::default().kind());
        (self.highest_table_peak_bytes() + outside_bytes).max(DEFAULT_LIMIT_BYTES)
    }

    fn highest_table_peak_bytes(&self) -> f64 {
        let peaks = self.table.iter().flat_map(|run| &run.stage_memory_bytes);
        peaks.map(|(_, bytes)| *bytes).fold(0.0, f64::max)
    }
}

impl Problem {
    /// Where the limit was only assumed, it becomes the memory of the device that a solo run was made on.
    pub fn adopt_limit(&mut self, solo_run: &Run) {
        let device = &solo_run.representative_rank().header.device;
        if let Some(bytes) = device.total_bytes.filter(|_| self.assumes_limit) {
            self.limit_bytes = bytes as f64;
            self.assumes_limit = false;
        }
    }
}

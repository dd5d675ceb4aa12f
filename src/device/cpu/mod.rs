//! The CPU back end: PyTorch's tensor bytes, counted exactly.

mod counter;
mod imports;

use profile_agent_core::capture::DeviceInfo;

use super::{Device, DeviceResult, Memory};
pub use counter::{adopt, start_counting, stop_counting};

/// Without PyTorch in the process there is no counter, and memory is null.
pub struct Cpu;

impl Device for Cpu {
    fn info(&self) -> DeviceInfo {
        let name = std::fs::read_to_string("/proc/cpuinfo").ok().and_then(|text| {
            Some(
                text.lines()
                    .find(|line| line.starts_with("model name"))?
                    .split_once(':')?
                    .1
                    .trim()
                    .to_owned(),
            )
        });
        DeviceInfo { backend: "cpu".into(), name, total_bytes: usable_memory(), ..DeviceInfo::default() }
    }

    fn has_queue(&self) -> bool {
        false
    }

    fn synchronize(&mut self) -> DeviceResult<()> {
        Ok(())
    }

    fn memory(&mut self) -> DeviceResult<Memory> {
        let (allocated, peak_allocated) = counter::read().unzip();
        Ok(Memory { allocated, peak_allocated, ..Memory::default() })
    }

    fn reset_peak(&mut self) -> DeviceResult<()> {
        counter::reset_peak();
        Ok(())
    }
}

/// The machine's memory, or the container's where that is less.
fn usable_memory() -> Option<u64> {
    let first_number = |path| {
        std::fs::read_to_string(path).ok()?.split_whitespace().find_map(|word| word.parse::<u64>().ok())
    };
    let container =
        ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"].map(first_number);
    container.into_iter().chain([first_number("/proc/meminfo").map(|kib| kib * 1024)]).flatten().min()
}

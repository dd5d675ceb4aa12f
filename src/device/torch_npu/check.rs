//! What must hold before the native path is trusted.

use std::ops::RangeInclusive;

use crate::device::{DeviceError, DeviceResult, Memory};

/// The releases of torch_npu 2 whose symbols and statistics the native path was written against.
const KNOWN_MINOR_VERSIONS: RangeInclusive<u32> = 5..=14;

pub fn check_version(version: &str) -> DeviceResult<()> {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse::<u32>().ok());
    match (numbers.next().flatten(), numbers.next().flatten()) {
        (Some(2), Some(minor)) if KNOWN_MINOR_VERSIONS.contains(&minor) => Ok(()),
        _ => Err(DeviceError::Failed(format!(
            "torch_npu {version} is not a known version (2.{} to 2.{})",
            KNOWN_MINOR_VERSIONS.start(),
            KNOWN_MINOR_VERSIONS.end()
        ))),
    }
}

/// Compares the native counters with Python's, before and after a native reset.
pub fn compare(
    native: impl Fn() -> DeviceResult<Memory>,
    reset: impl Fn() -> DeviceResult<()>,
    mut python: impl FnMut() -> DeviceResult<Memory>,
) -> DeviceResult<()> {
    // Python lets other threads run, and they may allocate between two reads.
    const ATTEMPTS: usize = 5;
    let mut doubt = String::new();
    for _ in 0..ATTEMPTS {
        let before = (native()?, python()?);
        reset()?;
        let after = (native()?, python()?);
        doubt = match [before, after].into_iter().find(|(native, python)| native != python) {
            Some((native, python)) => {
                format!("its native counters are {}, and Python's are {}", figures(native), figures(python))
            }
            None if after.0.allocated == Some(0) => {
                "nothing is allocated, so its counters prove nothing".into()
            }
            None if after.0.peak_allocated != after.0.allocated => "its reset left the peak in place".into(),
            None => return Ok(()),
        };
    }
    Err(DeviceError::Failed(doubt))
}

fn figures(memory: Memory) -> String {
    let all = [memory.allocated, memory.peak_allocated, memory.reserved, memory.peak_reserved];
    all.map(|bytes| bytes.map_or("none".into(), |bytes| bytes.to_string())).join("/")
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn memory(allocated: u64, peak: u64) -> DeviceResult<Memory> {
        Ok(Memory { allocated: Some(allocated), peak_allocated: Some(peak), ..Memory::default() })
    }

    #[test]
    fn versions_are_known_by_their_first_two_numbers() {
        for known in ["2.5.1", "2.7.1.post2", "2.10.0rc1", "2.14.0+git1a2b"] {
            assert!(check_version(known).is_ok(), "{known}");
        }
        for unknown in ["2.1.0", "2.15.0", "3.5.0", "2", "", "dev"] {
            assert!(check_version(unknown).is_err(), "{unknown}");
        }
    }

    #[test]
    fn one_allocation_by_another_thread_is_not_a_difference() {
        let first = Cell::new(true);
        let python = || memory(if first.replace(false) { 1024 } else { 512 }, 512);
        assert!(compare(|| memory(512, 512), || Ok(()), python).is_ok());
    }

    #[test]
    fn each_doubt_is_named() {
        let doubt = |native: (u64, u64), python: (u64, u64)| {
            compare(|| memory(native.0, native.1), || Ok(()), || memory(python.0, python.1))
                .unwrap_err()
                .to_string()
        };
        assert!(doubt((1, 1), (2, 2)).contains("are 1/1/none/none, and Python's are 2/2"));
        assert!(doubt((0, 0), (0, 0)).contains("prove nothing"));
        assert!(doubt((1, 2), (1, 2)).contains("left the peak"));
    }
}

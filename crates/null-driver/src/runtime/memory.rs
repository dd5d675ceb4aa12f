//! Device memory, which is address space counted against a capacity, and pinned host memory.

use std::ffi::c_void;

use null_cann::Cause;

use super::{BAD_PARAMETER, OUT_OF_MEMORY};
use crate::contents::Loss;
use crate::memory::Kind;
use crate::session::{State, settings, state};
use crate::{Out, SUCCESS, Status, answer, succeed};

/// Device addresses rise from here, far from all else in a process. torch_npu's allocator breaks ties by
/// address, so with the kernel's random choices its reserve could differ from run to run.
const FIRST_ADDRESS: usize = 0x1000_0000_0000;
/// The size of a device's pages.
const ALIGNMENT: usize = 2 << 20;

impl State {
    /// Whether the device has room. If it has, the bytes count as used.
    fn take(&mut self, bytes: usize) -> bool {
        if bytes as u64 > self.memory.free(settings().capacity) && !settings().overcommit {
            self.recorder.refused_bytes = Some(bytes as u64);
            return false;
        }
        self.memory.used += bytes;
        self.recorder.peak_device_bytes = self.recorder.peak_device_bytes.max(self.memory.used as u64);
        true
    }

    fn map(&mut self, out: Out<usize>, bytes: usize, kind: Kind) -> Status {
        if bytes == 0 {
            return BAD_PARAMETER;
        }
        let wanted = FIRST_ADDRESS + self.memory.addresses_used;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: Without MAP_FIXED the address is a hint, so no other mapping is replaced.
        let mapping = unsafe { libc::mmap(wanted as *mut c_void, bytes, access, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            let cause = std::io::Error::last_os_error();
            let remedy = "it needs no limit from ulimit -v, and vm.overcommit_memory other than 2";
            self.recorder.fail(format!("{bytes} bytes of address space were refused ({cause}); {remedy}"));
            return OUT_OF_MEMORY;
        }
        // With huge pages each small tensor would take 2 MiB, and a core dump would be as large as the device.
        for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_DONTDUMP] {
            // SAFETY: The mapping is new, and this advice leaves its contents alone.
            unsafe { libc::madvise(mapping, bytes, advice) };
        }
        let address = mapping as usize;
        self.memory.addresses_used += bytes.next_multiple_of(ALIGNMENT);
        self.memory.mappings.insert(address, (bytes, kind));
        if kind != Kind::Host {
            self.contents
                .blank(address..address + bytes, Some(Loss::of_bytes(Cause::Unwritten, "aclrtMalloc")));
        }
        answer(out, address)
    }

    /// The size of the mapping, or nothing if there is none of that kind.
    fn unmap(&mut self, address: usize, kind: Kind) -> Option<usize> {
        let &(bytes, _) = self.memory.mappings.get(&address).filter(|mapping| mapping.1 == kind)?;
        self.memory.mappings.remove(&address);
        self.contents.written(address..address + bytes, None);
        // SAFETY: The driver made this mapping, and no longer takes any tensor to lie in it.
        unsafe { libc::munmap(address as *mut c_void, bytes) };
        Some(bytes)
    }
}

succeed!(aclrtMapMem, aclrtUnmapMem, aclrtHostRegisterV2, aclrtHostUnregister);

#[unsafe(no_mangle)]
extern "C" fn null_aclrtMalloc(out: Out<usize>, bytes: usize, _policy: i32) -> Status {
    let mut state = state();
    if !state.take(bytes) {
        return OUT_OF_MEMORY;
    }
    let status = state.map(out, bytes, Kind::Device);
    if status != SUCCESS {
        state.memory.used -= bytes;
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtMallocAlign32(out: Out<usize>, bytes: usize, policy: i32) -> Status {
    null_aclrtMalloc(out, bytes, policy)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtFree(address: usize) -> Status {
    let mut state = state();
    let Some(bytes) = state.unmap(address, Kind::Device) else { return BAD_PARAMETER };
    state.memory.used -= bytes;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetMemInfo(_kind: i32, free: Out<u64>, total: Out<u64>) -> Status {
    total.write(settings().capacity);
    answer(free, state().memory.free(settings().capacity))
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtReserveMemAddress(out: Out<usize>, bytes: usize) -> Status {
    state().map(out, bytes, Kind::Reserved)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtReleaseMemAddress(address: usize) -> Status {
    state().unmap(address, Kind::Reserved).map_or(BAD_PARAMETER, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtMallocPhysical(handle: Out<usize>, bytes: usize) -> Status {
    let mut state = state();
    if !state.take(bytes) {
        return OUT_OF_MEMORY;
    }
    let memory = &mut state.memory;
    memory.blocks_made += 1;
    memory.blocks.insert(memory.blocks_made, bytes);
    answer(handle, memory.blocks_made)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtFreePhysical(handle: usize) -> Status {
    let memory = &mut state().memory;
    let Some(bytes) = memory.blocks.remove(&handle) else { return BAD_PARAMETER };
    memory.used -= bytes;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtMallocHost(out: Out<usize>, bytes: usize) -> Status {
    state().map(out, bytes, Kind::Host)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtMallocHostWithCfg(out: Out<usize>, bytes: usize) -> Status {
    null_aclrtMallocHost(out, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtFreeHost(address: usize) -> Status {
    state().unmap(address, Kind::Host).map_or(BAD_PARAMETER, |_| SUCCESS)
}

/// A swapped tensor lies in host memory that the device can address. Its values are never computed.
#[unsafe(no_mangle)]
extern "C" fn null_aclrtHostRegister(host: usize, _bytes: u64, _kind: i32, device: Out<usize>) -> Status {
    answer(device, host)
}

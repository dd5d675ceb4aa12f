//! Devices, contexts and versions. As in CANN, a context belongs to the thread that set it.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::{BAD_DEVICE, BAD_PARAMETER, NO_CONTEXT, REPEATED_INIT};
use crate::session::{current_settings, settings};
use crate::{Out, SUCCESS, Status, answer, succeed, write_text};

/// The cores and the cache of an Ascend 910B1. They size a kernel's grid and some workspaces.
pub const CUBE_CORES: u32 = 24;
const VECTOR_CORES: u32 = 48;
const L2_CACHE_BYTES: i64 = 192 << 20;

thread_local! {
    static DEVICE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// One bit for each device that has been set.
static ACTIVE: AtomicU64 = AtomicU64::new(0);

fn bit(device: u32) -> u64 {
    1 << (device % u64::BITS)
}

succeed!(
    aclFinalize,
    aclSetCompileopt,
    aclrtCtxSetSysParamOpt,
    aclrtResetDevice,
    aclrtResetDeviceResLimit,
    aclrtSetDeviceResLimit,
    aclrtSetDeviceSatMode,
    aclrtSetOpExecuteTimeOut,
    aclrtSetOpWaitTimeout,
    aclrtSetSysParamOpt,
);

#[unsafe(no_mangle)]
extern "C" fn null_aclInit(_configuration: *const c_char) -> Status {
    static INITIALISED: AtomicBool = AtomicBool::new(false);
    if INITIALISED.swap(true, Ordering::Relaxed) { REPEATED_INIT } else { SUCCESS }
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetDeviceCount(count: Out<u32>) -> Status {
    answer(count, current_settings().devices)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtSetDevice(device: u32) -> Status {
    if device >= settings().devices {
        return BAD_DEVICE;
    }
    DEVICE.set(Some(device));
    ACTIVE.fetch_or(bit(device), Ordering::Relaxed);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetDevice(out: Out<u32>) -> Status {
    DEVICE.get().map_or(NO_CONTEXT, |device| answer(out, device))
}

/// A context is its device's number plus one, since null means none.
#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetCurrentContext(context: Out<usize>) -> Status {
    DEVICE.get().map_or(NO_CONTEXT, |device| answer(context, device as usize + 1))
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtSetCurrentContext(context: usize) -> Status {
    context.checked_sub(1).map_or(NO_CONTEXT, |device| null_aclrtSetDevice(device as u32))
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetPrimaryCtxState(device: u32, _flags: *mut u32, active: Out<i32>) -> Status {
    answer(active, (ACTIVE.load(Ordering::Relaxed) & bit(device) != 0).into())
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetSocName() -> *const c_char {
    static CHIP: OnceLock<CString> = OnceLock::new();
    CHIP.get_or_init(|| CString::new(current_settings().chip).unwrap_or_default()).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn null_aclGetRecentErrMsg() -> *const c_char {
    c"".as_ptr()
}

/// The result starts with the version's text, and every package has the same one.
#[unsafe(no_mangle)]
extern "C" fn null_aclsysGetCANNVersion(_package: i32, version: Out<[u8; 64]>) -> Status {
    write_text(version, &current_settings().cann_version)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclGetDeviceCapability(_device: u32, kind: u32, value: Out<i64>) -> Status {
    let capabilities = [CUBE_CORES.into(), VECTOR_CORES.into(), L2_CACHE_BYTES];
    capabilities.get(kind as usize).map_or(BAD_PARAMETER, |&capability| answer(value, capability))
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetDeviceResLimit(_device: u32, kind: u32, cores: Out<u32>) -> Status {
    [CUBE_CORES, VECTOR_CORES].get(kind as usize).map_or(BAD_PARAMETER, |&count| answer(cores, count))
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetSysParamOpt(_option: i32, value: Out<i64>) -> Status {
    answer(value, 0)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtDeviceCanAccessPeer(can: Out<i32>, _device: u32, _peer: u32) -> Status {
    answer(can, 0)
}

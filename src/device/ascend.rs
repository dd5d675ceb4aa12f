//! What the Ascend back ends share: ACL's status codes, and the facts a capture keeps.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, c_char};

use profile_agent_core::capture::DeviceUsage;

use super::loaded::Loaded;
use super::{DeviceError, DeviceResult, bridge, exceptions};

pub const ACL_LIBRARY: &str = "libascendcl.so";

const NOT_INITIALISED: i32 = 100_001;
const NO_CONTEXT: i32 = 107_002;

/// The outcome of a call through the bridge that returns an `aclError`.
pub fn check(call: &str, outcome: Result<i32, cxx::Exception>) -> DeviceResult<()> {
    match outcome.map_err(exceptions::threw(call))? {
        0 => Ok(()),
        NOT_INITIALISED | NO_CONTEXT => Err(DeviceError::NotReady),
        code => Err(DeviceError::Failed(format!("{call} returned ACL error {code}{}", meaning(code)))),
    }
}

fn meaning(code: i32) -> &'static str {
    match code {
        100_000 | 107_000 => " (bad parameter)",
        107_001 => " (bad device)",
        107_003 => " (the stream belongs to another context)",
        107_006 => " (invalid event timestamp)",
        107_019 | 507_046 => " (timeout)",
        107_027 => " (the stream is being captured)",
        207_000 => " (unsupported)",
        207_001 => " (out of memory)",
        507_014 => " (AI Core timeout)",
        507_015 => " (AI Core exception)",
        507_053 => " (memory error)",
        507_054 => " (ECC error)",
        _ => "",
    }
}

/// Reads `aclrtGetMemInfo` through `call`, which fills in free and total bytes.
pub fn usage(
    call: impl FnOnce(&mut usize, &mut usize) -> Result<i32, cxx::Exception>,
) -> DeviceResult<DeviceUsage> {
    let (mut free, mut total) = (0, 0);
    check("aclrtGetMemInfo", call(&mut free, &mut total))?;
    Ok(DeviceUsage { used_bytes: total.saturating_sub(free) as u64, total_bytes: total as u64 })
}

/// The chip, as in `Ascend910B1`.
pub fn chip_name(acl: &Loaded) -> Option<String> {
    // SAFETY: `const char *aclrtGetSocName()`.
    let name = unsafe { bridge::call_for_pointer(acl.optional("aclrtGetSocName")?) }.ok()?;
    // SAFETY: a result that is not null is a string that the runtime keeps.
    (name != 0).then(|| unsafe { CStr::from_ptr(name as *const c_char) }.to_string_lossy().into_owned())
}

/// The variables that change what an Ascend job's figures mean, where they are set.
pub fn settings() -> BTreeMap<String, String> {
    const VARIABLES: [&str; 8] = [
        "TASK_QUEUE_ENABLE",
        "CPU_AFFINITY_CONF",
        "PER_STREAM_QUEUE",
        "ASCEND_LAUNCH_BLOCKING",
        "PYTORCH_NPU_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
        "HCCL_BUFFSIZE",
        "ASCEND_RT_VISIBLE_DEVICES",
    ];
    VARIABLES.iter().filter_map(|&name| Some((name.to_owned(), env::var(name).ok()?))).collect()
}

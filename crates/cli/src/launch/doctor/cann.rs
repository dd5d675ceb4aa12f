//! The CANN installation, and the probe that calls bare ACL as a C++ trainer would.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use anyhow::{Context, ensure};
use libloading::Library;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::self_test::{ALLOCATING_MODULE, KEPT_BYTES, WORKING_MODULE};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Cann {
    pub home: Option<PathBuf>,
    pub version: Option<String>,
    pub driver_version: Option<String>,
    /// Why libascendcl.so did not load.
    pub load_error: Option<String>,
    pub devices: Vec<String>,
}

impl Cann {
    pub fn read_installation(&mut self) {
        self.home =
            ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"].iter().find_map(env::var_os).map(PathBuf::from);
        let install_info = format!("{}-linux/ascend_toolkit_install.info", env::consts::ARCH);
        self.version = self.home.as_ref().and_then(|home| {
            [&install_info, "runtime/version.info", "compiler/version.info"]
                .iter()
                .find_map(|file| version_in(&home.join(file)))
        });
        self.driver_version = version_in(Path::new("/usr/local/Ascend/driver/version.info"));
    }
}

fn version_in(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    settings
        .find(|(key, _)| key.trim().eq_ignore_ascii_case("version"))
        .map(|(_, value)| value.trim().to_owned())
}

/// Calls a C function that returns a status, and fails unless that is 0.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: each use gives the function's documented signature, and live arguments.
        let status = unsafe {
            $library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name))?($($argument),*)
        };
        ensure!(status == 0, "{} returned {status}", stringify!($name));
    }};
}

type Handle = *mut c_void;

/// Runs in a child process. Lists the devices, and with `agent` runs the self-test on `device`.
pub fn probe(report: &Path, agent: Option<&Path>, device: u32) -> anyhow::Result<()> {
    let mut report = fs::File::create(report)?;
    // SAFETY: loading CANN runs its initialisers, which this process exists to try.
    let acl = match unsafe { Library::new("libascendcl.so") } {
        Ok(acl) => acl,
        Err(error) => {
            let cause = anyhow::Error::new(error).root_cause().to_string();
            return Ok(writeln!(report, "{}", json!({ "load_error": cause }))?);
        }
    };
    // CANN's threads outlive this function.
    let acl = Box::leak(Box::new(acl));
    let mut count = 0;
    call!(acl, aclInit(ptr::null() => *const c_char));
    call!(acl, aclrtGetDeviceCount(&mut count => &mut u32));
    writeln!(report, "{}", json!({ "devices": vec![chip_name(acl)?; count as usize] }))?;
    if let Some(agent) = agent {
        call!(acl, aclrtSetDevice(device => u32));
        // SAFETY: this is the project's own library.
        let agent = unsafe { Library::new(agent) }.context("cannot load the agent")?;
        let waited = self_test(acl, &agent)?;
        writeln!(report, "{}", json!({ "kept_bytes": KEPT_BYTES, "waited": waited }))?;
        call!(acl, aclrtResetDevice(device => u32));
    }
    call!(acl, aclFinalize());
    Ok(())
}

fn chip_name(acl: &Library) -> anyhow::Result<String> {
    // SAFETY: that is the signature, and a result that is not null is a string that ACL keeps.
    Ok(unsafe {
        let name = acl.get::<unsafe extern "C" fn() -> *const c_char>("aclrtGetSocName")?();
        if name.is_null() { "Ascend".into() } else { CStr::from_ptr(name).to_string_lossy().into_owned() }
    })
}

/// Returns whether the work queued in a module had run by the time that module ended.
fn self_test(acl: &Library, agent: &Library) -> anyhow::Result<bool> {
    const HUGE_PAGES_FIRST: i32 = 0;
    const DEVICE_TO_DEVICE: i32 = 3;
    const TIME_LINE: u32 = 8;
    const COMPLETE: i32 = 1;
    let (bytes, half) = (KEPT_BYTES as usize, KEPT_BYTES as usize / 2);
    let [mut stream, mut event, mut memory] = [ptr::null_mut::<c_void>(); 3];
    let (mut allocating, mut working, mut waited) = (0, 0, true);
    call!(acl, aclrtCreateStream(&mut stream => &mut Handle));
    call!(agent, pa_init(ptr::null() => *const c_char));
    call!(agent, pa_module_register(ALLOCATING_MODULE.as_ptr() => *const c_char, &mut allocating => &mut u32));
    call!(agent, pa_module_register(WORKING_MODULE.as_ptr() => *const c_char, &mut working => &mut u32));
    for _ in 0..4 {
        call!(agent, pa_step_begin());
        call!(agent, pa_forward_begin(allocating => u32));
        call!(acl, aclrtMalloc(&mut memory => &mut Handle, bytes => usize, HUGE_PAGES_FIRST => i32));
        call!(agent, pa_forward_end(allocating => u32));

        call!(acl, aclrtCreateEventWithFlag(&mut event => &mut Handle, TIME_LINE => u32));
        call!(agent, pa_forward_begin(working => u32));
        for _ in 0..16 {
            call!(acl, aclrtMemcpyAsync(
                memory => Handle, half => usize, memory.wrapping_byte_add(half) => Handle, half => usize,
                DEVICE_TO_DEVICE => i32, stream => Handle
            ));
        }
        call!(acl, aclrtRecordEvent(event => Handle, stream => Handle));
        call!(agent, pa_forward_end(working => u32));
        let mut status = 0;
        call!(acl, aclrtQueryEventStatus(event => Handle, &mut status => &mut i32));
        waited &= status == COMPLETE;

        call!(acl, aclrtSynchronizeStream(stream => Handle));
        call!(acl, aclrtDestroyEvent(event => Handle));
        call!(acl, aclrtFree(memory => Handle));
        call!(agent, pa_step_end());
    }
    call!(agent, pa_shutdown());
    Ok(waited)
}

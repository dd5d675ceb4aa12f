//! Symbols of libraries that the process has already loaded.

use std::ffi::c_void;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::{DeviceError, DeviceResult};

/// Holds a reference to the library, so its addresses stay valid for as long as this lives.
pub struct Loaded {
    library: Library,
    name: &'static str,
}

impl Loaded {
    /// Never loads anything. Python opens its extensions privately, so a global lookup misses them.
    pub fn find(name: &'static str) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD no initialiser runs.
        let library = unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
        Some(Self { library, name })
    }

    /// The program and whatever it has loaded globally.
    pub fn process() -> Self {
        Self { library: Library::this(), name: "the process" }
    }

    pub fn optional(&self, symbol: &str) -> Option<usize> {
        // SAFETY: only the address is taken.
        let found = unsafe { self.library.get::<*mut c_void>(symbol) }.ok()?;
        Some(found.into_raw() as usize).filter(|&address| address != 0)
    }

    pub fn required(&self, symbol: &str) -> DeviceResult<usize> {
        self.optional(symbol).ok_or_else(|| DeviceError::Failed(format!("{} has no {symbol}", self.name)))
    }
}

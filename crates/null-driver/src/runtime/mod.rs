//! ACL's runtime. Every call has finished when it returns, so there is never anything to wait for.

mod copies;
mod devices;
mod memory;
mod streams;

pub use copies::as_collective;
pub use devices::CUBE_CORES;

use crate::Status;

const REPEATED_INIT: Status = 100_002;
pub const BAD_PARAMETER: Status = 107_000;
const BAD_DEVICE: Status = 107_001;
const NO_CONTEXT: Status = 107_002;
const OUT_OF_MEMORY: Status = 207_001;

/// Defines functions that have no result but their status. They ignore their arguments, which both
/// processors' calling conventions allow.
#[macro_export]
macro_rules! succeed {
    ($($name:ident),* $(,)?) => {$(
        #[unsafe(export_name = concat!("null_", stringify!($name)))]
        #[allow(non_snake_case)]
        extern "C" fn $name() -> $crate::Status {
            $crate::SUCCESS
        }
    )*};
}

//! The software that a rehearsal is for.

use std::path::PathBuf;

/// Where the driver and the job's software are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Installation {
    /// The path of [`DRIVER_FILE`](crate::DRIVER_FILE).
    pub driver: PathBuf,
    /// The folder of the Python package.
    pub torch_npu: Option<PathBuf>,
    /// Folders whose C++ sources or libraries call operators, such as MindSpeed's.
    pub sources: Vec<PathBuf>,
    /// The job's own `ASCEND_HOME_PATH`. Its libraries are read for their names, and never loaded.
    pub cann: Option<PathBuf>,
    /// The folders of the job's `ASCEND_CUSTOM_OPP_PATH`.
    pub custom_operators: Vec<PathBuf>,
}

//! What a rehearsal and the null driver share. It links none of the driver's code.
//!
//! [`lay_out`] writes a folder that torch_npu takes for CANN, [`Settings`] tells the driver what device to
//! be, and [`Report`] is what the driver saw.

mod dtype;
mod folder;
mod installation;
mod library;
mod names;
mod report;
mod settings;

use std::path::{Path, PathBuf};

pub use dtype::Dtype;
pub use folder::{Folder, Scope, lay_out};
pub use installation::Installation;
pub use report::{Argument, Call, Cause, Communicator, Direction, Report, Section, Tensor, UnknownRead};
pub use settings::{Routing, Settings, Workspaces};

/// The driver's file, which is built and installed beside `libprofile_agent.so`.
pub const DRIVER_FILE: &str = "libprofile_agent_null.so";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("{variable} is {value:?}, but must be {expected}")]
    Setting { variable: &'static str, value: String, expected: &'static str },
}

pub type Result<T> = std::result::Result<T, Error>;

/// Makes an error that names the file, for `map_err`.
fn at<E: ToString>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::File { path: path.to_owned(), cause: cause.to_string() }
}

/// Replaces a file in one step, since other ranks may be reading it.
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    let folder = path.parent().unwrap_or(Path::new("."));
    let readable = std::fs::Permissions::from_mode(0o644);
    let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(folder).map_err(at(path))?;
    file.write_all(bytes).map_err(at(path))?;
    file.persist(path).map_err(at(path))?;
    Ok(())
}

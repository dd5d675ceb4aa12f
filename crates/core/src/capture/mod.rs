//! The capture file: one window of one rank. `docs/formats.md` describes the bytes.

mod find;
mod job;
mod need;
mod order;
mod own_file;
mod reader;
mod records;
#[cfg(test)]
mod tests;
mod trigger;
mod writer;

use std::path::PathBuf;

pub use find::{find_captures, sample_captures};
pub use job::{Job, Sharding};
pub use need::Need;
pub use reader::{Capture, Extent};
pub use records::*;
pub use trigger::Trigger;
pub use writer::{Record, Writer, append_rehearsal};

pub const FORMAT_VERSION: u32 = 1;
pub const EXTENSION: &str = "pacap";
/// A capture stops growing here.
pub const MAX_BYTES: u64 = 1 << 30;

const MAGIC: &[u8; 8] = b"\x89PACAP\r\n";

/// Record kinds. None is zero, so that a zero-filled tail ends the file.
mod kind {
    pub const HEADER: u8 = 1;
    pub const JOB: u8 = 2;
    pub const MODULE: u8 = 3;
    pub const CALL: u8 = 4;
    pub const STEP: u8 = 5;
    pub const COLLECTIVE: u8 = 6;
    pub const OUT_OF_MEMORY: u8 = 7;
    pub const CLOSED: u8 = 8;
    pub const OPERATORS: u8 = 9;
    pub const NEED: u8 = 10;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{0} is not a profile-agent capture")]
    Foreign(PathBuf),
    #[error(
        "{path} has format version {version}, newer than the {FORMAT_VERSION} that this release reads: \
         upgrade profile-agent"
    )]
    Newer { path: PathBuf, version: u32 },
    #[error("{0} ends before its first record: the job was stopped as its window opened")]
    Headless(PathBuf),
    #[error("{0} is larger than the 1 GiB that a capture can be")]
    TooLarge(PathBuf),
    #[error(
        "no captures (*.{EXTENSION}) in {folder}{}: make one with `profile-agent run -o DIR -- COMMAND`",
        other.as_ref().map(|name| format!(", only other files such as {name:?}")).unwrap_or_default()
    )]
    NoCaptures { folder: PathBuf, other: Option<String> },
}

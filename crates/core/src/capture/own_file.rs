//! A file that is open inside someone else's process.

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::io::DATA_MODE;

pub struct OwnFile {
    /// `None` once the job has closed it.
    file: Option<File>,
    identity: (u64, u64),
    /// Some file systems count no links.
    is_linked: bool,
}

impl OwnFile {
    /// Neither follows a planted link nor touches another run's file.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = OpenOptions::new().append(true).create_new(true).mode(DATA_MODE).open(path)?;
        // In the place of a standard stream that was closed, it would get what the job prints.
        if file.as_raw_fd() <= 2 {
            file = file.try_clone()?;
        }
        // Some shared file systems have no modes; the capture is still of use there.
        let _ = file.set_permissions(Permissions::from_mode(DATA_MODE));
        let made = file.metadata()?;
        Ok(Self { file: Some(file), identity: (made.dev(), made.ino()), is_linked: made.nlink() > 0 })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        match (self.links(), &mut self.file) {
            (Some(0), _) if self.is_linked => Err(io::Error::new(io::ErrorKind::NotFound, "it was removed")),
            (Some(_), Some(file)) => file.write_all(bytes),
            _ => Err(io::Error::other("the job closed it, or its file system is gone")),
        }
    }

    /// A job may close every descriptor, and then get this one's number for a file of its own. That
    /// must be neither written to nor closed.
    fn links(&mut self) -> Option<u64> {
        let now = self.file.as_ref()?.metadata().ok().filter(|now| (now.dev(), now.ino()) == self.identity);
        if now.is_none() {
            self.file.take().map(IntoRawFd::into_raw_fd);
        }
        now.map(|now| now.nlink())
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        self.links();
    }
}

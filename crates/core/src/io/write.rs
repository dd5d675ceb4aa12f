//! Files that appear whole or not at all.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The mode of captures and exports.
pub const DATA_MODE: u32 = 0o640;

/// Writes `path` through a temporary file beside it. A symbolic link at `path` is replaced, not
/// followed. The error names the path.
pub fn write_whole(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    replace(path, content, mode).map_err(|error| {
        // The error's own text would name the temporary file, which means nothing to the user.
        let cause = error.kind();
        io::Error::new(cause, format!("cannot write {}: {cause}", path.display()))
    })
}

fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let folder = path.parent().filter(|p| !p.as_os_str().is_empty());
    let mut file =
        tempfile::Builder::new().prefix(".profile-agent-").tempfile_in(folder.unwrap_or(Path::new(".")))?;
    file.write_all(content)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn a_planted_link_is_replaced_and_its_target_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (target, link) = (folder.path().join("target"), folder.path().join("link"));
        fs::write(&target, "theirs").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        write_whole(&link, b"ours", DATA_MODE).unwrap();
        assert_eq!(fs::read(&target).unwrap(), b"theirs");
        assert_eq!(fs::read(&link).unwrap(), b"ours");
        assert_eq!(fs::metadata(&link).unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn a_failure_names_the_file() {
        let error = write_whole(Path::new("/no/such/folder/x.json"), b"", DATA_MODE).unwrap_err();
        assert!(error.to_string().contains("/no/such/folder/x.json"));
    }
}

//! Finds the library, and makes a command load it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

const NAME: &str = "libprofile_agent.so";

/// `PROFILE_AGENT_LIBRARY`, or the library beside this program, or in the `lib` beside its folder.
pub fn library() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("PROFILE_AGENT_LIBRARY").filter(|path| !path.is_empty()) {
        let chosen = std::path::absolute(chosen)?;
        ensure!(chosen.is_file(), "PROFILE_AGENT_LIBRARY names {}, which is not a file", chosen.display());
        return Ok(chosen);
    }
    let program = env::current_exe().context("cannot tell where this program is")?;
    let folder = program.parent().unwrap_or(&program);
    let places = [folder.join(NAME), folder.parent().unwrap_or(folder).join("lib").join(NAME)];
    places.into_iter().find(|path| path.is_file()).with_context(|| {
        format!(
            "{NAME} is not in {}, as after `cargo install`. Get it with `pip install` of the wheel or a checkout, \
             or with `scripts/install PREFIX`; or name one in PROFILE_AGENT_LIBRARY",
            folder.display()
        )
    })
}

/// Adds the library to the command's `LD_PRELOAD`, after what is there: an allocator must stay first.
pub fn preload(command: &mut Command) -> Result<()> {
    let library = library()?;
    let has = |byte| library.as_os_str().as_bytes().contains(&byte);
    if has(b':') {
        bail!("the loader cannot preload {}, since its path has a colon: move it", library.display());
    }
    // LD_PRELOAD splits at spaces, but LD_LIBRARY_PATH does not.
    match (has(b' '), library.parent(), library.file_name()) {
        (true, Some(folder), Some(name)) => command
            .env("LD_LIBRARY_PATH", appended("LD_LIBRARY_PATH", folder.as_os_str()))
            .env("LD_PRELOAD", appended("LD_PRELOAD", name)),
        _ => command.env("LD_PRELOAD", appended("LD_PRELOAD", library.as_os_str())),
    };
    Ok(())
}

fn appended(variable: &str, item: &OsStr) -> OsString {
    let mut list = env::var_os(variable).unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(item);
    list
}

//! Finds the library, and makes a command load it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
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
    installed(NAME)
}

/// A file that is installed with the library: beside it, or else where the library would be.
pub fn companion(name: &str) -> Result<PathBuf> {
    let beside = library()?.with_file_name(name);
    if beside.is_file() { Ok(beside) } else { installed(name) }
}

fn installed(name: &str) -> Result<PathBuf> {
    let program = env::current_exe().context("cannot tell where this program is")?;
    let folder = program.parent().unwrap_or(&program);
    let places = [folder.join(name), folder.parent().unwrap_or(folder).join("lib").join(name)];
    places.into_iter().find(|path| path.is_file()).with_context(|| {
        format!(
            "{name} is not in {}, as after `cargo install`. Get it with `pip install` of the wheel or a checkout, \
             or with `scripts/install PREFIX`; or name one in PROFILE_AGENT_LIBRARY",
            folder.display()
        )
    })
}

/// Adds the library to the command's `LD_PRELOAD`, after what is there: an allocator must stay first.
pub fn preload(command: &mut Command) -> Result<()> {
    preload_library(command, &library()?)
}

/// As [`preload`], for a process whose environment may no longer name the library.
pub fn preload_library(command: &mut Command, library: &Path) -> Result<()> {
    let has = |byte| library.as_os_str().as_bytes().contains(&byte);
    if has(b':') {
        bail!("the loader cannot preload {}, since its path has a colon: move it", library.display());
    }
    // LD_PRELOAD splits at spaces, but LD_LIBRARY_PATH does not.
    match (has(b' '), library.parent(), library.file_name()) {
        (true, Some(folder), Some(name)) => {
            append(command, "LD_LIBRARY_PATH", folder.as_os_str());
            append(command, "LD_PRELOAD", name);
        }
        _ => append(command, "LD_PRELOAD", library.as_os_str()),
    }
    Ok(())
}

/// Adds to the list that the command was given, or else to the one that it would inherit.
fn append(command: &mut Command, variable: &str, item: &OsStr) {
    let given =
        command.get_envs().find(|(name, _)| *name == variable).map(|(_, list)| list.map(OsString::from));
    let mut list = given.unwrap_or_else(|| env::var_os(variable)).unwrap_or_default();
    if !env::split_paths(&list).any(|listed| listed == item) {
        if !list.is_empty() {
            list.push(":");
        }
        list.push(item);
    }
    command.env(variable, list);
}

//! The variables and the Python that a script would give its training command.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use profile_agent_script::{Word, is_output_variable};
use profile_agent_shell::path_of;

pub type Variables = BTreeMap<OsString, OsString>;

/// This process's variables, after the script's set-up commands and with its exports.
pub fn after_script(
    set_up: &[Vec<Word>],
    exported: BTreeMap<String, Word>,
    folder: &Path,
    notes: &mut Vec<String>,
) -> Result<Variables> {
    let inherited: Variables = env::vars_os().collect();
    let mut variables = after_set_up(set_up, folder)?;
    for (name, value) in exported {
        let name = OsString::from(name);
        match value.map(|text| path_of(&text).into_os_string()) {
            // The script only passes it on, so the set-up commands have the last word.
            Ok(value) if inherited.get(&name) == Some(&value) => {}
            Ok(value) => {
                let set_up_value = variables.get(&name).filter(|now| inherited.get(&name) != Some(now));
                let merged = match set_up_value.filter(|_| name.as_bytes().ends_with(b"PATH")) {
                    Some(set_up_value) => with_new_entries(&value, set_up_value)?,
                    None => value,
                };
                variables.insert(name, merged);
            }
            Err(unknown) => notes.push(format!(
                "{}: only running the script would tell {}, so it was not set",
                unknown.place,
                name.display()
            )),
        }
    }
    Ok(variables)
}

/// A search path that both the script and a set-up command have added to.
fn with_new_entries(from_script: &OsStr, from_set_up: &OsStr) -> Result<OsString> {
    let known: Vec<PathBuf> = env::split_paths(from_set_up).collect();
    let new =
        env::split_paths(from_script).filter(|entry| !entry.as_os_str().is_empty() && !known.contains(entry));
    Ok(env::join_paths(new.chain(known.iter().cloned()))?)
}

/// Runs only the commands that the script reader knows to be harmless, such as `source set_env.sh`.
fn after_set_up(set_up: &[Vec<Word>], folder: &Path) -> Result<Variables> {
    let mut lines = Vec::new();
    for command in set_up {
        let Ok(words) = command.iter().map(Word::as_deref).collect::<Result<Vec<&str>, _>>() else {
            continue;
        };
        // A machine with no device has no CANN, and needs none.
        let is_absent = matches!(words[..], ["source" | ".", file, ..] if file.contains('/') && !folder.join(path_of(file)).exists());
        if !is_absent {
            lines.push(format!("{} >/dev/null", shlex::try_join(words)?));
        }
    }
    if lines.is_empty() {
        return Ok(env::vars_os().collect());
    }
    let code = format!("{}\nexec /usr/bin/env -0", lines.join("\n"));
    let done =
        Command::new("bash").arg("-c").arg(path_of(&code)).current_dir(folder).stdin(Stdio::null()).output();
    let done = done.context("cannot start bash for the script's set-up commands")?;
    ensure!(
        done.status.success() && !done.stdout.is_empty(),
        "the script's set-up commands failed: {}",
        String::from_utf8_lossy(&done.stderr).trim()
    );
    let pair = |entry: &[u8]| {
        let equals = entry.iter().position(|byte| *byte == b'=')?;
        Some((OsStr::from_bytes(&entry[..equals]).into(), OsStr::from_bytes(&entry[equals + 1..]).into()))
    };
    Ok(done.stdout.split(|byte| *byte == 0).filter_map(pair).collect())
}

pub fn redirect_outputs(variables: &mut Variables, outputs: &Path, notes: &mut Vec<String>) {
    let mut redirected = Vec::new();
    for (name, value) in variables.iter_mut() {
        let name = name.to_string_lossy();
        if !name.starts_with("PROFILE_AGENT_") && is_output_variable(&name, &value.to_string_lossy()) {
            *value = outputs.join(&*name).into();
            redirected.push(name);
        }
    }
    if !redirected.is_empty() {
        notes.push(format!("{} pointed into the rehearsal's folder", redirected.join(", ")));
    }
}

/// The Python that the launcher names, else the one installed with the launcher, else the first on `PATH`.
pub fn python(launcher: &[String], variables: &Variables, folder: &Path) -> Result<PathBuf> {
    let find = |name: &str| which::which_in(path_of(name), variables.get(OsStr::new("PATH")), folder);
    if let Some(name) = launcher.iter().find(|word| is_python(word)) {
        return find(name).with_context(|| format!("cannot run {name}"));
    }
    let beside_launcher = launcher.iter().find(|word| is_program(word, "torchrun")).and_then(|torchrun| {
        let python = find(torchrun).ok()?.with_file_name("python");
        python.is_file().then_some(python)
    });
    let on_path = || find("python").or_else(|_| find("python3")).ok();
    beside_launcher.or_else(on_path).context("there is no python on PATH: activate the job's environment")
}

pub fn is_program(word: &str, name: &str) -> bool {
    Path::new(word).ends_with(name)
}

pub fn is_python(word: &str) -> bool {
    Path::new(word).file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"))
}

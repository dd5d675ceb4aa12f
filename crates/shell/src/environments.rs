//! The scripts and programs that set up a toolkit or a Python environment.

/// Files that set up tools and search paths, and say nothing about a model.
const FILE_NAMES: [&str; 10] = [
    "set_env.sh",
    "set_env.bash",
    "setenv.bash",
    "activate",
    "conda.sh",
    ".bashrc",
    ".bash_profile",
    ".profile",
    "profile",
    "modules.sh",
];
/// The folders in which CANN and its companions keep their `set_env.sh`.
const ASCEND_FOLDERS: [&str; 9] =
    ["ascend-toolkit", "cann", "atb", "asdsip", "nnae", "nnrt", "toolbox", "mindie", "tfplugin"];
const KNOWN_ENDINGS: [&str; 9] = [
    "/bin/activate",
    "/etc/profile.d/conda.sh",
    "/etc/profile.d/mamba.sh",
    "/etc/profile.d/micromamba.sh",
    "/lmod/init/bash",
    "/modules/init/bash",
    "/oneapi/setvars.sh",
    "/share/spack/setup-env.sh",
    "/.cargo/env",
];
/// Programs that print code for `eval` to set up an environment with.
const TOOLS: [&str; 5] = ["conda", "mamba", "pyenv", "modulecmd", "ssh-agent"];

/// Whether a file has the name of one that sets up tools. It may still be the user's own.
pub fn is_named_like_environment(file_name: &str) -> bool {
    FILE_NAMES.contains(&file_name)
}

/// Whether a path names an environment script that came with a toolkit or the system. The name alone
/// does not tell, since users call their own scripts `set_env.sh` too.
pub fn is_known_environment(path: &str) -> bool {
    let lower_case = format!("/{}", path.to_lowercase());
    let mut parts = lower_case.rsplit('/');
    if ["set_env.sh", "set_env.bash", "setenv.bash"].contains(&parts.next().unwrap_or_default()) {
        let folders: Vec<&str> = parts.collect();
        return lower_case.starts_with("/usr/local/ascend/") || is_in_ascend_toolkit(&folders);
    }
    ["activate", "/etc/profile"].contains(&path)
        || path.starts_with("/etc/profile.d/")
        || KNOWN_ENDINGS.iter().any(|ending| lower_case.ends_with(ending))
}

/// A toolkit's script lies in the toolkit's own folder, or below that in a version's folder or a `bin`.
/// `folders` start with the innermost.
fn is_in_ascend_toolkit(folders: &[&str]) -> bool {
    let is_version = |folder: &str| folder.starts_with(|c: char| c.is_ascii_digit());
    let is_toolkit = |folder: &&str| {
        ASCEND_FOLDERS.contains(folder) || folder.strip_prefix("cann-").is_some_and(is_version)
    };
    let [innermost, outer @ ..] = folders else { return false };
    let is_part = is_version(innermost) || ["bin", "latest"].contains(innermost);
    is_toolkit(innermost) || (is_part && outer.iter().any(is_toolkit))
}

/// Whether text names a program whose output sets up an environment.
pub fn names_environment_tool(text: &str) -> bool {
    TOOLS.iter().any(|tool| text.contains(tool))
}

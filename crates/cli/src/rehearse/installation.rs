//! What a rehearsal keeps in its cache: a stand-in for CANN, the Python hooks, and the job's compiled extensions.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use null_cann::{DRIVER_FILE, Installation, Scope, lay_out, replace_file};
use profile_agent_core::settings::variable;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::environment::Variables;
use super::job::Job;
use crate::launch::preload;

const CACHE_VARIABLE: &str = "PROFILE_AGENT_CACHE";

macro_rules! python_files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("python/", $path)))),*] };
}

const HOOKS: &[(&str, &str)] = python_files![
    "sitecustomize.py",
    "_rehearsal/__init__.py",
    "_rehearsal/absent.py",
    "_rehearsal/bytecode.py",
    "_rehearsal/driver.py",
    "_rehearsal/extensions.py",
    "_rehearsal/faults.py",
    "_rehearsal/fsdp_trainer.py",
    "_rehearsal/host.py",
    "_rehearsal/layers.py",
    "_rehearsal/megatron.py",
    "_rehearsal/mirror.py",
    "_rehearsal/peaks.py",
    "_rehearsal/peers.py",
    "_rehearsal/play.py",
    "_rehearsal/samples.py",
    "_rehearsal/server.py",
    "_rehearsal/solo.py",
    "_rehearsal/vocabulary.py",
];

/// The folders of the job's packages.
#[derive(Deserialize)]
struct Packages {
    torch_npu: Option<PathBuf>,
    with_operators: Vec<PathBuf>,
}

/// Fills the cache for this job, and returns the job's variables with all that leads there.
pub fn variables_for(job: &Job, cache: &Path, scope: Scope) -> Result<Variables> {
    let mut variables = job.variables.clone();
    // The user may choose the modules and the agent's log. The rest of its settings are the rehearsal's.
    let is_users = |name: &str| [variable("modules"), variable("log")].iter().any(|own| own == name);
    variables.retain(|name, _| {
        name.to_str().is_none_or(|name| !name.starts_with(&variable("")) || is_users(name))
    });
    let own = |name: &str| job.variables.get(OsStr::new(name)).filter(|value| !value.is_empty());
    let packages = find_packages(job)?;
    ensure!(
        packages.torch_npu.is_some() || scope == Scope::PeersOnly,
        "{} has no torch_npu, which a rehearsal runs on: install the version of its torch",
        job.python.display()
    );
    let installation = Installation {
        driver: preload::companion(DRIVER_FILE)?.canonicalize()?,
        torch_npu: packages.torch_npu,
        sources: packages.with_operators,
        cann: own("ASCEND_HOME_PATH").map(PathBuf::from),
        custom_operators: own("ASCEND_CUSTOM_OPP_PATH").into_iter().flat_map(env::split_paths).collect(),
    };
    let kind = if scope == Scope::Everything { "installation" } else { "solo" };
    let folder = cache.join(format!("{kind}-{}", digest(format!("{installation:?}"))));

    let mut python_path = write_hooks(cache)?.into_os_string();
    if let Some(rest) = own("PYTHONPATH") {
        python_path.push(":");
        python_path.push(rest);
    }
    let mut set = |name: &str, value: OsString| variables.insert(name.into(), value);
    if installation.torch_npu.is_some() {
        let cann = lay_out(&installation, scope, &folder.join("cann"))?;
        for (name, value) in cann.variables(own("LD_LIBRARY_PATH").map(OsString::as_os_str)) {
            set(name, value);
        }
    }
    set("PYTHONPATH", python_path);
    set("PROFILE_AGENT_REHEARSAL_BYTECODE", cache.join("bytecode").into());
    // The job's own extensions are built against the real CANN, and must stay so.
    for (name, place) in [
        ("TORCH_EXTENSIONS_DIR", "extensions"),
        ("TORCHINDUCTOR_CACHE_DIR", "inductor"),
        ("TRITON_CACHE_DIR", "triton"),
        ("HF_MODULES_CACHE", "modules"),
    ] {
        set(name, folder.join(place).into());
    }
    for (name, value) in [
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("PYTHONUNBUFFERED", "1"),
        // The order of sets decides when some tensors are freed.
        ("PYTHONHASHSEED", "0"),
        ("HF_HUB_OFFLINE", "1"),
        ("WANDB_MODE", "disabled"),
        ("SWANLAB_MODE", "disabled"),
    ] {
        set(name, value.into());
    }
    if scope == Scope::Everything {
        set("CUDA_VISIBLE_DEVICES", "".into());
        // Ranks run side by side, and pinning them to an NPU's cores would put them all on the same ones.
        set("CPU_AFFINITY_CONF", "0".into());
        set("OMP_NUM_THREADS", "1".into());
        set("OPENBLAS_NUM_THREADS", "1".into());
    } else if job.cluster.devices_per_node > 1 && own("OMP_NUM_THREADS").is_none() {
        // torchrun would do so.
        set("OMP_NUM_THREADS", "1".into());
    }
    Ok(variables)
}

fn find_packages(job: &Job) -> Result<Packages> {
    let done = Command::new(&job.python)
        .args(["-B", "-c", include_str!("python/find_packages.py")])
        .env_clear()
        .envs(&job.variables)
        .current_dir(&job.folder)
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {}", job.python.display()))?;
    let last_line = done.stdout.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    serde_json::from_slice(last_line).with_context(|| {
        format!("{} does not run: {}", job.python.display(), String::from_utf8_lossy(&done.stderr).trim())
    })
}

pub fn cache_folder() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = variable(CACHE_VARIABLE).or_else(|| Some(usual()?.join("profile-agent")));
    let folder =
        std::path::absolute(folder.with_context(|| format!("name a cache folder in {CACHE_VARIABLE}"))?)?;
    ensure!(
        !folder.to_string_lossy().contains(':'),
        "{} has a colon, and so cannot be on a search path: name another cache in {CACHE_VARIABLE}",
        folder.display()
    );
    fs::create_dir_all(&folder).with_context(|| {
        format!("cannot create {}; name another cache in {CACHE_VARIABLE}", folder.display())
    })?;
    Ok(folder)
}

/// Each release's hooks have a folder of their own, since releases may share the cache.
fn write_hooks(cache: &Path) -> Result<PathBuf> {
    let folder = cache.join(format!("hooks-{}", digest(format!("{HOOKS:?}"))));
    for (name, source) in HOOKS {
        let path = folder.join(name);
        if fs::read(&path).ok().as_deref() != Some(source.as_bytes()) {
            fs::create_dir_all(path.parent().unwrap_or(&folder))?;
            replace_file(&path, source.as_bytes())?;
        }
    }
    Ok(folder)
}

pub fn digest(text: String) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}

//! The folder that stands for CANN in a rehearsal.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::Architecture;

use crate::installation::Installation;
use crate::library::{Library, Machine};
use crate::names::{self, PREPARE_SUFFIX};
use crate::{Result, at, replace_file};

/// The driver exports CANN's functions with this before their names, so that it hides none of a real CANN's.
const EXPORT_PREFIX: &str = "null_";
const PREPARE_OPERATOR: &str = "null_driver_prepare_operator";
const LAUNCH_OPERATOR: &str = "null_driver_launch_operator";
const SUCCEED: &str = "null_driver_succeed";

const RUNTIME: &str = "libascendcl.so";
const PEERS: &str = "libhccl.so";
/// The other libraries that torch_npu links or opens. Each only leads to the runtime. Most are here to
/// hide an installed one, which could reach a device.
const OTHERS: [&str; 25] = [
    "libacl_op_compiler.so",
    "libacl_tdt_channel.so",
    "libaclnn_fft.so",
    "libaclnn_math.so",
    "libaclnn_ops_infer.so",
    "libaclnn_ops_train.so",
    "libaclnn_rand.so",
    "libaclnn_sparse.so",
    "libascend_dump.so",
    "libascend_hal.so",
    "libascend_ml.so",
    "libascendsk.so",
    "libasdsip.so",
    "libatb.so",
    "libdcmi.so",
    "libge_runner.so",
    "libgraph.so",
    "libhcomm.so",
    "liblcal.so",
    "libmsprofiler.so",
    "libnnopbase.so",
    "libopapi.so",
    "libcust_opapi.so",
    "libruntime.so",
    "libshmem.so",
];
/// torch_npu refuses to load unless these exist.
const EMPTY_FOLDERS: [&str; 4] = ["runtime", "compiler", "opp", "include"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// No device is used.
    Everything,
    /// Only HCCL is replaced, and the installed CANN runs this rank.
    PeersOnly,
}

#[derive(Clone, Debug)]
pub struct Folder {
    root: PathBuf,
    scope: Scope,
}

/// Writes the libraries into `folder`, which serves one installation and one scope. Files that are right
/// already are left alone, so rehearsals may share the folder, and extensions built against it stay built.
pub fn lay_out(installation: &Installation, scope: Scope, folder: &Path) -> Result<Folder> {
    let driver = fs::canonicalize(&installation.driver).map_err(at(&installation.driver))?;
    let symbols = names::symbols(&driver)?;
    if !symbols.exports.iter().any(|name| name == PREPARE_OPERATOR) {
        return Err(at(&driver)("this is not the null driver"));
    }
    let machine = match symbols.architecture {
        Architecture::X86_64 => Machine::X86_64,
        Architecture::Aarch64 => Machine::Aarch64,
        other => return Err(at(&driver)(format!("it is built for {other:?}, not x86-64 or AArch64"))),
    };
    let (peers, runtime) = functions(installation, scope, symbols.exports)?
        .into_iter()
        .partition(|(name, _)| name.starts_with("Hccl"));

    let root = std::path::absolute(folder).map_err(at(folder))?;
    if root.as_os_str().as_bytes().iter().any(|byte| b":;".contains(byte)) {
        return Err(at(&root)("a path with a colon or a semicolon cannot go in LD_LIBRARY_PATH"));
    }
    let folder = Folder { root, scope };
    fs::create_dir_all(folder.libraries()).map_err(at(&folder.root))?;
    let driver = driver.as_os_str().as_bytes();
    folder.write(&Library {
        machine,
        soname: PEERS,
        needed: &[driver, RUNTIME.as_bytes()],
        functions: &peers,
    })?;
    if scope == Scope::Everything {
        folder.write(&Library { machine, soname: RUNTIME, needed: &[driver], functions: &runtime })?;
        for soname in OTHERS {
            folder.write(&Library {
                machine,
                soname,
                needed: &[RUNTIME.as_bytes()],
                functions: &BTreeMap::new(),
            })?;
        }
        for name in EMPTY_FOLDERS {
            fs::create_dir_all(folder.root.join(name)).map_err(at(&folder.root))?;
        }
    }
    Ok(folder)
}

/// Each of CANN's functions, and the driver's function that serves it.
fn functions(
    installation: &Installation,
    scope: Scope,
    exports: Vec<String>,
) -> Result<BTreeMap<String, String>> {
    let mut functions = BTreeMap::new();
    if let Some(torch_npu) = &installation.torch_npu {
        functions.extend(names::imported_by(torch_npu)?.into_iter().map(|name| (name, SUCCEED.to_owned())));
    }
    if scope == Scope::Everything {
        for operator in names::operators(installation)? {
            functions.insert(format!("{operator}{PREPARE_SUFFIX}"), PREPARE_OPERATOR.to_owned());
            functions.insert(operator, LAUNCH_OPERATOR.to_owned());
        }
    }
    for export in exports {
        if let Some(name) = export.strip_prefix(EXPORT_PREFIX).filter(|name| !name.starts_with("driver_")) {
            functions.insert(name.to_owned(), export);
        }
    }
    Ok(functions)
}

impl Folder {
    pub fn libraries(&self) -> PathBuf {
        self.root.join("lib64")
    }

    /// What to set in the job's environment, given the `LD_LIBRARY_PATH` that it would have had.
    pub fn variables(&self, library_path: Option<&OsStr>) -> Vec<(&'static str, OsString)> {
        let mut search = self.libraries().into_os_string();
        if let Some(rest) = library_path.filter(|rest| !rest.is_empty()) {
            search.push(":");
            search.push(rest);
        }
        let mut variables = vec![("LD_LIBRARY_PATH", search)];
        if self.scope == Scope::Everything {
            variables.extend([
                ("ASCEND_HOME_PATH", self.root.clone().into()),
                ("ASCEND_TOOLKIT_HOME", self.root.clone().into()),
                // torch_npu opens custom operators by their full path under these two.
                ("ASCEND_OPP_PATH", self.root.join("opp").into()),
                ("ASCEND_CUSTOM_OPP_PATH", self.root.join("opp").into()),
                // With the queue's thread, when a block can be reused is a race, and so is reserved memory.
                ("TASK_QUEUE_ENABLE", "0".into()),
            ]);
        }
        variables
    }

    fn write(&self, library: &Library) -> Result<()> {
        let path = self.libraries().join(library.soname);
        let bytes = library.to_bytes().map_err(at(&path))?;
        if fs::read(&path).is_ok_and(|present| present == bytes) {
            return Ok(());
        }
        replace_file(&path, &bytes)
    }
}

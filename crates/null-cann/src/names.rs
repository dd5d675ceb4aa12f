//! Finds which of CANN's names an installation uses, so that the driver needs no list of them.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ObjectSymbol, ReadCache};

use crate::{Installation, Result, at};

/// An operator has two entry points. The one with this ending prepares it, and the bare name launches it.
pub const PREPARE_SUFFIX: &str = "GetWorkspaceSize";
const OPERATOR_PREFIX: &str = "aclnn";

/// A shared library's dynamic symbols.
pub struct Symbols {
    pub architecture: Architecture,
    pub exports: Vec<String>,
    pub imports: Vec<String>,
}

pub fn symbols(library: &Path) -> Result<Symbols> {
    let cache = ReadCache::new(File::open(library).map_err(at(library))?);
    let file = ElfFile64::<Endianness, _>::parse(&cache).map_err(at(library))?;
    let mut symbols = Symbols { architecture: file.architecture(), exports: vec![], imports: vec![] };
    for symbol in file.dynamic_symbols() {
        // The reader refuses very long names, which are C++ templates and none of CANN's.
        let Ok(name) = symbol.name() else { continue };
        let list = if symbol.is_undefined() { &mut symbols.imports } else { &mut symbols.exports };
        list.push(name.to_owned());
    }
    Ok(symbols)
}

fn files(folder: &Path, patterns: &[&str]) -> Result<Vec<PathBuf>> {
    let root = glob::Pattern::escape(&folder.to_string_lossy());
    let mut found = Vec::new();
    for pattern in patterns {
        let matches = glob::glob(&format!("{root}/{pattern}")).map_err(at(folder))?;
        // A folder that cannot be listed holds nothing that the job could load.
        found.extend(matches.flatten().filter(|path| path.is_file()));
    }
    Ok(found)
}

/// The CANN functions that torch_npu binds as it loads. One that is missing stops the import.
pub fn imported_by(torch_npu: &Path) -> Result<BTreeSet<String>> {
    let libraries = files(torch_npu, &["lib/*.so", "_C*.so"])?;
    if libraries.is_empty() {
        return Err(at(torch_npu)("this folder holds none of torch_npu's libraries"));
    }
    let mut names = BTreeSet::new();
    for library in libraries {
        names.extend(symbols(&library)?.imports.into_iter().filter(|name| is_from_cann(name)));
    }
    Ok(names)
}

fn is_from_cann(name: &str) -> bool {
    let runtime = name.strip_prefix("rt").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    runtime || ["acl", "Hccl", "Msprof"].iter().any(|prefix| name.starts_with(prefix))
}

/// The operators that exist for this installation.
///
/// torch_npu chooses among kernels by which exist, so an installed CANN has the last word. Without one,
/// every operator that the job's code names exists.
pub fn operators(installation: &Installation) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    if let Some(cann) = &installation.cann {
        let libraries = ["lib64/libopapi*.so", "lib64/libaclnn_*.so"];
        add_exported(&mut names, &files(cann, &libraries)?)?;
    }
    if names.is_empty() {
        for torch_npu in installation.torch_npu.iter() {
            add_mentioned(&mut names, &files(torch_npu, &["lib/libtorch_npu.so"])?)?;
        }
        for sources in &installation.sources {
            add_mentioned(&mut names, &files(sources, &["**/*.c", "**/*.cpp", "**/*.h", "**/*.so"])?)?;
        }
    }
    if let Some(cann) = &installation.cann {
        add_exported(&mut names, &files(cann, &["opp/vendors/*/op_api/lib/libcust_opapi.so"])?)?;
    }
    for vendor in &installation.custom_operators {
        add_exported(&mut names, &files(vendor, &["op_api/lib/libcust_opapi.so"])?)?;
    }
    Ok(names)
}

fn add_exported(names: &mut BTreeSet<String>, libraries: &[PathBuf]) -> Result<()> {
    for library in libraries {
        let exports = symbols(library)?.exports;
        let operators = exports.iter().filter_map(|name| name.strip_suffix(PREPARE_SUFFIX));
        names.extend(operators.filter(|name| name.starts_with("acl")).map(str::to_owned));
    }
    Ok(())
}

fn add_mentioned(names: &mut BTreeSet<String>, paths: &[PathBuf]) -> Result<()> {
    for path in paths {
        names.extend(mentioned(&std::fs::read(path).map_err(at(path))?));
    }
    Ok(())
}

fn mentioned(bytes: &[u8]) -> impl Iterator<Item = String> {
    memchr::memmem::find_iter(bytes, OPERATOR_PREFIX).filter_map(|start| {
        let letters = bytes[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric());
        let word: String = letters.map(|&byte| char::from(byte)).collect();
        let name = word.strip_suffix(PREPARE_SUFFIX).unwrap_or(&word);
        // A name that ends in GetMaxWorkspaceSize is a third entry point, which only captured graphs use.
        let is_operator =
            name[OPERATOR_PREFIX.len()..].starts_with(char::is_uppercase) && !name.ends_with("WorkspaceSize");
        is_operator.then(|| name.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_are_found_in_sources_and_in_binaries() {
        let text = b"ACLNN_CMD(aclnnFFNV3, x); aclnn_api \xff\0aclnnAddGetWorkspaceSize\0aclnnGetWorkspaceSize aclnn";
        assert_eq!(mentioned(text).collect::<Vec<_>>(), ["aclnnFFNV3", "aclnnAdd"]);
    }
}

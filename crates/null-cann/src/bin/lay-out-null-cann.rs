//! Lays out the null driver without a rehearsal, for its tests and for trying a program on it by hand.

use std::path::PathBuf;
use std::process::ExitCode;

use null_cann::{Installation, Scope, lay_out};

const USAGE: &str = "usage: lay-out-null-cann DRIVER FOLDER [--torch-npu PACKAGE] [--sources FOLDER]... \
[--cann FOLDER] [--custom-operators FOLDER]... [--peers-only]
It prints the variables to set, one on each line.";

fn arguments() -> Option<(Installation, Scope, PathBuf)> {
    let mut words = std::env::args_os().skip(1).map(PathBuf::from);
    let mut installation = Installation { driver: words.next()?, ..Installation::default() };
    let folder = words.next()?;
    let mut scope = Scope::Everything;
    while let Some(flag) = words.next() {
        match flag.to_str()? {
            "--torch-npu" => installation.torch_npu = Some(words.next()?),
            "--sources" => installation.sources.push(words.next()?),
            "--cann" => installation.cann = Some(words.next()?),
            "--custom-operators" => installation.custom_operators.push(words.next()?),
            "--peers-only" => scope = Scope::PeersOnly,
            _ => return None,
        }
    }
    Some((installation, scope, folder))
}

fn main() -> ExitCode {
    let Some((installation, scope, folder)) = arguments() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    match lay_out(&installation, scope, &folder) {
        Ok(folder) => {
            for (name, value) in folder.variables(std::env::var_os("LD_LIBRARY_PATH").as_deref()) {
                println!("{name}={}", value.display());
            }
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("lay-out-null-cann: {error}");
            ExitCode::FAILURE
        }
    }
}

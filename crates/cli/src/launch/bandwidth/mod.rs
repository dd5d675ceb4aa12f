//! Measures the links between devices, by starting `measure.py` on every rank through the user's launcher.

use std::ffi::OsString;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use profile_agent_core::io::{read_json, write_whole};
use profile_agent_formats::bandwidth::Measurement;

use super::family::{Family, POLL};

const PROGRAM: &str = include_str!("measure.py");

pub struct Request<'a> {
    /// Holds the program while it runs, so a launcher that reaches other nodes needs it shared.
    pub folder: &'a Path,
    /// The command up to the program's name. Empty starts this node's devices with `python`.
    pub launcher: &'a [OsString],
    pub python: &'a Path,
    /// `auto`, `hccl`, `nccl` or `gloo`.
    pub backend: &'a str,
    /// None suits the device.
    pub max_bytes: Option<u64>,
    /// How long to measure how the ranks slow each other down. Zero leaves that out.
    pub crowding_seconds: u32,
}

pub fn measure(request: &Request) -> Result<Measurement> {
    let scratch = tempfile::Builder::new()
        .prefix(".bandwidth-")
        .tempdir_in(std::path::absolute(request.folder)?)
        .with_context(|| format!("cannot write in {}", request.folder.display()))?;
    let (program, result) = (scratch.path().join("measure.py"), scratch.path().join("result.json"));
    write_whole(&program, PROGRAM.as_bytes(), 0o750)?;
    let mut command = match request.launcher {
        [] => local_launcher(request.python, &program)?,
        [name, arguments @ ..] => {
            let mut command = Command::new(name);
            command.args(arguments);
            command
        }
    };
    command.arg(&program).arg(&result).arg(request.max_bytes.unwrap_or(0).to_string()).arg(request.backend);
    command.arg(request.crowding_seconds.to_string());
    let name = command.get_program().display().to_string();
    let status = run(&mut command).with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} ended with {status}; nothing was written");
    ensure!(
        fs::exists(&result)?,
        "{name} left no result. The launcher must wait for its ranks, and one that starts them on other nodes needs \
         {} to be shared",
        request.folder.display()
    );
    Ok(read_json::<Measurement>(&result)?.with_speeds())
}

fn local_launcher(python: &Path, program: &Path) -> Result<Command> {
    let counted = Command::new(python).arg(program).arg("--count").stderr(Stdio::inherit()).output();
    let counted =
        counted.with_context(|| format!("cannot run {}; name another with --python", python.display()))?;
    let count =
        String::from_utf8_lossy(&counted.stdout).lines().last().and_then(|line| line.parse::<u32>().ok());
    let count = count
        .with_context(|| format!("{} cannot use PyTorch; name another with --python", python.display()))?;
    ensure!(count > 1, "this node has one device: give a launcher that spans several nodes after --");
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let mut command = Command::new(python);
    command.args(["-m", "torch.distributed.run", "--master_addr=127.0.0.1"]);
    command.args([format!("--master_port={port}"), format!("--nproc_per_node={count}")]);
    Ok(command)
}

/// Runs the launcher with its output among the logs. A signal to this process ends its ranks too.
fn run(command: &mut Command) -> Result<ExitStatus> {
    let family = Family::adopt()?;
    let mut child = command.stdin(Stdio::null()).stdout(std::io::stderr()).spawn()?;
    let mut status = None;
    while status.is_none() && family.signal().is_none() {
        std::thread::sleep(POLL);
        status = child.try_wait()?;
    }
    family.end();
    status.context("it was interrupted; nothing was written")
}

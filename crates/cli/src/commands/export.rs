//! `profile-agent export`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use profile_agent_core::capture::EXTENSION;
use profile_agent_core::io::{DATA_MODE, write_whole};

use super::captures::Captures;
use crate::formats::{csv, json};
use crate::{output, report};

/// Writes a run for other programs.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent export out --format csv -o modules.csv")]
pub struct Arguments {
    #[command(flatten)]
    captures: Captures,
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
    /// Where to write [default: standard output]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Everything, by rank and module
    Json,
    /// One row for each module of each rank
    Csv,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let run = arguments.captures.one_run()?;
    report::findings::of(&run).iter().for_each(output::note);
    let path = arguments.output.as_deref();
    match arguments.format {
        Format::Json => deliver(path, |out| json::write(&run, out))?,
        Format::Csv => deliver(path, |out| csv::write(&run, out))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Sends a format of one file to `path`, or to standard output.
fn deliver(path: Option<&Path>, write: impl Fn(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let Some(path) = path.filter(|path| !matches!(path.to_str(), Some("-" | "/dev/stdout"))) else {
        let mut out = io::BufWriter::new(io::stdout().lock());
        return Ok(write(&mut out).and_then(|()| out.flush())?);
    };
    let name = path.display();
    ensure!(
        path.extension().is_none_or(|e| e != EXTENSION),
        "{name} is a capture's name: choose another for -o"
    );
    ensure!(!path.exists() || path.is_file(), "{name} is not a file: name a file for -o");
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let mut content = Vec::new();
    write(&mut content)?;
    Ok(write_whole(path, &content, DATA_MODE)?)
}

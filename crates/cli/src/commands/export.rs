//! `profile-agent export`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use profile_agent_core::capture::{EXTENSION, find_captures};
use profile_agent_core::cost::Links;
use profile_agent_core::io::{DATA_MODE, write_whole};
use profile_agent_core::profile::Run;

use super::captures::Captures;
use crate::formats::folder::Export;
use crate::formats::{csv, json, mindspeed, tinker};
use crate::{output, report};

/// Writes a run for other programs.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  profile-agent export out --format csv -o modules.csv")]
pub struct Arguments {
    #[command(flatten)]
    captures: Captures,
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
    /// Where to write [default: standard output; for a format with folders, the current folder]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// For `tinker`: the model's name [default: the job's, else "model"]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// For `tinker`: the model's size, such as 7b [default: from its parameters]
    #[arg(long, value_name = "SIZE")]
    model_size: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Everything, by rank and module
    Json,
    /// One row for each module of each rank
    Csv,
    /// The module files of MindSpeed's auto settings, in their folder
    Mindspeed,
    /// A Tinker profile folder, from all runs of the model and any folder that `bandwidth` wrote
    Tinker,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { captures, format, output, model_name, model_size } = arguments;
    let path = output.as_deref();
    let one_run = || captures.one_run().inspect(note_findings);
    match format {
        Format::Json => one_run().and_then(|run| deliver(path, |out| json::write(&run, out)))?,
        Format::Csv => one_run().and_then(|run| deliver(path, |out| csv::write(&run, out)))?,
        Format::Mindspeed => deliver_folder(path, &mindspeed::export(&one_run()?)?)?,
        Format::Tinker => {
            let label = tinker::ModelLabel { name: model_name, size: model_size };
            deliver_folder(path, &tinker_folder(captures, &label)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn note_findings(run: &Run) {
    report::findings::of(run).iter().for_each(output::note);
}

fn tinker_folder(mut captures: Captures, label: &tinker::ModelLabel) -> Result<Export> {
    let mut links = Links::default();
    for folder in &captures.paths {
        links = tinker::read_links(folder)?.or(links);
    }
    captures
        .paths
        .retain(|path| !tinker::has_links(path) || find_captures(std::slice::from_ref(path)).is_ok());
    ensure!(!captures.paths.is_empty(), "there are bandwidths but no captures: name their folder too");
    let runs = captures.runs_of_one_model()?;
    runs.iter().for_each(note_findings);
    tinker::export(&runs, &links, label)
}

/// Writes a format of several files under `parent`, and prints their folder.
fn deliver_folder(parent: Option<&Path>, export: &Export) -> Result<()> {
    let folder = export.write(parent.unwrap_or(Path::new(".")))?;
    export
        .warnings
        .iter()
        .for_each(|warning| output::note(format_args!("warning: {}", output::printable(warning))));
    Ok(output::print(folder.display())?)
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

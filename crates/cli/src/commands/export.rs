//! `profile-agent export`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use profile_agent_core::capture::find_captures;
use profile_agent_core::profile::Run;
use profile_agent_core::settings::Settings;
use profile_agent_formats::folder::Export;
use profile_agent_formats::{csv, json, mindspeed, tinker};
use profile_agent_planner::cost::Links;
use profile_agent_report as report;
use profile_agent_report::html;

use super::captures::Captures;
use crate::output;

const NEEDS_TIMES: &str =
    "a rehearsal has no times, and this format cannot mark one as unmeasured; --memory-only writes the rest";

/// Writes a run as a report, a timeline, or for other programs.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  profile-agent export out --format html -o report.html
  profile-agent export out --format trace --ranks 0-7 -o trace.json
  profile-agent export out --format csv -o modules.csv")]
pub struct ExportOptions {
    #[command(flatten)]
    captures: Captures,
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
    /// Where to write [default: standard output; for a format with folders, the current folder]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// As in 0,8-15. For `trace`: the only ranks to write. For `html`: more ranks to show in detail
    #[arg(long, value_name = "RANKS", value_parser = ranks)]
    ranks: Option<Settings>,
    /// For `mindspeed` and `tinker`: write no times. Only then do they take a rehearsal
    #[arg(long)]
    memory_only: bool,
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
    /// A report in one file that works offline; of a search's or a tune's folder, its plan
    Html,
    /// A timeline for Perfetto
    Trace,
    /// The module files of MindSpeed's auto settings, in their folder
    Mindspeed,
    /// A Tinker profile folder, from all runs of the model and any folder that `bandwidth` wrote
    Tinker,
}

/// The agent's own setting of that name.
fn ranks(text: &str) -> Result<Settings, String> {
    let mut settings = Settings::default();
    settings.set("ranks", text).map(|()| settings)
}

pub fn run(arguments: ExportOptions) -> Result<ExitCode> {
    let ExportOptions { captures, format, output, ranks, memory_only, model_name, model_size } = arguments;
    let path = output.as_deref();
    if let Some(real) = path.and_then(|path| path.canonicalize().ok()).filter(|real| real.is_file()) {
        let is_input =
            captures.paths.iter().any(|input| input.canonicalize().is_ok_and(|input| input == real));
        ensure!(!is_input, "{} is an input: -o cannot take a capture's name", real.display());
    }
    let takes_ranks = matches!(format, Format::Html | Format::Trace);
    ensure!(ranks.is_none() || takes_ranks, "--ranks is for the formats html and trace");
    let takes_memory_only = matches!(format, Format::Mindspeed | Format::Tinker);
    ensure!(!memory_only || takes_memory_only, "--memory-only is for the formats mindspeed and tinker");
    let named = |rank| ranks.as_ref().map(|ranks| ranks.measures(rank));
    let one_run = || captures.one_run().inspect(note_findings);
    match format {
        Format::Json => one_run().and_then(|run| deliver(path, |out| Ok(json::write(&run, out)?)))?,
        Format::Csv => one_run().and_then(|run| deliver(path, |out| Ok(csv::write(&run, out)?)))?,
        Format::Html => {
            let plan = match (captures.paths.as_slice(), &captures.run) {
                ([folder], None) => html::plan_report_in(folder),
                _ => None,
            };
            let page = plan
                .map_or_else(|| html::profile_report(&one_run()?, &|rank| named(rank) == Some(true)), Ok)?;
            deliver(path, |out| Ok(out.write_all(page.as_bytes())?))?;
        }
        Format::Trace => {
            let (run, wanted) = (one_run()?, |rank| named(rank) != Some(false));
            ensure!(
                run.ranks.iter().any(|rank| wanted(rank.header.rank)),
                "none of those ranks has a capture"
            );
            deliver(path, |out| report::trace::write(&run, &wanted, out))?;
        }
        Format::Mindspeed => {
            let run = one_run()?;
            ensure!(memory_only || run.is_timed(), NEEDS_TIMES);
            deliver_folder(path, &mindspeed::export(&run, memory_only)?)?;
        }
        Format::Tinker => {
            let label = tinker::ModelLabel { name: model_name, size: model_size, ..Default::default() };
            deliver_folder(path, &tinker_folder(captures, &label, memory_only)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn note_findings(run: &Run) {
    report::findings::of(run).iter().for_each(output::note);
}

fn tinker_folder(mut captures: Captures, label: &tinker::ModelLabel, memory_only: bool) -> Result<Export> {
    let mut links = Links::default();
    for folder in &captures.paths {
        links = tinker::read_links(folder)?.or(links);
    }
    captures
        .paths
        .retain(|path| !tinker::has_links(path) || find_captures(std::slice::from_ref(path)).is_ok());
    ensure!(!captures.paths.is_empty(), "there are bandwidths but no captures: name their folder too");
    let mut runs = captures.runs_of_one_model()?;
    if !memory_only && !runs.iter().all(Run::is_timed) {
        runs.retain(Run::is_timed);
        ensure!(!runs.is_empty(), NEEDS_TIMES);
        output::note(format_args!("the rehearsals are left out: {NEEDS_TIMES}"));
    }
    runs.iter().for_each(note_findings);
    if memory_only {
        tinker::export_memory(runs, &links, label)
    } else {
        tinker::export(&runs, &links, label)
    }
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
fn deliver(path: Option<&Path>, write: impl Fn(&mut dyn Write) -> Result<()>) -> Result<()> {
    let Some(path) = path.filter(|path| !matches!(path.to_str(), Some("-" | "/dev/stdout"))) else {
        let mut out = io::BufWriter::new(io::stdout().lock());
        write(&mut out)?;
        return Ok(out.flush()?);
    };
    let mut content = Vec::new();
    write(&mut content)?;
    output::write_file(path, &content)
}

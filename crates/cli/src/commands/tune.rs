//! `profile-agent tune`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use profile_agent_operators::Database;
use profile_agent_script::{Permission, RunLine};
use serde_json::json;

use crate::output;
use crate::plan::{self, Bounds, Gathered, Request};
use crate::screen::Checks;
use crate::script_options::DialectOption;
use crate::tune::{Budget, Campaign, Method, TrialPolicy, TrialSettings};

const EXAMPLE: &str =
    "A trial runs a copy of the script for a few steps, with no checkpoint. It runs only the training and what
is known to be harmless, and writes only to its own folder. --dry-run lists what is left out, by line.

Examples:
  profile-agent tune --script train.sh -o out --device 910b2 --budget 0
  profile-agent tune --script train.sh -o out --profile-devices 1 --method solo
  profile-agent tune --script train.sh -o out
  profile-agent tune --script train.sh -o out --launcher 'srun -N4' --budget 4 --minutes 45
  profile-agent tune --script train.sh -o out --nodes 64 --profile-devices 8";

/// Rehearses layouts of a launch script and runs a few short trials, and returns it with the best layout.
#[derive(clap::Args)]
#[command(
    after_help = EXAMPLE,
    mut_arg("nodes", |nodes| nodes.help("Nodes of the cluster to plan for")),
    mut_arg("seq_length", |length| length.hide(true)),
    mut_arg("script", |script| script.required(true).help("The job's launch script. It is never changed"))
)]
pub struct TuneOptions {
    #[command(flatten)]
    request: Request,
    /// For best.sh, tune.json, report.html and the trials. A second start goes on from them.
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The most trials and solo runs, those of earlier starts included. With 0, no device is used [default: 6, and 9 with --method mindspeed].
    #[arg(long, value_name = "RUNS")]
    budget: Option<usize>,
    /// The most time for all trials together.
    #[arg(long, value_name = "M", value_parser = minutes)]
    minutes: Option<Duration>,
    /// The most time for one trial, in minutes or as in 90s.
    #[arg(long, value_name = "M", default_value = "30", value_parser = minutes)]
    trial_minutes: Duration,
    /// The devices at hand, where they are fewer than the job's. Trials are then cut down.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    profile_devices: Option<u32>,
    /// Starts a command once on each node, as 'srun -N4' does. {nodes} stands for their number.
    #[arg(long, value_name = "COMMAND", value_parser = words)]
    launcher: Option<Words>,
    /// How trials are chosen.
    #[arg(long, value_enum, default_value_t)]
    method: Method,
    /// Rehearse no candidate before it is run or returned.
    #[arg(long)]
    no_rehearse: bool,
    /// Measure the script's own layout first, and not only once another seems faster.
    #[arg(long)]
    baseline: bool,
    /// Steps of a trial that are measured module by module [default: 3, and 5 with --method mindspeed].
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1000))]
    module_steps: Option<u64>,
    /// Steps of a trial that are timed whole.
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u64).range(1..=1000))]
    timed_steps: u64,
    /// Record one more step of each trial, operator by operator, into this database.
    #[arg(long, value_name = "FILE")]
    record_operators: Option<PathBuf>,
    /// Whose flags to write for uneven stages [default: the script's].
    #[arg(long, value_enum)]
    dialect: Option<DialectOption>,
    /// Let a line run as written that trials would leave out or redirect. FILE:N names one of a sourced file.
    #[arg(long, value_name = "N", value_delimiter = ',')]
    run_line: Vec<RunLine>,
    /// Let trials run every command of the script, also those that delete files or stop processes.
    #[arg(long, conflicts_with = "run_line")]
    as_written: bool,
    /// The script's container sees this program, its library and the output folder at the paths they have here.
    #[arg(long)]
    into_container: bool,
    /// Go on from earlier trials although this flag, variable or file has changed since.
    #[arg(long, value_name = "NAME", value_delimiter = ',', allow_hyphen_values = true)]
    ignore_change: Vec<String>,
    /// Print the next trial's script, and run and write nothing.
    #[arg(long)]
    dry_run: bool,
    /// Print the document that is kept as tune.json.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    bounds: Bounds,
}

#[derive(Clone)]
struct Words(Vec<String>);

fn words(text: &str) -> Result<Words, &'static str> {
    shlex::split(text)
        .filter(|words| !words.is_empty())
        .map(Words)
        .ok_or("write a command, with its quotes closed")
}

pub fn minutes(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[number.len()..] {
        "s" => Some(1.0),
        "" | "m" | "min" => Some(60.0),
        "h" => Some(3600.0),
        _ => None,
    };
    let seconds = unit.zip(number.trim().parse::<f64>().ok()).map(|(unit, count)| unit * count);
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("write minutes above 0, or a unit as in 90s or 2h")
}

pub fn run(arguments: TuneOptions) -> Result<ExitCode> {
    let inputs = arguments.request.inputs.clone();
    let request = Request { inputs: inputs.clone().in_this_environment(), ..arguments.request };
    if let Some(database) = arguments.record_operators.as_ref().filter(|_| !arguments.dry_run) {
        // Before any trial is spent, and so that --db may name it too.
        Database::create(database)?;
    }
    let given = plan::load_captures(&request.profiles)?;
    let Gathered { problem, script } = plan::gather(&request, &given)?;
    let script = script.as_ref().context("give --script")?;
    // Before any trial is spent.
    request.inputs.overridden(script).iter().for_each(output::note);
    ensure!(
        problem.workload.model.num_layers == script.model().num_layers,
        "tune takes the model from the script: set its layers in {}",
        script.path().display()
    );
    ensure!(
        request.seq_length.is_none(),
        "tune takes the sequence length from the script: set it in {}",
        script.path().display()
    );
    let room =
        problem.room(arguments.profile_devices.unwrap_or(u32::MAX).min(problem.workload.cluster.devices));
    let is_fixed = arguments.method == Method::Mindspeed;
    let settings = TrialSettings {
        launcher: arguments.launcher.map(|words| words.0).unwrap_or_default(),
        inputs: inputs.into(),
        dialect: arguments.dialect.map(Into::into),
        permission: Permission::new(arguments.as_written, arguments.run_line),
        into_container: arguments.into_container,
        ignored_changes: arguments.ignore_change,
        module_steps: arguments.module_steps.unwrap_or(if is_fixed { 5 } else { 3 }),
        timed_steps: arguments.timed_steps,
        time_limit: arguments.trial_minutes,
        memory_limit_bytes: request.memory_limit,
        database: arguments.record_operators,
    };
    let campaign = Campaign {
        script,
        policy: TrialPolicy {
            request,
            given,
            space: arguments.bounds.space(),
            room,
            method: arguments.method,
            baseline: arguments.baseline,
            checks: Checks::default(),
        },
        settings,
        budget: Budget {
            runs: arguments.budget.unwrap_or(if is_fixed { 9 } else { 6 }),
            time: arguments.minutes,
        },
        folder: &arguments.output,
        rehearses: !arguments.no_rehearse,
    };
    if arguments.dry_run {
        return preview(&campaign, arguments.json);
    }
    let summary = campaign.run()?;
    if arguments.json { output::print_json(&summary) } else { output::print(&summary) }?;
    Ok(ExitCode::SUCCESS)
}

fn preview(campaign: &Campaign, json: bool) -> Result<ExitCode> {
    let next = campaign.preview()?;
    let changes = next.as_ref().map(|(_, script)| &script.changes);
    let script = next.as_ref().map(|(_, script)| String::from_utf8_lossy(&script.bytes));
    match (json, &script) {
        (true, _) => output::print_json(
            &json!({"next": next.as_ref().map(|(record, _)| record), "script": script, "changes": changes}),
        )?,
        (false, Some(script)) => output::print(script.trim_end())?,
        (false, None) => {}
    }
    Ok(ExitCode::SUCCESS)
}

//! `script show` and `script apply`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand, value_parser};
use profile_agent_core::job::Layout;
use profile_agent_script::{ApplyOptions, Script};

use super::layout_flags::LayoutFlags;
use crate::output::{self, printable};
use crate::script_options::{DialectOption, InputOptions};

const SHOW_EXAMPLE: &str = "Example:
  profile-agent script show train.sh
  profile-agent script show train.sh --json --set TP=4 -- 34B";
const APPLY_EXAMPLE: &str =
    "The whole layout is written: a layout flag left out means off, or 1. With none but
--add-flag and --drop-flag, the script keeps its own.

Examples:
  profile-agent script apply train.sh --add-flag=--swap-optimizer -o train-swap.sh
  profile-agent script apply train.sh --tp 2 --pp 4 --sp 1 --num-layer-list 7,9,9,7 -o train-tp2-pp4.sh";

#[derive(Args)]
#[command(after_help = "Example:\n  profile-agent script show train.sh")]
pub struct ScriptOptions {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Prints what a launch script passes to its training program, without running it.
    #[command(after_help = SHOW_EXAMPLE)]
    Show {
        #[command(flatten)]
        source: Source,
        /// Print one JSON document.
        #[arg(long)]
        json: bool,
    },
    /// Writes a copy of a launch script with another layout.
    #[command(
        after_help = APPLY_EXAMPLE,
        mut_arg("tp", |tp| tp.required_unless_present_any(["add_flag", "drop_flag"])),
        mut_arg("pp", |pp| pp.required_unless_present_any(["add_flag", "drop_flag"]))
    )]
    Apply(Apply),
}

#[derive(Args)]
struct Source {
    /// The launch script.
    script: PathBuf,
    #[command(flatten)]
    inputs: InputOptions,
}

#[derive(Args)]
struct Apply {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    layout: LayoutFlags,
    /// Sequences in a step [default: the script's].
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    global_batch_size: Option<u32>,
    /// The devices to check the layout against [default: the launcher's].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    devices: Option<u32>,
    /// The trainer to write for [default: what all accept that the script may be for].
    #[arg(long)]
    dialect: Option<DialectOption>,
    /// The new script.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Source {
    fn read(self) -> Result<Script> {
        self.inputs.read(&self.script)
    }
}

pub fn run(arguments: ScriptOptions) -> Result<ExitCode> {
    match arguments.action {
        Action::Show { source, json } => show(&source.read()?, json)?,
        Action::Apply(arguments) => apply(arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn show(script: &Script, json: bool) -> Result<()> {
    let report = script.report();
    report.warnings.iter().for_each(|warning| output::note(printable(warning)));
    if json {
        return Ok(output::print_json(&report)?);
    }
    let count = |count: Option<u32>| count.map_or("unknown".into(), |count| count.to_string());
    let mut lines = vec![
        format!("program           {}", report.program),
        format!("nodes             {}", count(script.nodes())),
        format!("devices per node  {}", count(script.devices_per_node())),
        format!("layout            {}", report.layout.as_ref().map_or("unknown".into(), Layout::flags)),
        String::new(),
    ];
    let width = report.flags.keys().map(String::len).max().unwrap_or(0);
    for (name, value) in &report.flags {
        lines.push(format!("{name:width$}  {}", value.as_str().unwrap_or_default()).trim_end().to_owned());
    }
    if !report.unrecognised_flags.is_empty() {
        lines.push(String::new());
        lines.push("Not in the table of flags, so nothing is known of their cost:".into());
        lines.extend(report.unrecognised_flags.iter().cloned());
    }
    if !report.unknown.is_empty() {
        lines.push(String::new());
        lines.push(
            "Unknown without running the script (--set NAME=VALUE or arguments after -- supply them):".into(),
        );
    }
    for unknown in &report.unknown_details {
        lines.push(format!("{:width$}  {}:{}: {}", unknown.flag, unknown.file, unknown.line, unknown.cause));
    }
    Ok(output::print(lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))?)
}

fn apply(arguments: Apply) -> Result<()> {
    let options = ApplyOptions {
        seq_length: None,
        global_batch_size: arguments.global_batch_size,
        devices: arguments.devices,
        dialect: arguments.dialect.map(Into::into),
        like_tinker: false,
    };
    let script = arguments.source.read()?;
    let layout = arguments.layout.over(|| script.layout())?.unwrap_or_default();
    let rewrite = script.apply(&layout, &options)?;
    let rewrite = script.relocated_to(rewrite, &arguments.output)?;
    script.write(&rewrite, &arguments.output)?;
    rewrite.notes.iter().for_each(|note| output::note(printable(note)));
    output::note(format_args!("wrote {}", arguments.output.display()));
    Ok(())
}

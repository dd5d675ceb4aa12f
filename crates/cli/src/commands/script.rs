//! `script show` and `script apply`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand, value_parser};
use profile_agent_core::strategy::Layout;

use crate::output::{self, printable};
use crate::script::{ApplyOptions, Dialect, Inputs, Script};

const SHOW_EXAMPLE: &str = "Example:
  profile-agent script show train.sh
  profile-agent script show train.sh --json --set TP=4 -- 34B";
const APPLY_EXAMPLE: &str = "The whole layout is written: a layout flag left out means off, or 1.

Example:
  profile-agent script apply train.sh --tp 2 --pp 4 --sp 1 --num-layer-list 7,9,9,7 -o train-tp2-pp4.sh";

#[derive(Args)]
#[command(after_help = "Example:\n  profile-agent script show train.sh")]
pub struct Arguments {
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
    #[command(after_help = APPLY_EXAMPLE)]
    Apply(Apply),
}

#[derive(Args)]
struct Source {
    /// The launch script.
    script: PathBuf,
    /// A variable of the script's environment, or one whose value only running it would tell.
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    variables: Vec<(String, String)>,
    /// The script's own arguments.
    #[arg(last = true)]
    arguments: Vec<String>,
}

#[derive(Args)]
struct Apply {
    #[command(flatten)]
    source: Source,
    /// Tensor-parallel size.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    tp: u32,
    /// Pipeline stages.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pp: u32,
    /// Sequence parallelism.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    sp: u8,
    /// Expert-parallel size.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    ep: u32,
    /// Context-parallel size.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    cp: u32,
    /// Virtual stages on each pipeline stage.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    vpp: u32,
    /// Sequences in a micro-batch.
    #[arg(long, visible_alias = "mbs", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    micro_batch_size: u32,
    /// The distributed optimizer.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    dist_opt: u8,
    /// Recompute whole layers.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    recompute: u8,
    /// Recompute only this many layers of each chunk.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    recompute_layers: Option<u32>,
    /// Recompute only the attention core.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    selective_recompute: u8,
    /// Layers on each stage, as in 7,9,9,7 [default: as even as possible].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    num_layer_list: Vec<u32>,
    /// Sequences in a step [default: the script's].
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    global_batch_size: Option<u32>,
    /// The devices to check the layout against [default: the launcher's].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    devices: Option<u32>,
    /// Whose flags describe uneven stages [default: the script's, else mindspeed].
    #[arg(long)]
    dialect: Option<Dialect>,
    /// The new script.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub(super) fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

impl Source {
    fn read(self) -> Result<Script> {
        let inputs = Inputs { variables: self.variables.into_iter().collect(), arguments: self.arguments };
        Script::read_with(&self.script, inputs)
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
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
        format!("layout            {}", report.layout.as_ref().map_or("unknown".into(), as_arguments)),
        String::new(),
    ];
    let width = report.flags.keys().map(String::len).max().unwrap_or(0);
    for (name, value) in &report.flags {
        lines.push(format!("{name:width$}  {}", value.as_str().unwrap_or_default()).trim_end().to_owned());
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

/// A layout as `script apply` takes it.
fn as_arguments(layout: &Layout) -> String {
    let mut words = vec![format!("--tp {} --pp {}", layout.tp, layout.pp)];
    let sizes = [("ep", layout.ep), ("cp", layout.cp), ("vpp", layout.vpp), ("micro-batch-size", layout.mbs)];
    words.extend(sizes.iter().filter(|(_, size)| *size > 1).map(|(name, size)| format!("--{name} {size}")));
    let switches = [
        ("sp", layout.sp),
        ("dist-opt", layout.dist_opt),
        ("recompute", layout.recompute),
        ("selective-recompute", layout.selective_recompute),
    ];
    words.extend(switches.iter().filter(|(_, on)| *on).map(|(name, _)| format!("--{name} 1")));
    words.extend(layout.recompute_layers.map(|layers| format!("--recompute-layers {layers}")));
    let list: Vec<String> = layout.num_layer_list.iter().map(u32::to_string).collect();
    words.extend((!list.is_empty()).then(|| format!("--num-layer-list {}", list.join(","))));
    words.join(" ")
}

fn apply(arguments: Apply) -> Result<()> {
    let layout = Layout {
        tp: arguments.tp,
        sp: arguments.sp == 1,
        ep: arguments.ep,
        cp: arguments.cp,
        pp: arguments.pp,
        vpp: arguments.vpp,
        dp: 1,
        mbs: arguments.micro_batch_size,
        dist_opt: arguments.dist_opt == 1,
        recompute: arguments.recompute == 1 || arguments.recompute_layers.is_some(),
        recompute_layers: arguments.recompute_layers,
        selective_recompute: arguments.selective_recompute == 1,
        num_layer_list: arguments.num_layer_list,
    };
    let options = ApplyOptions {
        global_batch_size: arguments.global_batch_size,
        devices: arguments.devices,
        dialect: arguments.dialect,
        like_tinker: false,
    };
    let script = arguments.source.read()?;
    let rewrite = script.apply(&layout, &options)?;
    script.write(&rewrite, &arguments.output)?;
    rewrite.notes.iter().for_each(|note| output::note(printable(note)));
    output::note(format_args!("wrote {}", arguments.output.display()));
    Ok(())
}

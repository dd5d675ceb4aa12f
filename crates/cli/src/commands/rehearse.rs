//! `profile-agent rehearse`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, value_parser};
use profile_agent_core::job::Cluster;
use profile_agent_core::units::parse_size;
use profile_agent_formats::tinker::{has_links, read_links};
use profile_agent_planner::device::Hardware;

use super::layout_flags::LayoutFlags;
use super::tune::minutes;
use crate::device_option::DeviceOption;
use crate::launch::family::Family;
use crate::output;
use crate::rehearse::{self, Depth, ProgressDisplay, Request, Solo, Subject, Verdict};
use crate::script_options::InputOptions;
use profile_agent_script::{Inputs, Script};

const DEVICE_HELP: &str = "A device that `profile-agent devices` lists, or a file that describes one [default: 910b2, or with --on-device the real one]";
const EXAMPLES: &str = "Start it from the folder, and in the environment, that the job is started from.

Examples:
  profile-agent rehearse --script train.sh -o out
  profile-agent rehearse --script train.sh -o out --tp 4 --pp 8 --sp 1 --nodes 16 --device a3
  profile-agent rehearse --script train.sh -o out --on-device --bandwidth links
  profile-agent rehearse --rank 3 --world-size 8 -o out -- python train.py";

/// Runs a job with no device, and says whether it starts, whether it fits, and what each stage holds.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group(ArgGroup::new("job").required(true).args(["script", "rank"])))]
#[command(mut_arg("device", |device| device.help(DEVICE_HELP)))]
pub struct RehearseOptions {
    /// The job's launch script. Only its training command is run.
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// Play this rank of the command that follows `--`.
    #[arg(long, value_name = "R", requires_all = ["world_size", "arguments"])]
    rank: Option<u32>,
    /// The ranks of that command's job.
    #[arg(long, value_name = "N", conflicts_with = "script", value_parser = value_parser!(u32).range(1..))]
    world_size: Option<u32>,
    /// The folder for captures and logs.
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The pipeline stages to play, from 0 [default: all].
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "rank")]
    stages: Vec<u32>,
    /// The tokenizer's size, where its files are not here.
    #[arg(long, value_name = "V", value_parser = value_parser!(u32).range(4..=1 << 24))]
    vocab_size: Option<u32>,
    /// The longest sample of a job that does not pad [default: the dataset's, else --seq-length].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    sample_length: Option<u32>,
    /// Run real kernels on the device that the job would use, with only the peers absent. That also times the step.
    #[arg(long)]
    on_device: bool,
    /// A folder that `bandwidth` wrote, to price the collectives [default: DIR, if it is one].
    #[arg(long, value_name = "FOLDER")]
    bandwidth: Option<PathBuf>,
    /// Steps of a solo run that are measured module by module, the warm-up included.
    #[arg(long, value_name = "N", default_value_t = 3, requires = "on_device", value_parser = value_parser!(u64).range(2..=1000))]
    module_steps: u64,
    /// Steps of a solo run that are timed whole.
    #[arg(long, value_name = "N", default_value_t = 3, requires = "on_device", value_parser = value_parser!(u64).range(1..=1000))]
    timed_steps: u64,
    /// Go without the worst routing, and without the search for samples short enough to fit.
    #[arg(long)]
    quick: bool,
    /// Stop before the first step. That tells whether the job starts, and not whether it fits.
    #[arg(long, conflicts_with = "quick")]
    build_only: bool,
    /// List each stage's layers in the JSON: their classes, settings and sizes.
    #[arg(long, requires = "json")]
    layers: bool,
    /// The most time for the whole rehearsal, in minutes or as in 90s.
    #[arg(long, value_name = "M", default_value = "60", value_parser = minutes)]
    minutes: Duration,
    /// The most ranks to play at once, with --on-device on a device each [default: as cores and memory allow; there, 1].
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Print one JSON document.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: InputOptions,
    #[command(flatten, next_help_heading = "Cluster")]
    cluster: ClusterFlags,
    #[command(flatten, next_help_heading = "Another layout than the script's")]
    layout: LayoutFlags,
}

#[derive(clap::Args)]
struct ClusterFlags {
    /// Nodes [default: the script's].
    #[arg(long, value_name = "N", conflicts_with = "rank", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Devices that the job uses on each node [default: the script's, else a whole node].
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..))]
    devices_per_node: Option<u32>,
    /// Sequences in a step [default: the script's].
    #[arg(long, visible_alias = "gbs", value_name = "G", conflicts_with = "rank", value_parser = value_parser!(u32).range(1..))]
    global_batch_size: Option<u32>,
    #[command(flatten)]
    device: DeviceOption,
    /// A device's memory, in MiB or with a unit [default: that of --device].
    #[arg(long, value_name = "MIB", value_parser = parse_size)]
    memory_limit: Option<u64>,
}

pub fn run(arguments: RehearseOptions) -> Result<ExitCode> {
    let json = arguments.json;
    let verdict = match request(arguments) {
        Ok(request) => {
            let display = ProgressDisplay::logging();
            rehearse::rehearse(&request, &Family::adopt()?, &|progress| display.show(progress))?
        }
        Err(error) => Verdict::default().cut_short(&error),
    };
    if json {
        output::print_json(&verdict)?;
    } else if verdict.starts.is_some() {
        output::print(rehearse::describe(&verdict))?;
    }
    if let (None, Some(cause)) = (verdict.starts, &verdict.error) {
        output::note(format_args!("the rehearsal cannot go on, so there is no verdict: {}", cause));
    }
    if let Some(logs) = &verdict.logs {
        output::note(format_args!("the ranks' output is in {}", logs.display()));
    }
    Ok(if verdict.starts == Some(true) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn request(arguments: RehearseOptions) -> Result<Request> {
    let ClusterFlags { nodes, devices_per_node, global_batch_size, device, memory_limit } = arguments.cluster;
    let device = device.read()?;
    let inputs = arguments.inputs.in_this_environment();
    let (subject, cluster) = if let Some(path) = arguments.script {
        let script = inputs.read(&path)?;
        let cluster = script_cluster(&script, nodes, devices_per_node)?;
        let layout = arguments.layout.over(|| script.layout())?;
        let script = script.for_rehearsal(cluster, global_batch_size, layout.as_ref())?;
        (Subject::Script { script: Box::new(script), stages: arguments.stages }, cluster)
    } else {
        let (rank, ranks) = arguments.rank.zip(arguments.world_size).context("give --script, or --rank")?;
        let layout = arguments.layout.over(|| Ok(Default::default()))?;
        ensure!(layout.is_none(), "the layout flags rewrite a --script; a command keeps its own");
        let inputs = Inputs::from(inputs);
        let subject = Subject::Command { words: inputs.arguments, variables: inputs.variables, rank };
        let whole_node = device.as_ref().map_or(Hardware::TYPICAL_NODE_DEVICES, |device| device.node.devices);
        let devices_per_node = devices_per_node.unwrap_or(whole_node).min(ranks);
        (subject, Cluster { devices: ranks, devices_per_node })
    };
    let depth = match (arguments.build_only, arguments.quick) {
        (true, _) => Depth::Build,
        (false, true) => Depth::Fit,
        (false, false) => Depth::Everything,
    };
    if let Some(folder) = &arguments.bandwidth {
        ensure!(
            has_links(folder),
            "{} has no links: `profile-agent bandwidth -o` writes them",
            folder.display()
        );
    }
    let RehearseOptions { module_steps, timed_steps, .. } = arguments;
    Ok(Request {
        solo: arguments.on_device.then_some(Solo { module_steps, timed_steps, records_operators: false }),
        links: read_links(arguments.bandwidth.as_ref().unwrap_or(&arguments.output))?,
        stops_when_over: false,
        subject,
        cluster,
        output: arguments.output,
        memory_limit_bytes: memory_limit,
        device,
        vocab_size: arguments.vocab_size,
        sample_length: arguments.sample_length,
        depth,
        describes_layers: arguments.layers,
        side_by_side: arguments.jobs.map(usize::from),
        time_limit: arguments.minutes,
    })
}

fn script_cluster(script: &Script, nodes: Option<u32>, devices_per_node: Option<u32>) -> Result<Cluster> {
    let missing =
        |what: &str, flag: &str| format!("{} does not tell {what}: give {flag}", script.path().display());
    let width = devices_per_node.or(script.devices_per_node());
    let width = width.with_context(|| missing("the devices on a node", "--devices-per-node"))?;
    let nodes = nodes.or(script.nodes()).with_context(|| missing("the number of nodes", "--nodes"))?;
    Ok(Cluster { devices: nodes.saturating_mul(width), devices_per_node: width })
}

//! `tinker`: Tinker's own command line and configuration file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, ValueEnum, value_parser};
use profile_agent_core::io::read_json;
use profile_agent_core::job::{Layout, Recompute};
use profile_agent_core::units::parse_size;
use profile_agent_formats::tinker::{ModelLabel, file_name_part};
use profile_agent_planner::search::{Allowed, Space};
use profile_agent_script::{Permission, RunLine};
use serde_json::{Map, Value, json};

use super::search::{Wanted, search};
use super::simulate::simulate;
use super::view::ResultView;
use crate::output;
use crate::plan::{self, CostModelOption, Gathered, Request};
use crate::script_options::InputOptions;
use crate::tune::tinker::Sweep;
use crate::tune::{self, TrialSettings};

const EXAMPLE: &str = "Examples:
  profile-agent tinker -name llama2 -size 7b -sh pretrain.sh -gbs 64 -nodes 4
  profile-agent tinker -m search -profiled profiled_data/llama2-7b -gbs 64 -nodes 1 -n 8
  profile-agent tinker -m simulate -config parameter_config.json --simu_tp 2 --simu_pp 2 --num_layer_list 16,16";

/// Tinker spells these with one dash, which would read as runs of one-letter flags.
const ONE_DASH: [(&str, &str); 14] = [
    ("-config", "--config_path"),
    ("-profiled", "--profiled_data_path"),
    ("-gbs", "--global_batch_size"),
    ("-nodes", "--num_nodes"),
    ("-mem", "--memory_limit"),
    ("-cpus", "--cpus"),
    ("-output", "--output_dir"),
    ("-shs", "--pretrain_script_path_search"),
    ("-mbs", "--micro_batch_size"),
    ("-name", "--model_name"),
    ("-size", "--model_size"),
    ("-sh", "--pretrain_script_path"),
    ("-tp", "--prof_tp"),
    ("-sp", "--prof_sp"),
];

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct TinkerOptions {
    /// Tinker's flags; `profile-agent tinker --help` lists them.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    All,
    Profile,
    Search,
    Simulate,
}

/// Takes Tinker's own flags, and gives Tinker's numbers.
#[derive(Parser)]
#[command(name = "profile-agent tinker", no_binary_name = true, after_help = EXAMPLE)]
#[command(rename_all = "snake_case", args_override_self = true, infer_long_args = true)]
struct Flags {
    #[arg(short, long, value_enum, default_value_t = Mode::All)]
    mode: Mode,
    /// Let a line of the script run that trials would leave out, as for `tune`.
    #[arg(long, alias = "run-line", value_name = "N", value_delimiter = ',')]
    run_line: Vec<RunLine>,
    /// Let trials run every command of the script, as for `tune`.
    #[arg(long, alias = "as-written", conflicts_with = "run_line")]
    as_written: bool,
    /// JSON with a section of defaults for each mode (-config).
    #[arg(long, value_name = "FILE")]
    config_path: Option<PathBuf>,
    /// The profile folder, or its name under ./profiled_data (-profiled).
    #[arg(long, value_name = "DIR")]
    profiled_data_path: Option<PathBuf>,
    /// Sequences in a step (-gbs).
    #[arg(long, value_name = "G", value_parser = value_parser!(u32).range(1..))]
    global_batch_size: Option<u32>,
    /// Nodes (-nodes).
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    num_nodes: u32,
    /// Devices on each node.
    #[arg(short, long, value_name = "K", default_value_t = 8, value_parser = value_parser!(u32).range(1..))]
    num_npus_per_node: u32,
    /// The model's layers, where the profile does not tell.
    #[arg(long, alias = "num-layers", value_name = "L", value_parser = value_parser!(u32).range(1..))]
    num_layers: Option<u32>,
    /// Show each stage's time and memory, term by term.
    #[arg(short, long)]
    detail: bool,
    /// Print one JSON document.
    #[arg(long)]
    json: bool,

    /// A device's memory (-mem).
    #[arg(long, value_name = "MIB", default_value = "57000", value_parser = parse_size, help_heading = "Search")]
    memory_limit: u64,
    /// Accepted and unused: one core is enough (-cpus).
    #[arg(long, value_name = "N", help_heading = "Search")]
    cpus: Option<u32>,
    /// Where the result folder goes (-output).
    #[arg(long, value_name = "DIR", default_value = "./results", help_heading = "Search")]
    output_dir: PathBuf,
    /// The script to rewrite (-shs) [default: the one that was profiled].
    #[arg(long, value_name = "FILE", help_heading = "Search")]
    pretrain_script_path_search: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Simulate")]
    layout: LayoutFlags,
    #[command(flatten, next_help_heading = "Profile")]
    profiling: ProfilingFlags,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
struct LayoutFlags {
    /// Tensor-parallel size.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    simu_tp: u32,
    /// Pipeline stages.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    simu_pp: u32,
    /// Expert-parallel size.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    simu_ep: u32,
    /// Sequence parallelism.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    simu_sp: u8,
    /// The distributed optimizer.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    dist_opt: u8,
    /// Recompute every layer.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    recompute: u8,
    /// Sequences in a micro-batch (-mbs).
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    micro_batch_size: u32,
    /// Layers on each stage, as in 7,9,9,7 [default: as even as possible].
    #[arg(long, value_name = "LIST", value_parser = layer_list)]
    num_layer_list: Option<LayerList>,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
struct ProfilingFlags {
    /// Names the model in folders and files (-name).
    #[arg(long, value_name = "NAME", default_value = "example")]
    model_name: String,
    /// The same (-size).
    #[arg(long, value_name = "SIZE", default_value = "7b")]
    model_size: String,
    /// The launch script to profile (-sh).
    #[arg(long, value_name = "FILE")]
    pretrain_script_path: Option<PathBuf>,
    /// Accepted and unused: the script runs the trainer that it names.
    #[arg(short, long)]
    version: Option<String>,
    /// Where the profile folder goes.
    #[arg(short = 'p', long, value_name = "DIR", default_value = "./profiled_data")]
    save_path: PathBuf,
    /// Tensor-parallel sizes, as in 1,2,4 (-tp) [default: all].
    #[arg(long, value_name = "LIST")]
    prof_tp: Option<Allowed>,
    /// Sequence parallelism (-sp) [default: 0,1].
    #[arg(long, value_name = "LIST")]
    prof_sp: Option<Allowed>,
    /// The largest micro-batch; none is larger than the global batch.
    #[arg(long, value_name = "N", default_value_t = 65536, value_parser = value_parser!(u32).range(1..))]
    max_mbs: u32,
    /// The devices of this node that may be used.
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..))]
    max_npu: u32,
    /// Ends the folder's name. A second start with the same one goes on from the first [default: the time].
    #[arg(short = 'i', long, value_name = "ID")]
    task_id: Option<String>,
    /// Accepted and unused: the script says what is trained.
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "True")]
    is_full_tune: Option<String>,
}

#[derive(Clone)]
struct LayerList(Vec<u32>);

fn layer_list(text: &str) -> Result<LayerList, &'static str> {
    let counts = text.trim_matches(['[', ']']).split(',').map(|count| count.trim().parse());
    counts
        .collect::<Result<_, _>>()
        .map(LayerList)
        .map_err(|_| "write the layers of each stage, as in 7,9,9,7")
}

fn with_two_dashes(word: OsString) -> OsString {
    let Some(text) = word.to_str() else { return word };
    let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    let long = ONE_DASH.iter().find(|(short, _)| *short == flag);
    long.map_or(word.clone(), |(_, long)| format!("{long}{value}").into())
}

/// A section of the configuration file as flags, which the command line's then override.
fn configured(path: &Path, name: &str) -> Result<Vec<OsString>> {
    let mut sections: BTreeMap<String, Value> = read_json(path)?;
    let section: Map<String, Value> =
        serde_json::from_value(sections.remove(name).unwrap_or(Map::new().into()))
            .map_err(|_| anyhow!("{}: the section {name} is not an object", path.display()))?;
    let mut words = Vec::new();
    for (key, value) in section {
        let word = match value {
            Value::Null => continue,
            Value::Bool(false) if key == "detail" => continue,
            Value::Bool(true) if key == "detail" => format!("--{key}"),
            Value::Bool(on) => format!("--{key}={}", u8::from(on)),
            Value::String(text) => format!("--{key}={text}"),
            other => format!("--{key}={other}"),
        };
        Flags::try_parse_from([&word]).map_err(|error| {
            let message = error.to_string();
            let cause = message.lines().next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{}, {name}.{}: {cause}", path.display(), key.escape_debug())
        })?;
        words.push(word.into());
    }
    Ok(words)
}

fn profile_folder(given: PathBuf) -> PathBuf {
    let saved = Path::new("profiled_data").join(&given);
    if !given.exists() && saved.exists() { saved } else { given }
}

fn missing(advice: &str) -> ! {
    Flags::command().error(ErrorKind::MissingRequiredArgument, advice).exit()
}

/// Returns the profile folder.
fn profile(flags: &Flags) -> Result<PathBuf> {
    let wanted = &flags.profiling;
    let Some(path) = &wanted.pretrain_script_path else {
        missing("give -sh SCRIPT to profile, or another -m")
    };
    let request = Request {
        script: Some(path.clone()),
        nodes: Some(1.into()),
        devices_per_node: Some(wanted.max_npu),
        global_batch_size: flags.global_batch_size,
        inputs: InputOptions::default().in_this_environment(),
        ..Request::default()
    };
    let Gathered { problem, script } = plan::gather(&request, &plan::load_captures(&[])?)?;
    let sweep = Sweep {
        tp: wanted.prof_tp.clone().unwrap_or_default(),
        sp: wanted.prof_sp.clone().unwrap_or_default(),
        max_mbs: wanted.max_mbs.min(problem.workload.global_batch_size),
        max_devices: wanted.max_npu,
        limit_bytes: flags.memory_limit as f64,
        label: ModelLabel {
            name: Some(wanted.model_name.clone()),
            size: Some(wanted.model_size.clone()),
            ..ModelLabel::default()
        },
    };
    let task = wanted
        .task_id
        .clone()
        .unwrap_or_else(|| jiff::ZonedDateTime::now().strftime("%y%m%d-%H%M%S").to_string());
    let [name, size, task] = [&wanted.model_name, &wanted.model_size, &task].map(|part| file_name_part(part));
    let folder = wanted.save_path.join(format!("profiled-data-{name}-{size}-{task}"));
    let script = script.as_ref().context("give -sh SCRIPT")?;
    let settings = TrialSettings {
        permission: Permission::new(flags.as_written, flags.run_line.clone()),
        ..TrialSettings::default()
    };
    tune::tinker::profile(script, &problem.workload, &sweep, &settings, &folder)?;
    output::note(format_args!("wrote {}", folder.display()));
    Ok(folder)
}

pub fn run(arguments: TinkerOptions) -> Result<ExitCode> {
    let words: Vec<_> = arguments.words.into_iter().map(with_two_dashes).collect();
    let mut flags = Flags::parse_from(&words);
    if let Some(path) = &flags.config_path {
        let sections: &[&str] = match flags.mode {
            Mode::All | Mode::Profile => &["search", "profile"],
            Mode::Search => &["search"],
            Mode::Simulate => &["simulate"],
        };
        let defaults = sections.iter().map(|name| configured(path, name)).collect::<Result<Vec<_>>>()?;
        flags = Flags::try_parse_from(defaults.concat().iter().chain(&words))
            .with_context(|| path.display().to_string())?;
    }
    if matches!(flags.mode, Mode::All | Mode::Profile) {
        let folder = profile(&flags)?;
        if flags.mode == Mode::Profile {
            if flags.json {
                output::print_json(&json!({"folder": folder}))
            } else {
                output::print(folder.display())
            }?;
            return Ok(ExitCode::SUCCESS);
        }
        (flags.profiled_data_path, flags.mode) = (Some(folder), Mode::Search);
    }
    let Some(folder) = flags.profiled_data_path else { missing("give -profiled DIR") };
    let request = Request {
        profiles: vec![profile_folder(folder)],
        script: flags.pretrain_script_path_search,
        nodes: Some(flags.num_nodes.into()),
        devices_per_node: Some(flags.num_npus_per_node),
        global_batch_size: flags.global_batch_size,
        num_layers: flags.num_layers,
        memory_limit: Some(flags.memory_limit),
        cost_model: CostModelOption::Tinker,
        ..Request::default()
    };
    let (view, simulated) = (ResultView { detail: flags.detail, json: flags.json }, flags.layout);
    if flags.mode == Mode::Search {
        let wanted = Wanted { top: 10, output: Some(flags.output_dir), view, ..Wanted::default() };
        return search(&request, &Space::default(), &wanted);
    }
    let layout = Layout {
        tp: simulated.simu_tp,
        sp: simulated.simu_sp == 1,
        ep: simulated.simu_ep,
        pp: simulated.simu_pp,
        mbs: simulated.micro_batch_size,
        dist_opt: simulated.dist_opt == 1,
        recompute: if simulated.recompute == 1 { Recompute::Full } else { Recompute::Off },
        num_layer_list: simulated.num_layer_list.map(|list| list.0).unwrap_or_default(),
        ..Layout::default()
    };
    simulate(request, Some(layout), view)
}

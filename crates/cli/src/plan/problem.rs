//! Gathering one planning problem from profiles, a script and flags.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use profile_agent_core::capture::find_captures;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Cluster, Layout, ModelSizes, Switches, Workload};
use profile_agent_core::profile::{self, Loaded};
use profile_agent_core::units::parse_size;
use profile_agent_formats::{runs, tinker};
use profile_agent_planner::cost::{self, Evidence, MeasuredRun};
use profile_agent_planner::device::Hardware;
use profile_agent_planner::search::cut_down::{are_cut_down, evidence_about};
use profile_agent_script::{Dialect, Script};
use serde::Serialize;

use super::{DEFAULT_LIMIT_BYTES, operators, settle_limit};
use crate::device_option::DeviceOption;
use crate::script_options::InputOptions;

/// Between the 32,000 of older tokenizers and the 128,000 or more of newer ones.
const USUAL_VOCABULARY: u32 = 65536;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum CostModelName {
    /// Formulas for every dimension, calibrated by whatever was measured.
    #[default]
    Full,
    /// Tinker's numbers, for profiled shapes only.
    Tinker,
}

/// What the user says. Each flag left out comes from the script, or else from the captures.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Request {
    /// Capture folders or a Tinker profile folder, and a folder that `bandwidth` wrote.
    #[arg(value_name = "PROFILE", required_unless_present_any = ["script", "runs"])]
    pub profiles: Vec<PathBuf>,
    /// The job's launch script: its sizes and flags, and what `search -o` rewrites.
    #[arg(long, value_name = "FILE")]
    pub script: Option<PathBuf>,
    /// A table of measured runs to learn from.
    #[arg(long, value_name = "CSV")]
    pub runs: Option<PathBuf>,
    /// An operator database, whose times price the shapes that were not profiled.
    #[arg(long, value_name = "FILE")]
    pub db: Option<PathBuf>,
    /// The device to take from that database [default: its newest].
    #[arg(long, value_name = "NAME", requires = "db")]
    pub db_device: Option<String>,
    /// Nodes of the cluster to plan for.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,
    /// Devices that the job uses on each node.
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..))]
    pub devices_per_node: Option<u32>,
    /// Sequences in a step.
    #[arg(long, visible_alias = "gbs", value_name = "G", value_parser = clap::value_parser!(u32).range(1..))]
    pub global_batch_size: Option<u32>,
    /// The model's layers, where a cut-down model was profiled.
    #[arg(long, value_name = "L", value_parser = clap::value_parser!(u32).range(1..))]
    pub num_layers: Option<u32>,
    #[command(flatten)]
    pub device: DeviceOption,
    /// A device's memory, in MiB or with a unit [default: the named or captured device's, else 57000].
    #[arg(long, value_name = "MIB", value_parser = parse_size)]
    pub memory_limit: Option<u64>,
    #[arg(long, value_enum, default_value_t)]
    pub cost_model: CostModelName,
    /// The layers that a layer list adds up to, for when nothing else tells.
    #[arg(skip)]
    pub listed_layers: Option<u32>,
    #[command(flatten)]
    pub inputs: InputOptions,
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub workload: Workload,
    pub evidence: Evidence,
    pub limit_bytes: f64,
    pub cost_model: CostModelName,
    /// The script's own layout may be taken to run: nobody asked for other devices, batches or limits.
    pub script_is_the_job: bool,
    pub script: Option<Script>,
    /// Names the model in file names.
    pub label: String,
    /// For the user: what was assumed or passed over.
    pub notes: Vec<String>,
}

/// What the folders hold.
#[derive(Default)]
struct Found {
    evidence: Evidence,
    /// The newest job that was run.
    job: Option<Workload>,
    limit_bytes: Option<u64>,
    script: Option<PathBuf>,
    notes: Vec<String>,
}

impl Problem {
    pub fn gather(request: &Request) -> Result<Self> {
        Self::with_captures(request, &load_captures(&request.profiles)?)
    }

    /// Records that a job, whole or cut down, ran out of memory in this layout, where no capture says so.
    pub fn add_out_of_memory(&mut self, job: Workload, layout: Layout) {
        let (run, limit_bytes) = (MeasuredRun::new(job, layout), Some(self.limit_bytes));
        self.evidence.runs.push(MeasuredRun { out_of_memory: true, limit_bytes, ..run });
    }

    /// `captures` stand for those in the request's folders.
    pub fn with_captures(request: &Request, captures: &Loaded) -> Result<Self> {
        let script =
            request.script.as_deref().map(|path| Script::read_with(path, request.inputs.clone().into()));
        let script = script.transpose()?;
        let mut found = read_profiles(&request.profiles, captures, script.as_ref())?;
        let script = script.or_else(|| profiled_script(&mut found));
        if request.cost_model == CostModelName::Tinker && found.evidence.profile.sets.is_empty() {
            bail!(
                "the tinker cost model needs a profile with an embedding, layers and an output layer, \
                 from the first and the last stage"
            );
        }
        let table = request.runs.as_deref().map(runs::read_runs).transpose()?.unwrap_or_default();
        if found.job.is_none() && found.evidence.profile.sets.is_empty() {
            found.job = table.last().map(|run| run.workload.clone());
        }
        let workload = workload(request, script.as_ref(), &mut found)?;
        workload.check_limits()?;

        let Found { mut evidence, limit_bytes, mut notes, .. } = found;
        if let Some(script) = &script {
            inform(&mut evidence, script);
        }
        let device = request.device.read()?;
        let limit_bytes = device.as_ref().map(|device| device.memory_bytes()).or(limit_bytes);
        evidence.hardware = device.map_or(evidence.hardware, Hardware::Known);
        let limit_bytes = request.memory_limit.or(limit_bytes).map(|bytes| bytes as f64);
        let mut table = table;
        let limit_bytes = if table.is_empty() {
            limit_bytes.unwrap_or(DEFAULT_LIMIT_BYTES)
        } else {
            settle_limit(&mut table, limit_bytes)
        };
        evidence.runs.extend(table);
        if let Some(path) = &request.db {
            ensure!(request.cost_model == CostModelName::Full, "the tinker cost model takes no --db");
            notes.push(operators::look_up(path, request.db_device.as_deref(), &workload, &mut evidence)?);
        }
        let stem = script
            .as_ref()
            .and_then(|script| script.path().file_stem())
            .map(|stem| stem.to_string_lossy().into_owned());
        let is_the_job = |script: &Script| {
            let own = (script.devices(), script.global_batch_size(), script.model().num_layers);
            own == (
                Some(workload.cluster.devices),
                Some(workload.global_batch_size),
                workload.model.num_layers,
            )
        };
        Ok(Self {
            label: workload.model.name.clone().or(stem).unwrap_or_default(),
            script_is_the_job: request.memory_limit.is_none() && script.as_ref().is_some_and(is_the_job),
            cost_model: request.cost_model,
            workload,
            evidence,
            limit_bytes,
            script,
            notes,
        })
    }
}

fn is_tinker(path: &Path) -> bool {
    path.join(tinker::BLOCKS_FILE).exists()
}

/// The runs in those of the paths that are neither Tinker's nor bandwidths alone.
pub fn load_captures(paths: &[PathBuf]) -> Result<Loaded> {
    let has_captures = |path: &PathBuf| find_captures(std::slice::from_ref(path)).is_ok();
    let mut captures = Vec::new();
    for path in paths.iter().filter(|path| !is_tinker(path)) {
        if has_captures(path) || !path.is_dir() {
            captures.push(path.clone());
        } else if !tinker::has_links(path) || (paths.len() == 1 && is_partial_tinker(path)) {
            bail!("{} has no captures and no {}", path.display(), tinker::BLOCKS_FILE);
        }
    }
    match captures.is_empty() {
        true => Ok(Loaded { runs: Vec::new(), warnings: Vec::new() }),
        false => Ok(profile::load(&captures)?),
    }
}

fn read_profiles(paths: &[PathBuf], captures: &Loaded, script: Option<&Script>) -> Result<Found> {
    let tinkers: Vec<_> = paths.iter().filter(|path| is_tinker(path)).collect();
    let mut found = read_captures(captures, script)?;
    match tinkers[..] {
        [] => {}
        [path] if captures.runs.is_empty() => {
            let folder = tinker::read_folder(path)?;
            found.script = folder.script;
            found.evidence = Evidence {
                profile: folder.profile,
                hardware: Hardware::Typical(DeviceKind::Npu),
                ..Evidence::default()
            };
        }
        [path, ..] => {
            bail!("{} is a Tinker profile, which cannot be merged with other profiles", path.display())
        }
    }
    // Bandwidths that were measured on their own go before those of a Tinker folder.
    for path in paths.iter().filter(|path| !is_tinker(path) && tinker::has_links(path)) {
        let (new, old) = (tinker::read_links(path)?, std::mem::take(&mut found.evidence.profile.links));
        found.evidence.profile.links = new.or(old);
    }
    Ok(found)
}

fn is_partial_tinker(folder: &Path) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    entries.any(|entry| {
        ["model_info", "VERSION"].iter().any(|name| entry.file_name().to_string_lossy().starts_with(name))
    })
}

fn read_captures(Loaded { runs, warnings }: &Loaded, script: Option<&Script>) -> Result<Found> {
    let Some(newest) = runs.last() else { return Ok(Found::default()) };
    let header = &newest.representative_rank().header;
    let found = Found {
        limit_bytes: header.memory_limit_bytes.or(header.device.total_bytes),
        notes: warnings.clone(),
        ..Found::default()
    };
    // Only a script can say which model the runs were cut down from.
    if let Some(planned) = script.map(Script::model).filter(|planned| are_cut_down(runs, planned)) {
        let evidence = evidence_about(&planned, runs);
        let unscaled = evidence.profiled.as_ref().map(|job| job.model.clone());
        let mut job = cost::workload_of(newest);
        job.model = ModelSizes {
            num_layers: None,
            // Padding and the tokenizer decide it, and the script may name neither.
            vocab_size: job.model.vocab_size.max(planned.vocab_size),
            ..unscaled.unwrap_or_default()
        };
        return Ok(Found { evidence, job: Some(job), ..found });
    }
    runs.iter().try_for_each(|run| profile::same_model(run, newest)).map_err(|cause| anyhow!(cause))?;
    Ok(Found { evidence: cost::evidence(runs), job: Some(cost::workload_of(newest)), ..found })
}

/// The script that Tinker profiled, which may well have moved since.
fn profiled_script(found: &mut Found) -> Option<Script> {
    found.script.as_deref().map(Script::read).transpose().unwrap_or_else(|error| {
        found.notes.push(format!("going on without the script that the profile names: {error:#}"));
        None
    })
}

fn workload(request: &Request, script: Option<&Script>, found: &mut Found) -> Result<Workload> {
    let job = found.job.as_ref();
    let measured = job.map_or(&found.evidence.profile.model, |job| &job.model);
    let scripted = script.map(Script::model).unwrap_or_default();
    for (name, own, profiled) in
        scripted.differences(measured).into_iter().filter(|size| size.0 != "vocab_size")
    {
        found.notes.push(format!("{name} is {own} in the script and {profiled} in the profile"));
    }
    let mut sizes = match request.cost_model {
        CostModelName::Full => scripted.or(measured),
        CostModelName::Tinker => measured.or(&scripted),
    };
    if script.is_some() && sizes.vocab_size.is_none() && found.evidence.profile.sets.is_empty() {
        sizes.vocab_size = Some(USUAL_VOCABULARY);
        found.notes.push(format!(
            "the script leaves the vocabulary to its tokenizer, so it is taken as {USUAL_VOCABULARY} until a run shows it"
        ));
    }
    let layers = request.num_layers.or(scripted.num_layers).or(measured.num_layers).or(request.listed_layers);
    let missing = |what: &str, flag: &str| format!("nothing here tells {what}: give {flag}");
    let captured_nodes = job.map(|job| job.cluster.devices.div_ceil(job.cluster.devices_per_node));
    let nodes = request.nodes.or(script.and_then(Script::nodes)).or(captured_nodes);
    let captured_width = job.map(|job| job.cluster.devices_per_node.min(job.cluster.devices));
    let width = request.devices_per_node.or(script.and_then(Script::devices_per_node)).or(captured_width);
    let batch = request.global_batch_size.or(script.and_then(Script::global_batch_size));
    let batch = batch.or(job.map(|job| job.global_batch_size).filter(|&batch| batch > 0));
    let nodes = nodes.with_context(|| missing("the number of nodes", "--nodes"))?;
    let width = width.with_context(|| missing("the devices on a node", "--devices-per-node"))?;
    let switches = match (script, job) {
        (Some(script), _) => script.switches(),
        (None, Some(job)) => job.switches.clone(),
        // The scripts written for a Tinker folder all set it.
        (None, None) => ["--overlap-grad-reduce"].into_iter().collect(),
    };
    if found.evidence.profiled.is_none() {
        let cluster = Cluster { devices: width, devices_per_node: width };
        let model = ModelSizes { num_layers: layers, ..measured.clone() };
        found.evidence.profiled =
            Some(Workload { model, cluster, global_batch_size: 1, switches: switches.clone() });
    }
    Ok(Workload {
        model: ModelSizes {
            num_layers: Some(
                layers.with_context(|| missing("the model's layers", "--num-layers or --script"))?,
            ),
            name: measured.name.clone().or(scripted.name),
            ..sizes
        },
        cluster: Cluster { devices: nodes.saturating_mul(width), devices_per_node: width },
        global_batch_size: batch.with_context(|| missing("the global batch size", "--global-batch-size"))?,
        switches,
    })
}

/// Adds what the script knows and captures do not record: further sizes, and the values of flags.
fn inform(evidence: &mut Evidence, script: &Script) {
    let (sizes, flags) = (script.model(), script.switches());
    for workload in evidence.profiled.iter_mut().chain(evidence.runs.iter_mut().map(|run| &mut run.workload))
    {
        let valued = flags.iter().filter(|(_, value)| !value.is_empty());
        let all = valued.chain(
            workload
                .switches
                .iter()
                .filter(|(name, value)| !value.is_empty() || flags.value(name).is_none_or(str::is_empty)),
        );
        workload.switches = all.map(|(name, value)| format!("{name}={value}")).collect::<Switches>();
        workload.model = workload.model.or(&sizes);
    }
    if evidence.runs.is_empty()
        && evidence.profile.sets.is_empty()
        && script.dialect() != Some(Dialect::Megatron)
    {
        evidence.hardware = Hardware::Typical(DeviceKind::Npu);
    }
}

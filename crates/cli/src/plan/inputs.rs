//! Reading the files that a request names, into the plain data that the planner takes.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use profile_agent_core::capture::find_captures;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::profile::{self, Loaded};
use profile_agent_formats::{runs, tinker};
use profile_agent_planner::cost::{Estimate, Refusal};
use profile_agent_planner::{JobOrigin, Note, Planner, Problem, ScriptJob, Sources, Sweep};
use profile_agent_script::{Dialect, Script};

use super::model::add_model;
use super::operators::OperatorFile;
use super::request::Request;

pub struct Gathered {
    pub problem: Problem,
    /// The one that the request names, or else the one that a Tinker profile does.
    pub script: Option<Script>,
}

/// `captures` stand for those in the request's folders.
pub fn gather(request: &Request, captures: &Loaded) -> Result<Gathered> {
    let (sources, script) = read_sources(request, captures)?;
    Ok(Gathered { problem: Problem::new(&sources)?, script })
}

/// [`gather`] for a request that may sweep. The problem is then that of the sweep's answer.
pub fn gather_swept(
    request: &Request,
    choose: impl Fn(&Planner) -> Result<Estimate, Refusal>,
) -> Result<(Gathered, Option<Sweep>)> {
    let (nodes, seq_lengths) = request.sizes()?;
    let captures = load_captures(&request.profiles)?;
    let (mut sources, script) = read_files(request, &captures)?;
    let sweep =
        request.is_sweep()?.then(|| Sweep::run(&mut sources, &nodes, &seq_lengths, choose)).transpose()?;
    Ok((Gathered { problem: Problem::new(&sources)?, script }, sweep))
}

pub fn read_sources<'a>(request: &Request, captures: &'a Loaded) -> Result<(Sources<'a>, Option<Script>)> {
    ensure!(
        !request.is_sweep()?,
        "runs are chosen for one job, so --nodes and --seq-length take one value here; `search` sweeps over several"
    );
    read_files(request, captures)
}

fn read_files<'a>(request: &Request, captures: &'a Loaded) -> Result<(Sources<'a>, Option<Script>)> {
    let mut sources = Sources {
        captures: &captures.runs,
        stated: request.stated()?,
        notes: captures.warnings.iter().cloned().map(Note::Reading).collect(),
        ..Sources::default()
    };
    let read_script = |path| Script::read_with(path, request.inputs.clone().into());
    let mut script = request.script.as_deref().map(read_script).transpose()?;
    for path in &request.profiles {
        if is_tinker(path) {
            ensure!(
                captures.runs.is_empty() && sources.tinker_profile.is_none(),
                "{} is a Tinker profile, which cannot be merged with other profiles",
                path.display()
            );
            let folder = tinker::read_folder(path)?;
            sources.tinker_profile = Some(folder.profile);
            script = script.or_else(|| profiled_script(folder.script.as_deref()?, &mut sources.notes));
        } else if tinker::has_links(path) {
            sources.links = tinker::read_links(path)?.or(sources.links);
        }
    }
    if let Some(unread) = script.as_ref().and_then(Script::unread_settings) {
        let has_other_source =
            !request.profiles.is_empty() || request.model.is_some() || request.runs.is_some();
        ensure!(has_other_source, unread);
        sources.notes.push(Note::Reading(unread));
    }
    if let Some(script) = &script {
        sources.notes.extend(request.inputs.overridden(script).into_iter().map(Note::Reading));
        sources.script = Some(script_job(script));
    }
    if let Some(path) = &request.model {
        add_model(&mut sources, path, request.seq_length.is_some())?;
    }
    if let Some(path) = &request.runs {
        sources.table = runs::read_runs(path)?;
    }
    if let Some(path) = &request.db {
        sources.operators = Some(Box::new(OperatorFile::open(path, request.db_device.clone())?));
    }
    Ok((sources, script))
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
    if captures.is_empty() {
        return Ok(Loaded { runs: Vec::new(), warnings: Vec::new() });
    }
    Ok(profile::load(&captures)?)
}

fn is_tinker(path: &Path) -> bool {
    path.join(tinker::BLOCKS_FILE).exists()
}

fn is_partial_tinker(folder: &Path) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    entries.any(|entry| {
        ["model_info", "VERSION"].iter().any(|name| entry.file_name().to_string_lossy().starts_with(name))
    })
}

/// The script that Tinker profiled, which may well have moved since.
fn profiled_script(path: &Path, notes: &mut Vec<Note>) -> Option<Script> {
    let read = Script::read(path).inspect_err(|error| {
        notes.push(Note::Reading(format!("going on without the script that the profile names: {error:#}")));
    });
    read.ok()
}

pub fn script_job(script: &Script) -> ScriptJob {
    ScriptJob {
        origin: JobOrigin::Script,
        exported: script.exported_values(),
        name: script.path().file_stem().map(|stem| stem.to_string_lossy().into_owned()),
        model: script.model(),
        arguments: script.arguments(),
        nodes: script.nodes(),
        devices_per_node: script.devices_per_node(),
        global_batch_size: script.global_batch_size(),
        layout: script.layout().map_err(|cause| format!("{cause:#}")),
        device_kind: script.dialect().map(|dialect| match dialect {
            Dialect::Mindspeed => DeviceKind::Npu,
            _ => DeviceKind::Gpu,
        }),
        least_tp_to_cut_vocabulary: [1, 2].into_iter().find(|tp| script.can_cut_vocabulary(*tp)),
    }
}

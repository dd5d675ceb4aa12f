//! Tinker's way of profiling: every shape, with a growing micro-batch until memory runs out.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use profile_agent_core::io::{DATA_MODE, write_whole};
use profile_agent_core::job::{Layout, Workload};
use profile_agent_formats::tinker::{self, ModelLabel};
use profile_agent_planner::cost::Links;
use profile_agent_planner::search::Allowed;
use profile_agent_planner::search::cut_down::tinker_run;
use profile_agent_script::Script;

use super::outcome::captured;
use super::progress::{Event, report};
use super::record::TrialRecord;
use super::runner::TrialRunner;
use super::settings::TrialSettings;
use super::store::Store;
use crate::launch::bandwidth;

pub struct Sweep {
    pub tp: Allowed,
    pub sp: Allowed,
    pub max_mbs: u32,
    pub max_devices: u32,
    /// A shape stops growing past this, where the device has no limit of its own.
    pub limit_bytes: f64,
    pub label: ModelLabel,
}

/// Fills `folder` as a Tinker profile. Its trials stay inside it, so that a second start goes on.
pub fn profile(
    script: &Script,
    job: &Workload,
    sweep: &Sweep,
    settings: &TrialSettings,
    folder: &Path,
) -> Result<()> {
    let shapes = sweep.shapes(job);
    ensure!(
        !shapes.is_empty(),
        "no tp, sp and ep within these bounds is legal on {} devices",
        sweep.max_devices
    );
    settings.require_reach(script)?;
    let mut runner = TrialRunner::open(script, settings, job, folder)?;
    for shape in shapes {
        let sizes = std::iter::successors(Some(1u32), |size| size.checked_mul(2));
        for mbs in sizes.take_while(|size| *size <= sweep.max_mbs) {
            let run = tinker_run(job, Layout { mbs, ..shape.clone() }, sweep.max_devices)?;
            let record = match runner.find(&run) {
                Some(done) => Some(done),
                None => {
                    let mut record =
                        TrialRecord::new(&runner.records, &run, "one of Tinker's configurations");
                    record.stands_for = Some(run.layout.clone());
                    let trial =
                        settings.script(script, job, &run, &Store::place(runner.folder(), &record))?;
                    runner.run(record, trial, Duration::MAX)?
                }
            };
            if !record.is_some_and(|record| record.fits(sweep.limit_bytes)) {
                break;
            }
        }
    }
    let place = |record: &TrialRecord| Store::place(runner.folder(), record);
    let runs: Vec<_> =
        runner.records.iter().filter(|r| r.is_evidence()).filter_map(|r| captured(&place(r))).collect();
    let has_layout: Vec<_> = runs.into_iter().filter(|run| run.layout().known_mbs().is_some()).collect();
    let label = ModelLabel {
        num_layers: job.model.num_layers,
        script: Some(std::path::absolute(script.path())?),
        ..sweep.label.clone()
    };
    let export = tinker::export(&has_layout, &links(folder, sweep.max_devices), &label)?;
    export.warnings.iter().for_each(|warning| report(Event::Remark(warning)));
    for (name, content) in &export.files {
        write_whole(&folder.join(name), content.as_bytes(), DATA_MODE)?;
    }
    Ok(())
}

impl Sweep {
    fn shapes(&self, job: &Workload) -> Vec<Layout> {
        let powers =
            || std::iter::successors(Some(1u32), |n| n.checked_mul(2)).take_while(|n| *n <= self.max_devices);
        let mut shapes = Vec::new();
        for (tp, ep) in powers().flat_map(|tp| powers().map(move |ep| (tp, ep))) {
            let allowed =
                [false, true].into_iter().filter(|sp| self.tp.contains(tp) && self.sp.contains(*sp));
            shapes.extend(allowed.map(|sp| Layout { tp, sp, ep, ..Layout::default() }));
        }
        shapes.retain(|shape| {
            shape.tp.saturating_mul(shape.ep) <= self.max_devices
                && tinker_run(job, shape.clone(), self.max_devices).is_ok()
        });
        shapes
    }
}

/// The links that the folder or its parent has, as with Tinker, and else those of this node.
fn links(folder: &Path, devices: u32) -> Links {
    let known = [Some(folder), folder.parent()].into_iter().flatten().find(|place| tinker::has_links(place));
    let measured = || -> Result<PathBuf> {
        ensure!(devices > 1, "that takes two devices");
        report(Event::MeasuringLinks);
        let python = Path::new("python3");
        let request = bandwidth::Request {
            folder,
            launcher: &[],
            python,
            backend: "auto",
            max_bytes: None,
            crowding_seconds: 0,
        };
        bandwidth::measure(&request)?.write(folder)?;
        Ok(folder.to_owned())
    };
    let place = known.map_or_else(measured, |place| Ok(place.to_owned()));
    place.and_then(|place| Ok(tinker::read_links(&place)?)).unwrap_or_else(|cause| {
        report(Event::Trouble(&cause.context("the links were not measured")));
        Links::default()
    })
}

//! What a tune ends with: the best script, and its trials beside what was predicted of them.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Estimate;
use profile_agent_planner::cost::Ground;
use profile_agent_planner::search::Space;
use profile_agent_planner::{Gain, GainBasis, PricedLayout};
use profile_agent_report::html;
use profile_agent_report::plan::{self, ReportedTrial, TrialResult, nothing_fits};
use profile_agent_script::{Dialect, Rewrite, Script};
use serde::Serialize;

use super::answers::{Answers, BEST_SCRIPT, DOCUMENT};
use super::policy::Findings;
use super::progress::{Event, report};
use super::record::{Outcome, TrialRecord};
use super::store::write_json;
use super::verdict::{Source, Verdict, choices};
use crate::output::{self, printable};
use crate::screen::Check;

/// The layouts that the report lists.
const REPORTED: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// No further run is worth its cost.
    Settled,
    Runs,
    Minutes,
    Failures,
}

/// A campaign that has made its last trial.
pub struct Finished<'a> {
    pub script: &'a Script,
    pub dialect: Option<Dialect>,
    pub space: &'a Space,
    pub findings: Findings,
    pub trials: Vec<TrialRecord>,
    pub rehearsals: Vec<Check>,
    /// The layouts that cannot be run.
    pub avoided: Vec<Layout>,
    pub stopped: Stop,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Summary {
    /// `None` when nothing fits.
    best: Option<PricedLayout>,
    script: Option<PathBuf>,
    #[serde(flatten)]
    verdict: Verdict,
    /// The layout that the user's script has.
    original: Option<PricedLayout>,
    stopped: Stop,
    memory_limit_mib: f64,
    trials: Vec<TrialRecord>,
    /// The rehearsals and the solo runs.
    rehearsals: Vec<Check>,
    notes: Vec<String>,
    #[serde(skip)]
    nothing_fits: String,
}

impl Finished<'_> {
    /// Chooses the answer, and writes it into the output folder.
    pub fn conclude(self, folder: &Path) -> Result<Summary> {
        let planner = &self.findings.planner;
        let problem = &planner.problem;
        let advice = planner.next(self.space, &self.avoided)?;
        let chosen = self.first_writable(choices(&self.findings, &advice, &self.trials)?)?;

        let mut answers = Answers::open(folder, self.script.path())?;
        let mut notes: Vec<String> = problem.notes.iter().map(ToString::to_string).collect();
        let best = chosen.as_ref().map(|(estimate, _)| estimate);
        notes.extend(planner.remarks(self.space, best)?.iter().map(ToString::to_string));
        let [path, page, document] = [BEST_SCRIPT, html::FILE_NAME, DOCUMENT].map(|name| {
            let place = answers.place(name);
            if !place.ends_with(name) {
                notes.push(format!("{name} is your own file and stays; tune's is {}", place.display()));
            }
            place
        });
        match &chosen {
            Some((_, script)) => {
                self.script.write(script, &path)?;
                answers.claim(&path)?;
                notes.extend(script.notes.iter().map(|note| format!("{BEST_SCRIPT}: {note}")));
            }
            None if path.exists() => notes.push(format!("{} is from an earlier start", path.display())),
            None => {}
        }
        let verdict = best.map(|best| Verdict::new(&self.findings, &self.trials, best)).unwrap_or_default();
        html::save(&page, &self.page(best, &verdict)?)?;
        answers.claim(&page)?;

        notes.iter().for_each(|note| report(Event::Remark(note)));
        let baseline = planner.baseline();
        let mut priced = best.map(|best| baseline.priced(best));
        priced.iter_mut().for_each(|priced| adopt_gain(priced, &verdict));
        let summary = Summary {
            best: priced,
            script: best.map(|_| path),
            verdict,
            original: baseline.own().map(|own| baseline.priced(own)),
            stopped: self.stopped,
            memory_limit_mib: problem.limit_bytes / MIB,
            nothing_fits: nothing_fits(
                advice.closest.as_ref().or(advice.candidates.first()),
                problem.limit_bytes,
            ),
            trials: self.trials,
            rehearsals: self.rehearsals,
            notes: [self.notes, notes].concat(),
        };
        write_json(&document, &summary)?;
        answers.claim(&document)?;
        Ok(summary)
    }

    /// The first of the layouts that the script can be given, with that script. If it can be given none,
    /// the error is that of the best.
    fn first_writable(&self, choices: Vec<Estimate>) -> Result<Option<(Estimate, Rewrite)>> {
        let mut refusal = None;
        for estimate in choices {
            match self.script.for_training(
                &self.findings.planner.problem.workload,
                &estimate.layout,
                self.dialect,
            ) {
                Ok(script) => return Ok(Some((estimate, script))),
                Err(cause) => refusal = refusal.or(Some(cause)),
            }
        }
        refusal.map_or(Ok(None), Err)
    }

    fn page(&self, best: Option<&Estimate>, verdict: &Verdict) -> Result<String> {
        let planner = &self.findings.planner;
        let results = planner.search(self.space, REPORTED)?.results;
        let trials: Vec<ReportedTrial> = self.trials.iter().map(reported).collect();
        let tried: Vec<Layout> = trials.iter().map(|trial| trial.layout.clone()).collect();
        let mut overview = planner.overview(self.space, &results, best.map(|best| &best.layout), &tried)?;
        // The chosen layout comes first.
        if let Some(chosen) = overview.shown.first_mut().filter(|_| best.is_some()) {
            adopt_gain(&mut chosen.priced, verdict);
        }
        plan::page(&overview, &trials)
    }
}

/// Repeated runs that allow for a slowed one know the gain better than the cost model does.
fn adopt_gain(best: &mut PricedLayout, verdict: &Verdict) {
    let measured = verdict.gain.filter(|gain| gain.basis == Source::Measured);
    if let Some((comparison, gain)) = best.comparison.as_mut().zip(measured) {
        let (ratio, interval) = (gain.speed.likeliest, Some(gain.speed.interval));
        comparison.gain = Some(Gain { ratio, interval, basis: GainBasis::Measured });
    }
}

impl Summary {
    fn row(&self, trial: &TrialRecord) -> [String; 7] {
        let time = |ms: Option<f64>| ms.map_or("-".to_owned(), |ms| format_ns(ms * NS_PER_MS));
        let size = |mib: Option<f64>| mib.map_or("-".to_owned(), |mib| format_bytes(mib * MIB));
        let (time_ms, memory_mib, result) = match trial.outcome {
            Some(Outcome::Measured { time_ms, memory_mib, .. }) => {
                let fits = trial.fits(self.memory_limit_mib * MIB);
                (Some(time_ms), memory_mib, if fits { "ran" } else { "over the limit" })
            }
            Some(Outcome::OutOfMemory { .. }) => (None, None, "out of memory"),
            _ => (None, None, "failed"),
        };
        let cut = if trial.stands_for.is_some() { ", cut down" } else { "" };
        [
            trial.number.to_string(),
            trial.layout.flags(),
            format!("{result}{cut}"),
            time(trial.predicted_time_ms),
            time(time_ms),
            size(trial.predicted_memory_mib),
            size(memory_mib),
        ]
    }
}

fn reported(trial: &TrialRecord) -> ReportedTrial {
    ReportedTrial {
        layout: trial.whole_layout().clone(),
        cut_down: trial.stands_for.is_some(),
        reason: trial.reason.clone(),
        predicted_time_ms: trial.predicted_time_ms,
        predicted_memory_mib: trial.predicted_memory_mib,
        result: match trial.outcome.clone() {
            Some(Outcome::Measured { time_ms, memory_mib, .. }) => {
                TrialResult::Measured { time_ms, memory_mib }
            }
            Some(Outcome::Failed { cause }) => TrialResult::Failed { cause },
            _ => TrialResult::OutOfMemory,
        },
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header =
            ["trial", "layout", "result", "step predicted", "measured", "peak predicted", "measured"];
        let mut table = output::table(&header, 3);
        table.add_rows(self.trials.iter().map(|trial| self.row(trial)));
        if !self.trials.is_empty() {
            writeln!(out, "{table}\n")?;
        }
        writeln!(
            out,
            "{}",
            match self.stopped {
                Stop::Settled => "No further run is worth its cost.",
                Stop::Runs
                    if self.trials.is_empty()
                        && self.rehearsals.iter().all(|check| check.kind != Ground::Solo) =>
                    "No device was used; with some at hand, a larger --budget measures the best layouts.",
                Stop::Runs => "The runs are spent; the same command with a larger --budget goes on.",
                Stop::Failures => "Several trials in a row failed; the same command goes on with others.",
                Stop::Minutes => "The time is spent; the same command with more --minutes goes on.",
            }
        )?;
        let (Some(best), Some(script)) = (&self.best, &self.script) else {
            return write!(out, "{}", self.nothing_fits);
        };
        writeln!(out, "Best: {}", best.layout.flags())?;
        writeln!(
            out,
            "{} a step and {} of {}, {}.",
            format_ns(best.time_ms * NS_PER_MS),
            format_bytes(best.needed_mib * MIB),
            format_bytes(self.memory_limit_mib * MIB),
            match (best.rests_on.time, best.rests_on.memory) {
                _ if self.verdict.confirmed => "confirmed by a run",
                (Ground::Solo, _) => "from a solo run, and not confirmed on the cluster",
                (_, Ground::Rehearsal) => "of which the memory is rehearsed and the time predicted",
                _ => "predicted and not confirmed by a run",
            }
        )?;
        write!(out, "{}", self.verdict)?;
        writeln!(out, "{}", plan::rates_and_changes(best))?;
        write!(out, "Script: {}", printable(&script.to_string_lossy()))
    }
}

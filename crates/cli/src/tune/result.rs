//! What a tune ends with: the best script, and its trials beside what was predicted of them.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Estimate;
use profile_agent_planner::{Planner, PricedLayout};
use profile_agent_report::html;
use profile_agent_report::plan::{self, ReportedTrial, TrialResult, nothing_fits};
use profile_agent_script::Rewrite;
use serde::Serialize;

use super::answers::{Answers, BEST_SCRIPT, DOCUMENT};
use super::campaign::Campaign;
use super::outcome::Outcome;
use super::store::{Record, write_json};
use crate::output::{self, printable};

/// The layouts that are tried, best first, when the script cannot be given one.
const FALLBACKS: usize = 50;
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

#[derive(Serialize)]
pub struct Summary {
    /// `None` when nothing fits.
    best: Option<PricedLayout>,
    script: Option<PathBuf>,
    /// The best layout ran at full size, within the limit.
    confirmed: bool,
    /// The layout that the user's script has.
    original: Option<PricedLayout>,
    stopped: Stop,
    memory_limit_mib: f64,
    trials: Vec<Record>,
    notes: Vec<String>,
    #[serde(skip)]
    verdict: String,
}

impl Summary {
    /// Chooses the answer, and writes it into the output folder.
    pub(super) fn conclude(
        campaign: &Campaign,
        planner: &Planner,
        trials: Vec<Record>,
        avoided: Vec<Layout>,
        stopped: Stop,
    ) -> Result<Self> {
        let problem = &planner.problem;
        let advice = planner.next(&campaign.course.space, &avoided)?;
        let is_ruled_out = |estimate: &Estimate| {
            let mut own =
                trials.iter().filter(|trial| trial.layout == estimate.layout && trial.stands_for.is_none());
            own.any(|trial| !trial.fits(problem.limit_bytes))
        };
        let fitting = advice.candidates.iter().filter(|estimate| estimate.fits(problem.limit_bytes));
        let choices = advice.best_measured.iter().chain(&advice.best).chain(fitting);
        let write = |estimate: &Estimate| {
            campaign.script.for_training(&problem.workload, &estimate.layout, campaign.setup.dialect)
        };
        let mut choices = choices.filter(|estimate| !is_ruled_out(estimate)).take(FALLBACKS).peekable();
        let first = choices.peek().copied();
        let chosen: Option<(&Estimate, Rewrite)> = match choices.find_map(|e| Some((e, write(e).ok()?))) {
            Some(chosen) => Some(chosen),
            None => first.map(|first| write(first).map(|script| (first, script))).transpose()?,
        };

        let mut answers = Answers::open(campaign.folder)?;
        let mut notes: Vec<String> = problem.notes.iter().map(ToString::to_string).collect();
        let [path, page, document] = [BEST_SCRIPT, html::FILE_NAME, DOCUMENT].map(|name| {
            let place = answers.place(name);
            if !place.ends_with(name) {
                notes.push(format!("{name} is your own file and stays; tune's is {}", place.display()));
            }
            place
        });
        match &chosen {
            Some((_, script)) => {
                campaign.script.write(script, &path)?;
                answers.claim(&path)?;
                notes.extend(script.notes.iter().map(|note| format!("{BEST_SCRIPT}: {note}")));
            }
            None if path.exists() => notes.push(format!("{} is from an earlier start", path.display())),
            None => {}
        }
        let entry = |estimate: &Estimate| planner.priced(estimate);
        let best = chosen.as_ref().map(|(estimate, _)| *estimate);
        let results = planner.search(&campaign.course.space, REPORTED)?.results;
        let reported: Vec<_> = trials.iter().map(reported).collect();
        let tried: Vec<_> = reported.iter().map(|trial| trial.layout.clone()).collect();
        let overview =
            planner.overview(&campaign.course.space, &results, best.map(|best| &best.layout), &tried)?;
        html::save(&page, &plan::page(&overview, &reported)?)?;
        answers.claim(&page)?;
        let summary = Self {
            best: best.map(entry),
            script: best.map(|_| path),
            confirmed: best.is_some() && best == advice.best_measured.as_ref(),
            original: planner.own_layout().ok().as_ref().map(entry),
            stopped,
            memory_limit_mib: problem.limit_bytes / MIB,
            verdict: nothing_fits(advice.closest.as_ref().or(advice.candidates.first()), problem.limit_bytes),
            trials,
            notes,
        };
        write_json(&document, &summary)?;
        answers.claim(&document)?;
        summary.notes.iter().for_each(|note| output::note(printable(note)));
        Ok(summary)
    }

    fn row(&self, trial: &Record) -> [String; 7] {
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

    fn comparison(&self, best: &PricedLayout) -> Option<String> {
        let original = self.original.as_ref()?;
        let ran =
            self.trials.iter().any(|trial| trial.stands_for.is_none() && trial.layout == original.layout);
        let basis = if ran { "measured" } else { "predicted" };
        Some(match original.fits {
            _ if original.layout == best.layout => "That is the script's own layout.".to_owned(),
            true => format!(
                "That is {:.2} times the {basis} speed of the script's own layout.",
                original.time_ms / best.time_ms
            ),
            false => format!("The script's own layout does not fit, as {basis}."),
        })
    }
}

fn reported(trial: &Record) -> ReportedTrial {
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
                Stop::Runs => "The runs are spent; the same command with a larger --budget goes on.",
                Stop::Failures => "Several trials in a row failed; the same command goes on with others.",
                Stop::Minutes => "The time is spent; the same command with more --minutes goes on.",
            }
        )?;
        let (Some(best), Some(script)) = (&self.best, &self.script) else {
            return write!(out, "{}", self.verdict);
        };
        writeln!(out, "Best: {}", best.layout.flags())?;
        writeln!(
            out,
            "{} a step and {} of {}, {}.",
            format_ns(best.time_ms * NS_PER_MS),
            format_bytes(best.memory_mib * MIB),
            format_bytes(self.memory_limit_mib * MIB),
            if self.confirmed { "confirmed by a run" } else { "predicted and not confirmed by a run" }
        )?;
        self.comparison(best).into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
        write!(out, "Script: {}", printable(&script.to_string_lossy()))
    }
}

//! The layout that a tune returns, and how it stands to the script's own and to the others.

use std::cmp::Reverse;
use std::fmt;

use anyhow::Result;
use profile_agent_core::job::Layout;
use profile_agent_planner::cost::{Estimate, Ground};
use profile_agent_planner::search::Advice;
use serde::Serialize;

use super::contest::predicted_speed;
use super::policy::{Findings, is_ruled_out};
use super::ranking::Ratio;
use super::record::TrialRecord;

/// The layouts that are tried, best first, when the script cannot be given one.
const FALLBACKS: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// Both layouts were timed at full size.
    Measured,
    Predicted,
}

/// The returned layout's speed, as a multiple of that of the script's own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Gain {
    #[serde(flatten)]
    pub speed: Ratio,
    pub basis: Source,
}

/// A timed layout that cannot be told from the returned one.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Tie {
    #[serde(flatten)]
    pub layout: Layout,
    /// As a multiple of the returned layout's.
    #[serde(flatten)]
    pub speed: Ratio,
}

/// How the script's own layout stands to the returned one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum OwnLayout {
    /// It is none that the job can have, or nothing is returned.
    #[default]
    Unknown,
    Returned,
    Compared,
    TooLarge(Source),
    RehearsedTooLarge,
    Refused,
    Failed,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Verdict {
    /// The returned layout ran at full size, within the limit.
    pub confirmed: bool,
    /// `None` where the script's own layout is returned, or does not run.
    pub gain: Option<Gain>,
    pub ties: Vec<Tie>,
    #[serde(skip)]
    own: OwnLayout,
}

/// The layouts that may be returned, best first: those that were timed, and then those that should fit.
pub fn choices(findings: &Findings, advice: &Advice, records: &[TrialRecord]) -> Result<Vec<Estimate>> {
    let limit_bytes = findings.planner.problem.limit_bytes;
    let mut choices = Vec::new();
    for contender in findings.contest.preferred() {
        choices.push(findings.planner.estimate(&contender.layout)?);
    }
    let fitting = advice.candidates.iter().filter(|estimate| estimate.fits(limit_bytes));
    let predicted = advice.best.iter().chain(fitting);
    let allowed = predicted.filter(|estimate| !is_ruled_out(records, &estimate.layout, limit_bytes));
    let mut allowed: Vec<&Estimate> = allowed.collect();
    // What is known goes before what is only predicted to be faster.
    let known = |estimate: &&Estimate| (estimate.rests_on.time == Ground::Solo, estimate.is_rehearsed);
    allowed.sort_by_key(|estimate| Reverse(known(estimate)));
    choices.extend(allowed.into_iter().take(FALLBACKS).cloned());
    Ok(choices)
}

impl Verdict {
    pub fn new(Findings { planner, contest }: &Findings, records: &[TrialRecord], best: &Estimate) -> Self {
        let timed = contest.timed(&best.layout);
        let mut verdict = Self { confirmed: timed.is_some(), ..Self::default() };
        if let Some(winner) = timed {
            for other in contest.ties(winner) {
                verdict.ties.push(Tie { layout: other.layout.clone(), speed: other.speed_over(winner) });
            }
        }
        let Ok(mut own) = planner.own_layout() else { return verdict };
        own.layout = planner.problem.workload.usual_form(&own.layout);
        let limit_bytes = planner.problem.limit_bytes;
        let own_timed = contest.timed(&own.layout);
        let has_failed = records.iter().any(|record| record.ran_whole(&own.layout) && record.has_failed());
        verdict.own = if own.layout == best.layout {
            OwnLayout::Returned
        } else if is_ruled_out(records, &own.layout, limit_bytes) {
            OwnLayout::TooLarge(Source::Measured)
        } else if planner.problem.evidence.refusals.refused.contains(&own.layout) {
            OwnLayout::Refused
        } else if !own.fits(limit_bytes) && own.is_rehearsed {
            OwnLayout::RehearsedTooLarge
        } else if !own.fits(limit_bytes) {
            OwnLayout::TooLarge(Source::Predicted)
        } else if has_failed && own_timed.is_none() {
            OwnLayout::Failed
        } else {
            verdict.gain = Some(match timed.zip(own_timed) {
                Some((best, own)) => Gain { speed: best.speed_over(own), basis: Source::Measured },
                None => Gain { speed: predicted_speed(planner, best, &own), basis: Source::Predicted },
            });
            OwnLayout::Compared
        };
        verdict
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Measured => "measured",
            Self::Predicted => "predicted",
        })
    }
}

/// Whole lines.
impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interval =
            |speed: Ratio| format!("90% interval {:.2} to {:.2}", speed.interval[0], speed.interval[1]);
        match self.own {
            OwnLayout::Unknown | OwnLayout::Compared => {}
            OwnLayout::Returned if self.ties.is_empty() => writeln!(out, "That is the script's own layout.")?,
            OwnLayout::Returned => writeln!(out, "That is the script's own layout, which is kept in a tie.")?,
            OwnLayout::TooLarge(basis) => writeln!(out, "The script's own layout does not fit, as {basis}.")?,
            OwnLayout::RehearsedTooLarge => {
                writeln!(out, "The script's own layout does not fit, as rehearsed.")?
            }
            OwnLayout::Refused => writeln!(out, "The script's own layout does not start, as rehearsed.")?,
            OwnLayout::Failed => writeln!(out, "The script's own layout failed in its trial.")?,
        }
        if let Some(Gain { speed, basis }) = self.gain {
            let ratio = speed.likeliest;
            writeln!(
                out,
                "That is {ratio:.2} times the {basis} speed of the script's own layout ({}).",
                interval(speed)
            )?;
            if basis == Source::Predicted && speed.interval[0] <= 1.0 {
                writeln!(out, "So it may be no faster: only runs of both at full size can tell.")?;
            }
        }
        for Tie { layout, speed } in &self.ties {
            let ratio = speed.likeliest;
            writeln!(
                out,
                "It ties with {}, which has {ratio:.2} times its speed ({}).",
                layout.flags(),
                interval(*speed)
            )?;
        }
        Ok(())
    }
}

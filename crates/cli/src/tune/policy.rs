//! What the trials so far have shown, and which to run next.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use profile_agent_core::job::{Cluster, Dimension, Layout};
use profile_agent_core::profile::Loaded;
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_formats::mindspeed;
use profile_agent_planner::cost::{Basis, Estimate, Ground};
use profile_agent_planner::search::Space;
use profile_agent_planner::search::cut_down::{SmallRun, mindspeed_runs};
use profile_agent_planner::{Planner, Problem};

use super::contest::{Contest, predicted_speed};
use super::outcome::captured;
use super::ranking::{Contender, Ranking};
use super::record::{Outcome, TrialRecord};
use super::store::Store;
use crate::plan::{self, Request};
use crate::screen::Checks;

/// New layouts go first until this many are timed: the cost model's first choices are its least informed.
const FIRST_LAYOUTS: usize = 3;
/// The runs that a layout needs to be judged: its own, and a second of whichever then seems slower.
const RUNS_TO_JUDGE: usize = 2;
/// The planner's own intervals allow for a prediction that is off by this share.
const USUAL_MISS: f64 = 0.1;
const OWN_LAYOUT: &str = "the script's own layout";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Method {
    /// Each run is chosen for what it will teach.
    #[default]
    Adaptive,
    /// MindSpeed's fixed list of up to eight cut-down runs, under its folder names.
    Mindspeed,
    /// One rank of each stage at full size, on one device each; then one trial, if the whole cluster is at hand.
    Solo,
}

pub struct TrialPolicy {
    pub request: Request,
    /// The captures that the request names.
    pub given: Loaded,
    pub space: Space,
    /// The devices at hand.
    pub room: Cluster,
    pub method: Method,
    /// Measure the script's own layout first.
    pub baseline: bool,
    /// The rehearsals and solo runs so far.
    pub checks: Checks,
}

/// What is known after some trials.
pub struct Findings {
    pub planner: Planner,
    pub contest: Contest,
}

pub struct Proposed {
    pub run: SmallRun,
    pub record: TrialRecord,
}

/// One choice of the next trial.
struct Choice<'a> {
    policy: &'a TrialPolicy,
    planner: &'a Planner,
    contest: &'a Contest,
    records: &'a [TrialRecord],
    /// Layouts that cannot be run.
    avoided: &'a [Layout],
    runs_left: usize,
}

impl TrialPolicy {
    /// What the trials of an output folder show.
    pub fn learn(&self, folder: &Path, records: &[TrialRecord]) -> Result<Findings> {
        self.learn_with(folder, records, &self.checks)
    }

    /// [`Self::learn`], with other checks than its own.
    pub(super) fn learn_with(
        &self,
        folder: &Path,
        records: &[TrialRecord],
        checks: &Checks,
    ) -> Result<Findings> {
        let mut timings = self.given_timings()?;
        for record in records.iter().filter(|record| record.stands_for.is_none()) {
            if let Some(time_ms) = record.time_ms() {
                timings.entry(record.layout.clone()).or_default().push(time_ms);
            }
        }
        let ranking = Ranking::new(timings);
        // A slowed run would mislead the cost model about every layout that resembles its own.
        let is_slowed = |record: &&TrialRecord| {
            record.stands_for.is_none()
                && record.time_ms().is_some_and(|ms| ranking.is_slowed(&record.layout, ms))
        };
        let trusted: Vec<&TrialRecord> = records.iter().filter(|record| !is_slowed(record)).collect();
        let planner = self.planner(folder, &trusted, checks)?;

        let limit_bytes = planner.problem.limit_bytes;
        let may_win = |layout: &Layout| {
            self.space.contains(layout)
                && planner.check(layout).is_ok()
                && planner.estimate(layout).is_ok_and(|estimate| estimate.fits(limit_bytes))
                && !is_ruled_out(records, layout, limit_bytes)
        };
        let own = planner.own_layout().ok().map(|own| planner.problem.workload.usual_form(&own.layout));
        Ok(Findings { contest: Contest::new(ranking, own, may_win), planner })
    }

    /// The step times of this very job in the captures and tables that the user gave.
    fn given_timings(&self) -> Result<BTreeMap<Layout, Vec<f64>>> {
        let mut timings: BTreeMap<Layout, Vec<f64>> = BTreeMap::new();
        if self.given.runs.is_empty() && self.request.runs.is_none() {
            return Ok(timings);
        }
        let planner = self.planner(Path::new(""), &[], &Checks::default())?;
        let Problem { workload, evidence, .. } = &planner.problem;
        for run in &evidence.runs {
            let whole = SmallRun { job: workload.clone(), layout: run.layout.clone() };
            let confidence = planner.estimate(&run.layout).ok().and_then(|estimate| estimate.confidence);
            let is_of_job = whole.is_like(&run.workload, &run.layout)
                && confidence.is_some_and(|confidence| confidence.basis == Basis::Measured);
            if let Some(step_ns) = run.step_ns.filter(|_| is_of_job) {
                timings.entry(workload.usual_form(&run.layout)).or_default().push(step_ns / NS_PER_MS);
            }
        }
        Ok(timings)
    }

    fn planner(&self, folder: &Path, records: &[&TrialRecord], checks: &Checks) -> Result<Planner> {
        let mut captures = Loaded { runs: self.given.runs.clone(), warnings: self.given.warnings.clone() };
        let mut request = self.request.clone();
        let mut capacity = None;
        for record in records {
            match record.outcome {
                Some(Outcome::Measured { .. }) => {
                    captures.runs.extend(captured(&Store::place(folder, record)))
                }
                Some(Outcome::OutOfMemory { device_mib }) => capacity = capacity.or(device_mib),
                _ => {}
            }
        }
        if captures.runs.is_empty() {
            request.memory_limit = request.memory_limit.or(capacity.map(|mib| (mib * MIB) as u64));
        }
        let mut problem = plan::gather(&request, &captures)?.problem;
        if captures.runs.len() > self.given.runs.len() {
            let measured = records.iter().filter(|record| record.time_ms().is_some());
            let trials: Vec<Layout> = measured.map(|record| record.layout.clone()).collect();
            problem.adopt_captured_sizes(&trials);
        }
        for record in records.iter().filter(|r| matches!(r.outcome, Some(Outcome::OutOfMemory { .. }))) {
            let workload = match record.stands_for {
                Some(_) => record.job.with_flags_of(&problem.workload),
                None => problem.workload.clone(),
            };
            problem.add_out_of_memory(workload, record.layout.clone());
        }
        checks.teach(&mut problem);
        Ok(Planner::new(problem))
    }

    /// Fails with the cause where a baseline was asked for and cannot be run.
    pub fn require_baseline(&self, planner: &Planner) -> Result<()> {
        if self.baseline {
            planner.problem.cut_down(&planner.own_layout()?.layout, self.room)?;
        }
        Ok(())
    }

    /// `avoided` are layouts that cannot be run, and `runs_left` counts the one that is proposed.
    pub fn propose(
        &self,
        findings: &Findings,
        records: &[TrialRecord],
        avoided: &[Layout],
        runs_left: usize,
    ) -> Result<Option<Proposed>> {
        let Findings { planner, contest } = findings;
        let choice = Choice { policy: self, planner, contest, records, avoided, runs_left };
        if let Some(own) = choice.own().filter(|_| self.baseline) {
            return Ok(Some(own));
        }
        if self.method == Method::Solo {
            return choice.confirming_solo_runs();
        }
        if let Some(listed) = choice.next_on_mindspeeds_list()? {
            return Ok(Some(listed));
        }
        if !choice.has_room_for_new_layout()
            && let Some(trial) = choice.for_verdict()
        {
            return Ok(Some(trial));
        }
        Ok(choice.new_layout()?.or_else(|| choice.for_verdict()))
    }
}

impl Choice<'_> {
    fn is_cut_down(&self) -> bool {
        self.policy.room.devices < self.planner.problem.workload.cluster.devices
    }

    fn is_new(&self, run: &SmallRun) -> bool {
        !self.records.iter().any(|record| record.is_of(run)) && !self.planner.has_run(run)
    }

    /// The first trial of a layout, unless it has had that or cannot be run.
    fn first_trial(&self, layout: &Layout, reason: &str) -> Option<Proposed> {
        let run = self.planner.problem.cut_down(layout, self.policy.room).ok()?;
        let can_run = !self.avoided.contains(layout) && !self.is_rehearsed_in_vain(layout);
        (self.is_new(&run) && can_run).then(|| self.proposed(run, Some(layout), reason))
    }

    /// Whether a rehearsal has shown that a trial would fail.
    fn is_rehearsed_in_vain(&self, layout: &Layout) -> bool {
        let problem = &self.planner.problem;
        let is_over = |estimate: Estimate| estimate.is_rehearsed && !estimate.fits(problem.limit_bytes);
        problem.evidence.refusals.rule_out(&problem.workload.usual_form(layout))
            || self.planner.estimate(layout).is_ok_and(is_over)
    }

    fn own(&self) -> Option<Proposed> {
        self.first_trial(self.contest.own.as_ref()?, OWN_LAYOUT)
    }

    /// The trial of the fastest layout that had a solo run, until one has succeeded.
    fn confirming_solo_runs(&self) -> Result<Option<Proposed>> {
        let is_confirmed =
            |timed: &Contender| self.records.iter().any(|record| record.ran_whole(&timed.layout));
        let needed = 1 + usize::from(self.policy.baseline);
        if self.is_cut_down()
            || self.contest.contenders.iter().filter(|timed| is_confirmed(timed)).count() >= needed
        {
            return Ok(None);
        }
        let mut candidates = self.planner.next(&self.policy.space, self.avoided)?.candidates;
        candidates.retain(|estimate| estimate.fits(self.planner.problem.limit_bytes));
        let best =
            candidates.iter().find(|estimate| estimate.rests_on.time >= Ground::Solo).or(candidates.first());
        Ok(best.and_then(|best| self.first_trial(&best.layout, "it confirms the best of the solo runs")))
    }

    fn next_on_mindspeeds_list(&self) -> Result<Option<Proposed>> {
        let TrialPolicy { method, space, room, .. } = self.policy;
        if *method != Method::Mindspeed {
            return Ok(None);
        }
        let searches_context = space[Dimension::Cp].listed().is_none_or(|sizes| sizes != [1]);
        let runs = mindspeed_runs(&self.planner.problem.workload, *room, searches_context);
        ensure!(
            !runs.is_empty(),
            "none of MindSpeed's runs can be made: each needs more than 2,048 tokens on a device, and a \
             layout that is legal on {} devices",
            room.devices
        );
        Ok(runs.into_iter().find(|run| self.is_new(run)).map(|run| {
            let name = mindspeed::folder_name(&run.job, &run.layout);
            let mut proposed = self.proposed(run, None, "on MindSpeed's list");
            proposed.record.name = name;
            proposed
        }))
    }

    /// Whether the budget holds another layout beside the runs that those already timed need.
    fn has_room_for_new_layout(&self) -> bool {
        let timed = self.contest.contenders.len();
        if timed < 2 || timed < FIRST_LAYOUTS && self.runs_left >= RUNS_TO_JUDGE {
            return true;
        }
        let needed =
            self.contest.pressing_runs() + if self.may_tie_untimed_own() { RUNS_TO_JUDGE } else { 0 };
        needed == 0 || self.runs_left >= needed + RUNS_TO_JUDGE
    }

    /// The script's own layout, where it should fit, has not been tried, and could still be judged. After
    /// a single run, any but a large gain over it would count as a tie.
    fn untimed_own(&self) -> Option<Estimate> {
        let own = self.planner.own_layout().ok()?;
        let may_win = own.fits(self.planner.problem.limit_bytes) && self.policy.space.contains(&own.layout);
        (may_win && self.runs_left >= RUNS_TO_JUDGE && self.own().is_some()).then_some(own)
    }

    fn may_tie_untimed_own(&self) -> bool {
        let leader = self.contest.leader().and_then(|leader| self.planner.estimate(&leader.layout).ok());
        leader
            .zip(self.untimed_own())
            .is_some_and(|(leader, own)| predicted_speed(self.planner, &leader, &own).interval[0] <= 1.0)
    }

    /// A run that makes the choice among the timed layouts surer, or the gain a measured one.
    fn for_verdict(&self) -> Option<Proposed> {
        if self.is_cut_down() || self.contest.leader().is_none() {
            return None;
        }
        let own = || {
            let reason = format!("{OWN_LAYOUT}, which another has to beat");
            self.first_trial(&self.untimed_own()?.layout, &reason)
        };
        let is_own_pressing = self.may_tie_untimed_own() || self.contest.pressing_runs() == 0;
        is_own_pressing.then(own).flatten().or_else(|| self.repeat()).or_else(own)
    }

    fn repeat(&self) -> Option<Proposed> {
        let latest = self.records.last().map(|record| &record.layout);
        let has_failed = |layout: &Layout| self.records.iter().any(|r| r.ran_whole(layout) && r.has_failed());
        let repeat =
            self.contest.next(latest, |layout| !self.avoided.contains(layout) && !has_failed(layout))?;
        let layout = &repeat.contender.layout;
        let run = self.planner.problem.cut_down(layout, self.policy.room).ok()?;
        Some(self.proposed(run, Some(layout), repeat.doubt.reason()))
    }

    /// The planner's choice. The last run of a budget goes to confirming its answer.
    fn new_layout(&self) -> Result<Option<Proposed>> {
        let TrialPolicy { method, space, room, .. } = self.policy;
        let is_calibrated = !self.planner.is_first_answer();
        let (advice, run) = self.planner.next_within(space, *room, self.avoided, |run| self.is_new(run))?;
        let has_answer = advice.best_measured.is_some() || self.is_cut_down() && is_calibrated;
        let best = advice.best.as_ref().filter(|_| !self.is_cut_down());
        let confirmation =
            best.and_then(|best| self.first_trial(&best.layout, "it confirms the best layout"));
        let next = advice.next.as_ref().zip(run).filter(|_| *method == Method::Adaptive);
        Ok(match (next, confirmation) {
            (_, Some(confirmation)) if self.runs_left <= 1 && is_calibrated => Some(confirmation),
            (Some((next, run)), _) if !self.is_rehearsed_in_vain(&next.estimate.layout) => {
                Some(self.proposed(run, Some(&next.estimate.layout), &next.reason))
            }
            (Some(_), Some(confirmation)) => Some(confirmation),
            (None, Some(confirmation)) if !has_answer || *method == Method::Mindspeed => Some(confirmation),
            _ if has_answer => self.runner_up(&advice.candidates),
            // The formulas may be wrong about this device, and only a run can show that.
            _ => self.own().filter(|_| !is_calibrated).or_else(|| {
                self.first_trial(
                    &advice.closest.as_ref()?.layout,
                    "nothing seems to fit, and this needs least memory",
                )
            }),
        })
    }

    /// The planner stops on its model's word. That is not taken before [`FIRST_LAYOUTS`] have put it to the
    /// test, nor for a layout that would win if the model erred as it has on those that ran.
    fn runner_up(&self, candidates: &[Estimate]) -> Option<Proposed> {
        let may_try = self.policy.method == Method::Adaptive && !self.is_cut_down();
        let leader = self.contest.leader().filter(|_| may_try && self.runs_left >= RUNS_TO_JUDGE)?;
        let doubt = match self.largest_miss().filter(|_| self.contest.contenders.len() >= FIRST_LAYOUTS) {
            None => f64::INFINITY,
            Some(miss) if miss > USUAL_MISS => 2.0 * miss,
            Some(_) => return None,
        };
        let may_win = |estimate: &&Estimate| {
            let lag = (estimate.step_ns() / NS_PER_MS / leader.time()).ln();
            lag < doubt && estimate.fits(self.planner.problem.limit_bytes)
        };
        let reason = "it is the next best, and the runs have yet to bear the predictions out";
        candidates.iter().filter(may_win).find_map(|estimate| self.first_trial(&estimate.layout, reason))
    }

    /// By how much a layout's time differed from what was predicted before its first run, as a logarithm.
    fn largest_miss(&self) -> Option<f64> {
        let miss = |timed: &Contender| {
            let first = self.records.iter().find(|record| record.ran_whole(&timed.layout))?;
            Some((first.predicted_time_ms? / timed.time()).ln().abs())
        };
        self.contest.contenders.iter().filter_map(miss).reduce(f64::max)
    }

    /// `whole` is the layout of the whole job that the run stands for.
    fn proposed(&self, run: SmallRun, whole: Option<&Layout>, reason: &str) -> Proposed {
        let is_whole = run.job == self.planner.problem.workload;
        let predicted =
            self.planner.estimate_for(&run.job, &run.layout).ok().filter(|_| !self.planner.is_first_answer());
        let mut record = TrialRecord::new(self.records, &run, reason);
        record.stands_for = (!is_whole).then(|| whole.unwrap_or(&run.layout).clone());
        record.predicted_time_ms = predicted.as_ref().map(|estimate| estimate.step_ns() / NS_PER_MS);
        record.predicted_memory_mib = predicted.as_ref().map(|estimate| estimate.memory_bytes() / MIB);
        Proposed { run, record }
    }
}

/// Whether a trial of the whole job has shown that a layout needs more memory than the limit.
pub fn is_ruled_out(records: &[TrialRecord], layout: &Layout, limit_bytes: f64) -> bool {
    records.iter().any(|record| record.ran_whole(layout) && record.is_evidence() && !record.fits(limit_bytes))
}

/// The layouts whose trials have all failed, and not for want of memory.
pub fn failed_layouts(records: &[TrialRecord]) -> Vec<Layout> {
    let has_run = |layout: &Layout| {
        records.iter().any(|record| record.whole_layout() == layout && record.is_evidence())
    };
    let failed = records.iter().filter(|record| record.has_failed()).map(TrialRecord::whole_layout);
    failed.filter(|layout| !has_run(layout)).cloned().collect()
}

//! Plays candidates of one script, and goes round with the search until its best results are known.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Cluster, Layout, Workload};
use profile_agent_core::profile;
use profile_agent_core::trainers::Relation;
use profile_agent_planner::cost::Ground;
use profile_agent_planner::search::Space;
use profile_agent_planner::{CostModelKind, Planner, Problem};
use profile_agent_script::{Dialect, Script};

use super::checks::{Check, Checks, Finding, one_line};
use super::same_model::BuiltModel;
use crate::launch::family::Family;
use crate::output::{self, printable};
use crate::rehearse::{self, Depth, ProgressDisplay, Request, Solo, Subject, Verdict};

const TIME_LIMIT: Duration = Duration::from_secs(3600);
/// A search for the best N rehearses at most so many layouts for each, and so many more.
const REHEARSALS_A_RESULT: usize = 2;
const FURTHER_REHEARSALS: usize = 8;
/// After so many in a row that could not go on, the fault is not the layouts'.
const FAILURES_IN_A_ROW: usize = 3;

pub struct Screener<'a> {
    script: &'a Script,
    dialect: Option<Dialect>,
    family: Family,
    state: State,
}

enum State {
    /// The script itself has yet to be rehearsed.
    Unopened,
    /// With the layers that the script builds as it is written, where those are known.
    Working(Option<BuiltModel>),
    Off,
}

/// How solo runs are made.
pub struct SoloRuns {
    pub steps: Solo,
    /// The devices over which a layout's stages are spread.
    pub devices: usize,
    pub folder: PathBuf,
    pub time_limit: Duration,
}

impl<'a> Screener<'a> {
    /// Unless it `rehearses`, it makes only the solo runs that it is asked for.
    pub fn new(script: &'a Script, dialect: Option<Dialect>, rehearses: bool) -> Result<Self> {
        let state = if rehearses { State::Unopened } else { State::Off };
        Ok(Self { script, dialect, family: Family::adopt()?, state })
    }

    /// Rehearses until the `count` best layouts are known, and returns the planner that has learnt from all checks.
    /// `plan` makes such a planner.
    pub fn settle(
        &mut self,
        checks: &mut Checks,
        space: &Space,
        count: usize,
        plan: &dyn Fn(&Checks) -> Result<Planner>,
    ) -> Result<Planner> {
        self.open(checks, &plan(checks)?)?;
        let most = count.saturating_mul(REHEARSALS_A_RESULT).saturating_add(FURTHER_REHEARSALS);
        let mut made = 0;
        loop {
            let planner = plan(checks)?;
            if matches!(self.state, State::Off) {
                return Ok(planner);
            }
            checks.drop_outdated(planner.problem.limit_bytes);
            let job = &planner.problem.workload;
            let tried: Vec<Layout> =
                checks.of(Ground::Rehearsal, job).map(|check| check.layout.clone()).collect();
            let Some(layout) = planner.next_to_rehearse(space, count, &tried)? else { return Ok(planner) };
            if made == most {
                checks.notes.push(format!(
                    "after {most} rehearsals, {} and perhaps others remain that may fit; `search` with a larger --rehearse goes on from the cache",
                    layout.flags()
                ));
                return plan(checks);
            }
            self.rehearse(checks, &planner.problem, job, &layout)?;
            made += 1;
        }
    }

    /// Rehearses a layout unless that has been done or cannot be. Returns whether anything was learnt.
    pub fn check(&mut self, checks: &mut Checks, planner: &Planner, layout: &Layout) -> Result<bool> {
        checks.drop_outdated(planner.problem.limit_bytes);
        let known = checks.all.len();
        self.open(checks, planner)?;
        self.rehearse(checks, &planner.problem, &planner.problem.workload, layout)?;
        Ok(checks.all.len() > known)
    }

    /// Plays a layout on the devices at hand, and returns where its files are. `stages` are none for all.
    pub fn solo(
        &self,
        checks: &mut Checks,
        problem: &Problem,
        layout: &Layout,
        stages: &[u32],
        runs: &SoloRuns,
    ) -> Result<Option<PathBuf>> {
        let job = &problem.workload;
        let request = self.script.rehearsing(job, layout, self.dialect).map(|script| Request {
            subject: Subject::Script { script: Box::new(script.clone()), stages: stages.to_vec() },
            solo: Some(runs.steps),
            side_by_side: Some(runs.devices),
            time_limit: runs.time_limit,
            output: runs.folder.clone(),
            // The device at hand goes before one that was only assumed.
            device: problem.evidence.device().filter(|_| !problem.assumes_limit).cloned(),
            memory_limit_bytes: (!problem.assumes_limit).then_some(problem.limit_bytes as u64),
            ..self.request(problem, script, job.cluster)
        });
        let (check, verdict) = self.play(request, Ground::Solo, job, layout)?;
        report(checks, check);
        Ok(verdict.captures.first().and_then(|capture| Some(capture.parent()?.to_owned())))
    }

    /// Rehearses the script as it is written. That shows whether it can be rehearsed at all, and which model it builds.
    fn open(&mut self, checks: &mut Checks, planner: &Planner) -> Result<()> {
        if !matches!(self.state, State::Unopened) {
            return Ok(());
        }
        let problem = &planner.problem;
        if let Some(cause) = self.obstacle(problem) {
            self.switch_off(checks, &cause);
            return Ok(());
        }
        let job = &problem.workload;
        let is_planned_job = problem.is_as_scripted()
            && self.script.global_batch_size().is_none_or(|own| own == job.global_batch_size);
        let own = planner.own_layout().ok().filter(|_| is_planned_job).map(|own| own.layout);
        let scripted = self.script.devices().zip(self.script.devices_per_node());
        let cluster =
            scripted.map_or(job.cluster, |(devices, devices_per_node)| Cluster { devices, devices_per_node });
        let request = Request {
            depth: if own.is_some() { Depth::Fit } else { Depth::Build },
            stops_when_over: false,
            ..self.request(problem, self.script.clone(), cluster)
        };
        let written = own.clone().or(self.script.layout().ok()).unwrap_or_default();
        self.state = State::Working(None);
        let (check, verdict) = self.play(Ok(request), Ground::Rehearsal, job, &written)?;
        if let Finding::Unknown(cause) = &check.finding
            && verdict.starts.is_none()
        {
            self.switch_off(checks, cause);
            return Ok(());
        }
        self.state = State::Working(BuiltModel::of(&verdict, &written));
        if own.is_some() {
            report(checks, check);
        }
        self.rehearse_what_ran(checks, problem)
    }

    fn obstacle(&self, problem: &Problem) -> Option<String> {
        let kind = problem.evidence.device().map_or(problem.evidence.hardware.kind(), |device| device.kind);
        let cause = if kind != DeviceKind::Npu {
            "the plan is not for an NPU, and only torch_npu can run with no device"
        } else if problem.cost_model == CostModelKind::Tinker {
            "the tinker cost model cannot learn from them"
        } else if problem.workload.model.num_layers != self.script.model().num_layers {
            "the plan has other layers than the script"
        } else {
            return None;
        };
        Some(cause.to_owned())
    }

    fn switch_off(&mut self, checks: &mut Checks, cause: &str) {
        checks.notes.push(format!("going on without rehearsals: {}", one_line(cause)));
        self.state = State::Off;
    }

    /// The newest real run of this model shows how far off a rehearsal is.
    fn rehearse_what_ran(&mut self, checks: &mut Checks, problem: &Problem) -> Result<()> {
        let mut trials =
            problem.evidence.runs.iter().filter(|run| run.ground == Ground::Trial && !run.out_of_memory);
        let newest = trials.rfind(|run| {
            let has_same_flags = run.workload.arguments.differences(&problem.workload.arguments).is_empty();
            let is_same_model = run.workload.relation_to(&problem.workload, None) >= Relation::SameModel;
            is_same_model && has_same_flags && !run.stage_memory_bytes.is_empty()
        });
        let Some(run) = newest else { return Ok(()) };
        let job = Workload {
            cluster: run.workload.cluster,
            global_batch_size: run.workload.global_batch_size,
            ..problem.workload.clone()
        };
        self.rehearse(checks, problem, &job, &run.layout)
    }

    fn rehearse(
        &mut self,
        checks: &mut Checks,
        problem: &Problem,
        job: &Workload,
        layout: &Layout,
    ) -> Result<()> {
        if matches!(self.state, State::Off) || checks.find(Ground::Rehearsal, job, layout).is_some() {
            return Ok(());
        }
        let request = self.script.rehearsing(job, layout, self.dialect);
        let request = request.map(|script| self.request(problem, script, job.cluster));
        let (mut check, _) = self.play(request, Ground::Rehearsal, job, layout)?;

        // If nothing starts, for one and the same cause, then that is in the script or its installation.
        let is_refused_alike = |earlier: &Check| earlier.finding == check.finding;
        if let Finding::DoesNotStart(words) = &check.finding
            && !checks.all.is_empty()
            && checks.all.iter().all(is_refused_alike)
        {
            let cause = format!("the trainer refuses the script in every layout that was tried: {words}");
            checks.all.clear();
            self.switch_off(checks, &cause);
            return Ok(());
        }
        if check.job.cluster != problem.workload.cluster && check.run.is_none() {
            // That it fails on another cluster rules nothing out on this one.
            check.finding = Finding::Unknown("it was only rehearsed to be set beside a real run".into());
        }
        report(checks, check);
        let failures =
            checks.all.iter().rev().take_while(|check| matches!(check.finding, Finding::Unknown(_)));
        if failures.count() >= FAILURES_IN_A_ROW {
            self.switch_off(checks, &format!("{FAILURES_IN_A_ROW} in a row could not go on"));
        }
        Ok(())
    }

    /// A rehearsal of every stage with no device, for the shared cache.
    fn request(&self, problem: &Problem, script: Script, cluster: Cluster) -> Request {
        let model = &problem.workload.model;
        let is_known_apart =
            !problem.assumes_vocabulary() && model.vocab_size != self.script.model().vocab_size;
        Request {
            subject: Subject::Script { script: Box::new(script), stages: Vec::new() },
            cluster,
            output: PathBuf::new(),
            device: problem.evidence.device().cloned(),
            memory_limit_bytes: Some(problem.limit_bytes as u64),
            solo: None,
            links: problem.evidence.profile.links.clone(),
            // A vocabulary that a run has shown is padded, and a later rehearsal finds it as the first did.
            vocab_size: model
                .vocab_size
                .filter(|_| is_known_apart && model.vocab_multiple.is_none())
                .or(self.captured_vocabulary(problem)),
            sample_length: model.sample_length,
            depth: Depth::Fit,
            describes_layers: true,
            stops_when_over: true,
            side_by_side: None,
            time_limit: TIME_LIMIT,
        }
    }

    /// That of a real run, for a script that states none.
    fn captured_vocabulary(&self, problem: &Problem) -> Option<u32> {
        let first_trial = problem.evidence.runs.iter().find(|run| run.ground == Ground::Trial)?;
        let is_whole = first_trial.workload.model.relation_to(&problem.workload.model) == Relation::SameModel;
        first_trial.workload.model.vocab_size.filter(|_| is_whole && self.script.model().vocab_size.is_none())
    }

    fn play(
        &self,
        request: Result<Request>,
        kind: Ground,
        job: &Workload,
        layout: &Layout,
    ) -> Result<(Check, Verdict)> {
        let started = Instant::now();
        let limit_bytes = request.as_ref().ok().and_then(|request| request.memory_limit_bytes);
        let shelved = request.and_then(|mut request| {
            if request.solo.is_none() {
                request.output = rehearse::cache_folder()?.join("verdicts");
            }
            Ok(request)
        });
        let display = ProgressDisplay::on_terminal_only();
        let (verdict, cached) = match shelved {
            Ok(request) => {
                rehearse::rehearse_or_recall(request, &self.family, &|progress| display.show(progress))?
            }
            Err(cause) => (Verdict::default().cut_short(&cause), false),
        };

        let layout = job.usual_form(layout);
        let finding = self.finding(&verdict, &layout);
        let has_figures =
            matches!(finding, Finding::Fits | Finding::DoesNotFit) && !verdict.captures.is_empty();
        let loaded = has_figures.then(|| profile::load(&verdict.captures).ok()).flatten();
        let needs: Vec<f64> = verdict.stages.iter().filter_map(|stage| stage.needed_mib).collect();
        let check = Check {
            flags: layout.flags(),
            kind,
            finding,
            needed_mib: needs.iter().copied().reduce(f64::max),
            time_ms: verdict.time_ms.filter(|_| kind == Ground::Solo),
            seconds: started.elapsed().as_secs_f64(),
            cached,
            job: job.clone(),
            run: loaded.and_then(|mut loaded| loaded.runs.pop()),
            has_every_stage: needs.len() == layout.pp as usize,
            limit_bytes,
            layout,
        };
        Ok((check, verdict))
    }

    fn finding(&self, verdict: &Verdict, layout: &Layout) -> Finding {
        let words = || verdict.error.clone().unwrap_or_default();
        let difference = match &self.state {
            State::Working(Some(original)) => {
                BuiltModel::of(verdict, layout).and_then(|built| original.difference(&built))
            }
            _ => None,
        };
        match (verdict.starts, verdict.fits, difference) {
            (Some(false), _, _) => Finding::DoesNotStart(words()),
            (Some(true), _, Some(difference)) => Finding::AnotherModel(difference),
            (Some(true), Some(true), None) => Finding::Fits,
            (Some(true), Some(false), None) => Finding::DoesNotFit,
            _ => Finding::Unknown(words()),
        }
    }
}

fn report(checks: &mut Checks, check: Check) {
    output::note(printable(&check.to_string()));
    checks.all.push(check);
}

//! Which ranks are played and how often. A round is one set of ranks on one set of samples.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use null_cann::{Scope, Settings, Workspaces};
use profile_agent_core::settings::variable;
use profile_agent_planner::device::DeviceSpec;
use tempfile::TempDir;

use super::budget::{self, mib};
use super::job::Job;
use super::play::{Failure, Fault, Instructions, LOG_FILE, Memory, Outcome, Part, Play};
use super::progress::Observer;
use super::request::{Depth, Request};
use super::runner::Runner;
use super::verdict::Verdict;
use super::{captures, installation, lengths, remarks};
use crate::launch::family::{Family, Interrupted};

/// What a rank takes of the host's memory, at most, in the largest jobs that were tried.
const RANK_HOST_BYTES: u64 = 2 << 30;
/// A device on which any single tensor has room. Each expandable segment takes as much address space.
const VAST_DEVICE_BYTES: u64 = 1 << 40;
const TRITON_VARIABLE: &str = "PROFILE_AGENT_REHEARSAL_TRITON";

pub struct Rounds<'a> {
    request: &'a Request,
    job: &'a Job,
    runner: Runner<'a>,
    scratch: &'a Path,
    /// The ranks' `TMPDIR`. They end without cleaning up.
    _temporary: TempDir,
    rounds: u32,
    /// The logs of the round that the verdict is about.
    logs: Vec<(u32, PathBuf)>,
    sources: BTreeSet<PathBuf>,
}

/// What the plays of one round share.
struct Round {
    folder: PathBuf,
    sample_length: Option<u32>,
    last_part: Part,
}

/// A rank that was played to its end or ran out of memory, and what the worst routing took there.
struct Played {
    outcome: Outcome,
    worst_case: Option<Memory>,
}

enum Ending {
    Played(Vec<Played>),
    /// The lowest rank that failed for another reason than memory.
    Failed(u32, Failure),
}

impl<'a> Rounds<'a> {
    pub fn new(
        request: &'a Request,
        job: &'a Job,
        family: &'a Family,
        observer: Observer<'a>,
        scratch: &'a Path,
        run_id: &str,
    ) -> Result<Self> {
        let cache = installation::cache_folder()?;
        let scope = if request.solo.is_some() { Scope::PeersOnly } else { Scope::Everything };
        let mut variables = installation::variables_for(job, &cache, scope)?;
        // It lies in the cache because a socket's path, as a data loader makes there, must be short.
        let temporary = tempfile::tempdir_in(&cache)?;
        variables.insert("TMPDIR".into(), temporary.path().into());
        let [module_steps, timed_steps, _] = request.steps();
        let records_operators = request.solo.is_some_and(|solo| solo.records_operators);
        let settings = [
            ("module_steps", module_steps.to_string()),
            ("timed_steps", timed_steps.to_string()),
            ("operators", records_operators.to_string()),
            ("evidence", if request.solo.is_some() { "solo" } else { "rehearsal" }.to_owned()),
            ("run_id", run_id.to_owned()),
            ("memory_limit", request.limit_bytes().map(|bytes| format!("{bytes}B")).unwrap_or_default()),
        ];
        variables.extend(settings.map(|(key, value)| (variable(key).into(), value.into())));
        let runner = Runner {
            job,
            variables,
            family,
            observer,
            side_by_side: request.side_by_side.or(request.solo.map(|_| 1)).unwrap_or_else(as_many_as_fit),
            is_solo: request.solo.is_some(),
            stop_above_bytes: request.limit_bytes().filter(|_| request.stops_when_over),
            time_limit: request.time_limit,
            started: Instant::now(),
            server_folder: scratch.join("server"),
            server: None,
        };
        Ok(Self {
            request,
            job,
            runner,
            scratch,
            _temporary: temporary,
            rounds: 0,
            logs: Vec::new(),
            sources: BTreeSet::new(),
        })
    }

    pub fn fill(&mut self, verdict: &mut Verdict, output: &Path) -> Result<()> {
        let mut ending = self.main_round()?;
        if matches!(&ending, Ending::Failed(_, failure) if failure.missing_module.as_deref() == Some("triton"))
        {
            self.runner.stop();
            self.runner.variables.insert(TRITON_VARIABLE.into(), "1".into());
            ending = self.main_round()?;
        }
        verdict.sources = std::mem::take(&mut self.sources);
        let played = match ending {
            Ending::Played(played) => played,
            Ending::Failed(_, Failure { fault: Fault::Trainer, words, .. }) => {
                verdict.starts = Some(false);
                verdict.error = Some(words);
                return Ok(());
            }
            Ending::Failed(rank, Failure { fault: Fault::Unknown, words, .. }) => {
                bail!(
                    "rank {rank} stopped, and the rehearsal cannot tell whether it would on a device: {words}"
                )
            }
            Ending::Failed(_, failure) => bail!(failure.words),
        };
        for Played { outcome, worst_case } in &played {
            verdict.stages.push(budget::stage(outcome, self.job.stage_of(outcome.rank), *worst_case));
            remarks::add(verdict, outcome, worst_case.is_some());
            outcome.capture.iter().for_each(|capture| verdict.adopt_device(&capture.header.device));
            captures::publish_operators(&outcome.folder, output)?;
            if let Some(capture) = outcome.capture.as_ref().filter(|_| self.request.depth != Depth::Build) {
                verdict.captures.push(captures::publish(capture, outcome, output)?);
            }
        }
        let ranks: Vec<u32> = played.iter().map(|one| one.outcome.rank).collect();
        remarks::add_stages_left_out(verdict, self.job.stages_left_out(&ranks));
        verdict.starts = Some(true);
        if self.request.depth == Depth::Build {
            return Ok(());
        }
        verdict.judge();
        if self.request.depth == Depth::Everything
            && verdict.fits == Some(false)
            && self.request.solo.is_none()
        {
            self.try_shorter_samples(verdict, &played)?;
        }
        Ok(())
    }

    /// Copies the logs into `folder`, and returns that if there are any.
    pub fn keep_logs(&mut self, folder: &Path) -> Option<PathBuf> {
        self.runner.stop();
        let mut has_any = false;
        for (place, (rank, log)) in self.logs.iter().enumerate() {
            // If the first rank was stopped while the trainer was imported, there is only the server's log.
            let server_log = self.runner.server_folder.join(LOG_FILE);
            let log = if place == 0 && !log.exists() { &server_log } else { log };
            if log.exists() && fs::create_dir_all(folder).is_ok() {
                has_any |= fs::copy(log, folder.join(format!("rank{rank}.log"))).is_ok();
            }
        }
        has_any.then(|| folder.to_owned())
    }

    fn main_round(&mut self) -> Result<Ending> {
        let last_part = match self.request.depth {
            Depth::Build => Part::Build,
            Depth::Fit => Part::Steps,
            // A real router cannot be told where to send its tokens.
            Depth::Everything if self.request.solo.is_some() => Part::Steps,
            Depth::Everything => Part::WorstRouting,
        };
        let round = self.new_round(self.request.sample_length, last_part)?;
        let plays = self.first_plays(&round, &self.job.ranks);
        self.logs = plays.iter().map(|play| (play.rank, play.folder.join(LOG_FILE))).collect();
        self.play_round(&round, plays, "rehearsing")
    }

    fn try_shorter_samples(&mut self, verdict: &mut Verdict, played: &[Played]) -> Result<()> {
        let Some(full) = verdict.sample_length else { return Ok(()) };
        // A stage that has room for the full length has room for less.
        let is_over = |one: &&Played| self.excess_mib(one) > 0.0;
        let ranks: Vec<u32> = played.iter().filter(is_over).map(|one| one.outcome.rank).collect();
        let at_full = self.most_excess_mib(played);
        let excess_at = |length| {
            let round = self.new_round(Some(length), Part::Steps)?;
            let plays = self.first_plays(&round, &ranks);
            match self.play_round(&round, plays, &format!("trying samples of {length} tokens"))? {
                Ending::Played(played) => Ok(self.most_excess_mib(&played)),
                Ending::Failed(_, failure) => bail!("with {length} tokens: {}", failure.words),
            }
        };
        match lengths::longest_that_fits(full, at_full, excess_at) {
            Ok(Some(length)) => verdict.fits_up_to_sample_length = Some(length),
            Ok(None) => verdict.notes.push("shorter samples do not make it fit".into()),
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => verdict.notes.push(format!("the search for samples that fit stopped: {error:#}")),
        }
        Ok(())
    }

    fn excess_mib(&self, played: &Played) -> f64 {
        let needed = budget::need(&played.outcome).map_or(f64::INFINITY, |need| mib(need.total_bytes()));
        needed - mib(self.limit_bytes())
    }

    fn limit_bytes(&self) -> u64 {
        self.request.limit_bytes().unwrap_or(VAST_DEVICE_BYTES)
    }

    fn most_excess_mib(&self, played: &[Played]) -> f64 {
        played.iter().map(|one| self.excess_mib(one)).fold(f64::NEG_INFINITY, f64::max)
    }

    fn new_round(&mut self, sample_length: Option<u32>, last_part: Part) -> Result<Round> {
        self.rounds += 1;
        let folder = self.scratch.join(format!("round-{}", self.rounds));
        fs::create_dir_all(&folder)?;
        Ok(Round { folder, sample_length, last_part })
    }

    /// A play with no limit enforced, which tells by how much the rank is over it.
    fn play(&self, round: &Round, rank: u32, name: &str) -> Play {
        let [_, _, steps] = self.request.steps();
        Play {
            rank,
            folder: round.folder.join(format!("{name}-{rank}")),
            instructions: Instructions {
                vocab_size: self.request.vocab_size,
                sample_length: round.sample_length,
                samples_folder: round.folder.clone(),
                describes_layers: self.request.describes_layers,
                steps,
                last_part: round.last_part,
            },
            driver: Settings {
                capacity: self.limit_bytes(),
                overcommit: true,
                chip: self
                    .request
                    .device()
                    .and_then(DeviceSpec::chip)
                    .map_or(Settings::default().chip, str::to_owned),
                devices: self.job.cluster.devices_per_node,
                mail: Some(round.folder.clone()),
                workspaces: if self.job.has_workspaces_apart() {
                    Workspaces::Estimate
                } else {
                    Workspaces::Claim
                },
                ..Settings::default()
            },
        }
    }

    /// Rank 0 comes first even where it was not asked for, since the others need files from it.
    fn first_plays(&self, round: &Round, ranks: &[u32]) -> Vec<Play> {
        let mut plays = Vec::new();
        if self.job.arguments.loads_samples() && !ranks.contains(&0) {
            let mut supplier = self.play(round, 0, "supplier");
            supplier.instructions.last_part = Part::Supplies;
            plays.push(supplier);
        }
        let mut ranks = ranks.to_vec();
        if self.request.stops_when_over && ranks.len() > 2 {
            // After the first stage, the last is the likeliest to be too full.
            ranks[1..].rotate_right(1);
        }
        plays.extend(ranks.iter().map(|rank| self.play(round, *rank, "first")));
        plays
    }

    fn play_round(&mut self, round: &Round, plays: Vec<Play>, purpose: &str) -> Result<Ending> {
        let has_supplier = plays.iter().any(|play| play.instructions.last_part == Part::Supplies);
        let mut played = Vec::new();
        for mut outcome in self.runner.run(plays, purpose)? {
            self.sources.extend(outcome.sources.drain(..));
            if let Some(failure) =
                outcome.state.failure.as_ref().filter(|failure| failure.fault != Fault::Memory)
            {
                return Ok(Ending::Failed(outcome.rank, failure.clone()));
            }
            if !(has_supplier && outcome.rank == 0) {
                played.push(Played { worst_case: outcome.state.worst_case, outcome });
            }
        }
        // A real device has the size that it has.
        let first_plays = played.iter().filter(|_| self.request.solo.is_none());
        let replays = first_plays.filter_map(|one| self.replay(round, &one.outcome)).collect();
        for outcome in self.runner.run(replays, "rehearsing again, on a device of another size")? {
            let first = played.iter_mut().find(|one| one.outcome.rank == outcome.rank);
            if let Some(first) = first.filter(|_| outcome.state.failure.is_none()) {
                first.outcome = outcome;
            }
        }
        Ok(Ending::Played(played))
    }

    /// A second play of a rank whose first leaves a question open. It counts if it finishes.
    fn replay(&self, round: &Round, first: &Outcome) -> Option<Play> {
        let mut replay = self.play(round, first.rank, "second");
        replay.instructions.last_part = round.last_part.min(Part::Steps);
        if first.state.failure.is_some() {
            // The allocator refuses a tensor that is larger than the device, whatever the driver would grant.
            replay.driver.capacity = VAST_DEVICE_BYTES;
            return Some(replay);
        }
        // Whether the allocator can do with a smaller reserve is found by giving it less.
        replay.driver.capacity = budget::capacity_under_pressure(first, self.limit_bytes())?;
        replay.driver.overcommit = false;
        Some(replay)
    }
}

fn as_many_as_fit() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let mut free = system.available_memory();
    if let Some(container) = system.cgroup_limits() {
        free = free.min(container.total_memory.saturating_sub(container.rss));
    }
    cores.min((free / RANK_HOST_BYTES) as usize).max(1)
}

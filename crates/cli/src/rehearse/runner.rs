//! Runs ranks side by side. For a Python program, one process imports it and forks each rank (`server.py`).

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use profile_agent_shell::path_of;
use serde_json::json;

use super::budget;
use super::environment::Variables;
use super::job::{Job, Program};
use super::play::{FOLDER_VARIABLE, Fault, LOG_FILE, Outcome, Play, State};
use super::progress::{Activity, Observer, Progress};
use crate::launch::family::{Family, Interrupted, POLL};
use crate::launch::preload::preload;

pub struct Runner<'a> {
    pub job: &'a Job,
    pub variables: Variables,
    pub family: &'a Family,
    pub observer: Observer<'a>,
    pub side_by_side: usize,
    /// Each rank has a real device, and those that run side by side have one each.
    pub is_solo: bool,
    /// No further rank is started once one needs more than this.
    pub stop_above_bytes: Option<u64>,
    pub time_limit: Duration,
    pub started: Instant,
    /// Where the importing process keeps its own files.
    pub server_folder: PathBuf,
    pub server: Option<Child>,
}

struct Running {
    play: Play,
    /// `None` for a fork of the server.
    child: Option<Child>,
    /// Its place among the ranks that run side by side.
    seat: usize,
}

/// The variables that limit a process to some of a node's devices.
const VISIBLE_DEVICES: [&str; 2] = ["ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];

impl Runner<'_> {
    /// The outcomes by rank. After a failure other than running out of memory, no further rank is started.
    pub fn run(&mut self, plays: Vec<Play>, purpose: &str) -> Result<Vec<Outcome>> {
        let total = plays.len();
        let steps = plays.first().map_or(0, |play| play.instructions.steps);
        let mut waiting = VecDeque::from(plays);
        let (mut running, mut outcomes) = (Vec::<Running>::new(), Vec::<Outcome>::new());
        while !waiting.is_empty() || !running.is_empty() {
            self.check_limits()?;
            let states: Vec<_> =
                running.iter().map(|one| (one.play.rank, State::read(&one.play.folder))).collect();
            // Only rank 0 writes the samples and their indices, and later stages get their shapes from it.
            let awaits_rank_0 = self.job.arguments.loads_samples()
                && states.iter().any(|(rank, state)| *rank == 0 && !state.has_supplied);
            if running.len() < self.side_by_side
                && !awaits_rank_0
                && let Some(play) = waiting.pop_front()
            {
                let seat = (0..).find(|seat| running.iter().all(|one| one.seat != *seat)).unwrap_or(0);
                running.push(self.start(play, seat)?);
                continue;
            }
            let ranks = states.iter().map(|(rank, state)| (*rank, Activity::of(state, steps))).collect();
            (self.observer)(&Progress { purpose, finished: outcomes.len(), total, ranks });

            for mut one in std::mem::take(&mut running) {
                match self.status_of(&mut one)? {
                    Some(status) => outcomes.push(one.play.outcome(status)),
                    None => running.push(one),
                }
            }
            let mut failures = outcomes.iter().filter_map(|outcome| outcome.state.failure.as_ref());
            let is_over = |limit| outcomes.iter().any(|outcome| budget::is_surely_over(outcome, limit));
            if failures.any(|failure| failure.fault != Fault::Memory)
                || self.stop_above_bytes.is_some_and(is_over)
            {
                waiting.clear();
            }
            thread::sleep(POLL);
        }
        outcomes.sort_by_key(|outcome| outcome.rank);
        Ok(outcomes)
    }

    /// Ends every process, so that the next rank imports the trainer anew.
    pub fn stop(&mut self) {
        self.server = None;
        self.family.end();
    }

    fn check_limits(&self) -> Result<()> {
        if let Some(signal) = self.family.signal() {
            bail!(Interrupted { signal, afterwards: "the rehearsal has no verdict" });
        }
        if self.started.elapsed() > self.time_limit {
            bail!(
                "the rehearsal was stopped at its time limit of {} s; --minutes sets another",
                self.time_limit.as_secs()
            );
        }
        Ok(())
    }

    /// The variables that give a solo rank the device of its seat, as its only one.
    fn seat_variables(&self, seat: usize) -> Result<Vec<(String, String)>> {
        let mut variables = vec![("LOCAL_RANK".to_owned(), "0".to_owned())];
        for name in VISIBLE_DEVICES.into_iter().filter(|_| self.side_by_side > 1) {
            let device = match self.variables.get(OsStr::new(name)).map(|list| list.to_string_lossy()) {
                Some(list) if list.is_empty() => String::new(),
                Some(list) => {
                    let too_few = || {
                        format!("{name}={list} has too few devices for {} ranks at once", self.side_by_side)
                    };
                    list.split(',').nth(seat).with_context(too_few)?.to_owned()
                }
                None => seat.to_string(),
            };
            variables.push((name.to_owned(), device));
        }
        Ok(variables)
    }

    fn start(&mut self, play: Play, seat: usize) -> Result<Running> {
        let mut variables = play.prepare()?;
        variables
            .extend(self.job.rank_variables(play.rank).into_iter().map(|(name, value)| (name.into(), value)));
        if self.is_solo {
            variables.extend(self.seat_variables(seat)?);
        }
        // An import may already ask which devices there are, and every fork would keep the answer.
        let can_fork = !self.is_solo || self.side_by_side == 1;
        let (program, words) = match &self.job.program {
            Program::File(file) if can_fork => {
                self.fork(&file.clone(), &play, &variables)?;
                return Ok(Running { play, child: None, seat });
            }
            Program::File(file) => (self.job.python.clone(), std::slice::from_ref(file)),
            Program::Words(words) => {
                let (program, rest) = words.split_first().context("there is no command")?;
                (path_of(program), rest)
            }
        };
        let mut command = self.command(&program, words, &variables, &play.folder)?;
        let child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Running { play, child: Some(child), seat })
    }

    /// Has the server fork a rank, after starting it if need be.
    fn fork(&mut self, file: &str, play: &Play, variables: &BTreeMap<String, String>) -> Result<()> {
        if self.server.is_none() {
            fs::create_dir_all(&self.server_folder)?;
            let words = ["-m", "_rehearsal.server", file].map(str::to_owned);
            let mut command = self.command(&self.job.python, &words, variables, &self.server_folder)?;
            let server = command.env(FOLDER_VARIABLE, &self.server_folder).stdin(Stdio::piped()).spawn();
            self.server = Some(server.with_context(|| format!("cannot run {}", self.job.python.display()))?);
        }
        if let Some(requests) = self.server.as_mut().and_then(|server| server.stdin.as_mut()) {
            // If the server has died, its status says more than this error would.
            let _ = writeln!(requests, "{}", json!({"folder": play.folder, "variables": variables}));
        }
        Ok(())
    }

    fn command(
        &self,
        program: &Path,
        words: &[String],
        variables: &BTreeMap<String, String>,
        folder: &Path,
    ) -> Result<Command> {
        let log = File::create(folder.join(LOG_FILE))?;
        let mut command = Command::new(program);
        command
            .args(words.iter().chain(&self.job.arguments.words()).map(|word| path_of(word)))
            .current_dir(&self.job.folder);
        command.env_clear().envs(&self.variables).envs(variables);
        // In a group of its own, the job cannot take Ctrl-C for a failure of its own and report that.
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        preload(&mut command)?;
        Ok(command)
    }

    fn status_of(&mut self, Running { play, child, .. }: &mut Running) -> Result<Option<ExitStatus>> {
        if let Some(child) = child {
            return Ok(child.try_wait()?);
        }
        if let Ok(status) = fs::read_to_string(play.folder.join("status")) {
            return Ok(Some(ExitStatus::from_raw(status.parse()?)));
        }
        let server_status = self.server.as_mut().map(Child::try_wait).transpose()?.flatten();
        if server_status.is_some() {
            // It died as it imported the trainer, so what it left is what this rank would have left.
            for file in [LOG_FILE, "state.json", "sources"] {
                let _ = fs::copy(self.server_folder.join(file), play.folder.join(file));
            }
        }
        Ok(server_status)
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

//! Follows a running trial, shows its progress, and decides when it is over.

use std::path::Path;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use profile_agent_core::profile::Run;

use super::logs::Logs;
use super::outcome::{captured, is_whole};
use super::progress::StepBar;
use crate::launch::family::{Family, POLL};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A job that has gone silent for this long, with its window closed or its memory gone, hangs.
const SILENCE: Duration = Duration::from_secs(30);

pub enum Ending {
    /// With the words for how.
    Ended(String),
    OutOfTime,
    Interrupted(u8),
}

pub fn watch(child: &mut Child, family: &Family, folder: &Path, steps: u64, limit: Duration) -> Ending {
    let bar = StepBar::new(steps);
    let started = Instant::now();
    let mut looked = started;
    let mut grew = started;
    let mut bytes = 0;
    let mut steps_done = None;
    loop {
        if let Some(signal) = family.signal() {
            return Ending::Interrupted(signal);
        }
        match child.try_wait() {
            Ok(None) => {}
            Ok(Some(status)) => return Ending::Ended(format!("the script ended ({status})")),
            Err(error) => return Ending::Ended(format!("the script was lost ({error})")),
        }
        if started.elapsed() >= limit {
            return Ending::OutOfTime;
        }
        if looked.elapsed() >= LOOK_INTERVAL {
            let logs = Logs::new(folder);
            if logs.bytes != bytes {
                grew = Instant::now();
                bytes = logs.bytes;
                // Reading the captures takes a core from the job, so it is done only for someone to see.
                if logs.captures > 0 && bar.is_shown() {
                    steps_done = captured(folder).map(|run| run.representative_rank().steps.len() as u64);
                }
            } else if grew.elapsed() >= SILENCE {
                let has_result = |run: Run| is_whole(&run) || run.out_of_memory().is_some();
                if captured(folder).is_some_and(has_result) || logs.exhaustion().is_some() {
                    return Ending::Ended("the job hung".into());
                }
                grew = Instant::now();
            }
            bar.show(steps_done);
            looked = Instant::now();
        }
        thread::sleep(POLL);
    }
}

//! Follows a running trial, shows its progress, and decides when it is over.

use std::path::Path;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use profile_agent_core::profile::Run;

use super::logs::Logs;
use super::outcome::{captured, is_whole};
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
    let style = ProgressStyle::with_template("  {spinner} {elapsed} {bar:20} {msg}");
    let bar = ProgressBar::new(steps).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let started = Instant::now();
    let (mut looked, mut grew, mut bytes) = (started, started, 0);
    let mut run: Option<Run> = None;
    let ending = loop {
        if let Some(signal) = family.signal() {
            break Ending::Interrupted(signal);
        }
        match child.try_wait() {
            Ok(None) => {}
            Ok(Some(status)) => break Ending::Ended(format!("the script ended ({status})")),
            Err(error) => break Ending::Ended(format!("the script was lost ({error})")),
        }
        if started.elapsed() >= limit {
            break Ending::OutOfTime;
        }
        if looked.elapsed() >= LOOK_INTERVAL {
            let logs = Logs::new(folder);
            if logs.bytes != bytes {
                (grew, bytes) = (Instant::now(), logs.bytes);
                // Reading the captures takes a core from the job, so it is done only for someone to see.
                run = (logs.captures > 0 && !bar.is_hidden()).then(|| captured(folder)).flatten();
            } else if grew.elapsed() >= SILENCE {
                let has_result = |run: Run| is_whole(&run) || run.out_of_memory().is_some();
                if captured(folder).is_some_and(has_result) || logs.show_exhaustion() {
                    break Ending::Ended("the job hung".into());
                }
                grew = Instant::now();
            }
            show(&bar, run.as_ref(), steps);
            looked = Instant::now();
        }
        thread::sleep(POLL);
    };
    bar.finish_and_clear();
    ending
}

fn show(bar: &ProgressBar, run: Option<&Run>, steps: u64) {
    let done = run.map(|run| run.representative_rank().steps.len() as u64);
    bar.set_position(done.unwrap_or(0));
    bar.set_message(done.map_or("starting".to_owned(), |done| format!("step {done} of {steps}")));
}

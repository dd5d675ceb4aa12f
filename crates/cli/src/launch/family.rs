//! Every process that descends from this one, also those that left their session or lost their parent.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use procfs::process::{Process, all_processes};
use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// For a launcher to take down its ranks on other nodes, and for a driver to let go of its device.
pub const GRACE: Duration = Duration::from_secs(10);
pub const POLL: Duration = Duration::from_millis(50);

/// The user asked to stop.
#[derive(Debug, thiserror::Error)]
#[error("interrupted; {afterwards}")]
pub struct Interrupted {
    pub signal: u8,
    /// What the user is left with.
    pub afterwards: &'static str,
}

pub struct Family {
    signal: Arc<AtomicUsize>,
}

impl Family {
    /// From here on, orphans become this process's children, and a signal to end is only noted.
    pub fn adopt() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let signal = Arc::new(AtomicUsize::new(0));
        for number in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register_usize(number, Arc::clone(&signal), number as usize)?;
        }
        Ok(Self { signal })
    }

    /// The signal with which the user asked this process to end.
    pub fn signal(&self) -> Option<u8> {
        Some(self.signal.load(Ordering::Relaxed) as u8).filter(|number| *number != 0)
    }

    /// Whether some descendant's command line holds `word`.
    pub fn runs(&self, word: &str) -> bool {
        let holds_word = |pid: &Pid| {
            // `Process::cmdline` gives up on bytes that are not UTF-8, which a script's paths may well be.
            let mut line = Vec::new();
            let file = Process::new(pid.as_raw_nonzero().get()).and_then(|own| own.open_relative("cmdline"));
            let _ = file.map(|mut file| file.read_to_end(&mut line));
            String::from_utf8_lossy(&line).contains(word)
        };
        descendants().iter().any(holds_word)
    }

    /// Asks every descendant to end, then kills those that stay. One that is stuck in a driver even
    /// then is left, and counted.
    pub fn end(&self) -> usize {
        descendants().into_iter().for_each(|pid| send(pid, Signal::TERM));
        let started = Instant::now();
        loop {
            while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
            let left = descendants();
            if left.is_empty() || started.elapsed() > 2 * GRACE {
                return left.len();
            }
            if started.elapsed() > GRACE {
                left.into_iter().for_each(|pid| send(pid, Signal::KILL));
            }
            thread::sleep(POLL);
        }
    }
}

fn send(pid: Pid, signal: Signal) {
    // It may have ended since it was listed.
    let _ = process::kill_process(pid, signal);
}

fn descendants() -> Vec<Pid> {
    let mut children: BTreeMap<i32, Vec<i32>> = BTreeMap::new();
    // A process may end at any moment while the list is read.
    for process in all_processes().into_iter().flatten().flatten() {
        if let Ok(status) = process.stat() {
            children.entry(status.ppid).or_default().push(status.pid);
        }
    }
    let mut found = children.remove(&process::getpid().as_raw_nonzero().get()).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next).copied() {
        found.extend(children.remove(&pid).unwrap_or_default());
        next += 1;
    }
    found.into_iter().filter_map(Pid::from_raw).collect()
}

//! All that `tune` says beside its result, while it works.

use std::fmt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use profile_agent_core::job::Layout;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_script::{Change, Permission};

use super::logs::Logs;
use super::record::{Outcome, TrialRecord};
use crate::output::{self, printable};

pub enum Event<'a> {
    Resumed {
        trials: usize,
        folder: &'a Path,
    },
    /// How trials differ from the script.
    Changes {
        changes: &'a [Change],
        permission: &'a Permission,
    },
    /// The script cannot be given a layout.
    PassedOver {
        layout: &'a Layout,
        cause: &'a anyhow::Error,
    },
    /// `--baseline` was asked for, and cannot be had.
    NoBaseline {
        cause: &'a anyhow::Error,
    },
    /// What a dry run would start.
    Planned(Option<&'a TrialRecord>),
    Started(&'a TrialRecord),
    Finished {
        record: &'a TrialRecord,
        folder: &'a Path,
    },
    MeasuringOperators {
        count: usize,
        layout: &'a Layout,
    },
    OperatorsRecorded(u64),
    MeasuringLinks,
    /// Something went wrong that does not end the work.
    Trouble(&'a anyhow::Error),
    /// A note that is also kept with the result.
    Remark(&'a str),
}

pub fn report(event: Event) {
    if !matches!(event, Event::Changes { changes: [], .. }) {
        output::note(event);
    }
}

impl fmt::Display for Event<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause_of = |error: &anyhow::Error| printable(&format!("{error:#}"));
        match *self {
            Self::Resumed { trials, folder } => {
                write!(out, "going on from the {trials} trials in {}", folder.display())
            }
            Self::Changes { changes, permission } => {
                let remedy = match permission {
                    Permission::Harmless(_) => " (--run-line N lets a line run as written)",
                    Permission::AsWritten => "",
                };
                write!(out, "trials differ from the script{remedy}:")?;
                changes.iter().try_for_each(|change| write!(out, "\n  {}", printable(&change.to_string())))
            }
            Self::PassedOver { layout, cause } => {
                write!(out, "passing over {}: {}", layout.flags(), cause_of(cause))
            }
            Self::NoBaseline { cause } => {
                write!(out, "no baseline, since the script's own layout cannot be tried: {}", cause_of(cause))
            }
            Self::Planned(None) => write!(out, "no further run is worth its cost"),
            Self::Planned(Some(record)) => {
                write!(out, "trial {} would be {} ({})", record.number, record.layout.flags(), record.reason)
            }
            Self::Started(record) => {
                let cut = if record.stands_for.is_some() { ", cut down" } else { "" };
                write!(out, "trial {}{cut}: {} ({})", record.number, record.layout.flags(), record.reason)
            }
            Self::Finished { record, folder } => {
                write!(
                    out,
                    "trial {}, after {:.0} s: {}",
                    record.number,
                    record.seconds,
                    outcome(record, folder)
                )
            }
            Self::MeasuringOperators { count, layout } => write!(
                out,
                "the database lacks {count} operators that matter in {}, so the stages that call them get a solo run",
                layout.flags()
            ),
            Self::OperatorsRecorded(count) => write!(out, "new operators in the database: {count}"),
            Self::MeasuringLinks => write!(out, "measuring the links between this node's devices"),
            Self::Trouble(cause) => write!(out, "{}", cause_of(cause)),
            Self::Remark(text) => write!(out, "{}", printable(text)),
        }
    }
}

fn outcome(record: &TrialRecord, folder: &Path) -> String {
    match &record.outcome {
        Some(Outcome::Measured { time_ms, memory_mib, .. }) => {
            let memory = memory_mib.map(|mib| format!(", {}", format_bytes(mib * MIB))).unwrap_or_default();
            format!("{} a step{memory}", format_ns(time_ms * NS_PER_MS))
        }
        Some(Outcome::Failed { cause }) => format!("failed: {cause}.\n{}", Logs::new(folder).ending()),
        _ => "out of memory".to_owned(),
    }
}

/// The steps of the running trial, on a terminal. It is cleared when dropped.
pub struct StepBar(ProgressBar);

impl StepBar {
    pub fn new(steps: u64) -> Self {
        let style = ProgressStyle::with_template("  {spinner} {elapsed} {bar:20} {msg}");
        Self(ProgressBar::new(steps).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())))
    }

    pub fn is_shown(&self) -> bool {
        !self.0.is_hidden()
    }

    /// `done` is `None` until a rank has begun to train.
    pub fn show(&self, done: Option<u64>) {
        let steps = self.0.length().unwrap_or_default();
        self.0.set_position(done.unwrap_or(0));
        self.0.set_message(done.map_or("starting".to_owned(), |done| format!("step {done} of {steps}")));
    }
}

impl Drop for StepBar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

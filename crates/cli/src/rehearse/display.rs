//! A rehearsal's progress: a spinner on a terminal, and a line for each rank in a log.

use std::cell::RefCell;

use indicatif::ProgressBar;

use super::progress::{Activity, Progress};
use crate::output;

/// It is cleared when dropped.
pub struct ProgressDisplay {
    spinner: ProgressBar,
    /// `None` where a log gets no lines.
    last_heading: Option<RefCell<String>>,
}

impl ProgressDisplay {
    pub fn logging() -> Self {
        Self { spinner: ProgressBar::new_spinner(), last_heading: Some(RefCell::default()) }
    }

    /// For one rehearsal among many, whose caller says what came of each.
    pub fn on_terminal_only() -> Self {
        Self { spinner: ProgressBar::new_spinner(), last_heading: None }
    }

    pub fn show(&self, progress: &Progress<'_>) {
        let heading = format!("{}: {} of {} ranks done", progress.purpose, progress.finished, progress.total);
        let ranks =
            progress.ranks.iter().map(|(rank, activity)| format!("; rank {rank} {}", doing(*activity)));
        self.spinner.set_message(format!("{heading}{}", ranks.collect::<String>()));
        let last_heading = self.last_heading.as_ref().filter(|_| self.spinner.is_hidden());
        if last_heading.is_some_and(|last| last.replace(heading.clone()) != heading) {
            output::note(heading);
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}

fn doing(activity: Activity) -> String {
    match activity {
        Activity::Importing => "imports the trainer".into(),
        Activity::Compiling => "compiles an extension".into(),
        Activity::Step(step) => format!("is in step {step}"),
        Activity::Evaluating => "evaluates".into(),
        Activity::WorstRouting => "tries the worst routing".into(),
    }
}

//! The arguments by which commands name captures.

use std::path::PathBuf;

use anyhow::{Result, bail};
use profile_agent_core::profile::{self, Run};

use crate::output::{self, printable};

#[derive(clap::Args)]
pub struct Captures {
    /// Output folders, from one node or several, or single captures
    #[arg(required = true, value_name = "DIR")]
    pub paths: Vec<PathBuf>,
    /// The run's id, as `show --list` prints it [default: the newest]
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
}

/// Every run, oldest first.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Run>> {
    let loaded = profile::load(paths)?;
    loaded.warnings.iter().for_each(|warning| output::note(printable(warning)));
    Ok(loaded.runs)
}

impl Captures {
    /// The run that was asked for. Where there is a choice, standard error says which it is.
    pub fn one_run(&self) -> Result<Run> {
        self.one_run_or("--run")
    }

    /// [`Self::one_run`], for a command that chooses another by `flag`.
    pub fn one_run_or(&self, flag: &str) -> Result<Run> {
        let mut runs = load(&self.paths)?;
        let place = self.choose(&runs)?;
        if self.run.is_none() && runs.len() > 1 {
            let (id, count) = (printable(&runs[place].id), runs.len());
            output::note(format_args!("using run {id}, the newest of {count}; {flag} takes another"));
        }
        Ok(runs.swap_remove(place))
    }

    /// The run that was asked for, or else every run of the newest one's model, oldest first.
    pub fn runs_of_one_model(&self) -> Result<Vec<Run>> {
        let mut runs = load(&self.paths)?;
        let (count, place) = (runs.len(), self.choose(&runs)?);
        let chosen = runs.remove(place);
        runs.retain(|run| self.run.is_none() && profile::same_model(run, &chosen).is_ok());
        runs.push(chosen);
        if self.run.is_none() && count > 1 {
            let used = runs.len();
            output::note(format_args!(
                "using {used} of {count} runs: all of the newest one's model; --run takes one"
            ));
        }
        Ok(runs)
    }

    fn choose(&self, runs: &[Run]) -> Result<usize> {
        let wanted = |run: &Run| self.run.as_ref().is_none_or(|id| *id == run.id);
        let Some(place) = runs.iter().rposition(wanted) else {
            let ids: Vec<_> = runs.iter().map(|run| printable(&run.id)).collect();
            bail!(
                "there is no run {:?}; the runs are {}",
                self.run.as_deref().unwrap_or_default(),
                ids.join(", ")
            );
        };
        if self.run.is_none() {
            // A folder may collect many models' runs, but folders named together are meant to be merged.
            let newest_in =
                |path: &PathBuf| runs.iter().rfind(|run| run.ranks.iter().any(|r| r.path.starts_with(path)));
            for run in self.paths.iter().filter_map(newest_in) {
                profile::same_model(run, &runs[place]).map_err(anyhow::Error::msg)?;
            }
        }
        Ok(place)
    }
}

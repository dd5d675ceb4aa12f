//! What came of each candidate that was played, as plain data that a problem can learn from.

use std::fmt;

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::profile::Run;
use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::Ground;
use profile_agent_planner::{Note, Problem};
use serde::Serialize;

#[derive(Clone, Debug, Default)]
pub struct Checks {
    /// In the order in which they were made.
    pub all: Vec<Check>,
    /// Why rehearsals were not made, or not as many as were wanted.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// In its usual form.
    #[serde(flatten)]
    pub layout: Layout,
    pub flags: String,
    /// A rehearsal or a solo run.
    pub kind: Ground,
    #[serde(flatten)]
    pub finding: Finding,
    /// On the fullest stage that was played.
    pub needed_mib: Option<f64>,
    /// Only a solo run has one.
    pub time_ms: Option<f64>,
    pub seconds: f64,
    /// It was made by an earlier command.
    pub cached: bool,
    #[serde(skip)]
    pub job: Workload,
    #[serde(skip)]
    pub run: Option<Run>,
    #[serde(skip)]
    pub has_every_stage: bool,
    /// What it was judged against, unless that was left to the device.
    #[serde(skip)]
    pub limit_bytes: Option<u64>,
}

impl Check {
    /// A rehearsal stops where it passes the limit, so it says nothing once a run has shown a higher one.
    fn is_outdated(&self, limit_bytes: f64) -> bool {
        let was_stopped = self.finding == Finding::DoesNotFit && !self.has_every_stage;
        let had_less = self.limit_bytes.is_some_and(|own| own < limit_bytes as u64);
        self.kind == Ground::Rehearsal && was_stopped && had_less
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", content = "cause", rename_all = "snake_case")]
pub enum Finding {
    Fits,
    DoesNotFit,
    /// With the trainer's own words.
    DoesNotStart(String),
    AnotherModel(String),
    /// The rehearsal could not go on, which says nothing about the layout.
    Unknown(String),
}

impl Checks {
    /// The check of this kind that a layout of `job` has had.
    pub fn find(&self, kind: Ground, job: &Workload, layout: &Layout) -> Option<&Check> {
        let layout = job.usual_form(layout);
        self.of(kind, job).find(|check| check.layout == layout)
    }

    pub fn of<'a>(&'a self, kind: Ground, job: &Workload) -> impl Iterator<Item = &'a Check> + use<'a> {
        let size = (job.cluster, job.global_batch_size);
        self.all.iter().filter(move |check| {
            check.kind == kind && (check.job.cluster, check.job.global_batch_size) == size
        })
    }

    /// Lets the layouts that were too large for a lower limit be rehearsed again.
    pub(super) fn drop_outdated(&mut self, limit_bytes: f64) {
        self.all.retain(|check| !check.is_outdated(limit_bytes));
    }

    pub fn teach(&self, problem: &mut Problem) {
        let solo_checks = self.all.iter().filter(|check| check.kind == Ground::Solo);
        solo_checks.filter_map(|check| check.run.as_ref()).for_each(|run| problem.adopt_limit(run));
        let valid: Vec<_> = self.all.iter().filter(|check| !check.is_outdated(problem.limit_bytes)).collect();

        let with_runs = || valid.iter().filter_map(|check| Some((check, check.run.as_ref()?)));
        with_runs().for_each(|(_, run)| problem.adopt_vocabulary(run));
        with_runs().for_each(|(check, run)| problem.add_rehearsal(run, &check.job, &check.layout));
        let refusals = &mut problem.evidence.refusals;
        for check in valid {
            let layout = check.layout.clone();
            match check.finding {
                Finding::DoesNotStart(_) | Finding::AnotherModel(_) => refusals.refused.push(layout),
                Finding::DoesNotFit if !check.has_every_stage => refusals.too_large.push(layout),
                Finding::Fits | Finding::DoesNotFit => refusals.started.push(layout),
                Finding::Unknown(_) => {}
            }
        }
        refusals.started.extend(refusals.too_large.clone());
        problem.notes.extend(self.notes.iter().cloned().map(Note::Rehearsing));
    }
}

/// One line.
impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when =
            if self.cached { "from the cache".to_owned() } else { format!("in {:.0} s", self.seconds) };
        write!(out, "{} of {}, {when}: ", self.kind.name(), self.flags)?;
        let needed = self.needed_mib.map(|mib| format_bytes(mib * MIB));
        match &self.finding {
            Finding::Fits => write!(out, "it starts, and fits in {}", needed.unwrap_or_default()),
            Finding::DoesNotFit => match needed {
                Some(needed) => write!(out, "it does not fit, and needs {needed}"),
                None => write!(out, "it runs out of memory"),
            },
            Finding::DoesNotStart(words) => write!(out, "it does not start: {}", one_line(words)),
            Finding::AnotherModel(difference) => write!(out, "it builds another model: {difference}"),
            Finding::Unknown(cause) => {
                write!(out, "it could not go on, so the layout stays: {}", one_line(cause))
            }
        }?;
        self.time_ms.map_or(Ok(()), |ms| write!(out, "; a step should take {}", format_ns(ms * NS_PER_MS)))
    }
}

pub(super) fn one_line(text: &str) -> String {
    const MOST_CHARACTERS: usize = 300;
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MOST_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use profile_agent_core::job::Cluster;

    use super::*;

    fn too_large(name: &str, kind: Ground, has_every_stage: bool) -> Check {
        Check {
            layout: Layout::default(),
            flags: name.to_owned(),
            kind,
            finding: Finding::DoesNotFit,
            needed_mib: None,
            time_ms: None,
            seconds: 0.0,
            cached: false,
            job: Workload {
                model: Default::default(),
                cluster: Cluster { devices: 1, devices_per_node: 1 },
                global_batch_size: 1,
                arguments: Default::default(),
            },
            run: None,
            has_every_stage,
            limit_bytes: Some(100),
        }
    }

    #[test]
    fn only_a_stopped_rehearsal_is_outdated_and_only_by_a_higher_limit() {
        let all = vec![
            too_large("stopped", Ground::Rehearsal, false),
            too_large("whole", Ground::Rehearsal, true),
            too_large("solo", Ground::Solo, false),
        ];
        let left_under = |limit_bytes| {
            let mut checks = Checks { all: all.clone(), notes: Vec::new() };
            checks.drop_outdated(limit_bytes);
            checks.all.into_iter().map(|check| check.flags).collect::<Vec<_>>()
        };
        assert_eq!(left_under(99.0), ["stopped", "whole", "solo"]);
        assert_eq!(left_under(100.0), ["stopped", "whole", "solo"]);
        assert_eq!(left_under(101.0), ["whole", "solo"]);
    }
}

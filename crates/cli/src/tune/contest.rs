//! Which of the timed layouts to time again, and which of them wins.

use profile_agent_core::job::Layout;
use profile_agent_planner::Planner;
use profile_agent_planner::cost::{Estimate, Spread};

use super::ranking::{Contender, NOISE_REACH, Ranking, Ratio};

/// Another run must promise this share of the step, as the planner asks of a new layout.
const WORTHWHILE_SAVING: f64 = 0.003;
/// A doubt of this share of the step has a run of the budget kept for it, ahead of new layouts.
const PRESSING_SAVING: f64 = 0.008;

pub struct Contest {
    /// The timed layouts that may be returned, fastest first.
    pub contenders: Vec<Contender>,
    /// The other timed layouts, such as those over the memory limit.
    outsiders: Vec<Contender>,
    noise: f64,
    /// The script's own layout, which wins every tie.
    pub own: Option<Layout>,
}

/// Why a layout is timed again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    /// It may be faster than the leader.
    Rival,
    /// It leads, but may be slower than the second.
    Leader,
    /// It leads or is the script's own, and the gain that is stated would rest on one run of it.
    SingleRun,
}

pub struct Repeat<'a> {
    pub contender: &'a Contender,
    pub doubt: Doubt,
    /// The share of the step that the run is expected to save.
    worth: f64,
}

impl Contest {
    pub fn new(ranking: Ranking, own: Option<Layout>, may_win: impl Fn(&Layout) -> bool) -> Self {
        let (contenders, outsiders) =
            ranking.contenders.into_iter().partition(|timed| may_win(&timed.layout));
        Self { contenders, outsiders, noise: ranking.noise, own }
    }

    /// What is known of a layout's time, where it has been timed.
    pub fn timed(&self, layout: &Layout) -> Option<&Contender> {
        self.contenders.iter().chain(&self.outsiders).find(|timed| timed.layout == *layout)
    }

    pub fn leader(&self) -> Option<&Contender> {
        self.contenders.first()
    }

    /// The timed layouts, in the order in which they would be returned.
    pub fn preferred(&self) -> Vec<&Contender> {
        let mut contenders: Vec<&Contender> = self.contenders.iter().collect();
        if let Some(own) = self.tied_own() {
            contenders.sort_by_key(|contender| contender.layout != own.layout);
        }
        contenders
    }

    /// The layouts that `winner` is not faster than by more than the noise.
    pub fn ties(&self, winner: &Contender) -> Vec<&Contender> {
        let others = self.contenders.iter().filter(|other| other.layout != winner.layout);
        others.filter(|other| !winner.beats(other)).collect()
    }

    /// The script's own layout, where the leader is another and does not beat it.
    fn tied_own(&self) -> Option<&Contender> {
        let own = self.contenders.iter().find(|timed| Some(&timed.layout) == self.own.as_ref())?;
        self.leader().filter(|leader| leader.layout != own.layout && !leader.beats(own)).map(|_| own)
    }

    /// The runs that the verdict needs most, which new layouts must leave to it.
    pub fn pressing_runs(&self) -> usize {
        self.repeats().iter().filter(|repeat| repeat.worth >= PRESSING_SAVING).count()
    }

    /// The layout to time again, where one is worth it. `latest` is that of the latest trial.
    pub fn next(&self, latest: Option<&Layout>, can_run: impl Fn(&Layout) -> bool) -> Option<Repeat<'_>> {
        let mut repeats = self.repeats();
        repeats.retain(|repeat| can_run(&repeat.contender.layout));
        // A disturbance may outlast a trial, so two runs in a row would be slowed alike and seem to agree.
        // Another layout goes between them if its run is worth nearly as much.
        let most = repeats.first()?.worth;
        let is_between =
            |repeat: &Repeat| Some(&repeat.contender.layout) != latest && repeat.worth >= most / 4.0;
        Some(repeats.swap_remove(repeats.iter().position(is_between).unwrap_or(0)))
    }

    /// The runs that are worth making, the most valuable first.
    fn repeats(&self) -> Vec<Repeat<'_>> {
        let [leader, rivals @ ..] = &self.contenders[..] else { return Vec::new() };
        let Some(second) = rivals.first() else { return Vec::new() };
        let mut repeats =
            vec![Repeat { contender: leader, doubt: Doubt::Leader, worth: leader.expected_loss(second) }];
        for rival in rivals {
            repeats.push(Repeat {
                contender: rival,
                doubt: Doubt::Rival,
                worth: rival.expected_saving(leader),
            });
        }
        // While the script's own layout ties, it is returned, so the leader's whole lead is at stake.
        if let Some(own) = self.tied_own() {
            let at_stake = leader.likeliest_speed_over(own).ln();
            // A small lead is hidden by the noise of both, and a large one by the doubt about the slower.
            let is_within_noise = at_stake < NOISE_REACH * self.noise;
            let needed = if is_within_noise && leader.runs < own.runs { leader } else { own };
            for repeat in repeats.iter_mut().filter(|repeat| repeat.contender.layout == needed.layout) {
                repeat.worth += at_stake;
            }
        }
        for repeat in repeats.iter_mut().filter(|repeat| repeat.worth < WORTHWHILE_SAVING) {
            let Contender { layout, runs, .. } = repeat.contender;
            if *runs == 1 && (*layout == leader.layout || Some(layout) == self.own.as_ref()) {
                (repeat.doubt, repeat.worth) = (Doubt::SingleRun, WORTHWHILE_SAVING);
            }
        }
        repeats.retain(|repeat| repeat.worth >= WORTHWHILE_SAVING);
        repeats.sort_by(|a, b| b.worth.total_cmp(&a.worth));
        repeats
    }
}

impl Doubt {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Rival => "again, since noise or a slowed run may explain why it is behind",
            Self::Leader => "again, since its lead is within the noise",
            Self::SingleRun => "again, so that its time does not rest on one run",
        }
    }
}

/// How many times as fast the cost model takes one layout to be as another.
pub fn predicted_speed(planner: &Planner, layout: &Estimate, other: &Estimate) -> Ratio {
    let spread = planner.ratio_spread(&layout.layout, &other.layout).unwrap_or(Spread(0.0));
    let likeliest = other.step_ns() / layout.step_ns();
    Ratio { likeliest, interval: spread.interval(likeliest) }
}

//! What a rehearsal tells its caller while it runs.

use super::play::State;

/// Is called many times a second while ranks run.
pub type Observer<'a> = &'a dyn Fn(&Progress<'_>);

pub struct Progress<'a> {
    /// Why these ranks are played, such as `rehearsing`.
    pub purpose: &'a str,
    pub finished: usize,
    pub total: usize,
    pub ranks: Vec<(u32, Activity)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Importing,
    Compiling,
    /// The first step includes building the model.
    Step(u32),
    Evaluating,
    WorstRouting,
}

impl Activity {
    /// `steps` are all that the rank is to take.
    pub(super) fn of(state: &State, steps: u64) -> Self {
        match state.steps {
            _ if state.compiling => Self::Compiling,
            _ if state.routes => Self::WorstRouting,
            0 if !state.imported => Self::Importing,
            done if u64::from(done) < steps => Self::Step(done + 1),
            _ => Self::Evaluating,
        }
    }
}

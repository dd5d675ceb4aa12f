//! What the user should hear about a settled job.

use std::borrow::Cow;
use std::fmt;

use serde::Serialize;

use crate::job::Illegal;
use crate::trainers::table::Flag;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Dropped {
        flag: Flag,
        reason: Cow<'static, str>,
    },
    /// A flag that is no part of the layout got another value.
    Set {
        flag: Flag,
        value: String,
        reason: Cow<'static, str>,
    },
    /// The trainer builds other layers than before.
    Model(String),
    /// Tokens reach other experts than before.
    Routing(String),
    /// The same tokens are weighted differently.
    Loss(String),
    Checkpoint(CheckpointEffect),
    /// The flags are right only if something holds that the job does not tell.
    Assumption(String),
    /// The job's own layout breaks a rule of the releases that we know.
    Doubt(Illegal),
    Remark(String),
}

impl Change {
    /// Whether it bears on what is trained or resumed, and not only on which flags are written.
    pub fn affects_training(&self) -> bool {
        matches!(self, Self::Model(_) | Self::Routing(_) | Self::Loss(_) | Self::Checkpoint(_))
    }

    /// Whether only a user who asked for this very layout may get it. A search passes such layouts over.
    pub fn needs_consent(&self) -> bool {
        matches!(self, Self::Model(_) | Self::Routing(_) | Self::Assumption(_) | Self::Doubt(_))
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Dropped { flag, reason } => write!(formatter, "dropped {flag}: {reason}"),
            Self::Set { flag, value, reason } => write!(formatter, "set {flag} to {value}: {reason}"),
            Self::Model(text) => write!(formatter, "this changes the model: {text}"),
            Self::Routing(text) => write!(formatter, "this changes the routing: {text}"),
            Self::Loss(text) => write!(formatter, "this changes the loss: {text}"),
            Self::Doubt(rule) => {
                write!(
                    formatter,
                    "the trainer may refuse the job's own layout, depending on its release: {rule}"
                )
            }
            Self::Checkpoint(effect) => formatter.write_str(&effect.note),
            Self::Assumption(text) | Self::Remark(text) => formatter.write_str(text),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointOutcome {
    /// The job loads no checkpoint.
    NotLoaded,
    Unchanged,
    /// The trainer converts Hugging Face weights each time that it starts.
    ConvertedAtStart,
    Resharded,
    /// The weights load, and the optimizer's state may not.
    WeightsOnly,
    MustConvert,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CheckpointEffect {
    pub outcome: CheckpointOutcome,
    pub note: String,
}

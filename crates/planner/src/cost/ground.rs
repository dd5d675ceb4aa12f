//! What each figure of an answer rests on.

use profile_agent_core::capture::EvidenceKind;
use serde::{Deserialize, Serialize};

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ground {
    /// The cost model and the book of rules, with whatever they have learnt from other layouts.
    #[default]
    Formulas,
    Rehearsal,
    Solo,
    Trial,
}

impl From<EvidenceKind> for Ground {
    fn from(kind: EvidenceKind) -> Self {
        match kind {
            EvidenceKind::Rehearsal => Self::Rehearsal,
            EvidenceKind::Solo => Self::Solo,
            EvidenceKind::Trial => Self::Trial,
        }
    }
}

impl Ground {
    /// As a table's cell has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Formulas => "formulas",
            Self::Rehearsal => "rehearsal",
            Self::Solo => "solo run",
            Self::Trial => "trial",
        }
    }
}

/// The ground of each thing that is said of one layout. Only a run of that very layout counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestsOn {
    pub starts: Ground,
    /// That of the stage about which least is known.
    pub memory: Ground,
    pub time: Ground,
}

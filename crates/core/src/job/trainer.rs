//! The trainers whose flags and rules are known, and sets of them.

use std::fmt;
use std::ops::{BitAnd, BitOr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trainer {
    #[serde(rename = "megatron-lm-0.12")]
    Megatron012,
    /// Today's Megatron-LM.
    #[serde(rename = "megatron-lm")]
    Megatron,
    /// MindSpeed on Megatron-LM 0.12, without MindSpeed-LLM.
    #[serde(rename = "mindspeed")]
    MindSpeed,
    #[serde(rename = "mindspeed-llm")]
    MindSpeedLlm,
    #[serde(rename = "megatron-deepspeed")]
    MegatronDeepSpeed,
}

impl Trainer {
    pub const ALL: &[Self] =
        &[Self::Megatron012, Self::Megatron, Self::MindSpeed, Self::MindSpeedLlm, Self::MegatronDeepSpeed];
}

impl fmt::Display for Trainer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Megatron012 => "Megatron-LM 0.12",
            Self::Megatron => "Megatron-LM",
            Self::MindSpeed => "MindSpeed",
            Self::MindSpeedLlm => "MindSpeed-LLM",
            Self::MegatronDeepSpeed => "Megatron-DeepSpeed",
        })
    }
}

/// A set of trainers, such as those that a script may be written for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<Trainer>", into = "Vec<Trainer>")]
pub struct Trainers(u8);

impl Trainers {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self::of(Trainer::ALL);
    pub const MINDSPEED: Self = Self::of(&[Trainer::MindSpeed, Trainer::MindSpeedLlm]);
    pub const MEGATRON: Self = Self::of(&[Trainer::Megatron012, Trainer::Megatron]);
    pub const DEEPSPEED: Self = Self::of(&[Trainer::MegatronDeepSpeed]);

    pub const fn of(trainers: &[Trainer]) -> Self {
        match trainers {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u8 | Self::of(rest).0),
        }
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn contains(self, trainer: Trainer) -> bool {
        self.overlaps(trainer.into())
    }

    pub fn overlaps(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    /// Whether every one of these is among `others`.
    pub fn is_within(self, others: Self) -> bool {
        self & others == self
    }

    pub fn iter(self) -> impl Iterator<Item = Trainer> {
        Trainer::ALL.iter().copied().filter(move |&trainer| self.contains(trainer))
    }
}

impl BitAnd for Trainers {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Trainers {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl From<Trainer> for Trainers {
    fn from(trainer: Trainer) -> Self {
        Self::of(&[trainer])
    }
}

impl From<Vec<Trainer>> for Trainers {
    fn from(trainers: Vec<Trainer>) -> Self {
        Self::of(&trainers)
    }
}

impl From<Trainers> for Vec<Trainer> {
    fn from(trainers: Trainers) -> Self {
        trainers.iter().collect()
    }
}

impl FromIterator<Trainer> for Trainers {
    fn from_iter<I: IntoIterator<Item = Trainer>>(trainers: I) -> Self {
        trainers.into_iter().fold(Self::NONE, |set, trainer| set | trainer.into())
    }
}

impl fmt::Debug for Trainers {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_set().entries(self.iter()).finish()
    }
}

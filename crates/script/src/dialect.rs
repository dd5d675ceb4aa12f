//! Which trainer a script is written for, where its flags would suit several.

use profile_agent_core::trainers::{Trainer, Trainers};
use serde::Serialize;

/// A trainer, or a family of them, as a user names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    /// MindSpeed, with or without MindSpeed-LLM.
    Mindspeed,
    /// Megatron-LM of any release, or Megatron-DeepSpeed.
    Megatron,
    #[serde(untagged)]
    Exactly(Trainer),
}

impl Dialect {
    /// The family that all of `trainers` belong to.
    pub fn family_of(trainers: Trainers) -> Option<Self> {
        [Self::Mindspeed, Self::Megatron].into_iter().find(|family| trainers.is_within(family.trainers()))
    }

    fn trainers(self) -> Trainers {
        match self {
            Self::Mindspeed => Trainers::MINDSPEED,
            Self::Megatron => Trainers::MEGATRON | Trainers::DEEPSPEED,
            Self::Exactly(trainer) => trainer.into(),
        }
    }

    /// Those of a script's candidates that the user means. The user wins where they disagree.
    pub fn narrow(self, candidates: Trainers) -> Trainers {
        match self {
            _ if candidates.overlaps(self.trainers()) => candidates & self.trainers(),
            Self::Megatron => Trainers::MEGATRON,
            _ => self.trainers(),
        }
    }
}

/// The trainers that a script's text points to.
pub fn hinted_trainers(text: &str) -> Trainers {
    let words: Vec<&str> = text.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let mentions = |names: &[&str]| names.iter().any(|name| words.contains(name));
    if ["mindspeed_llm", "MindSpeed-LLM", "ModelLink", "posttrain_gpt.py"]
        .iter()
        .any(|name| text.contains(name))
    {
        Trainer::MindSpeedLlm.into()
    } else if mentions(&["NPU", "NPUS", "HCCL", "ASCEND", "Ascend", "msrun", "mindspeed"]) {
        Trainers::MINDSPEED
    } else if text.contains("Megatron-DeepSpeed") {
        Trainers::DEEPSPEED
    } else if mentions(&["NCCL", "NVTE", "GPUS", "gpu", "nsys"]) {
        Trainers::MEGATRON
    } else {
        Trainers::ALL
    }
}

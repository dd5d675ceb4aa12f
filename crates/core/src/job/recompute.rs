//! How much of the forward pass is done again in the backward pass.

use serde::{Deserialize, Serialize};

use super::zero_or_one;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Keys", into = "Keys")]
pub enum Recompute {
    #[default]
    Off,
    /// Only the attention core.
    Selective,
    /// Every layer, whole.
    Full,
    /// This many layers of each chunk, whole.
    Layers(u32),
}

impl Recompute {
    /// Whole layers: `count` of each chunk, or all.
    pub fn of_layers(count: Option<u32>) -> Self {
        count.map_or(Self::Full, Self::Layers)
    }

    /// From the three values that options, tables and JSON have for it. The count means nothing without
    /// `whole`, and a layer that is recomputed whole has its attention core recomputed too.
    pub fn from_parts(whole: bool, count: Option<u32>, selective: bool) -> Self {
        match (whole, selective) {
            (true, _) => Self::of_layers(count),
            (false, true) => Self::Selective,
            (false, false) => Self::Off,
        }
    }

    /// Whether any layer is recomputed whole.
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Full | Self::Layers(_))
    }

    pub fn is_selective(self) -> bool {
        self == Self::Selective
    }

    /// The number of layers, where only some are recomputed.
    pub fn count(self) -> Option<u32> {
        match self {
            Self::Layers(count) => Some(count),
            _ => None,
        }
    }

    /// How many of a chunk's layers are recomputed whole.
    pub fn layers_of(self, chunk: u32) -> u32 {
        match self {
            Self::Off | Self::Selective => 0,
            Self::Full => chunk,
            Self::Layers(count) => count.min(chunk),
        }
    }
}

/// The keys of captures and JSON results.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Keys {
    #[serde(with = "zero_or_one")]
    recompute: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    recompute_layers: Option<u32>,
    #[serde(with = "zero_or_one")]
    selective_recompute: bool,
}

impl From<Keys> for Recompute {
    fn from(keys: Keys) -> Self {
        Self::from_parts(keys.recompute, keys.recompute_layers, keys.selective_recompute)
    }
}

impl From<Recompute> for Keys {
    fn from(recompute: Recompute) -> Self {
        Self {
            recompute: recompute.is_whole(),
            recompute_layers: recompute.count(),
            selective_recompute: recompute.is_selective(),
        }
    }
}

//! How a job is spread over its devices.

use serde::{Deserialize, Serialize};

/// One parallel layout. Captures store it as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    pub tp: u32,
    #[serde(with = "zero_or_one")]
    pub sp: bool,
    pub ep: u32,
    pub cp: u32,
    pub pp: u32,
    /// Model chunks on each pipeline stage; 1 without virtual stages.
    pub vpp: u32,
    pub dp: u32,
    pub mbs: u32,
    #[serde(with = "zero_or_one")]
    pub dist_opt: bool,
    /// Whole layers are recomputed in the backward pass.
    #[serde(with = "zero_or_one")]
    pub recompute: bool,
    /// Under `recompute`, how many layers of each chunk are recomputed; `None` is all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recompute_layers: Option<u32>,
    /// Only the attention core is recomputed. Excludes `recompute`.
    #[serde(with = "zero_or_one")]
    pub selective_recompute: bool,
    /// Layers on each pipeline stage; empty means as even as possible.
    pub num_layer_list: Vec<u32>,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            tp: 1,
            sp: false,
            ep: 1,
            cp: 1,
            pp: 1,
            vpp: 1,
            dp: 1,
            mbs: 1,
            dist_opt: false,
            recompute: false,
            recompute_layers: None,
            selective_recompute: false,
            num_layer_list: Vec::new(),
        }
    }
}

impl Layout {
    /// As the flags of `simulate` and `script apply`.
    pub fn flags(&self) -> String {
        let mut words = vec![format!("--tp {} --pp {}", self.tp, self.pp)];
        let sizes = [("ep", self.ep), ("cp", self.cp), ("vpp", self.vpp), ("micro-batch-size", self.mbs)];
        words.extend(
            sizes.iter().filter(|(_, size)| *size > 1).map(|(name, size)| format!("--{name} {size}")),
        );
        let switches = [
            ("sp", self.sp),
            ("dist-opt", self.dist_opt),
            ("recompute", self.recompute),
            ("selective-recompute", self.selective_recompute),
        ];
        words.extend(switches.iter().filter(|(_, on)| *on).map(|(name, _)| format!("--{name} 1")));
        words.extend(self.recompute_layers.map(|layers| format!("--recompute-layers {layers}")));
        if self.num_layer_list.windows(2).any(|pair| pair[0] != pair[1]) {
            let list: Vec<_> = self.num_layer_list.iter().map(u32::to_string).collect();
            words.push(format!("--num-layer-list {}", list.join(",")));
        }
        words.join(" ")
    }

    /// The techniques that this layout uses and none of `others` does.
    pub fn techniques_beyond(&self, others: &[Self]) -> Vec<&'static str> {
        type Uses = fn(&Layout) -> bool;
        const TECHNIQUES: [(&str, Uses); 10] = [
            ("tensor parallelism", |layout| layout.tp > 1),
            ("sequence parallelism", |layout| layout.sp),
            ("context parallelism", |layout| layout.cp > 1),
            ("expert parallelism", |layout| layout.ep > 1),
            ("a pipeline", |layout| layout.pp > 1),
            ("virtual stages", |layout| layout.vpp > 1),
            ("uneven stages", |layout| layout.num_layer_list.windows(2).any(|pair| pair[0] != pair[1])),
            ("the distributed optimizer", |layout| layout.dist_opt),
            ("recompute", |layout| layout.recompute),
            ("selective recompute", |layout| layout.selective_recompute),
        ];
        let new = TECHNIQUES.iter().filter(|(_, uses)| uses(self) && !others.iter().any(uses));
        new.map(|(name, _)| *name).collect()
    }
}

/// Switches are written as 0 or 1, and read from those or from booleans.
pub mod zero_or_one {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(value: &bool, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(u8::from(*value))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::Bool(value) => Ok(value),
            value if value == 0 => Ok(false),
            value if value == 1 => Ok(true),
            value => Err(D::Error::custom(format!("expected 0 or 1, not {value}"))),
        }
    }
}

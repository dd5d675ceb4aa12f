//! The types of tensors' elements.

use serde::{Deserialize, Serialize};

/// It serializes as PyTorch names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
    Complex32,
    Complex64,
    Complex128,
    /// Any type of eight bits or fewer that is not named above, such as the kinds of float8.
    Narrow,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        use Dtype::*;
        match self {
            Bool | Int8 | Uint8 | Narrow => 1,
            Int16 | Uint16 | Float16 | Bfloat16 => 2,
            Int32 | Uint32 | Float32 | Complex32 => 4,
            Int64 | Uint64 | Float64 | Complex64 => 8,
            Complex128 => 16,
        }
    }

    /// Booleans count as integers.
    pub fn is_integer(self) -> bool {
        use Dtype::*;
        matches!(self, Bool | Int8 | Int16 | Int32 | Int64 | Uint8 | Uint16 | Uint32 | Uint64)
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

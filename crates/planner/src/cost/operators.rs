//! The times of single operators, from a database that the caller has read.

use std::collections::BTreeMap;

/// An operator that the `full` model can take from a measurement in place of its formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimedKernel {
    /// An `m` by `k` matrix times a `k` by `n` one.
    MatMul {
        m: u64,
        k: u64,
        n: u64,
    },
    Attention(AttentionCall),
    AttentionBackward(AttentionCall),
}

/// One call of fused attention on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AttentionCall {
    pub batch: u64,
    pub heads: u64,
    pub key_value_heads: u64,
    pub length: u64,
    pub head_width: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelTime {
    pub ns: f64,
    /// It was measured at this very shape, and not estimated from others.
    pub is_measured: bool,
}

pub type OperatorTimes = BTreeMap<TimedKernel, KernelTime>;

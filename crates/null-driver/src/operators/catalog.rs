//! What the driver knows of an operator from its name.

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::kernels::{self, Kernel};

/// Which arguments an operator writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outputs {
    /// It changes its first argument.
    Updated,
    /// It replaces its first argument without reading it.
    Overwritten,
    /// It writes this many of its last tensors.
    Last(usize),
}

pub struct Operator {
    pub name: &'static str,
    /// The name without `aclnn` and `Inplace`.
    pub stem: &'static str,
    pub outputs: Outputs,
    pub kernel: Option<Kernel>,
}

pub fn named(name: &str) -> &'static Operator {
    static KNOWN: Mutex<FxHashMap<&str, &Operator>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
    let mut known = KNOWN.lock();
    if let Some(operator) = known.get(name) {
        return operator;
    }
    let name: &'static str = String::leak(name.to_owned());
    let bare = name.trim_start_matches("aclnn");
    let stem = bare.trim_start_matches("Inplace");
    let outputs = outputs(stem, stem != bare);
    let operator = Box::leak(Box::new(Operator { name, stem, outputs, kernel: kernels::named(stem) }));
    known.insert(name, operator);
    operator
}

/// CANN puts outputs last. An operator that is not named here is taken to have one, and any others keep the
/// values that their memory had.
fn outputs(stem: &str, in_place: bool) -> Outputs {
    let family = stem.trim_end_matches(char::is_numeric);
    let family = family.strip_suffix('V').unwrap_or(stem);
    match family {
        "Copy" | "FillScalar" | "FillTensor" | "One" | "Zero" | "Normal" | "Uniform" | "Random"
            if in_place =>
        {
            Outputs::Overwritten
        }
        _ if in_place || family.starts_with("ApplyAdam") => Outputs::Updated,
        "ApplyFusedEmaAdam"
        | "ForeachNonFiniteCheckAndUnscale"
        | "ForeachZeroInplace"
        | "IndexPutImpl"
        | "ScatterList"
        | "ScatterNdUpdate" => Outputs::Updated,
        "AllGatherMatmul"
        | "Aminmax"
        | "AminmaxAll"
        | "AminmaxDim"
        | "Cummax"
        | "Cummin"
        | "Dropout"
        | "MaxDim"
        | "MinDim"
        | "MoeTokenPermute"
        | "MoeTokenUnpermuteGrad"
        | "NLLLoss"
        | "RmsNorm"
        | "RmsNormGrad"
        | "Sort"
        | "Topk"
        | "Unique"
        | "VarMean" => Outputs::Last(2),
        "AddRmsNorm"
        | "FlashAttentionScore"
        | "FlashAttentionVarLenScore"
        | "LayerNorm"
        | "LayerNormBackward"
        | "MoeGatingTopK"
        | "MoeGatingTopKSoftmax"
        | "MoeInitRouting"
        | "MoeTokenPermuteWithRoutingMap"
        | "RingAttentionUpdate"
        | "Unique2"
        | "UniqueConsecutive"
        | "UniqueDim" => Outputs::Last(3),
        "CrossEntropyLoss"
        | "FlashAttentionScoreGrad"
        | "FlashAttentionUnpaddingScoreGrad"
        | "MoeTokenUnpermuteWithRoutingMap" => Outputs::Last(4),
        _ => Outputs::Last(1),
    }
}

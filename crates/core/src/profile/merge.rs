//! The ranks of one pipeline stage as one: the usual call, and the worst call on the busiest rank.

use std::collections::HashMap;
use std::hash::Hash;

use super::{ModuleProfile, RankProfile, Summary};
use crate::capture::{Module, ModuleKind};

/// One call of a module, or of any one module of a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Merged<'a> {
    pub kind: ModuleKind,
    pub paths: Vec<&'a str>,
    /// The first of them, on the first rank.
    pub info: &'a Module,
    /// Whether any of them ran a pass.
    pub was_called: bool,
    pub forward_ns: Option<Summary>,
    pub backward_ns: Option<Summary>,
    pub recompute_ns: Option<Summary>,
    pub activation_bytes: Option<Summary>,
    pub peak_bytes: Option<Summary>,
    pub parameter_bytes: Option<u64>,
}

/// Each module over the ranks, in the order of first calls.
pub fn merge<'a>(ranks: &[&'a RankProfile]) -> Vec<Merged<'a>> {
    merge_by(ranks, |module| Some(module.info.path.as_str()))
}

/// The blocks, with layers of one structure as one group. Head, norm and tail stay apart.
pub fn groups<'a>(ranks: &[&'a RankProfile]) -> Vec<Merged<'a>> {
    merge_by(ranks, |module| {
        let Module { path, class, parameter_bytes, .. } = &module.info;
        let name = if module.kind().is_layer() { class } else { path };
        (module.is_block() && module.forward.calls > 0).then_some((module.kind(), name, parameter_bytes))
    })
}

fn merge_by<'a, K: Hash + Eq>(
    ranks: &[&'a RankProfile],
    key: impl Fn(&'a ModuleProfile) -> Option<K>,
) -> Vec<Merged<'a>> {
    let mut places = HashMap::new();
    let mut alike: Vec<Vec<&ModuleProfile>> = Vec::new();
    for (key, module) in ranks.iter().flat_map(|rank| &rank.modules).filter_map(|m| Some((key(m)?, m))) {
        let place = *places.entry(key).or_insert(alike.len());
        alike.resize_with(alike.len().max(place + 1), Vec::new);
        alike[place].push(module);
    }
    alike.iter().map(|modules| Merged::new(modules)).collect()
}

impl<'a> Merged<'a> {
    fn new(modules: &[&'a ModuleProfile]) -> Self {
        let over =
            |figure: fn(&ModuleProfile) -> Option<Summary>| Summary::merge(modules.iter().map(|m| figure(m)));
        let mut seen = std::collections::HashSet::new();
        Self {
            kind: modules[0].kind(),
            paths: modules.iter().map(|m| m.info.path.as_str()).filter(|path| seen.insert(*path)).collect(),
            info: &modules[0].info,
            was_called: modules.iter().any(|m| m.forward.calls + m.backward.calls > 0),
            forward_ns: over(|m| m.forward.ns),
            backward_ns: over(|m| m.backward.ns),
            recompute_ns: over(|m| m.recompute.ns),
            activation_bytes: over(|m| m.forward.change_bytes),
            peak_bytes: over(|m| m.forward.peak_bytes),
            parameter_bytes: modules.iter().filter_map(|m| m.info.parameter_bytes).max(),
        }
    }
}

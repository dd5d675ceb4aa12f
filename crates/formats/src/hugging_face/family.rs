//! What an architecture fixes in its code, and so leaves out of its configuration.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value};

/// By `model_type`. The defaults are those of the `transformers` package.
static FAMILIES: LazyLock<BTreeMap<String, Family>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("families.json")).expect("the table of families is part of the program")
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Activation {
    #[default]
    SwiGlu,
    GeGlu,
    Gelu,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Family {
    /// The family that this one adds to.
    like: Option<String>,
    pub activation: Option<Activation>,
    /// It has layer norms and biases, where later models have RMS norms and none.
    pub classic: bool,
    pub learned_positions: bool,
    /// MindSpeed-LLM's module that builds its layers.
    pub spec: Option<String>,
    /// Each is passed to the trainers that have it.
    pub flags: Vec<String>,
    /// The keys without which it is another model, beside the sizes that every model has.
    pub needs: Vec<String>,
    pub defaults: Map<String, Value>,
    /// Inside another model's configuration, `transformers` leaves out even the main sizes at their defaults.
    pub nested_defaults: Map<String, Value>,
}

impl Family {
    pub fn names() -> impl Iterator<Item = &'static str> {
        FAMILIES.keys().map(String::as_str)
    }

    pub fn named(model_type: &str) -> Option<Self> {
        let own = FAMILIES.get(model_type)?.clone();
        let Some(mut family) = own.like.as_deref().and_then(Self::named) else { return Some(own) };
        family.activation = own.activation.or(family.activation);
        family.spec = own.spec.or(family.spec);
        family.flags.extend(own.flags);
        family.needs.extend(own.needs);
        family.defaults.extend(own.defaults);
        family.nested_defaults.extend(own.nested_defaults);
        Some(family)
    }

    /// The `model_type` of a class such as `Qwen3MoeForCausalLM`.
    pub fn type_of_class(class: &str) -> Option<&'static str> {
        let stem = class.strip_suffix("ForCausalLM")?.to_lowercase();
        Self::names().find(|name| name.trim_end_matches("_text").replace('_', "") == stem)
    }
}

#[cfg(test)]
mod tests {
    use profile_agent_core::trainers::Flag;

    use super::*;

    #[test]
    fn the_table_names_only_families_and_flags_that_exist() {
        for (name, family) in FAMILIES.iter() {
            assert!(family.like.iter().all(|other| FAMILIES.contains_key(other)), "{name}");
            assert!(family.flags.iter().all(|flag| Flag::named(flag).is_some()), "{name}");
        }
    }
}

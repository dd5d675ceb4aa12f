//! Whether two layouts of a script build the same layers.

use std::collections::BTreeMap;

use profile_agent_core::job::Layout;
use serde_json::Value;

use crate::rehearse::{Layer, Verdict};

/// A setting with one of these in its name says where a layer stands or which share of it a rank holds.
const LAYOUT_WORDS: [&str; 14] = [
    "number",
    "partition",
    "local",
    "world",
    "parallel",
    "tp",
    "cp",
    "ep",
    "rank",
    "allreduce",
    "comm",
    "recompute",
    "checkpoint",
    "checkpoints",
];
const NO_OP_LAYER: &str = "NoopTransformerLayer";

/// The real layers that a job built, in the model's order.
pub struct BuiltModel {
    layers: Vec<Layer>,
    layout: Layout,
}

impl BuiltModel {
    /// `None` unless every stage has described its layers, as only Megatron's do.
    pub fn of(verdict: &Verdict, layout: &Layout) -> Option<Self> {
        let mut placed = Vec::new();
        for stage in &verdict.stages {
            for (place, layer) in stage.layers.as_ref()?.iter().enumerate() {
                // DualPipeV has two chunks without virtual stages, and the second runs back up the pipeline.
                let runs_back = layout.vpp == 1 && layer.chunk == 1;
                let position = if runs_back { u32::MAX - stage.stage } else { stage.stage };
                placed.push(((layer.path.starts_with("mtp"), layer.chunk, position, place), layer));
            }
        }
        placed.sort_by_key(|(order, _)| *order);
        let real = placed.into_iter().map(|(_, layer)| layer).filter(|layer| class(layer) != NO_OP_LAYER);
        let layers: Vec<Layer> = real.cloned().collect();
        (!layers.is_empty() && verdict.stages_left_out.is_empty())
            .then(|| Self { layers, layout: layout.clone() })
    }

    /// The first thing that `other` builds otherwise.
    pub fn difference(&self, other: &Self) -> Option<String> {
        if self.layers.len() != other.layers.len() {
            return Some(format!(
                "it has {} layers, and the script {}",
                other.layers.len(),
                self.layers.len()
            ));
        }
        self.layers.iter().zip(&other.layers).enumerate().find_map(|(number, (own, theirs))| {
            let (what, in_script, in_other) = self.difference_in(own, other, theirs)?;
            Some(format!("{what} of layer {number} is {in_other}, and in the script {in_script}"))
        })
    }

    fn difference_in(&self, own: &Layer, other: &Self, theirs: &Layer) -> Option<(String, String, String)> {
        for (path, value) in own.settings.iter().filter(|(path, _)| is_of_the_model(own, path)) {
            // Ulysses wraps the attention kernel.
            let bare = path.replace(".local_attn", "");
            let wrapped = bare.replace(".core_attention.", ".core_attention.local_attn.");
            let counterpart = theirs.settings.get(&bare).or(theirs.settings.get(&wrapped));
            if let Some(differing) = counterpart.filter(|theirs| !is_alike(path, value, theirs)) {
                return Some((path.clone(), value.to_string(), differing.to_string()));
            }
        }
        // A switch does the same work with modules of its own.
        if !other.layout.switches.is_empty() {
            return None;
        }
        // Context parallelism has an attention kernel of its own.
        let may_differ = |path: &str| self.layout.cp != other.layout.cp && path.contains("core_attention");
        for (path, class) in own.classes.iter().filter(|(path, _)| !may_differ(path)) {
            if let Some(differing) = theirs.classes.get(path).filter(|theirs| *theirs != class) {
                return Some((format!("the class of {path}"), class.clone(), differing.clone()));
            }
        }
        let (own_sizes, their_sizes) = (self.sizes(own), other.sizes(theirs));
        own_sizes.keys().chain(their_sizes.keys()).find_map(|path| {
            let [own, theirs] = [&own_sizes, &their_sizes].map(|sizes| sizes.get(path).copied().unwrap_or(0));
            // Some parameters are sharded by tensor parallelism without being marked so.
            let is_same =
                own == theirs || own * u64::from(self.layout.tp) == theirs * u64::from(other.layout.tp);
            (!is_same).then(|| (format!("the size of {path}"), own.to_string(), theirs.to_string()))
        })
    }

    /// The elements of each parameter. All the experts of all ranks count together.
    fn sizes(&self, layer: &Layer) -> BTreeMap<String, u64> {
        let mut sizes = BTreeMap::new();
        for (path, shape) in &layer.sizes {
            let elements: u64 = shape.iter().product();
            match path.split_once(".experts.") {
                Some((owner, _)) => {
                    *sizes.entry(format!("{owner}.experts")).or_default() +=
                        elements * u64::from(self.layout.ep)
                }
                None => drop(sizes.insert(path.clone(), elements)),
            }
        }
        sizes
    }
}

fn class(layer: &Layer) -> &str {
    layer.classes.get("").map_or("", String::as_str)
}

fn is_alike(path: &str, own: &Value, theirs: &Value) -> bool {
    // One attention kernel writes that it has no position bias as 1, and the other as None.
    let has_no_bias = |value: &Value| path.ends_with(".pse_type") && (value.is_null() || value == 1);
    own == theirs || (has_no_bias(own) && has_no_bias(theirs))
}

fn is_of_the_model(layer: &Layer, path: &str) -> bool {
    let (owner, name) = path.rsplit_once('.').unwrap_or(("", path));
    // The number of routing groups defaults to EP, and is read only where a token is limited to some of them.
    let is_unread =
        name == "n_group" && layer.settings.get(&format!("{owner}.topk_group")).is_none_or(Value::is_null);
    !is_unread && !name.split('_').any(|word| LAYOUT_WORDS.contains(&word))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Two stages of one layer each, of which the second has this window and these experts on a rank.
    fn built(layout: Layout, window: u32, local_experts: u64) -> BuiltModel {
        let layer = |number: u32, window: u32| Layer {
            chunk: 0,
            path: "decoder.layers.0".into(),
            classes: [(String::new(), "TransformerLayer".into())].into(),
            settings: [
                ("attention.window".into(), json!(window)),
                ("layer_number".into(), json!(number * layout.tp)),
                ("mlp.num_local_experts".into(), json!(local_experts)),
            ]
            .into(),
            sizes: [("mlp.experts.weight1".into(), vec![local_experts, 64])].into(),
        };
        BuiltModel { layers: vec![layer(1, 0), layer(2, window)], layout: layout.clone() }
    }

    #[test]
    fn only_what_a_layer_computes_makes_another_model() {
        let original = built(Layout::default(), 128, 8);
        let spread = Layout { tp: 2, ep: 4, ..Layout::default() };
        assert_eq!(original.difference(&built(spread.clone(), 128, 2)), None);
        assert_eq!(
            original.difference(&built(spread.clone(), 0, 2)).unwrap(),
            "attention.window of layer 1 is 0, and in the script 128"
        );
        assert!(original.difference(&built(spread, 128, 4)).unwrap().contains("the size of mlp.experts"));
    }
}

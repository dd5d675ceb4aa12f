//! A configuration's values by type, under any of their names and with the family's defaults.

use std::fmt::Display;
use std::path::Path;

use profile_agent_core::io::InputError;
use serde_json::{Map, Value};

/// Each row holds the names that families have for one thing.
const SYNONYMS: [&[&str]; 11] = [
    &["hidden_size", "n_embd"],
    &["num_hidden_layers", "n_layer"],
    &["num_attention_heads", "n_head"],
    &["intermediate_size", "n_inner"],
    &["max_position_embeddings", "n_positions"],
    &["attention_dropout", "attn_pdrop"],
    &["hidden_dropout", "resid_pdrop", "residual_dropout"],
    &["attention_bias", "qkv_bias"],
    &["num_experts", "num_local_experts", "n_routed_experts"],
    &["num_experts_per_tok", "experts_per_token"],
    &["sliding_window_pattern", "_sliding_window_pattern"],
];

pub(super) struct Keys<'a> {
    pub path: &'a Path,
    /// What the keys are nested in, such as `text_config.`.
    pub prefix: String,
    pub stated: &'a Map<String, Value>,
    pub defaults: Map<String, Value>,
}

impl Keys<'_> {
    /// The value with the name that it has here. A stated null switches a default off.
    fn find<'k>(&self, key: &'k str) -> Option<(&'k str, &Value)> {
        let own = [key];
        let names = SYNONYMS.iter().copied().find(|names| names.contains(&key)).unwrap_or(&own);
        let mut places = [self.stated, &self.defaults].into_iter();
        let found = places.find_map(|place| names.iter().find_map(|name| Some((*name, place.get(*name)?))));
        found.filter(|(_, value)| !value.is_null())
    }

    pub fn error(&self, key: &str, cause: impl Display) -> InputError {
        InputError::new(self.path, format!("{}{key} {cause}", self.prefix))
    }

    fn typed<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>, InputError> {
        let Some((name, value)) = self.find(key) else { return Ok(None) };
        read(value)
            .map(Some)
            .ok_or_else(|| self.error(name, format_args!("is {value}, and must be {expected}")))
    }

    /// A whole number, which may be 0.
    pub fn count(&self, key: &str) -> Result<Option<u32>, InputError> {
        self.typed(key, "a whole number", whole_number)
    }

    /// A size of a part that a model may lack, which a 0 says too.
    pub fn size(&self, key: &str) -> Result<Option<u32>, InputError> {
        Ok(self.count(key)?.filter(|size| *size > 0))
    }

    pub fn required(&self, key: &str) -> Result<u32, InputError> {
        let size =
            self.typed(key, "a whole number above 0", |value| whole_number(value).filter(|size| *size > 0));
        size?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn switch(&self, key: &str) -> Result<Option<bool>, InputError> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn share(&self, key: &str) -> Result<f64, InputError> {
        let read = |value: &Value| number(value).filter(|share| (0.0..=1.0).contains(share));
        Ok(self.typed(key, "a number from 0 to 1", read)?.unwrap_or(0.0))
    }

    pub fn counts(&self, key: &str) -> Result<Vec<u32>, InputError> {
        let read = |value: &Value| value.as_array()?.iter().map(whole_number).collect();
        Ok(self.typed(key, "a list of whole numbers", read)?.unwrap_or_default())
    }

    /// For each layer, whether a list of the layers' kinds has `kind` there. A cut-down model may list more.
    pub fn layers_of_kind(
        &self,
        key: &str,
        kind: &str,
        layers: u32,
    ) -> Result<Option<Vec<bool>>, InputError> {
        let read = |value: &Value| -> Option<Vec<bool>> {
            value.as_array()?.iter().map(|name| Some(name.as_str()? == kind)).collect()
        };
        let Some(listed) = self.typed(key, "a list of names", read)? else { return Ok(None) };
        match listed.get(..layers as usize) {
            Some(listed) => Ok(Some(listed.to_vec())),
            None => Err(self.error(key, format_args!("lists {} of the {layers} layers", listed.len()))),
        }
    }
}

/// Programs that rewrite a configuration may turn 4096 into 4096.0 or "4096".
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn whole_number(value: &Value) -> Option<u32> {
    let number = number(value)?;
    (number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&number)).then_some(number as u32)
}

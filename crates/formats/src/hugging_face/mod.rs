//! A Hugging Face `config.json`, as the arguments that a trainer would be given for that model.

mod family;
mod keys;
mod translation;

use std::path::Path;

use profile_agent_core::io::{InputError, read_json};
use profile_agent_core::job::{Arguments, Trainer};
use serde_json::{Map, Value};

use family::Family;
use keys::Keys;
use translation::Translation;

const FILE_NAME: &str = "config.json";
/// Where a model of text and images keeps its language model.
const NESTED_UNDER: [&str; 3] = ["text_config", "llm_config", "language_config"];

#[derive(Clone, Debug)]
pub struct ConfiguredModel {
    /// The folder's name, or the file's where that is not the usual one.
    pub name: Option<String>,
    /// They state the model and the usual switches, and neither a sequence length nor a layout.
    pub arguments: Arguments,
    /// The longest sequence that the model is made for.
    pub positions: Option<u32>,
    /// What the arguments leave out, or only approximate.
    pub notes: Vec<String>,
}

/// `path` is the file or its folder. `trainer` is MindSpeed-LLM or today's Megatron-LM.
pub fn read_model(path: &Path, trainer: Trainer) -> Result<ConfiguredModel, InputError> {
    let path = &if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
    let document: Value = read_json(path)?;
    let outer = document.as_object().ok_or_else(|| InputError::new(path, "is not a JSON object"))?;
    let nested = NESTED_UNDER.iter().find_map(|key| Some((*key, outer.get(*key)?.as_object()?)));
    let stated = nested.map_or(outer, |(_, inner)| inner);
    let prefix = nested.map(|(key, _)| format!("{key}.")).unwrap_or_default();

    let mut keys = Keys { path, prefix, stated, defaults: Map::new() };
    let family = family_of(&keys, outer)?;
    keys.defaults.clone_from(&family.defaults);
    if nested.is_some() {
        keys.defaults.extend(family.nested_defaults.clone());
        keys.defaults.extend(
            outer.get("tie_word_embeddings").map(|tied| ("tie_word_embeddings".into(), tied.clone())),
        );
    }
    let (arguments, mut notes) = Translation::of(&keys, &family, trainer)?;
    if nested.is_some() || outer.contains_key("vision_config") {
        notes.push("only the language model is planned".to_owned());
    }
    Ok(ConfiguredModel {
        name: name_of(path),
        arguments,
        positions: keys.size("max_position_embeddings")?,
        notes: notes.into_iter().map(|note| format!("{}: {note}", path.display())).collect(),
    })
}

fn family_of(keys: &Keys, outer: &Map<String, Value>) -> Result<Family, InputError> {
    let class = keys.stated.get("architectures").and_then(|classes| classes[0].as_str());
    let stated = [keys.stated, outer].into_iter().find_map(|place| place.get("model_type")?.as_str());
    let Some(model_type) = stated.or(class.map(|class| Family::type_of_class(class).unwrap_or(class))) else {
        return Err(keys.error("model_type", "is missing, so this is no Hugging Face configuration"));
    };
    let name = model_type.trim().to_lowercase();
    Family::named(&name).or_else(|| Family::named(&format!("{name}_text"))).ok_or_else(|| {
        let known = Family::names().collect::<Vec<_>>().join(", ");
        let cause = format!(
            "the architecture {model_type:?} is not known, so give its launch script with --script. Known are {known}"
        );
        InputError::new(keys.path, cause)
    })
}

fn name_of(path: &Path) -> Option<String> {
    let whole = std::path::absolute(path).ok()?;
    let name = if whole.ends_with(FILE_NAME) { whole.parent()?.file_name() } else { whole.file_stem() };
    Some(name?.to_string_lossy().into_owned())
}

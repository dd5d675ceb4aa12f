//! The agent's settings. `run` checks them with the same code that the job reads them with.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde_json::{Map, Value};

use crate::capture::{EvidenceKind, MAX_BYTES, Timing};
use crate::units::parse_size;

/// A setting `module_steps` is the variable `PROFILE_AGENT_MODULE_STEPS`.
pub fn variable(key: &str) -> String {
    format!("PROFILE_AGENT_{}", key.to_uppercase())
}

const KEYS: [&str; 17] = [
    "output",
    "modules",
    "module_steps",
    "timed_steps",
    "start_step",
    "ranks",
    "stop",
    "operators",
    "run_id",
    "memory_limit",
    "max_size",
    "backend",
    "timing",
    "log",
    "rank",
    "world_size",
    "evidence",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    #[default]
    Auto,
    TorchNpu,
    Acl,
    Torch,
    Cpu,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `None` leaves the agent inert.
    pub output: Option<PathBuf>,
    /// Globs; none means the model's blocks.
    pub modules: Vec<String>,
    pub module_steps: u64,
    pub timed_steps: u64,
    pub start_step: u64,
    /// None means all.
    pub ranks: Vec<RangeInclusive<u32>>,
    pub stop: bool,
    /// The step after a window runs under the framework's profiler.
    pub operators: bool,
    pub run_id: Option<String>,
    pub memory_limit_bytes: Option<u64>,
    /// A capture stops growing here.
    pub max_capture_bytes: u64,
    pub backend: Backend,
    pub timing: Timing,
    pub log: String,
    /// For a trainer that knows better than its launcher's variables.
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    /// `rehearse` sets it.
    pub evidence: EvidenceKind,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            output: None,
            modules: Vec::new(),
            module_steps: 5,
            timed_steps: 5,
            start_step: 0,
            ranks: Vec::new(),
            stop: false,
            operators: false,
            run_id: None,
            memory_limit_bytes: None,
            max_capture_bytes: MAX_BYTES,
            backend: Backend::Auto,
            timing: Timing::Sync,
            log: "warn".into(),
            rank: None,
            world_size: None,
            evidence: EvidenceKind::Trial,
        }
    }
}

impl Settings {
    /// Each setting from `overrides` where it is there and not null, else from the environment.
    pub fn load(overrides: &Map<String, Value>) -> Result<Self, String> {
        if let Some(key) = overrides.keys().find(|key| !KEYS.contains(&key.as_str())) {
            return Err(format!("unknown setting {key:?}; the settings are {}", KEYS.join(", ")));
        }
        let mut settings = Self::default();
        for key in KEYS {
            let variable = variable(key);
            let (name, text) =
                match (overrides.get(key).filter(|v| !v.is_null()), std::env::var_os(&variable)) {
                    (Some(value), _) => (key, as_text(value)),
                    (None, Some(path)) if key == "output" => {
                        // A path need not be UTF-8.
                        settings.output = (!path.is_empty()).then(|| path.into());
                        continue;
                    }
                    (None, Some(text)) => (variable.as_str(), text.to_string_lossy().into_owned()),
                    (None, None) => continue,
                };
            settings.set(key, &text).map_err(|cause| format!("{name}: {cause}"))?;
        }
        if settings.module_steps == 0 && settings.timed_steps == 0 {
            return Err("module steps and timed steps are both 0, which leaves nothing to measure".into());
        }
        Ok(settings)
    }

    pub fn measures(&self, rank: u32) -> bool {
        self.ranks.is_empty() || self.ranks.iter().any(|range| range.contains(&rank))
    }

    /// An empty value leaves the default, as `VAR= command` is meant to.
    pub fn set(&mut self, key: &str, raw: &str) -> Result<(), String> {
        let text = raw.trim();
        match key {
            _ if text.is_empty() => {}
            "output" => self.output = Some(raw.into()),
            "modules" => self.modules = items(text).map(str::to_owned).collect(),
            "module_steps" => self.module_steps = count(text)?,
            "timed_steps" => self.timed_steps = count(text)?,
            "start_step" => self.start_step = count(text)?,
            "ranks" if text.eq_ignore_ascii_case("all") => {}
            "ranks" => self.ranks = items(text).map(rank_range).collect::<Result<_, _>>()?,
            "stop" => self.stop = switch(text)?,
            "operators" => self.operators = switch(text)?,
            "run_id" => self.run_id = Some(text.into()),
            "memory_limit" => self.memory_limit_bytes = Some(parse_size(text)?),
            "max_size" => self.max_capture_bytes = parse_size(text)?.min(MAX_BYTES),
            "backend" => {
                use Backend::*;
                let names =
                    [("auto", Auto), ("torch-npu", TorchNpu), ("acl", Acl), ("torch", Torch), ("cpu", Cpu)];
                self.backend = choice(text, &names)?;
            }
            "timing" => self.timing = choice(text, &[("sync", Timing::Sync), ("events", Timing::Events)])?,
            "log" => self.log = text.into(),
            "rank" => self.rank = Some(count(text)?),
            "world_size" => self.world_size = Some(count(text)?),
            "evidence" => {
                use EvidenceKind::*;
                self.evidence = choice(text, &[("trial", Trial), ("solo", Solo), ("rehearsal", Rehearsal)])?;
            }
            _ => return Err(format!("there is no setting {key:?}")),
        }
        Ok(())
    }
}

fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn count<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a whole number of 0 or more"))
}

fn rank_range(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = count(first).and_then(|first| Ok(first..=count(last)?)).ok();
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| format!("{text:?} is not a rank or a range, as in 0,8-15"))
}

fn switch(text: &str) -> Result<bool, String> {
    choice(text, &[("0", false), ("1", true), ("false", false), ("true", true), ("no", false), ("yes", true)])
}

fn choice<T: Copy>(text: &str, names: &[(&str, T)]) -> Result<T, String> {
    let spelled = text.replace('_', "-");
    names.iter().find(|(name, _)| name.eq_ignore_ascii_case(&spelled)).map(|(_, value)| *value).ok_or_else(
        || {
            format!(
                "{text:?} is not one of {}",
                names.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
            )
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn load(overrides: Value) -> Result<Settings, String> {
        Settings::load(overrides.as_object().unwrap())
    }

    #[test]
    fn values_read_as_people_type_them() {
        let settings = load(
            json!({"ranks": " 0, 8-15,", "backend": "Torch_NPU", "stop": true, "modules": ["a", "b.*"]}),
        );
        let settings = settings.unwrap();
        assert_eq!([0, 1, 8, 15, 16].map(|rank| settings.measures(rank)), [true, false, true, true, false]);
        assert_eq!((settings.backend, settings.stop), (Backend::TorchNpu, true));
        assert_eq!(settings.modules, ["a", "b.*"]);
    }

    #[test]
    fn a_bad_value_names_its_setting() {
        for (key, value) in
            [("module_steps", "-1"), ("ranks", "9-2"), ("backend", "tpu"), ("memory_limit", "lots")]
        {
            let error = load(json!({key: value})).unwrap_err();
            assert!(error.contains(key) && error.contains(value), "{error}");
        }
        assert!(load(json!({"outptu": "x"})).unwrap_err().contains("outptu"));
    }
}

//! What the driver is told, through the environment.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::{Error, Result};

const REPORT: &str = "PROFILE_AGENT_NULL_REPORT";
const CAPACITY: &str = "PROFILE_AGENT_NULL_CAPACITY";
const OVERCOMMIT: &str = "PROFILE_AGENT_NULL_OVERCOMMIT";
const CHIP: &str = "PROFILE_AGENT_NULL_CHIP";
const CANN_VERSION: &str = "PROFILE_AGENT_NULL_CANN_VERSION";
const DEVICES: &str = "PROFILE_AGENT_NULL_DEVICES";
const ROUTING: &str = "PROFILE_AGENT_NULL_ROUTING";
const MAIL: &str = "PROFILE_AGENT_NULL_MAIL";
const ROOT_FLAGS: &str = "PROFILE_AGENT_NULL_ROOT_FLAGS";
const WORKSPACES: &str = "PROFILE_AGENT_NULL_WORKSPACES";

/// Which experts a router's top-k picks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Tokens take the experts in turn.
    Balanced,
    /// Every token takes the first k, which are those of expert-parallel rank 0.
    Worst,
}

/// What becomes of an operator's estimated workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workspaces {
    /// It is only reported, so torch_npu's counters hold tensors alone.
    Estimate,
    /// The tensors in it are also asked of torch_npu, as a real operator would.
    Claim,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Where the [`Report`](crate::Report) goes.
    pub report: Option<PathBuf>,
    /// The device's memory, in bytes.
    pub capacity: u64,
    /// Whether requests past the capacity are granted, to learn by how much a job is over.
    pub overcommit: bool,
    /// A name that torch_npu knows.
    pub chip: String,
    pub cann_version: String,
    /// How many devices the machine has.
    pub devices: u32,
    pub routing: Routing,
    /// A folder that a job's ranks share, for the shapes that one stage sends the next.
    pub mail: Option<PathBuf>,
    /// Megatron's `do_train`, `do_valid` and `do_test`, for ranks that get them by broadcast.
    pub root_flags: [bool; 3],
    pub workspaces: Workspaces,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            report: None,
            capacity: 62_420 << 20,
            overcommit: false,
            chip: "Ascend910B1".into(),
            cann_version: "8.5.0".into(),
            devices: 8,
            routing: Routing::Balanced,
            mail: None,
            root_flags: [true, false, false],
            workspaces: Workspaces::Estimate,
        }
    }
}

impl Settings {
    /// Every variable, so that none is inherited. An empty one stands for its default.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let routing = match self.routing {
            Routing::Balanced => "balanced",
            Routing::Worst => "worst",
        };
        let workspaces = match self.workspaces {
            Workspaces::Estimate => "estimate",
            Workspaces::Claim => "claim",
        };
        let root_flags = self.root_flags.map(|flag| u8::from(flag).to_string()).join(",");
        vec![
            (REPORT, self.report.clone().unwrap_or_default().into()),
            (CAPACITY, self.capacity.to_string().into()),
            (OVERCOMMIT, u8::from(self.overcommit).to_string().into()),
            (CHIP, self.chip.clone().into()),
            (CANN_VERSION, self.cann_version.clone().into()),
            (DEVICES, self.devices.to_string().into()),
            (ROUTING, routing.into()),
            (MAIL, self.mail.clone().unwrap_or_default().into()),
            (ROOT_FLAGS, root_flags.into()),
            (WORKSPACES, workspaces.into()),
        ]
    }

    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut settings = Self::default();
        for (variable, _) in settings.variables() {
            if let Some(value) = lookup(variable).filter(|value| !value.is_empty()) {
                settings.set(variable, value)?;
            }
        }
        Ok(settings)
    }

    fn set(&mut self, variable: &'static str, value: OsString) -> Result<()> {
        let text = value.to_string_lossy().into_owned();
        let not = |expected| Error::Setting { variable, value: text.clone(), expected };
        match (variable, text.as_str()) {
            (REPORT, _) => self.report = Some(value.into()),
            (MAIL, _) => self.mail = Some(value.into()),
            (CHIP, _) => self.chip = text,
            (CANN_VERSION, _) => self.cann_version = text,
            (CAPACITY, _) => self.capacity = text.parse().map_err(|_| not("a number of bytes"))?,
            (OVERCOMMIT, _) => self.overcommit = flag(&text).ok_or_else(|| not("0 or 1"))?,
            (DEVICES, _) => self.devices = text.parse().map_err(|_| not("a number of devices"))?,
            (ROUTING, "balanced") => self.routing = Routing::Balanced,
            (ROUTING, "worst") => self.routing = Routing::Worst,
            (ROUTING, _) => return Err(not("balanced or worst")),
            (WORKSPACES, "estimate") => self.workspaces = Workspaces::Estimate,
            (WORKSPACES, "claim") => self.workspaces = Workspaces::Claim,
            (WORKSPACES, _) => return Err(not("estimate or claim")),
            (ROOT_FLAGS, _) => {
                self.root_flags = flags(&text).ok_or_else(|| not("three flags, as in 1,0,0"))?
            }
            _ => unreachable!("{variable} is no setting"),
        }
        Ok(())
    }
}

fn flag(text: &str) -> Option<bool> {
    ["0", "1"].contains(&text).then_some(text == "1")
}

fn flags(text: &str) -> Option<[bool; 3]> {
    text.split(',').map(flag).collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn settings_survive_the_environment() {
        let changed = Settings {
            report: Some("/输出/report.json".into()),
            capacity: 5,
            overcommit: true,
            chip: "Ascend910_9391".into(),
            cann_version: "8.2.RC1".into(),
            devices: 16,
            routing: Routing::Worst,
            mail: Some("mail".into()),
            root_flags: [true, true, false],
            workspaces: Workspaces::Claim,
        };
        for settings in [Settings::default(), changed] {
            let variables: HashMap<_, _> = settings.variables().into_iter().collect();
            assert_eq!(Settings::from_variables(|name| variables.get(name).cloned()).unwrap(), settings);
        }
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for bad in [CAPACITY, OVERCOMMIT, DEVICES, ROUTING, ROOT_FLAGS, WORKSPACES] {
            let error = Settings::from_variables(|name| (name == bad).then(|| "1,0".into())).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{bad} is \"1,0\", but must be")), "{error}");
        }
    }
}

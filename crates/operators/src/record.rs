//! What the database holds of an operator.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::operator::{DataType, Operator};

/// Stands for a part of an environment that was not given.
pub const UNKNOWN: &str = "unknown";

/// Where an operator ran. A part left out is stored as unknown, and in a look-up allows any.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Environment {
    pub device: Option<String>,
    pub cann: Option<String>,
    pub driver: Option<String>,
    pub jit: Option<bool>,
}

impl Environment {
    pub(super) fn allows_device(&self, other: &Self) -> bool {
        allows(&self.device, &other.device)
    }

    pub fn allows(&self, other: &Self) -> bool {
        self.allows_device(other)
            && allows(&self.cann, &other.cann)
            && allows(&self.driver, &other.driver)
            && self.jit.is_none_or(|jit| other.jit == Some(jit))
    }
}

fn allows(wanted: &Option<String>, found: &Option<String>) -> bool {
    wanted
        .as_ref()
        .is_none_or(|wanted| found.as_ref().is_some_and(|found| found.eq_ignore_ascii_case(wanted)))
}

impl Display for Environment {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.device.as_deref().unwrap_or(UNKNOWN))?;
        for (name, version) in [("CANN", &self.cann), ("driver", &self.driver)] {
            if let Some(version) = version.as_deref().filter(|&version| version != UNKNOWN) {
                write!(out, ", {name} {version}")?;
            }
        }
        out.write_str(if self.jit == Some(true) { ", JIT" } else { "" })
    }
}

/// An operator's mean time in one environment.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub operator: Operator,
    pub environment: Environment,
    /// MindSpeed's `dtype`.
    pub precision: DataType,
    pub duration_us: f64,
    pub samples: u64,
}

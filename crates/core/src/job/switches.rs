//! The trainer's flags that a layout adds to its job, or drops from it.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Both lists are sorted, and name a flag at most once between them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Switches {
    /// Each as `--name` or `--name=value`. A flag that the job already passes gets this value.
    pub add: Vec<Cow<'static, str>>,
    pub drop: Vec<Cow<'static, str>>,
}

/// The name and the value of `--name=value`. A bare `--name` has an empty value.
pub(crate) fn name_and_value(word: &str) -> (&str, &str) {
    word.split_once('=').unwrap_or((word, ""))
}

impl Switches {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn len(&self) -> usize {
        self.add.len() + self.drop.len()
    }

    /// Adds `--name` or `--name=value`, in place of whatever was said of that flag.
    pub fn add_flag(&mut self, word: impl Into<Cow<'static, str>>) {
        let word = word.into();
        self.forget(name_and_value(&word).0);
        self.add.push(word);
        self.add.sort();
    }

    /// Drops a flag, in place of whatever was said of it.
    pub fn drop_flag(&mut self, name: impl Into<Cow<'static, str>>) {
        let name = name.into();
        self.forget(&name);
        self.drop.push(name);
        self.drop.sort();
    }

    /// Leaves a flag as the job has it.
    pub fn forget(&mut self, name: &str) {
        self.add.retain(|word| name_and_value(word).0 != name);
        self.drop.retain(|dropped| dropped != name);
    }

    /// The added flags with their values.
    pub fn added(&self) -> impl Iterator<Item = (&str, &str)> {
        self.add.iter().map(|word| name_and_value(word))
    }

    pub fn drops(&self, name: &str) -> bool {
        self.drop.iter().any(|dropped| dropped == name)
    }

    /// Whether a flag is added or dropped.
    pub fn mentions(&self, name: &str) -> bool {
        self.drops(name) || self.added().any(|(added, _)| added == name)
    }

    /// Whether these make every change that `other` makes.
    pub fn include(&self, other: &Self) -> bool {
        other.add.iter().all(|word| self.add.contains(word)) && other.drop.iter().all(|name| self.drops(name))
    }

    /// As the options of `simulate`, `script apply` and `rehearse`, quoted for a shell where they must be.
    pub fn options(&self) -> Vec<String> {
        let added = self.add.iter().map(|word| match word.contains(' ') {
            true => format!("--add-flag='{word}'"),
            false => format!("--add-flag={word}"),
        });
        added.chain(self.drop.iter().map(|name| format!("--drop-flag={name}"))).collect()
    }
}

/// As in `with --swap-optimizer and without --reuse-fp32-param`.
impl fmt::Display for Switches {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = Vec::new();
        for (lead, words) in [("with", &self.add), ("without", &self.drop)] {
            if !words.is_empty() {
                parts.push(format!("{lead} {}", words.join(" ")));
            }
        }
        out.write_str(&parts.join(" and "))
    }
}

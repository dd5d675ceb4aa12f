//! What `script show` tells.

use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, ModelSizes, Trainers};
use profile_agent_shell::{Cell, string};
use serde::Serialize;
use serde_json::{Map, Value};

use super::flags::FlagUse;
use super::launch::shown;
use super::{Dialect, Script};

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Each known flag as spelled, with its words joined by one space, or `true` for a switch.
    pub flags: Map<String, Value>,
    /// What the launcher is told, or takes from Slurm.
    pub nodes: Option<u32>,
    pub devices_per_node: Option<u32>,
    /// Flags whose value is unknown, and unknown words that may hold flags.
    pub unknown: Vec<String>,
    pub unknown_details: Vec<UnknownValue>,
    /// The flags that the table of flags lacks, as spelled.
    pub unrecognised_flags: Vec<String>,
    pub program: String,
    /// Those that the script may be written for.
    pub trainers: Trainers,
    pub dialect: Option<Dialect>,
    pub layout: Option<Layout>,
    pub model: ModelSizes,
    pub warnings: Vec<String>,
}

/// Something that only running the script could tell.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct UnknownValue {
    pub flag: String,
    pub file: String,
    pub line: usize,
    pub cause: String,
}

impl UnknownValue {
    pub(super) fn refusal(&self) -> String {
        let Self { flag, file, line, cause } = self;
        format!(
            "{file}:{line}: {flag} cannot be known without running the script: it depends on {cause}. Give the \
             variable with --set NAME=VALUE, or the script's arguments after --"
        )
    }
}

impl Script {
    pub fn report(&self) -> Report {
        let (mut flags, mut details) = (Map::new(), Vec::<UnknownValue>::new());
        for flag in &self.flags.uses {
            let spelled = string(&flag.word);
            details.retain(|unknown| unknown.flag != spelled);
            if let Some(unknown) = self.describe_unknown(flag) {
                flags.shift_remove(&spelled);
                details.push(unknown);
            } else {
                flags.insert(
                    spelled,
                    if flag.values.is_empty() {
                        Value::Bool(true)
                    } else {
                        self.readable(&flag.value()).into()
                    },
                );
            }
        }
        details.extend(self.flags.strays.iter().map(|stray| self.describe_stray(stray)));
        details.dedup();
        Report {
            flags,
            nodes: self.nodes(),
            devices_per_node: self.devices_per_node(),
            unknown: details.iter().map(|unknown| unknown.flag.clone()).collect(),
            unknown_details: details,
            unrecognised_flags: self.unrecognised_flags(),
            trainers: self.trainers(),
            program: shown(&self.launch.program),
            dialect: self.dialect(),
            layout: self.layout().ok().filter(|_| self.unread_settings().is_none()),
            model: self.model(),
            warnings: self.warnings().into_iter().chain(self.unread_settings()).collect(),
        }
    }

    fn unrecognised_flags(&self) -> Vec<String> {
        let unrecognised =
            self.flags.uses.iter().filter(|used| used.meaning.is_none() && used.name.len() > 2);
        let spelled: BTreeSet<String> = unrecognised.map(|used| string(&used.word)).collect();
        spelled.into_iter().collect()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let located = |(place, warning): &(_, String)| format!("{}: {warning}", self.trace.name(*place));
        let mut warnings: Vec<String> = self.trace.warnings.iter().map(located).collect();
        warnings.dedup();
        if self.trace.document().needs_conversion() {
            let path = self.path().display();
            warnings.push(format!(
                "{path}: bash needs LF line ends and no byte order mark; dos2unix converts a script"
            ));
        }
        warnings
    }

    pub(super) fn describe_unknown(&self, flag: &FlagUse) -> Option<UnknownValue> {
        flag.unknown().map(|unknown| self.describe(string(&flag.word), unknown))
    }

    /// A word that may hold flags goes by the expansion that brought it in, such as `$EXTRA`.
    pub(super) fn describe_stray(&self, stray: &Cell) -> UnknownValue {
        let trail = stray.trail();
        let text = trail.iter().map(|span| self.trace.files[span.file].1.text(span.range()));
        let name = text
            .clone()
            .find(|text| !text.starts_with("$(") && !text.starts_with('`'))
            .or(text.clone().next_back());
        self.describe(
            name.unwrap_or_else(|| "a part of the command".into()),
            stray.unknown().unwrap_or_default(),
        )
    }

    fn describe(&self, flag: String, unknown: usize) -> UnknownValue {
        let unknown = &self.trace.unknowns[unknown];
        UnknownValue {
            flag,
            file: self.trace.files[unknown.place.file].0.display().to_string(),
            line: self.trace.line(unknown.place),
            cause: unknown.cause.clone(),
        }
    }
}

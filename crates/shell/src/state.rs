//! What a shell holds at one moment.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use brush_parser::ast;

use crate::document::chars_of;
use crate::inputs::Inputs;
use crate::source::Source;
use crate::status::Status;
use crate::text::{START_FOLDER, Span, Text, computed, placeholder};

/// References that go on longer than this run in a circle.
const MAX_REFERENCES: usize = 8;

/// A scalar is an array with the one key `0`, as in bash.
pub type Elements = Vec<(String, Text)>;

#[derive(Clone, Debug, Default)]
pub struct Variable {
    pub elements: Arc<Elements>,
    pub exported: bool,
    pub integer: bool,
    pub associative: bool,
    /// What `declare -l` or `-u` does to each value.
    pub changes_case: Option<fn(&str) -> String>,
    /// The variable that it stands for, after `declare -n`.
    pub reference: Option<String>,
    /// The unknown that hides how many elements there are.
    pub open_ended: Option<usize>,
}

impl Variable {
    pub fn scalar(text: Text) -> Self {
        Self { elements: Arc::new(vec![("0".into(), text)]), ..Self::default() }
    }

    pub fn exported(text: Text) -> Self {
        Self { exported: true, ..Self::scalar(text) }
    }

    /// The highest index of an array.
    pub fn last_index(&self) -> Option<i64> {
        self.elements.last().and_then(|(key, _)| key.parse().ok())
    }

    pub fn get(&self, key: &str) -> Option<&Text> {
        self.elements.iter().find(|(known, _)| known == key).map(|(_, text)| text)
    }

    pub fn values(&self) -> Vec<Text> {
        self.elements.iter().map(|(_, text)| text.clone()).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Flow {
    #[default]
    Normal,
    /// With the number of loops still to leave.
    Break(usize),
    Continue(usize),
    Return,
    Exit(Span),
}

#[derive(Clone, Default)]
pub struct State {
    pub variables: BTreeMap<String, Variable>,
    pub functions: BTreeMap<String, (Rc<Source>, Rc<ast::CompoundCommand>)>,
    /// For each function at work, the values that its `local` names hide.
    pub hidden: Vec<BTreeMap<String, Option<Variable>>>,
    pub script_name: Text,
    pub arguments: Vec<Text>,
    pub folder: Text,
    pub pushed_folders: Vec<Text>,
    /// Where `getopts` goes on inside a word, with the `OPTIND` that this holds for.
    pub option_position: Option<(usize, usize)>,
    pub flow: Flow,
    pub last_status: Option<Status>,
    /// The number that the last command gave to `return` or `exit`.
    pub last_code: Option<usize>,
    /// What is left of standard input, where the script itself gives it.
    pub input: Option<Text>,
    /// Standard output, inside `$(...)` or before a pipe.
    pub output: Option<Text>,
    /// Code that could not be read has run, so a variable that seems unset may not be.
    pub unread_code: Option<usize>,
    pub unset_is_error: bool,
    pub export_all: bool,
    pub pipe_fails: bool,
    /// `shopt -s nocasematch`.
    pub ignores_case: bool,
    /// `shopt -s lastpipe`.
    pub runs_last_of_pipe: bool,
}

pub const USUAL_SEPARATORS: &str = " \t\n";

/// What every new shell sets, whatever its environment holds.
pub fn own_variables(script_name: &Text) -> [(String, Variable); 3] {
    let values =
        [("BASH_SOURCE", script_name.clone()), ("IFS", computed(USUAL_SEPARATORS)), ("OPTIND", computed(1))];
    values.map(|(name, value)| (name.to_owned(), Variable::scalar(value)))
}

impl State {
    pub fn initial(path: &Path, inputs: &Inputs, job_variables: Vec<(String, String)>) -> Self {
        let started_as = inputs.workspace.as_ref().and_then(|workspace| workspace.started_as.as_ref());
        let script_name = match started_as {
            Some(started_as) => computed(chars_of(started_as.as_os_str().as_encoded_bytes())),
            None => {
                computed(format!("./{}", chars_of(path.file_name().unwrap_or_default().as_encoded_bytes())))
            }
        };
        let given = job_variables.into_iter().chain(inputs.variables.clone());
        let mut variables: BTreeMap<_, _> =
            given.map(|(name, value)| (name, Variable::exported(computed(value)))).collect();
        variables.extend(own_variables(&script_name));
        Self {
            variables,
            script_name,
            arguments: inputs.arguments.iter().map(computed).collect(),
            folder: placeholder(START_FOLDER),
            ..Self::default()
        }
    }

    /// The name that `name` stands for.
    pub fn target(&self, name: &str) -> String {
        let mut name = name;
        for _ in 0..MAX_REFERENCES {
            match self.variables.get(name).and_then(|variable| variable.reference.as_deref()) {
                Some(next) => name = next,
                None => break,
            }
        }
        name.to_owned()
    }

    pub fn variable(&self, name: &str) -> Option<&Variable> {
        self.variables.get(&self.target(name))
    }

    /// Makes the variable if it is unset.
    pub fn variable_mut(&mut self, name: &str) -> &mut Variable {
        self.variables.entry(self.target(name)).or_default()
    }

    pub fn restore(&mut self, saved: impl IntoIterator<Item = (String, Option<Variable>)>) {
        for (name, variable) in saved {
            match variable {
                Some(variable) => self.variables.insert(name, variable),
                None => self.variables.remove(&name),
            };
        }
    }
}

//! The shell's variables, and how two possible futures become one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use brush_parser::ast;

use super::source::Source;
use super::text::{Cell, Span, Text, computed, first_unknown, joined, string};
use super::{START_FOLDER, Shell, Status, Unknown, placeholder};
use crate::{Conventions, Inputs};

const VARIABLES_A_STEP: usize = 20;

/// A scalar is an array with the one key `0`, as in bash.
pub type Elements = Vec<(String, Text)>;

#[derive(Clone, Debug, Default)]
pub struct Variable {
    pub elements: Arc<Elements>,
    pub exported: bool,
    pub integer: bool,
    pub associative: bool,
    /// The unknown that hides how many elements there are.
    pub open_ended: Option<usize>,
}

impl Variable {
    pub fn scalar(text: Text) -> Self {
        Self { elements: Arc::new(vec![("0".into(), text)]), ..Self::default() }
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
    pub flow: Flow,
    pub last_status: Option<Status>,
    /// Standard output, inside `$(...)`.
    pub output: Option<Text>,
    /// Code that could not be read has run, so a variable that seems unset may not be.
    pub unread_code: Option<usize>,
    pub unset_is_error: bool,
    pub export_all: bool,
}

impl State {
    pub fn initial(path: &Path, inputs: &Inputs, conventions: &Conventions) -> Self {
        let started_as = inputs.workspace.as_ref().and_then(|workspace| workspace.started_as.as_ref());
        let script_name = match started_as {
            Some(started_as) => computed(started_as.to_string_lossy()),
            None => computed(format!("./{}", path.file_name().unwrap_or_default().to_string_lossy())),
        };
        let scheduled = conventions.scheduler_variables.iter().cloned();
        let exported = |value| Variable { exported: true, ..Variable::scalar(computed(value)) };
        let mut variables: BTreeMap<_, _> =
            scheduled.chain(inputs.variables.clone()).map(|(name, value)| (name, exported(value))).collect();
        variables.insert("BASH_SOURCE".into(), Variable::scalar(script_name.clone()));
        Self {
            variables,
            script_name,
            arguments: inputs.arguments.iter().map(computed).collect(),
            folder: placeholder(START_FOLDER),
            ..Self::default()
        }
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

impl Shell<'_> {
    pub(crate) fn set(&mut self, name: &str, text: Text) {
        self.set_element(name, "0", text);
    }

    pub(crate) fn set_element(&mut self, name: &str, key: &str, text: Text) {
        let text = self.supplied(name, &text).unwrap_or(text);
        if name == "BASH_ARGV0" {
            self.state.script_name = text.clone();
        }
        let variable = self.state.variables.entry(name.to_owned()).or_default();
        variable.exported |= self.state.export_all;
        let elements = Arc::make_mut(&mut variable.elements);
        match elements.iter_mut().find(|(known, _)| known == key) {
            Some(element) => element.1 = text,
            None => elements.push((key.to_owned(), text)),
        }
        if !variable.associative {
            elements.sort_by_key(|(key, _)| key.parse::<i64>().ok());
        }
    }

    /// What the user gave for a variable whose value would be unknown.
    fn supplied(&self, name: &str, text: &[Cell]) -> Option<Text> {
        let value = self.inputs.get(name)?;
        first_unknown(text).map(|_| computed(value))
    }

    /// Copies count as steps, so that a script with very many variables is refused soon.
    fn copy_of_state(&mut self) -> State {
        self.steps += self.state.variables.len() / VARIABLES_A_STEP;
        self.state.clone()
    }

    /// Runs `body` and forgets what it did to the variables, as a subshell does.
    pub(crate) fn isolated(&mut self, body: impl FnOnce(&mut Self) -> Result<Status>) -> Result<Status> {
        let (saved, departed) = (self.copy_of_state(), self.departed.len());
        let status = body(self)?;
        self.departed.truncate(departed);
        let inner = std::mem::replace(&mut self.state, saved);
        self.state.output = inner.output;
        Ok(status)
    }

    /// Runs one of two branches, or both when the condition is unknown.
    pub(crate) fn branch(
        &mut self,
        condition: Status,
        then: impl FnOnce(&mut Self) -> Result<Status>,
        otherwise: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        let cause = match condition {
            Status::Known(true) => return then(self),
            Status::Known(false) => return otherwise(self),
            Status::Unknown(cause) => cause,
        };
        let before = self.copy_of_state();
        let first_status = then(self)?;
        let first = std::mem::replace(&mut self.state, before);
        let second_status = otherwise(self)?;
        // A branch that exits starts no training later on, so the other one tells all.
        match (first.flow, self.state.flow) {
            (Flow::Exit(_), _) => return Ok(second_status),
            (_, Flow::Exit(_)) => self.state = first,
            (one, other) if one == other => self.merge(first, cause),
            (Flow::Normal, _) => self.departed.push((std::mem::replace(&mut self.state, first), cause)),
            _ => self.departed.push((first, cause)),
        }
        Ok(if first_status == second_status { first_status } else { Status::Unknown(cause) })
    }

    /// Ends a loop, an iteration or a function: `after` says how each way of leaving goes on. The
    /// branches that left early since `mark` and end here are merged back in.
    pub(crate) fn rejoin(&mut self, mark: usize, after: impl Fn(Flow) -> Flow) {
        self.state.flow = after(self.state.flow);
        for (mut state, cause) in self.departed.split_off(mark) {
            state.flow = after(state.flow);
            match (state.flow, self.state.flow) {
                (one, other) if one == other => self.merge(state, cause),
                (_, Flow::Exit(_)) => self.state = state,
                (Flow::Normal, _) => self.departed.push((std::mem::replace(&mut self.state, state), cause)),
                _ => self.departed.push((state, cause)),
            }
        }
    }

    fn merge(&mut self, other: State, cause: usize) {
        let names: BTreeSet<String> =
            self.state.variables.keys().chain(other.variables.keys()).cloned().collect();
        for name in names {
            let ours = self.state.variables.get(&name).cloned().unwrap_or_default();
            let theirs = other.variables.get(&name).cloned().unwrap_or_default();
            if !Arc::ptr_eq(&ours.elements, &theirs.elements) {
                let merged = self.merge_variable(&name, ours, theirs, cause);
                self.state.variables.insert(name, merged);
            }
        }
        let (ours, theirs) = (self.state.arguments.clone(), other.arguments);
        if string(&joined(&ours)) != string(&joined(&theirs)) {
            self.state.arguments = vec![self.either(&joined(&ours), &joined(&theirs), cause)];
        }
        if let (Some(ours), Some(theirs)) = (self.state.output.take(), other.output) {
            self.state.output = Some(self.either(&ours, &theirs, cause));
        }
        self.state.folder = self.either(&self.state.folder.clone(), &other.folder, cause);
        self.state.functions.extend(other.functions);
        self.state.unread_code = self.state.unread_code.or(other.unread_code);
    }

    fn merge_variable(&mut self, name: &str, ours: Variable, theirs: Variable, cause: usize) -> Variable {
        let (mine, others) = (ours.values(), theirs.values());
        let mut merged = Variable { exported: ours.exported || theirs.exported, ..ours.clone() };
        let same = mine.iter().zip(&others).take_while(|(a, b)| string(a) == string(b)).count();
        if same == mine.len().max(others.len()) {
            return merged;
        }
        if mine.len().max(others.len()) == 1 {
            let text = self.either(&joined(&mine), &joined(&others), cause);
            merged.elements = Arc::new(vec![("0".into(), self.supplied(name, &text).unwrap_or(text))]);
            return merged;
        }
        // A flag stays with its value, so that the choice is known to be about that flag.
        let is_flag = |text: &Text| string(text).starts_with("--");
        let splits_flag = [&mine, &others].iter().any(|all| all.get(same).is_some_and(|text| !is_flag(text)));
        let same = if splits_flag { mine[..same].iter().rposition(is_flag).unwrap_or(same) } else { same };
        let rest = self.choice(joined(&mine[same..]), joined(&others[same..]), cause);
        let mut elements = ours.elements[..same].to_vec();
        elements.push((same.to_string(), placeholder(rest)));
        Variable { elements: Arc::new(elements), open_ended: Some(rest), ..merged }
    }

    /// Text that is one of two. The flags that both start with stay known.
    pub(crate) fn either(&mut self, one: &[Cell], other: &[Cell], cause: usize) -> Text {
        let common = one.iter().zip(other).take_while(|(a, b)| a.ch == b.ch).count();
        if common == one.len().max(other.len()) {
            return one.to_vec();
        }
        let starts_flag = |text: &[Cell], at: usize| {
            let mut rest = text[at..].iter().skip_while(|cell| cell.ch.is_whitespace());
            text.get(at).is_none_or(|cell| cell.ch.is_whitespace())
                && rest.next().is_none_or(|cell| cell.ch == '-')
        };
        let cut = (1..=common).rev().find(|at| starts_flag(one, *at) && starts_flag(other, *at)).unwrap_or(0);
        let mut text = one[..cut].to_vec();
        if cut > 0 {
            text.push(Cell::computed(' '));
        }
        text.extend(placeholder(self.choice(one[cut..].to_vec(), other[cut..].to_vec(), cause)));
        text
    }

    fn choice(&mut self, one: Text, other: Text, cause: usize) -> usize {
        let condition = &self.trace.unknowns[cause];
        let inputs = condition.inputs
            ^ self.trace.fingerprint(&one).rotate_left(1)
            ^ self.trace.fingerprint(&other).rotate_left(2);
        self.add_unknown(Unknown {
            alternatives: vec![one, other],
            absent: false,
            inputs,
            ..condition.clone()
        })
    }
}

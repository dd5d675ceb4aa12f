//! Subshells and branches, and how two possible futures become one.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use crate::shell::Shell;
use crate::state::{Flow, State, Variable};
use crate::status::Status;
use crate::text::{Cell, Text, joined, placeholder, string};
use crate::trace::Unknown;

const VARIABLES_A_STEP: usize = 20;
const CHARS_A_STEP: usize = 10_000;

impl Shell<'_> {
    /// Copies count as steps, so that a script with very many variables is refused soon.
    fn copy_of_state(&mut self) -> State {
        let stream_chars: usize =
            [&self.state.input, &self.state.output].into_iter().flatten().map(Vec::len).sum();
        self.steps += self.state.variables.len() / VARIABLES_A_STEP + stream_chars / CHARS_A_STEP;
        self.state.clone()
    }

    /// Runs `body` and forgets what it did to the variables, as a subshell does.
    pub(crate) fn isolated(&mut self, body: impl FnOnce(&mut Self) -> Result<Status>) -> Result<Status> {
        let (saved, departed) = (self.copy_of_state(), self.departed.len());
        let status = body(self)?;
        self.departed.truncate(departed);
        let inner = std::mem::replace(&mut self.state, saved);
        self.state.output = inner.output;
        self.state.input = inner.input;
        self.state.last_code = inner.last_code;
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
        let left_to_read = |state_input: &Option<Text>| state_input.as_ref().map(Vec::len);
        if left_to_read(&self.state.input) != left_to_read(&other.input) {
            self.state.input = None;
        }
        if self.state.pushed_folders.len() != other.pushed_folders.len() {
            self.state.pushed_folders.clear();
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

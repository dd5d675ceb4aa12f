//! Assignments and declarations.

use std::sync::Arc;

use anyhow::Result;
use brush_parser::ast::{self, CommandPrefixOrSuffixItem as Item};

use crate::shell::Shell;
use crate::source::Source;
use crate::state::{USUAL_SEPARATORS, Variable};
use crate::status::{SUCCESS, Status};
use crate::text::{Cell, Text, computed, first_unknown, placeholder, string};

impl Shell<'_> {
    pub(crate) fn set(&mut self, name: &str, text: Text) {
        self.set_element(name, "0", text);
    }

    pub(crate) fn set_element(&mut self, name: &str, key: &str, text: Text) {
        let mut text = self.supplied(name, &text).unwrap_or(text);
        if name == "BASH_ARGV0" {
            self.state.script_name = text.clone();
        }
        let export_all = self.state.export_all;
        let variable = self.state.variable_mut(name);
        variable.exported |= export_all;
        if let Some(change_case) = variable.changes_case {
            text = computed(change_case(&string(&text)));
        }
        let elements = Arc::make_mut(&mut variable.elements);
        match elements.iter_mut().find(|(known, _)| known == key) {
            Some(element) => element.1 = text,
            None => elements.push((key.to_owned(), text)),
        }
        if !variable.associative {
            elements.sort_by_key(|(key, _)| key.parse::<i64>().ok());
        }
    }

    pub(crate) fn set_array(&mut self, name: &str, values: Vec<Text>) {
        let variable = self.state.variable_mut(name);
        let elements = values.into_iter().enumerate().map(|(index, value)| (index.to_string(), value));
        variable.elements = Arc::new(elements.collect());
        variable.open_ended = None;
    }

    /// What the user gave for a variable whose value would be unknown.
    pub(crate) fn supplied(&self, name: &str, text: &[Cell]) -> Option<Text> {
        let value = self.inputs.get(name)?;
        first_unknown(text).map(|_| computed(value))
    }

    /// The characters of `IFS`.
    pub(crate) fn separators(&self) -> String {
        let own = self.state.variable("IFS").and_then(|variable| variable.get("0"));
        own.map_or_else(|| USUAL_SEPARATORS.to_owned(), |text| string(text))
    }

    pub(crate) fn assign(
        &mut self,
        source: &Source,
        assignment: &ast::Assignment,
        word: &ast::Word,
    ) -> Result<()> {
        self.place = source.place(&assignment.loc).unwrap_or(self.place);
        let name = variable_name(assignment);
        let ast::AssignmentValue::Scalar(value) = &assignment.value else {
            return self.assign_array(source, assignment);
        };
        let whole = source.word(word);
        let mut text =
            self.expand_scalar(&whole[whole.len().saturating_sub(value.value.chars().count())..])?;
        let key = match &assignment.name {
            ast::AssignmentName::ArrayElementName(_, index) => match self.key(name, index)? {
                Ok(key) => key,
                Err(unknown) => {
                    self.forget_array(name, unknown);
                    return Ok(());
                }
            },
            ast::AssignmentName::VariableName(_) => "0".into(),
        };
        let integer = self.state.variable(name).is_some_and(|variable| variable.integer);
        if assignment.append {
            let old = self.element(name, &key).unwrap_or_default();
            text = [old, computed(if integer { "+" } else { "" }), text].concat();
        }
        if integer && string(&text).parse::<u32>().is_err() {
            text = self.arithmetic_text(&text)?;
        }
        let mut names_used = value.value.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        if !assignment.append && !names_used.any(|used| used == name) {
            self.record_override(name, &text);
        }
        self.set_element(name, &key, text);
        Ok(())
    }

    fn record_override(&mut self, name: &str, text: &[Cell]) {
        let value = string(text);
        if first_unknown(text).is_none() && self.inputs.get(name).is_some_and(|given| given != value) {
            self.trace.overridden.entry(name.to_owned()).or_insert((self.place, value));
        }
    }

    fn assign_array(&mut self, source: &Source, assignment: &ast::Assignment) -> Result<()> {
        let name = variable_name(assignment);
        let (mut added, mut open_ended) = (Vec::new(), None);
        for element in source.array_elements(&assignment.loc) {
            let written = string(&element);
            if let Some((index, _)) = written.strip_prefix('[').and_then(|rest| rest.split_once("]=")) {
                let value = self.expand_scalar(&element[index.chars().count() + 3..])?;
                let key = self.key(name, index)?;
                open_ended = open_ended.or(key.clone().err());
                added.push((key.ok(), value));
                continue;
            }
            for field in self.expand_fields(&element)? {
                let may_split = field.len() == 1 && (!written.starts_with('"') || written.contains("[@]"));
                open_ended = open_ended.or(first_unknown(&field).filter(|_| may_split));
                added.push((None, field));
            }
        }
        let variable = self.state.variable_mut(name);
        if !assignment.append {
            variable.elements = Arc::default();
            variable.open_ended = None;
        }
        variable.open_ended = variable.open_ended.or(open_ended);
        for (key, value) in added {
            let next_index = variable.last_index().map_or(0, |last| last.saturating_add(1));
            let elements = Arc::make_mut(&mut variable.elements);
            match elements.iter_mut().find(|(known, _)| Some(known) == key.as_ref()) {
                Some(element) => element.1 = value,
                None => elements.push((key.unwrap_or_else(|| next_index.to_string()), value)),
            }
        }
        Ok(())
    }

    pub(crate) fn forget_array(&mut self, name: &str, unknown: usize) {
        let variable = Variable { open_ended: Some(unknown), ..Variable::scalar(placeholder(unknown)) };
        *self.state.variable_mut(name) = variable;
    }

    pub(crate) fn declare<'i>(
        &mut self,
        source: &Source,
        command: &str,
        items: impl Iterator<Item = &'i Item>,
    ) -> Result<Status> {
        let mut options = String::new();
        for item in items {
            match item {
                Item::AssignmentWord(assignment, word) => {
                    self.declare_name(command, &options, variable_name(assignment), Some(assignment.append));
                    self.assign(source, assignment, word)?;
                    if options.contains('n') && command != "export" {
                        self.make_reference(variable_name(assignment));
                    }
                }
                Item::Word(word) => {
                    for field in self.expand_fields(&source.word(word))? {
                        let equals = field.iter().position(|cell| cell.ch == '=');
                        let name = &field[..equals.unwrap_or(field.len())];
                        if let Some(unknown) = first_unknown(name) {
                            self.state.unread_code = Some(unknown);
                        } else if string(name).starts_with('-') {
                            options += &string(name);
                        } else {
                            self.declare_name(command, &options, &string(name), equals.map(|_| false));
                            if let Some(equals) = equals {
                                self.set(&string(name), field[equals + 1..].to_vec());
                            }
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(SUCCESS)
    }

    /// Turns a variable that holds another's name into a reference to that.
    fn make_reference(&mut self, name: &str) {
        let variable = self.state.variable_mut(name);
        let target = variable.get("0").cloned().unwrap_or_default();
        if target.iter().all(|cell| cell.ch.is_ascii_alphanumeric() || cell.ch == '_') {
            variable.reference = Some(string(&target));
        } else {
            let unknown = self.unknown(format!("the variable that {name} refers to"));
            self.forget_array(name, unknown);
        }
    }

    /// `appends` is none for a name without a value.
    fn declare_name(&mut self, command: &str, options: &str, name: &str, appends: Option<bool>) {
        let is_local = matches!(command, "local" | "declare" | "typeset") && !options.contains('g');
        if let Some(hidden) =
            self.state.hidden.last_mut().filter(|hidden| is_local && !hidden.contains_key(name))
        {
            hidden.insert(name.to_owned(), self.state.variables.get(name).cloned());
            // The new value may still refer to the outer one.
            if appends != Some(false) {
                self.state.variables.remove(name);
            }
        }
        let variable = self.state.variables.entry(name.to_owned()).or_default();
        variable.exported |= command == "export" || options.contains('x');
        variable.integer |= options.contains('i');
        variable.associative |= options.contains('A');
        if options.contains('n') {
            variable.reference = None;
            variable.exported &= command != "export";
        }
        if options.contains('l') {
            variable.changes_case = Some(str::to_lowercase);
        } else if options.contains('u') {
            variable.changes_case = Some(str::to_uppercase);
        }
    }
}

pub fn variable_name(assignment: &ast::Assignment) -> &str {
    match &assignment.name {
        ast::AssignmentName::VariableName(name) | ast::AssignmentName::ArrayElementName(name, _) => name,
    }
}

//! Assignments, and the dispatch of one simple command.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use brush_parser::ast::{self, CommandPrefixOrSuffixItem as Item, IoRedirect};

use super::source::Source;
use super::state::{Flow, Variable};
use super::steps::trail_of;
use super::text::{Cell, Span, Text, first_unknown, string};
use super::{Feeder, SUCCESS, Shell, Status, placeholder};

const DECLARATIONS: [&str; 5] = ["export", "local", "declare", "typeset", "readonly"];

impl Shell<'_> {
    pub(crate) fn simple(&mut self, source: &Rc<Source>, command: &ast::SimpleCommand) -> Result<Status> {
        let prefix = command.prefix.iter().flat_map(|prefix| &prefix.0);
        let suffix = command.suffix.iter().flat_map(|suffix| &suffix.0);
        let assignments: Vec<_> = prefix
            .clone()
            .filter_map(|item| match item {
                Item::AssignmentWord(assignment, word) => Some((assignment, word)),
                _ => None,
            })
            .collect();
        let Some(name) = &command.word_or_name else {
            self.state.last_status = self.state.last_status.filter(|_| reads_status(&assignments));
            for (assignment, word) in assignments {
                self.assign(source, assignment, word)?;
            }
            // The status is that of the last `$(...)`.
            let status = self.state.last_status.unwrap_or(SUCCESS);
            for item in prefix {
                if let Item::IoRedirect(redirect) = item {
                    self.note_redirect(source, redirect, Feeder::Command(0..0))?;
                }
            }
            return Ok(status);
        };
        let first = source.word(name);
        let place = first.iter().flat_map(Cell::trail).next().unwrap_or(self.place);
        self.place = place;
        if DECLARATIONS.contains(&name.value.as_str()) {
            return self.declare(source, &name.value, suffix);
        }

        let mut words = self.expand_fields(&first)?;
        let (mut input, mut redirected, mut end) = (None, false, place.end);
        let mut redirects = Vec::new();
        for item in suffix.chain(prefix.filter(|item| matches!(item, Item::IoRedirect(_)))) {
            match item {
                Item::Word(word) | Item::AssignmentWord(_, word) => {
                    let word = source.word(word);
                    end = word.last().and_then(Cell::origin).map_or(end, |last| last.end);
                    words.extend(self.expand_fields(&word)?);
                }
                Item::ProcessSubstitution(..) => {
                    words.push(placeholder(self.unknown("a process substitution")))
                }
                Item::IoRedirect(IoRedirect::HereDocument(_, here)) => {
                    input = Some(self.here_document(source, here)?)
                }
                Item::IoRedirect(redirect) => {
                    redirected |= redirects_output(redirect);
                    redirects.push(redirect);
                }
            }
        }
        self.trace.outputs.extend(input.clone());

        let mut saved = BTreeMap::new();
        for (assignment, word) in assignments {
            let name = variable_name(assignment);
            saved.entry(name.to_owned()).or_insert_with(|| self.state.variables.get(name).cloned());
            self.assign(source, assignment, word)?;
            self.state.variables.entry(name.to_owned()).or_default().exported = true;
        }
        self.place = Span { end, ..place };
        let output = if redirected { self.state.output.take() } else { None };
        let (place, calls) = (self.place, self.trace.invocations.len());
        self.site = trail_of(&first);
        let is_function = words.first().is_some_and(|name| self.state.functions.contains_key(&string(name)));
        let status = self.recorded(&words, is_function, |shell| shell.dispatch(&words, input))?;
        self.place = place;
        let feeder = match words.as_slice() {
            [only] if string(only) == "exec" => Feeder::Stream,
            _ => Feeder::Command(calls..self.trace.invocations.len()),
        };
        redirects
            .into_iter()
            .try_for_each(|redirect| self.note_redirect(source, redirect, feeder.clone()))?;
        if redirected {
            self.state.output = output;
        }
        self.state.restore(saved);
        Ok(status)
    }

    fn here_document(&mut self, source: &Source, here: &ast::IoHereDocument) -> Result<Text> {
        let body = source.word(&here.doc);
        if here.requires_expansion { self.expand_here_document(&body) } else { Ok(body) }
    }

    pub(crate) fn dispatch(&mut self, words: &[Text], input: Option<Text>) -> Result<Status> {
        let [name, arguments @ ..] = words else { return Ok(SUCCESS) };
        let name = string(name);
        if let Some((source, body)) = self.state.functions.get(&name).cloned() {
            let arguments = std::mem::replace(&mut self.state.arguments, arguments.to_vec());
            let mark = self.departed.len();
            self.state.hidden.push(BTreeMap::new());
            let status = self.compound(&source, &body)?;
            let left_early = self.departed.get(mark).map(|(_, cause)| Status::Unknown(*cause));
            self.end_function(mark);
            let hidden = self.state.hidden.pop().unwrap_or_default();
            self.state.restore(hidden);
            self.state.arguments = arguments;
            return Ok(left_early.unwrap_or(status));
        }
        match self.builtin(&name, arguments)? {
            Some(status) => Ok(status),
            None => self.program(words, input),
        }
    }

    pub(crate) fn end_function(&mut self, mark: usize) {
        self.rejoin(mark, |flow| if flow == Flow::Return { Flow::Normal } else { flow });
    }

    fn assign(&mut self, source: &Source, assignment: &ast::Assignment, word: &ast::Word) -> Result<()> {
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
        let integer = self.state.variables.get(name).is_some_and(|variable| variable.integer);
        if assignment.append {
            let old = self.element(name, &key).unwrap_or_default();
            text = [old, Vec::from_iter(integer.then(|| Cell::computed('+'))), text].concat();
        }
        if integer && string(&text).parse::<u32>().is_err() {
            text = self.arithmetic_text(&text)?;
        }
        self.set_element(name, &key, text);
        Ok(())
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
        let variable = self.state.variables.entry(name.to_owned()).or_default();
        if !assignment.append {
            (variable.elements, variable.open_ended) = (Arc::default(), None);
        }
        variable.open_ended = variable.open_ended.or(open_ended);
        let elements = Arc::make_mut(&mut variable.elements);
        for (key, value) in added {
            let last = elements.last().and_then(|(key, _)| key.parse::<i64>().ok());
            elements.push((
                key.unwrap_or_else(|| last.map_or(0, |last| last.saturating_add(1)).to_string()),
                value,
            ));
        }
        Ok(())
    }

    pub(crate) fn forget_array(&mut self, name: &str, unknown: usize) {
        let variable = Variable { open_ended: Some(unknown), ..Variable::scalar(placeholder(unknown)) };
        self.state.variables.insert(name.to_owned(), variable);
    }

    fn declare<'i>(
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
                    if options.contains(['n', 'l', 'u']) && command != "export" {
                        let unknown = self.unknown(format!("the effect of `{command} {options}`"));
                        self.set(variable_name(assignment), placeholder(unknown));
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
                            equals.inspect(|equals| self.set(&string(name), field[equals + 1..].to_vec()));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(SUCCESS)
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
    }
}

fn variable_name(assignment: &ast::Assignment) -> &str {
    match &assignment.name {
        ast::AssignmentName::VariableName(name) | ast::AssignmentName::ArrayElementName(name, _) => name,
    }
}

fn reads_status(assignments: &[(&ast::Assignment, &ast::Word)]) -> bool {
    assignments.iter().any(|(_, word)| word.value.contains("$?"))
}

fn redirects_output(redirect: &IoRedirect) -> bool {
    use ast::IoFileRedirectKind::{Append, Clobber, DuplicateOutput, Write};
    matches!(
        redirect,
        IoRedirect::OutputAndError(..)
            | IoRedirect::File(None | Some(1), Write | Append | Clobber | DuplicateOutput, _)
    )
}

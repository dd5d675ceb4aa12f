//! One simple command: its words, the assignments before it, and who runs it.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use brush_parser::ast::{self, CommandPrefixOrSuffixItem as Item, IoRedirect};

use crate::shell::Shell;
use crate::source::Source;
use crate::state::Flow;
use crate::status::{SUCCESS, Status};
use crate::text::{Cell, Span, Text, placeholder, string, trail_of};
use crate::trace::Feeder;
use crate::variables::variable_name;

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
        let mut end = place.end;
        let mut redirects: Vec<&IoRedirect> = Vec::new();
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
                Item::IoRedirect(redirect) => redirects.push(redirect),
            }
        }
        let streams = self.streams(source, &redirects)?;

        let mut saved = BTreeMap::new();
        for (assignment, word) in assignments {
            let name = variable_name(assignment);
            saved.entry(name.to_owned()).or_insert_with(|| self.state.variables.get(name).cloned());
            self.assign(source, assignment, word)?;
            self.state.variables.entry(name.to_owned()).or_default().exported = true;
        }
        self.place = Span { end, ..place };
        let place = self.place;
        let calls = self.trace.invocations.len();
        self.site = trail_of(&first);
        let is_function = words.first().is_some_and(|name| self.state.functions.contains_key(&string(name)));
        let status = self.with_streams(streams, |shell| {
            shell.recorded(&words, is_function, |shell| shell.dispatch(&words))
        })?;
        self.place = place;
        let feeder = match words.as_slice() {
            [only] if string(only) == "exec" => Feeder::Stream,
            _ => Feeder::Command(calls..self.trace.invocations.len()),
        };
        for redirect in redirects {
            self.note_redirect(source, redirect, feeder.clone())?;
        }
        self.state.restore(saved);
        Ok(status)
    }

    pub(crate) fn dispatch(&mut self, words: &[Text]) -> Result<Status> {
        let [name, arguments @ ..] = words else { return Ok(SUCCESS) };
        let name = string(name);
        self.state.last_code = None;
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
            None => self.program(words),
        }
    }

    pub(crate) fn end_function(&mut self, mark: usize) {
        self.rejoin(mark, |flow| if flow == Flow::Return { Flow::Normal } else { flow });
    }
}

fn reads_status(assignments: &[(&ast::Assignment, &ast::Word)]) -> bool {
    assignments.iter().any(|(_, word)| word.value.contains("$?"))
}

//! The files that a script's redirections and `tee` write to.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use brush_parser::ast::{IoFileRedirectKind as Kind, IoFileRedirectTarget as Target, IoRedirect};

use super::Shell;
use super::source::Source;
use super::text::{Span, Text, string};

#[derive(Clone, Debug)]
pub struct Sink {
    pub path: Text,
    pub place: Span,
    pub feeder: Feeder,
    /// After `>&`, bash expands the result again.
    pub is_expanded_twice: bool,
}

/// What writes to a sink.
#[derive(Clone, Debug)]
pub enum Feeder {
    /// A command, which made these of [`super::Trace::invocations`].
    Command(Range<usize>),
    /// `tee`, or all that follows an `exec`.
    Stream,
}

impl Shell<'_> {
    pub(super) fn note_redirect(
        &mut self,
        source: &Rc<Source>,
        redirect: &IoRedirect,
        feeder: Feeder,
    ) -> Result<()> {
        let word = match redirect {
            IoRedirect::File(_, _, Target::ProcessSubstitution(_, group)) => {
                return self.isolated(|shell| shell.list(source, &group.list)).map(drop);
            }
            IoRedirect::File(_, Kind::Write | Kind::Append | Kind::Clobber, Target::Filename(word))
            | IoRedirect::OutputAndError(word, _) => word,
            // `>& file`, but not `>&2` or `>&-`.
            IoRedirect::File(_, Kind::DuplicateOutput, Target::Duplicate(word) | Target::Filename(word)) => {
                word
            }
            _ => return Ok(()),
        };
        let path = self.expand_scalar(&source.word(word))?;
        let duplicates = matches!(redirect, IoRedirect::File(_, Kind::DuplicateOutput, _));
        if !(duplicates && path.iter().all(|cell| cell.ch.is_ascii_digit() || cell.ch == '-')) {
            self.note_sink(path, feeder, duplicates);
        }
        Ok(())
    }

    pub(super) fn note_tee(&mut self, arguments: &[Text]) {
        for path in arguments.iter().filter(|word| !string(word).starts_with('-')) {
            self.note_sink(path.clone(), Feeder::Stream, false);
        }
    }

    fn note_sink(&mut self, path: Text, feeder: Feeder, is_expanded_twice: bool) {
        if !path.is_empty() && !string(&path).starts_with("/dev/") {
            self.trace.sinks.push(Sink { path, place: self.place, feeder, is_expanded_twice });
        }
    }
}

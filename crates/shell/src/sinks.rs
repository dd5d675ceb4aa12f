//! The files that a script's redirections and `tee` write to.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use brush_parser::ast::{self, IoFileRedirectKind as Kind, IoFileRedirectTarget as Target, IoRedirect};

use super::Shell;
use super::source::Source;
use super::steps::{Trail, trail_of};
use super::text::{Span, Text, string};

#[derive(Clone, Debug)]
pub struct Sink {
    pub path: Text,
    /// The folder that the path is meant from.
    pub folder: Text,
    pub place: Span,
    /// Where the redirection's word, or the name `tee`, is written.
    pub site: Trail,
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

/// The word of a redirection that may name a file to write.
pub fn written_word(redirect: &IoRedirect) -> Option<&ast::Word> {
    match redirect {
        IoRedirect::File(
            _,
            Kind::Write | Kind::Append | Kind::Clobber | Kind::ReadAndWrite,
            Target::Filename(word),
        )
        | IoRedirect::OutputAndError(word, _) => Some(word),
        // `>& file`, but not `>&2` or `>&-`.
        IoRedirect::File(_, Kind::DuplicateOutput, Target::Duplicate(word) | Target::Filename(word)) => {
            Some(word).filter(|word| !is_descriptor(&word.value))
        }
        _ => None,
    }
}

fn is_descriptor(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_digit() || c == '-')
}

/// Whether a path names no file, but a stream that the script has already.
pub fn is_stream(path: &str) -> bool {
    ["", "/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty"].contains(&path)
        || path.strip_prefix("/dev/fd/").is_some_and(is_descriptor)
}

impl Shell<'_> {
    pub(crate) fn note_redirect(
        &mut self,
        source: &Rc<Source>,
        redirect: &IoRedirect,
        feeder: Feeder,
    ) -> Result<()> {
        match redirect {
            IoRedirect::File(_, _, Target::ProcessSubstitution(_, group)) => {
                self.isolated(|shell| shell.list(source, &group.list))?;
            }
            IoRedirect::File(_, Kind::Read, Target::Filename(word)) if self.is_recording() => {
                let path = self.expand_scalar(&source.word(word))?;
                self.trace.record.inputs.push((path, self.state.folder.clone()));
            }
            _ => {}
        }
        let Some(word) = written_word(redirect).map(|word| source.word(word)) else { return Ok(()) };
        let mut path = self.expand_scalar(&word)?;
        let duplicates = matches!(redirect, IoRedirect::File(_, Kind::DuplicateOutput, _));
        if duplicates && is_descriptor(&string(&path)) {
            path.clear();
        }
        self.note_sink(path, trail_of(&word), feeder, duplicates);
        Ok(())
    }

    pub(crate) fn note_tee(&mut self, arguments: &[Text]) {
        for path in arguments.iter().filter(|word| !string(word).starts_with('-')) {
            self.note_sink(path.clone(), self.site.clone(), Feeder::Stream, false);
        }
    }

    fn note_sink(&mut self, path: Text, site: Trail, feeder: Feeder, is_expanded_twice: bool) {
        if is_stream(&string(&path)) {
            self.trace.record.stream_sites.push(site);
        } else {
            let (folder, place) = (self.state.folder.clone(), self.place);
            self.trace.sinks.push(Sink { path, folder, place, site, feeder, is_expanded_twice });
        }
    }
}

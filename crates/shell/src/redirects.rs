//! Redirections: what a command reads, and the files that it and `tee` write to.

use std::rc::Rc;

use anyhow::Result;
use brush_parser::ast::{self, IoFileRedirectKind as Kind, IoFileRedirectTarget as Target, IoRedirect};

use crate::shell::Shell;
use crate::source::Source;
use crate::status::Status;
use crate::text::{Cell, Text, Trail, string, trail_of};
use crate::trace::{Feeder, Sink};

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

fn redirects_output(redirect: &IoRedirect) -> bool {
    matches!(
        redirect,
        IoRedirect::OutputAndError(..)
            | IoRedirect::File(
                None | Some(1),
                Kind::Write | Kind::Append | Kind::Clobber | Kind::DuplicateOutput,
                _
            )
    )
}

/// What a command's redirections do to standard input and output.
#[derive(Default)]
pub struct Streams {
    replaces_input: bool,
    /// None where the new input is unknown.
    input: Option<Text>,
    discards_output: bool,
}

impl Shell<'_> {
    pub(crate) fn streams(&mut self, source: &Rc<Source>, redirects: &[&IoRedirect]) -> Result<Streams> {
        let mut streams = Streams::default();
        for redirect in redirects {
            streams.discards_output |= redirects_output(redirect);
            let (descriptor, input) = match redirect {
                IoRedirect::HereDocument(descriptor, here) => {
                    (descriptor, Some(self.here_document(source, here)?))
                }
                IoRedirect::HereString(descriptor, word) => {
                    let mut text = self.expand_scalar(&source.word(word))?;
                    text.push(Cell::computed('\n'));
                    (descriptor, Some(text))
                }
                IoRedirect::File(descriptor, Kind::Read, Target::ProcessSubstitution(_, group)) => {
                    (descriptor, Some(self.captured(|shell| shell.list(source, &group.list))?.0))
                }
                IoRedirect::File(descriptor, Kind::Read | Kind::DuplicateInput | Kind::ReadAndWrite, _) => {
                    (descriptor, None)
                }
                _ => continue,
            };
            self.trace.outputs.extend(input.clone());
            if matches!(descriptor, None | Some(0)) {
                streams.replaces_input = true;
                streams.input = input;
            }
        }
        Ok(streams)
    }

    fn here_document(&mut self, source: &Source, here: &ast::IoHereDocument) -> Result<Text> {
        let body = source.word(&here.doc);
        if here.requires_expansion { self.expand_here_document(&body) } else { Ok(body) }
    }

    pub(crate) fn with_streams(
        &mut self,
        streams: Streams,
        run: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        let outer_input =
            streams.replaces_input.then(|| std::mem::replace(&mut self.state.input, streams.input));
        let outer_output = streams.discards_output.then(|| self.state.output.take());
        let status = run(self)?;
        if let Some(input) = outer_input {
            self.state.input = input;
        }
        if let Some(output) = outer_output {
            self.state.output = output;
        }
        Ok(status)
    }

    /// Runs commands with `input` on their standard input.
    pub(crate) fn fed(
        &mut self,
        input: Option<Text>,
        run: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        let streams = Streams { replaces_input: true, input, discards_output: false };
        self.with_streams(streams, run)
    }

    /// Runs a subshell, and returns what it prints.
    pub(crate) fn captured(
        &mut self,
        run: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<(Text, Status)> {
        let outer = self.state.output.replace(Text::new());
        let status = self.isolated(run)?;
        Ok((std::mem::replace(&mut self.state.output, outer).unwrap_or_default(), status))
    }

    pub(crate) fn note_redirect(
        &mut self,
        source: &Rc<Source>,
        redirect: &IoRedirect,
        feeder: Feeder,
    ) -> Result<()> {
        match redirect {
            IoRedirect::File(_, kind, Target::ProcessSubstitution(_, group))
                if !matches!(kind, Kind::Read) =>
            {
                self.fed(None, |shell| shell.isolated(|shell| shell.list(source, &group.list)))?;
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

//! Every command and redirection that stands in a script's code, whether the reader came to it or not.
//!
//! The reader follows one node's way through the script, and gives up on some loops. What keeps a trial
//! harmless cannot rest on that, so this walk leaves out no branch, function or substitution.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, ensure};
use brush_parser::ParserOptions;
use brush_parser::ast::{
    self, CommandPrefixOrSuffixItem as Item, CompoundCommand, ExtendedTestExpr, IoFileRedirectTarget,
    IoRedirect, ProcessSubstitutionKind,
};
use brush_parser::word::{self, WordPiece, WordPieceWithSource};

use crate::parser_gaps::masked;
use crate::redirects::written_word;
use crate::shell::{MAX_DEPTH, with_large_stack};
use crate::source::Source;
use crate::text::{Cell, START_FOLDER, Text, Trail, string, trail_of};
use crate::trace::Trace;
use crate::words::{Written, backquoted, inner};

/// One command as it is written.
#[derive(Clone, Debug)]
pub struct Site {
    pub trail: Trail,
    /// The words without their quotes, and with a placeholder for each expansion.
    pub words: Vec<Text>,
    /// The words as they stand in the code.
    pub code: Vec<Text>,
    /// The last character of the pipeline, unless that runs in the background.
    pub pipeline_end: Trail,
    pub position: Position,
}

/// What surrounds a command.
#[derive(Clone, Debug, Default)]
pub struct Position {
    /// The command that runs the file or string in which it stands.
    pub opener: Trail,
    /// It reads what an earlier command of a pipeline prints.
    pub is_piped: bool,
    pub is_in_substitution: bool,
    /// In the condition of a loop: whether the loop goes on when the command succeeds, or when it fails.
    pub repeats_on_success: Option<bool>,
    pub is_in_function: bool,
}

/// A redirection that writes to a file.
#[derive(Clone, Debug)]
pub struct Redirect {
    pub code: Text,
    /// The word without its quotes.
    pub path: Text,
    /// Its place in [`Survey::sites`], where it belongs to a simple command.
    pub site: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub sites: Vec<Site>,
    pub redirects: Vec<Redirect>,
    pub functions: BTreeSet<String>,
}

pub fn survey(trace: &Trace) -> Result<Survey> {
    with_large_stack(&trace.files[0].0, || {
        let mut walk = Walk { trace, survey: Survey::default(), depth: 0 };
        let mut seen = BTreeSet::new();
        for code in &trace.record.codes {
            if seen.insert((trail_of(&code.text), string(&code.text))) {
                walk.code(
                    code.text.clone(),
                    &Position { opener: code.opener.clone(), ..Position::default() },
                )?;
            }
        }
        Ok(walk.survey)
    })
}

struct Walk<'a> {
    trace: &'a Trace,
    survey: Survey,
    depth: usize,
}

impl Walk<'_> {
    fn name(&self, text: &[Cell]) -> String {
        self.trace.name(text.iter().flat_map(Cell::trail).next().unwrap_or_default())
    }

    fn code(&mut self, code: Text, position: &Position) -> Result<()> {
        let name = self.name(&code);
        let source = Source::parse(code).map_err(|error| anyhow!("{name}: {}", error.cause))?;
        source.program.complete_commands.iter().try_for_each(|list| self.list(&source, list, position))
    }

    fn list(&mut self, source: &Source, list: &ast::CompoundList, position: &Position) -> Result<()> {
        for (_, pipeline) in list.0.iter().flat_map(|item| item.0.iter()) {
            for (index, command) in pipeline.seq.iter().enumerate() {
                let position = Position {
                    is_piped: position.is_piped || index > 0,
                    repeats_on_success: position.repeats_on_success.map(|repeats| repeats != pipeline.bang),
                    ..position.clone()
                };
                self.command(source, command, &position)?;
            }
        }
        Ok(())
    }

    fn command(&mut self, source: &Source, command: &ast::Command, position: &Position) -> Result<()> {
        let redirects = match command {
            ast::Command::Simple(simple) => return self.simple(source, simple, position),
            ast::Command::Compound(compound, redirects) => {
                self.compound(source, compound, position)?;
                redirects
            }
            ast::Command::Function(function) => {
                self.survey.functions.insert(function.fname.value.clone());
                self.compound(
                    source,
                    &function.body.0,
                    &Position { is_in_function: true, ..position.clone() },
                )?;
                &function.body.1
            }
            ast::Command::ExtendedTest(test, redirects) => {
                self.test(source, &test.expr, position)?;
                redirects
            }
        };
        let mut redirects = redirects.iter().flat_map(|list| &list.0);
        redirects.try_for_each(|redirect| self.redirect(source, redirect, None, position))
    }

    fn compound(&mut self, source: &Source, command: &CompoundCommand, position: &Position) -> Result<()> {
        let mut lists = Vec::new();
        match command {
            CompoundCommand::BraceGroup(group) => lists.push(&group.list),
            CompoundCommand::Subshell(group) => lists.push(&group.list),
            CompoundCommand::Coprocess(process) => self.command(source, &process.body, position)?,
            CompoundCommand::Arithmetic(test) => {
                self.unquoted_text(&source.locate(&test.expr.value, Some(&test.loc)), position)?;
            }
            CompoundCommand::ArithmeticForClause(clause) => {
                for part in [&clause.initializer, &clause.condition, &clause.updater].into_iter().flatten() {
                    self.unquoted_text(&source.locate(&part.value, Some(&clause.loc)), position)?;
                }
                lists.push(&clause.body.list);
            }
            CompoundCommand::IfClause(clause) => {
                lists.extend([&clause.condition, &clause.then]);
                for other in clause.elses.iter().flatten() {
                    lists.extend(other.condition.iter().chain([&other.body]));
                }
            }
            CompoundCommand::CaseClause(clause) => {
                let patterns = clause.cases.iter().flat_map(|case| &case.patterns);
                for word in patterns.chain([&clause.value]) {
                    self.word(&source.word(word), position)?;
                }
                lists.extend(clause.cases.iter().filter_map(|case| case.cmd.as_ref()));
            }
            CompoundCommand::ForClause(clause) => {
                for word in clause.values.iter().flatten() {
                    self.word(&source.word(word), position)?;
                }
                lists.push(&clause.body.list);
            }
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                let repeats_on_success = Some(matches!(command, CompoundCommand::WhileClause(_)));
                self.list(source, &clause.0, &Position { repeats_on_success, ..position.clone() })?;
                lists.push(&clause.1.list);
            }
        }
        // A command in the body of a loop does not read the pipe in the loop's place.
        let is_group = matches!(command, CompoundCommand::BraceGroup(_) | CompoundCommand::Subshell(_));
        let position = Position { is_piped: position.is_piped && is_group, ..position.clone() };
        lists.into_iter().try_for_each(|list| self.list(source, list, &position))
    }

    fn test(&mut self, source: &Source, test: &ExtendedTestExpr, position: &Position) -> Result<()> {
        match test {
            ExtendedTestExpr::And(left, right) | ExtendedTestExpr::Or(left, right) => {
                self.test(source, left, position)?;
                self.test(source, right, position)
            }
            ExtendedTestExpr::Not(inner) | ExtendedTestExpr::Parenthesized(inner) => {
                self.test(source, inner, position)
            }
            ExtendedTestExpr::UnaryTest(_, word) => self.word(&source.word(word), position).map(drop),
            ExtendedTestExpr::BinaryTest(_, left, right) => {
                self.word(&source.word(left), position)?;
                self.word(&source.word(right), position).map(drop)
            }
        }
    }

    fn simple(&mut self, source: &Source, command: &ast::SimpleCommand, position: &Position) -> Result<()> {
        let mut site = None;
        if let Some(name) = &command.word_or_name {
            let code = source.word(name);
            let words = vec![self.word(&code, position)?];
            site = Some(self.survey.sites.len());
            self.survey.sites.push(Site {
                trail: trail_of(&code),
                words,
                code: vec![code],
                pipeline_end: source.pipeline_end(name).map(Cell::trail).unwrap_or_default(),
                position: position.clone(),
            });
        }
        for item in command.prefix.iter().flat_map(|prefix| &prefix.0) {
            self.item(source, item, site, position)?;
        }
        for item in command.suffix.iter().flat_map(|suffix| &suffix.0) {
            if let (Some((code, word)), Some(site)) = (self.item(source, item, site, position)?, site) {
                self.survey.sites[site].code.push(code);
                self.survey.sites[site].words.push(word);
            }
        }
        Ok(())
    }

    /// Returns a word as it is written, and without its quotes.
    fn item(
        &mut self,
        source: &Source,
        item: &Item,
        site: Option<usize>,
        position: &Position,
    ) -> Result<Option<(Text, Text)>> {
        match item {
            Item::AssignmentWord(assignment, _)
                if matches!(assignment.value, ast::AssignmentValue::Array(_)) =>
            {
                for element in source.array_elements(&assignment.loc) {
                    self.word(&element, position)?;
                }
            }
            Item::Word(word) | Item::AssignmentWord(_, word) => {
                let code = source.word(word);
                let unquoted = self.word(&code, position)?;
                return Ok(Some((code, unquoted)));
            }
            Item::ProcessSubstitution(kind, group) => self.process(source, kind, group, position)?,
            Item::IoRedirect(redirect) => self.redirect(source, redirect, site, position)?,
        }
        Ok(None)
    }

    fn process(
        &mut self,
        source: &Source,
        kind: &ProcessSubstitutionKind,
        group: &ast::SubshellCommand,
        position: &Position,
    ) -> Result<()> {
        let is_piped = matches!(kind, ProcessSubstitutionKind::Write);
        let position = Position {
            is_piped,
            is_in_substitution: !is_piped,
            repeats_on_success: None,
            ..position.clone()
        };
        self.list(source, &group.list, &position)
    }

    fn redirect(
        &mut self,
        source: &Source,
        redirect: &IoRedirect,
        site: Option<usize>,
        position: &Position,
    ) -> Result<()> {
        let word = match redirect {
            IoRedirect::File(_, _, IoFileRedirectTarget::ProcessSubstitution(kind, group)) => {
                return self.process(source, kind, group, position);
            }
            IoRedirect::HereDocument(_, here) if here.requires_expansion => {
                return self.unquoted_text(&source.word(&here.doc), position);
            }
            IoRedirect::HereDocument(..) | IoRedirect::File(_, _, IoFileRedirectTarget::Fd(_)) => {
                return Ok(());
            }
            IoRedirect::File(
                _,
                _,
                IoFileRedirectTarget::Filename(word) | IoFileRedirectTarget::Duplicate(word),
            )
            | IoRedirect::HereString(_, word)
            | IoRedirect::OutputAndError(word, _) => word,
        };
        let code = source.word(word);
        let path = self.word(&code, position)?;
        if written_word(redirect).is_some() {
            self.survey.redirects.push(Redirect { code, path, site });
        }
        Ok(())
    }

    /// Walks the substitutions in a word, and returns it without its quotes.
    fn word(&mut self, code: &[Cell], position: &Position) -> Result<Text> {
        let text = string(code);
        let pieces = word::parse(&masked(&text), &ParserOptions::default())
            .map_err(|cause| anyhow!("{}: {cause}", self.name(code)))?;
        self.pieces(&Written::new(code, &text), &pieces, position)
    }

    /// Walks the substitutions in text where quotes do not hide them.
    fn unquoted_text(&mut self, code: &[Cell], position: &Position) -> Result<()> {
        let text = string(code);
        if !text.contains("$(") && !text.contains('`') {
            return Ok(());
        }
        let pieces = word::parse_heredoc(&masked(&text), &ParserOptions::default())
            .map_err(|cause| anyhow!("{}: {cause}", self.name(code)))?;
        self.pieces(&Written::new(code, &text), &pieces, position).map(drop)
    }

    fn pieces(
        &mut self,
        word: &Written,
        pieces: &[WordPieceWithSource],
        position: &Position,
    ) -> Result<Text> {
        let mut unquoted = Text::new();
        for piece in pieces {
            let cells = word.of(piece);
            match &piece.piece {
                WordPiece::Text(_) => unquoted.extend_from_slice(cells),
                WordPiece::SingleQuotedText(_) => unquoted.extend_from_slice(inner(cells, 1, 1)),
                WordPiece::EscapeSequence(_) => unquoted.extend_from_slice(inner(cells, 1, 0)),
                WordPiece::DoubleQuotedSequence(inside) | WordPiece::GettextDoubleQuotedSequence(inside) => {
                    unquoted.extend(self.pieces(word, inside, position)?);
                }
                expansion => {
                    self.expansion(expansion, cells, position)?;
                    unquoted.push(Cell::placeholder(START_FOLDER));
                }
            }
        }
        Ok(unquoted)
    }

    fn expansion(&mut self, piece: &WordPiece, cells: &[Cell], position: &Position) -> Result<()> {
        ensure!(
            self.depth < MAX_DEPTH,
            "{}: substitutions nest more than {MAX_DEPTH} deep",
            self.name(cells)
        );
        let inside = Position {
            is_piped: false,
            is_in_substitution: true,
            repeats_on_success: None,
            ..position.clone()
        };
        self.depth += 1;
        match piece {
            WordPiece::CommandSubstitution(_) => self.code(inner(cells, 2, 1).to_vec(), &inside)?,
            WordPiece::BackquotedCommandSubstitution(_) => self.code(backquoted(cells), &inside)?,
            WordPiece::ParameterExpansion(_) | WordPiece::ArithmeticExpression(_) => {
                self.unquoted_text(inner(cells, 2, 1), position)?;
            }
            _ => {}
        }
        self.depth -= 1;
        Ok(())
    }
}

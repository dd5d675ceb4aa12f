//! Lists, pipelines, branches and loops.

use std::rc::Rc;

use anyhow::Result;
use brush_parser::ast::{self, CompoundCommand};

use crate::shell::Shell;
use crate::source::Source;
use crate::state::Flow;
use crate::status::{SUCCESS, Status};
use crate::text::{Text, computed, first_unknown, placeholder};
use crate::trace::Feeder;

/// A loop that goes on longer is taken to be endless, such as one that restarts a failed job.
const MAX_ITERATIONS: usize = 2000;
/// The same for `while true` around a program or an unknown `break`, which waits or tries again.
const MAX_RETRIES: usize = 32;
/// After this many rounds under an unknown condition, all that the loop changes is unknown.
const UNDECIDED_ROUNDS: usize = 2;

impl Shell<'_> {
    pub(crate) fn list(&mut self, source: &Rc<Source>, list: &ast::CompoundList) -> Result<Status> {
        let mut status = SUCCESS;
        for ast::CompoundListItem(chain, separator) in &list.0 {
            if self.state.flow != Flow::Normal {
                break;
            }
            if self.substitution_depth == 0 {
                self.reads.clear();
            }
            status = match separator {
                ast::SeparatorOperator::Async => self.isolated(|shell| shell.chain(source, chain))?,
                ast::SeparatorOperator::Sequence => self.chain(source, chain)?,
            };
            self.state.last_status = Some(status);
        }
        Ok(status)
    }

    fn chain(&mut self, source: &Rc<Source>, chain: &ast::AndOrList) -> Result<Status> {
        let mut status = self.pipeline(source, &chain.first)?;
        for link in &chain.additional {
            if self.state.flow != Flow::Normal {
                break;
            }
            let (condition, next, skipped) = match link {
                ast::AndOr::And(next) => (status, next, false),
                ast::AndOr::Or(next) => (status.negated(), next, true),
            };
            status =
                self.branch(condition, |shell| shell.pipeline(source, next), |_| Ok(Status::Known(skipped)))?;
        }
        Ok(status)
    }

    fn pipeline(&mut self, source: &Rc<Source>, pipeline: &ast::Pipeline) -> Result<Status> {
        let status = match pipeline.seq.as_slice() {
            [] => SUCCESS,
            [only] => self.command(source, only)?,
            [feeders @ .., last] => self.piped(source, feeders, last)?,
        };
        Ok(if pipeline.bang { status.negated() } else { status })
    }

    fn piped(
        &mut self,
        source: &Rc<Source>,
        feeders: &[ast::Command],
        last: &ast::Command,
    ) -> Result<Status> {
        let mut input = self.state.input.clone();
        let mut last_failure = SUCCESS;
        for command in feeders {
            let (output, status) =
                self.captured(|shell| shell.fed(input.take(), |shell| shell.command(source, command)))?;
            input = Some(output);
            if status != SUCCESS {
                last_failure = status;
            }
        }
        let status = self.fed(input, |shell| {
            if shell.state.runs_last_of_pipe {
                shell.command(source, last)
            } else {
                shell.isolated(|shell| shell.command(source, last))
            }
        })?;
        Ok(if status == SUCCESS && self.state.pipe_fails { last_failure } else { status })
    }

    fn command(&mut self, source: &Rc<Source>, command: &ast::Command) -> Result<Status> {
        self.nested(|shell| match command {
            ast::Command::Simple(simple) => shell.simple(source, simple),
            ast::Command::Compound(compound, redirects) => {
                let redirects: Vec<_> = redirects.iter().flat_map(|list| &list.0).collect();
                let streams = shell.streams(source, &redirects)?;
                let calls = shell.trace.invocations.len();
                let status = shell.with_streams(streams, |shell| shell.compound(source, compound))?;
                let feeder = Feeder::Command(calls..shell.trace.invocations.len());
                for redirect in redirects {
                    shell.note_redirect(source, redirect, feeder.clone())?;
                }
                Ok(status)
            }
            ast::Command::ExtendedTest(test, _) => {
                shell.place = source.place(&test.loc).unwrap_or(shell.place);
                shell.extended_test(source, &test.expr)
            }
            ast::Command::Function(function) => {
                let body = (Rc::clone(source), Rc::new(function.body.0.clone()));
                shell.state.functions.insert(function.fname.value.clone(), body);
                Ok(SUCCESS)
            }
        })
    }

    pub(crate) fn compound(&mut self, source: &Rc<Source>, command: &CompoundCommand) -> Result<Status> {
        match command {
            CompoundCommand::BraceGroup(group) => self.list(source, &group.list),
            CompoundCommand::Subshell(group) => self.isolated(|shell| shell.list(source, &group.list)),
            CompoundCommand::Coprocess(process) => {
                self.isolated(|shell| shell.command(source, &process.body))
            }
            CompoundCommand::Arithmetic(test) => {
                self.place = source.place(&test.loc).unwrap_or(self.place);
                self.arithmetic_test(&test.expr.value)
            }
            CompoundCommand::IfClause(clause) => {
                let elses = clause.elses.as_deref().unwrap_or_default();
                self.conditional(source, &clause.condition, &clause.then, elses)
            }
            CompoundCommand::CaseClause(clause) => {
                self.place = source.place(&clause.loc).unwrap_or(self.place);
                let subject = self.expand_scalar(&source.word(&clause.value))?;
                self.case(source, &subject, &clause.cases, false)
            }
            CompoundCommand::ForClause(clause) => self.for_each(source, clause),
            CompoundCommand::WhileClause(clause) => {
                let is_constant = matches!(clause.0.to_string().trim_end_matches(';'), "true" | ":");
                let max_retries = if is_constant { MAX_RETRIES } else { MAX_ITERATIONS };
                self.repeat_at_most(max_retries, source, &clause.1.list, |shell| {
                    shell.list(source, &clause.0)
                })
            }
            CompoundCommand::UntilClause(clause) => {
                self.repeat(source, &clause.1.list, |shell| Ok(shell.list(source, &clause.0)?.negated()))
            }
            CompoundCommand::ArithmeticForClause(clause) => {
                let mut step = &clause.initializer;
                let condition = clause.condition.as_ref().filter(|test| !test.value.trim().is_empty());
                let max_retries = if condition.is_none() { MAX_RETRIES } else { MAX_ITERATIONS };
                self.repeat_at_most(max_retries, source, &clause.body.list, |shell| {
                    if let Some(step) = std::mem::replace(&mut step, &clause.updater) {
                        shell.arithmetic_test(&step.value)?;
                    }
                    condition.map_or(Ok(SUCCESS), |test| shell.arithmetic_test(&test.value))
                })
            }
        }
    }

    fn conditional(
        &mut self,
        source: &Rc<Source>,
        condition: &ast::CompoundList,
        then: &ast::CompoundList,
        elses: &[ast::ElseClause],
    ) -> Result<Status> {
        let condition = self.list(source, condition)?;
        self.branch(
            condition,
            |shell| shell.list(source, then),
            |shell| match elses {
                [] => Ok(SUCCESS),
                [ast::ElseClause { condition: None, body }, ..] => shell.list(source, body),
                [ast::ElseClause { condition: Some(condition), body }, rest @ ..] => {
                    shell.conditional(source, condition, body, rest)
                }
            },
        )
    }

    fn case(
        &mut self,
        source: &Rc<Source>,
        subject: &Text,
        items: &[ast::CaseItem],
        forced: bool,
    ) -> Result<Status> {
        let [item, rest @ ..] = items else { return Ok(SUCCESS) };
        let mut matched = Status::Known(forced);
        for pattern in &item.patterns {
            match self.matches(subject, &source.word(pattern))? {
                Status::Known(false) => {}
                _ if matched == SUCCESS => {}
                status => matched = status,
            }
        }
        let run = |shell: &mut Self| {
            let status = item.cmd.as_ref().map_or(Ok(SUCCESS), |body| shell.list(source, body))?;
            match item.post_action {
                ast::CaseItemPostAction::ExitCase => Ok(status),
                ast::CaseItemPostAction::UnconditionallyExecuteNextCaseItem => {
                    shell.nested(|shell| shell.case(source, subject, rest, true))
                }
                ast::CaseItemPostAction::ContinueEvaluatingCases => {
                    shell.nested(|shell| shell.case(source, subject, rest, false))
                }
            }
        };
        self.branch(matched, run, |shell| shell.case(source, subject, rest, false))
    }

    fn for_each(&mut self, source: &Rc<Source>, clause: &ast::ForClauseCommand) -> Result<Status> {
        self.place = source.place(&clause.loc).unwrap_or(self.place);
        let mut values = if clause.values.is_some() { Vec::new() } else { self.state.arguments.clone() };
        for word in clause.values.iter().flatten() {
            let fields = self.expand_fields(&source.word(word))?;
            let is_quoted = word.value.split('"').step_by(2).all(str::is_empty);
            if !is_quoted && fields.iter().flatten().any(|cell| matches!(cell.ch, '*' | '?')) {
                values.push(placeholder(self.unknown(format!("the files that match {}", word.value))));
            } else {
                values.extend(fields);
            }
        }
        // An unknown word may stand for any number of words.
        let open = values.iter().filter(|value| value.len() == 1).find_map(|value| first_unknown(value));
        let open = open.map(|unknown| self.derived(unknown));
        let mut values = values.into_iter();
        self.repeat(source, &clause.body.list, |shell| {
            let Some(value) = open.map(placeholder).or_else(|| values.next()) else {
                return Ok(Status::Known(false));
            };
            shell.set(&clause.variable_name, value);
            Ok(open.map_or(SUCCESS, Status::Unknown))
        })
    }

    fn repeat(
        &mut self,
        source: &Rc<Source>,
        body: &ast::CompoundList,
        goes_on: impl FnMut(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        self.repeat_at_most(MAX_ITERATIONS, source, body, goes_on)
    }

    fn repeat_at_most(
        &mut self,
        max_retries: usize,
        source: &Rc<Source>,
        body: &ast::CompoundList,
        mut goes_on: impl FnMut(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        let mark = self.departed.len();
        let invocations = self.trace.invocations.len();
        let mut undecided = 0;
        for round in 1.. {
            let condition = goes_on(self)?;
            if condition == Status::Known(false) || self.state.flow != Flow::Normal {
                break;
            }
            let round_mark = self.departed.len();
            self.branch(condition, |shell| shell.list(source, body), |_| Ok(SUCCESS))?;
            self.rejoin(round_mark, |flow| if flow == Flow::Continue(1) { Flow::Normal } else { flow });
            undecided += usize::from(condition != SUCCESS);
            if undecided >= UNDECIDED_ROUNDS || self.state.flow != Flow::Normal {
                break;
            }
            let retries = self.departed.len() > mark || self.trace.invocations.len() > invocations;
            if round >= if retries { max_retries } else { MAX_ITERATIONS } {
                self.state.flow = Flow::Exit(self.place);
                break;
            }
        }
        self.rejoin(mark, |flow| match flow {
            Flow::Break(1) => Flow::Normal,
            Flow::Break(loops) => Flow::Break(loops - 1),
            Flow::Continue(loops) if loops > 1 => Flow::Continue(loops - 1),
            other => other,
        });
        Ok(SUCCESS)
    }

    fn arithmetic_test(&mut self, expression: &str) -> Result<Status> {
        Ok(match self.arithmetic(&computed(expression))? {
            Ok(value) => Status::Known(value != 0),
            Err(unknown) => Status::Unknown(unknown),
        })
    }
}

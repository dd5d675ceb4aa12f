//! `search`: the fastest layouts that fit.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use profile_agent_core::job::{Dimension, Layout};
use profile_agent_planner::search::{Allowed, Space};
use profile_agent_report::html;

use super::simulate::View;
use crate::output::{self, printable};
use crate::plan::page::PlanReport;
use crate::plan::{self, Bounds, Document, Entry, Planner, Problem, Request};

const EXAMPLE: &str = "Examples:
  profile-agent search out --nodes 4 --devices-per-node 8 --global-batch-size 256
  profile-agent search out --script train.sh --tp 2-8 --cp 1 --why tp=8,pp=1 -o results
  profile-agent search --script train.sh";

#[derive(Args)]
#[command(after_help = EXAMPLE)]
pub struct Arguments {
    #[command(flatten)]
    request: Request,
    #[command(flatten)]
    bounds: Bounds,
    #[command(flatten, next_help_heading = "Output")]
    wanted: Wanted,
}

#[derive(Args, Default)]
pub struct Wanted {
    /// How many results to show.
    #[arg(long, value_name = "N|all", default_value = "10", value_parser = top)]
    pub top: usize,
    /// Write a result folder here, with every result and the ten best as launch scripts.
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Write the plan as one HTML page, which -o also leaves in its folder.
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Say why layouts with these values lost or do not fit, as in tp=8,pp=1.
    #[arg(long, value_name = "NAME=VALUE,...", value_parser = question)]
    pub why: Vec<Question>,
    #[command(flatten)]
    pub view: View,
}

fn top(text: &str) -> Result<usize, &'static str> {
    let count = if text.eq_ignore_ascii_case("all") { Some(usize::MAX) } else { text.parse().ok() };
    count.filter(|&count| count > 0).ok_or("write a number above 0, or all")
}

/// Some dimensions of a layout, pinned.
#[derive(Clone)]
pub struct Question {
    text: String,
    space: Space,
    plainest: Layout,
}

fn question(text: &str) -> Result<Question, String> {
    let (mut space, mut layout) = (Space::default(), Layout::default());
    for pair in text.split([',', ' ']).filter(|pair| !pair.is_empty()) {
        let pinned = pair.split_once('=').and_then(|(name, value)| Some((name, value.parse::<u32>().ok()?)));
        let (name, value) = pinned.ok_or_else(|| format!("{pair:?} is not NAME=NUMBER"))?;
        let dimension = Dimension::named(name)
            .ok_or_else(|| format!("{name:?} is none of the bounds that `search --help` lists"))?;
        space = space.with(dimension, Allowed::only(value));
        layout.set(dimension, value);
    }
    Ok(Question { text: text.to_owned(), space, plainest: layout })
}

pub fn run(Arguments { request, bounds, wanted }: Arguments) -> Result<ExitCode> {
    search(&request, &bounds.space(), &wanted)
}

pub fn search(request: &Request, space: &Space, wanted: &Wanted) -> Result<ExitCode> {
    let planner = Planner::new(Problem::gather(request)?);
    let (problem, view) = (&planner.problem, wanted.view);
    problem.notes.iter().for_each(|note| output::note(printable(note)));
    let writes_files = wanted.output.is_some() || wanted.html.is_some();
    let outcome = planner.search(space, if writes_files { usize::MAX } else { wanted.top })?;
    let mut document = Document::new(&planner, &[], false);
    let (mut best, mut details) = (None, Vec::new());
    for (number, found) in (1..).zip(outcome.results.iter().take(wanted.top)) {
        let estimate = planner.estimate(&found.layout)?;
        document.results.push(Entry::new(&estimate, &problem.workload, problem.limit_bytes, view.detail));
        details
            .extend((view.detail && !view.json).then(|| format!("#{number}: {}", plan::details(&estimate))));
        best.get_or_insert(estimate);
    }
    let closest = outcome.closest.map(|found| planner.estimate(&found.layout)).transpose()?;
    document.closest = closest
        .as_ref()
        .map(|estimate| Entry::new(estimate, &problem.workload, problem.limit_bytes, view.detail));
    for question in &wanted.why {
        let answer = plan::explain(&planner, &question.space, &question.plainest, best.as_ref())?;
        document.why.push(format!("{}: {answer}", question.text));
    }

    let verdict = match &best {
        Some(best) => format!("Best: {}", plan::describe(&best.layout)),
        None => plan::nothing_fits(closest.as_ref(), problem.limit_bytes),
    };
    let report = || {
        let table = best.is_some().then(|| plan::summary(&document.results));
        let parts =
            table.into_iter().chain(details.clone()).chain([verdict.clone()]).chain(document.why.clone());
        parts.collect::<Vec<_>>().join("\n\n")
    };
    let report = if view.json && wanted.output.is_none() { String::new() } else { report() };
    let page = PlanReport { planner: &planner, space, results: &outcome.results, chosen: None, trials: &[] };
    let page = if writes_files { page.render()? } else { String::new() };
    if let Some(path) = &wanted.html {
        html::save(path, &page)?;
    }
    if let Some(parent) = &wanted.output {
        let (folder, notes) =
            plan::write_results(&planner, &outcome.results, parent, &output::unstyled(&report))?;
        html::save(&folder.join(html::FILE_NAME), &page)?;
        notes.iter().for_each(|note| output::note(printable(note)));
        output::note(format_args!("wrote {}", folder.display()));
        document.folder = Some(folder.display().to_string());
    }
    if !view.json {
        output::print(report)?;
        return Ok(ExitCode::SUCCESS);
    }
    if best.is_none() {
        output::note(verdict);
    }
    output::print_json(&document)?;
    Ok(ExitCode::SUCCESS)
}
